"""The learner of `ModelAveraging`. Its own model is the central one, and it deals the task's batches to the others.

Batches go to the learners of all ranks in turn. A round is `period` such turns, and ends with the corrections. A
stretch is the rounds of an epoch, or of the part of one that has the same number of learners: all begin it as copies
of the central model, so nothing but their optimizers' state passes from one stretch to the next.
"""

import contextlib
import functools
import statistics
import time
from typing import Any

import numpy as np
import torch
from torch import nn

from lanista.fusion import optimizers
from lanista.fusion.compiled.arenas import Arenas
from lanista.fusion.compiled.learner import CompiledLearner
from lanista.fusion.compiled.run import Run
from lanista.fusion.compiled.step import CompiledStep
from lanista.fusion.tracing import Steps
from lanista.parallel.averaging.batched import side_by_side
from lanista.parallel.averaging.central import CentralModel, Ties
from lanista.parallel.averaging.compiled import CompiledCentralModel, has_kernels
from lanista.parallel.averaging.replicas import Replicas
from lanista.parallel.averaging.settings import ModelAveraging
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.collectives.group import Group
from lanista.runtime.devices import free_bytes
from lanista.runtime.engine import Engine
from lanista.runtime.seeding import seed_everything
from lanista.runtime.threads import KernelThreads, finish
from lanista.runtime.tuning import Tuner
from lanista.training.batches import Chunk, TableChunk, map_tensors
from lanista.training.learner import Learner, Work
from lanista.training.task import Parameters

MOST_LEARNERS, ROUNDS_TO_MEASURE = 16, 16
_LEARNERS_OF_A_GPU_BY_RULE = 4
# Twice the learners take half the steps each, so a small gain in throughput would lose time to accuracy.
_LEAST_GAIN = 1 / 3
# A learner has weights, gradients and two moments, and a batched cohort has working copies of those.
_COPIES_OF_A_WEIGHT = 8


class AveragingLearner(RankLearner):
    def __init__(self, group: Group, model: nn.Module, *args: Any, settings: ModelAveraging) -> None:
        trainable = Parameters(model).names  # before a scheduler can freeze any
        super().__init__(group, model, *args)
        self._settings, self._resources = settings, contextlib.ExitStack()
        self._threads = self._resources.enter_context(KernelThreads(1))
        self._replicas = Replicas(self, trainable, self._threads)
        by_rule = self.backends.deterministic
        first = settings.learners or (_LEARNERS_OF_A_GPU_BY_RULE if by_rule and self._replicas.troupe else 1)
        self._tuner = Tuner(first, MOST_LEARNERS, by_rule or settings.learners is not None, _LEAST_GAIN)
        self._round_seconds: list[float] = []
        self._central: CentralModel | CompiledCentralModel | None = None
        """None between stretches."""
        self._dealt, self._round_began = 0, 0.0
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # or its scheduler would warn

    @property
    def _turn(self) -> int:
        """The batches in a turn: one for each learner of every rank."""
        return len(self._replicas) * self.group.size

    @property
    def _round(self) -> int:
        return self._turn * self._settings.period

    @property
    def _first_seat(self) -> int:
        return len(self._replicas) * self.group.rank

    @functools.cached_property
    def _engine(self) -> Engine:
        # Through shared memory the work is all arithmetic, and a thread would take its time from the learners' core.
        waits = self.placement.device.type != "cpu" or self.group.algorithm != "shared"
        engine = Engine(2 * waits, self.placement.device, self._settings.timeout)
        self._resources.callback(engine.close, cancel=True)
        return engine

    @functools.cached_property
    def _channel(self) -> Group:
        return self.group.twin()

    def _train(self, chunk: Chunk, first: int = 0) -> Work:
        """While compiled rounds run, the ranks load the next chunk together. So none may end a round after them."""
        self._tune()
        if self._central is None:
            self._begin_stretch(chunk)
        while first < chunk.steps:
            left, before = chunk.steps - first, self._dealt
            if not isinstance(chunk, TableChunk):
                self._take_batch(chunk)
            elif left >= self._round and not before % self._round and (steps := self._standing_steps(chunk)):
                yield from self._take_compiled_rounds(steps, chunk, first, left // self._round)
            elif left >= self._turn and not before % self._turn and self._replicas.troupe:
                self._take_batched_turns(chunk, first, left // self._turn)
            else:
                self._take_batch(chunk, first)
            first += self._dealt - before

    def _take_batch(self, chunk: Chunk, step: int = 0) -> None:
        if 0 <= (seat := self._dealt % self._turn - self._first_seat) < len(self._replicas):
            own = TableChunk(chunk.table, chunk.rows[step : step + 1]) if isinstance(chunk, TableChunk) else chunk
            finish(self._step(self._replicas[seat], own))
        self._count_batch(chunk.size(step))
        self._end_any_round()

    def _take_batched_turns(self, chunk: TableChunk, first: int, count: int) -> None:
        rows = chunk.rows[first:][: count * self._turn].unflatten(0, (count, self.group.size, -1))[:, self.group.rank]
        for together in side_by_side(chunk.table, rows, self.placement, self._engine):
            asked = []
            for seat in range(-self._first_seat, self._turn - self._first_seat):
                if 0 <= seat < len(self._replicas):
                    asked.append(work := self._step(self._replicas[seat], together))
                    next(work, None)
                self._count_batch(chunk.batch_size)
            for work in asked:
                finish(work)
            self._end_any_round()

    def _standing_steps(self, chunk: TableChunk) -> list[CompiledStep]:
        """Each learner's, if whole rounds can be compiled."""
        if not isinstance(self._central, CompiledCentralModel):
            return []
        steps = [
            step for one in self._replicas if isinstance(one, CompiledLearner) and (step := one.standing_step(chunk))
        ]
        return steps if len(steps) == len(self._replicas) else []

    def _take_compiled_rounds(self, steps: list[CompiledStep], chunk: TableChunk, first: int, count: int) -> Work:
        assert isinstance(self._central, CompiledCentralModel)
        size, total = self._round, count * self._round
        keys, rows = self.step_key(np.arange(total, dtype=np.uint64)), chunk.rows[first:][:total]
        settings = []
        for _ in range(total if self.steps_scheduler else 0):
            settings.append(optimizers.settings(self.optimizer))
            self.schedule_step()
        if not settings:
            self.steps += total
        runs = []
        for place in range(size):
            if 0 <= (seat := place % self._turn - self._first_seat) < len(steps):
                lines = settings[place::size] or [optimizers.settings(self._replicas[seat].optimizer)]
                own = TableChunk(chunk.table, rows[place::size].contiguous())
                flat = [number for line in lines for number in line]
                runs.append(Run([steps[seat]], Steps(own, 0, keys[place::size].copy(), flat), Arenas()))
        arena_bytes = max(step.program.arena_bytes for step in steps)
        job: Any = functools.partial(self._central.take_rounds, runs, count, arena_bytes)
        seconds: list[float] = []
        future = self._threads.submit(lambda stop: seconds.append(job(stop)), arena_bytes)
        yield future
        future.result()
        self._loss_sum += sum(float(run.loss_sum[0]) for run in runs) * chunk.batch_size
        self._dealt, self._examples = self._dealt + total, self._examples + total * chunk.batch_size
        self._time_rounds(count, seconds[0])

    def _step(self, replica: Learner, chunk: Chunk) -> Work:
        """The step that one process would take next, but on this learner's weights."""
        replica.steps, replica._loss_sum = self.steps, 0.0
        if self.steps_scheduler:
            self._replicas.follow_schedule(replica)
        yield from replica.train(chunk)
        self._loss_sum += replica._loss_sum

    def _count_batch(self, size: int) -> None:
        self._dealt, self._examples = self._dealt + 1, self._examples + size
        self.schedule_step()

    def _end_any_round(self) -> None:
        assert self._central is not None
        if not self._dealt % self._round:
            self._central.correct()
            self._time_rounds(1, time.perf_counter() - self._round_began)

    def _time_rounds(self, count: int, seconds: float) -> None:
        self._round_began = time.perf_counter()
        if not self._tuner.is_settled:
            self._round_seconds += [seconds / count] * count

    def _tune(self) -> None:
        """The median leaves out the rounds in which steps were captured."""
        if len(self._round_seconds) < ROUNDS_TO_MEASURE:
            return
        device, count = self.placement.device, len(self._replicas)
        room = free_bytes(device) // (self.group.local_size if device.type == "cpu" else 1) // 2
        needed = count * (_COPIES_OF_A_WEIGHT * self.weight_bytes + getattr(self._replicas[0], "footprint", [0])[0])
        mine = statistics.median(self._round_seconds) / self._round, needed > room
        costs, lacks_room = zip(*self.group.gather_objects(mine), strict=True)
        self._round_seconds = []
        self._tuner.decide(max(costs), may_grow=not any(lacks_room))
        if self._tuner.size != count:
            self._end_stretch()

    def _begin_stretch(self, chunk: Chunk) -> None:
        replicas = self._replicas
        if not replicas and any(map(nn.parameter.is_lazy, (*self._parameters, *self.model.buffers()))):
            self._give_lazy_layers_their_shapes(chunk)
        self.model.zero_grad()
        replicas.restart(self._tuner.size)
        weights = replicas.tied_weights(self), list(map(replicas.tied_weights, replicas))
        ties = Ties(*weights, self._settings.correction_among(self._turn), float(self._settings.momentum))
        if self.backends.fuse and not replicas.troupe and has_kernels(ties, self.group):
            self._central = CompiledCentralModel(ties, self.group)
        else:
            self._central = CentralModel(ties, self._channel, self._engine)
        self._dealt, self._round_began = 0, time.perf_counter()

    def _give_lazy_layers_their_shapes(self, chunk: Chunk) -> None:
        seed_everything(self.step_key())
        self.model.eval()
        with torch.no_grad():
            self.forward(chunk.batch(0, self.placement), with_loss=False)
        self.model.train()

    def _end_stretch(self) -> None:
        if self._central is None:
            return
        if self._dealt % self._round:
            self._central.correct()
        self._central.settle()
        self._central = None
        self._replicas.merge_the_rest()
        for replica in self._replicas:
            self.fused, self.shared = self.fused or replica.fused, self.shared or replica.shared
        self.reasons = {key: reason for replica in self._replicas for key, reason in replica.reasons.items()}

    def settle(self) -> None:
        self._end_stretch()

    def end_epoch(self) -> None:
        self._end_stretch()
        self._loss_sum = sum(self.group.gather_objects(self._loss_sum))
        super().end_epoch()
        self.history[-1]["learners"] = len(self._replicas)

    def checkpoint(self) -> dict[str, Any]:
        mine = map_tensors(torch.Tensor.cpu, self._replicas.optimizer_states())
        states = [state for theirs in self.group.gather_objects(mine) for state in theirs]
        return super().checkpoint() | {"learners": states}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._replicas.saved_states = state["learners"]

    def close(self) -> None:
        self._resources.close()
