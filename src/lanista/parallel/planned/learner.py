"""The learner that trains a model by a plan."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import Unsupported, UsageError
from lanista.fusion.backends import Backends
from lanista.graph.watching import stored_bytes
from lanista.parallel.optimizers import check_optimizer
from lanista.parallel.planned.calls import use_fastest_kernels
from lanista.parallel.planned.executor import Executor
from lanista.parallel.planned.script_writer import ScriptWriter
from lanista.parallel.planned.scripts import Part, Script
from lanista.parallel.planned.studio import Studio, kept_by
from lanista.parallel.planned.timetable import Timetable
from lanista.parallel.planned.weights import Uses, Weights
from lanista.parallel.rank_learner import RankLearner, start_alike
from lanista.planning import Plan
from lanista.planning.measuring.profiler import BATCH_NORM_NOTE
from lanista.runtime.allocator import keeping_freed_memory
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.mail import Mail
from lanista.runtime.devices import CPU, room_for_one_of
from lanista.space.choose import Choose
from lanista.training.batches import Chunk, map_tensors
from lanista.training.learner import Learner, Work
from lanista.training.task import Task

_LEAST_RING, _MOST_RING = 2**20, 2**26


class PlanLearner(RankLearner):
    """The model stays on the host, but for what this rank's stages read. Its own forward runs only to be recorded."""

    def __init__(
        self,
        plan: Plan,
        timeout: float,
        group: Group,
        model: nn.Module,
        task: Task,
        choose: Choose,
        seed: int,
        backends: Backends,
    ) -> None:
        super().__init__(group, model, task, choose, seed, dataclasses.replace(backends, device=CPU))
        self.plan, self._timeout, self._table = plan, timeout, Timetable(plan)
        self._device = CPU if plan.cluster.devices[group.rank].kind == "cpu" else backends.device
        self._stage_of = {name: index for index, stage in enumerate(plan.stages) for name in stage.nodes}
        self._is_fast = bool(backends.fuse) and not backends.deterministic
        if isinstance(self.loss_function, nn.Module):
            self.loss_function.to(backends.device)
        for tensor in kept_by(model):
            tensor.data = tensor.data.to(backends.device)
        with _refusing(model):
            check_optimizer(self.optimizer, model, task, choose)
            may_split_norms = plan.batches > 1 or (plan.stale_weights and BATCH_NORM_NOTE in plan.notes)
            self._scripts = ScriptWriter(
                Studio(self, backends.device), may_split_norms, min(device.memory for device in plan.cluster.devices)
            )
        self._part_size, self._is_restored = 0, False
        self._is_running = False
        """Whether it has its mail, weights and executor, which need the first batch's script."""
        self._surroundings = contextlib.ExitStack()
        self._losses: list[tuple[Tensor, int]] = []

    def take_step(self, batch: Any, rows: int) -> None:
        self._submit(batch, self.step_key(), rows, lambda loss: self._losses.append((loss, rows)))
        self._examples += rows
        self.schedule_step()

    def settle(self) -> None:
        if self._is_running:
            self.executor.drain()
            self.executor.restart()
            self._count_losses()
            self._weights.share_buffers()

    def scores(self) -> dict[str, float]:
        last = self.executor.last_rank
        return self.group.broadcast_object(Learner.scores(self) if self.group.rank == last else None, last)

    @contextlib.contextmanager
    def collected(self) -> Iterator[None]:
        """For a while, rank 0's model and optimizer are whole and up to date."""
        self._weights.collect(with_state=True)
        try:
            yield
        finally:
            self._weights.forget_collected_state()

    def checkpoint(self) -> dict[str, Any]:
        with self.collected():
            return super().checkpoint() if self.group.rank == 0 else {}

    def resume(self, state: Any) -> None:
        if self.group.rank == 0:
            self.restore(state)
        self.follow_rank_0()

    def follow_rank_0(self) -> None:
        """Once that has been restored. The others get their weights and optimizer state when they come to hold them."""
        state, weights = super().checkpoint(), dict(self.model.named_parameters(remove_duplicate=False))
        state["optimizer"]["state"] = {}
        state["model"]["weights"] = {
            name: one for name, one in state["model"]["weights"].items() if name not in weights
        }
        state = self.group.broadcast_object(map_tensors(Tensor.cpu, state))
        self._is_restored = bool(state["history"])
        if self._is_restored and self.group.rank:
            state["model"]["weights"] |= weights  # copying a tensor onto itself does not touch it
            self.restore(state)

    def resident_bytes(self) -> int:
        """What this rank holds between steps."""
        held = [weight for weight, ranks in self._weights.holders.items() if self.group.rank in ranks]
        return stored_bytes([held, kept_by(self.model), list(self.optimizer.state.values())]) + self._mail.ring_bytes

    def conclude(self) -> None:
        if self._is_running:
            self._weights.collect(with_state=False)
        start_alike(self.model, self.group)

    def close(self) -> None:
        if self._is_running:
            self.executor.close()
            self._mail.close(cancel=not self.finished)
            self._is_running = False
            del self.executor, self._weights, self._mail
        self.optimizer.state.clear()
        self._surroundings.close()
        if self.group.is_users_process:
            for tensor in (*self._parameters, *kept_by(self.model)):
                tensor.data = tensor.data.to(CPU, copy=not tensor.untyped_storage().resizable())

    def _train(self, chunk: Chunk, first: int = 0) -> Work:
        for step in range(first, chunk.steps):
            if step == first or self.steps_scheduler:
                self._scripts.refresh()
            with self.timings.of("PyTorch"):
                self.take_step(chunk.batch(step, self.placement), chunk.size(step))
            if self.steps == 1:
                self.guard.check_labels(chunk)
        self._count_losses()
        yield None

    def _predict(self, chunk: Chunk, first: int = 0) -> Work:
        with torch.no_grad(), self.timings.of("PyTorch"):
            self._scripts.refresh()
            for step in range(first, chunk.steps):
                deliver = functools.partial(self._add_result, chunk.size(step))
                self._submit(chunk.batch(step, self.placement), self.evaluation_key(), chunk.size(step), deliver)
                self._batches_predicted += 1
                self._mail.exchange()  # or the first stage would run far ahead, and fill the others' memory
        yield None

    def _add_result(self, rows: int, result: Any) -> None:
        loss, outputs, targets = map_tensors(torch.clone, result)
        self._add_prediction(loss, outputs, targets, rows, batches=0)

    def _count_losses(self) -> None:
        total, self._losses = sum(float(loss) * rows for loss, rows in self._losses), []
        self._loss_sum += self._mail.exchange(total)[self.executor.last_rank]

    def _weights_are_finite(self) -> bool:
        own = (weight for weight, owner in self._weights.owners.items() if owner == self.group.rank)
        return all(self._mail.exchange(all(bool(weight.isfinite().all()) for weight in own)))

    def _submit(self, batch: Any, key: int, rows: int, deliver: Any) -> None:
        script, parts = self._scripts.known(batch, key) or self._new_script(batch, key, rows)
        self.executor.submit(script, parts, deliver)

    def _new_script(self, batch: Any, key: int, rows: int) -> tuple[Script, list[Part]]:
        plan = self.plan
        if not self._part_size:
            evenly = rows if plan.stale_weights else math.ceil(rows / plan.batches)
            self._part_size = min(plan.batch_size or evenly, evenly)
        with _refusing(self.model):
            script = self._scripts.write(batch, key, rows, self._part_size)
        if self._is_fast:
            for recording in filter(None, {script.whole, *script.recordings.values()}):
                use_fastest_kernels(recording.graph)
        script.cut(self._stage_of, len(plan.stages))
        uses, changing = self._uses_of(script), script.recordings[script.counts[0]].changing
        is_first = not self._is_running
        if is_first:
            self._start(script)
        self._check_ranks_agree(script)
        if self._weights.lacks(uses, changing):
            self.executor.drain()
            self._weights.place(uses, changing, self._is_restored)
        if is_first and self.group.is_users_process and self.group.size > 1:
            self._weights.set_aside()
        self._tell_obstacle()
        parts = script.parts(batch, key)
        if parts is None:
            raise UsageError("The model takes different branches for one batch and seed, so a plan cannot run it.")
        return script, parts

    def _check_ranks_agree(self, script: Script) -> None:
        outline: list[Any] = [(one.stage, len(one.nodes)) for segments in script.segments.values() for one in segments]
        outline.append(self._scripts.is_stateful and script.finale.recording.numbers)
        if any(theirs != outline for theirs in self._mail.exchange(outline)):
            raise UsageError("The ranks make different calls for one batch. Each needs the same model, task and state.")

    def _uses_of(self, script: Script) -> Uses:
        groups, uses = [*(stage.devices for stage in self.plan.stages), self.plan.stages[-1].devices[:1]], Uses()
        for segment in (*(one for segments in script.segments.values() for one in segments), script.finale):
            for tensor in segment.stored:
                uses.setdefault(tensor, []).append(groups[segment.stage])
        return uses

    def _start(self, script: Script) -> None:
        recording = script.recordings[script.counts[0]]
        unknown = [name for name, *_ in recording.signature if name not in self._stage_of]
        if 2 * len(unknown) > len(recording.signature):
            raise UsageError(
                f"The plan was made for another model or task: it has no node {unknown[0]!r}, nor {len(unknown) - 1} "
                "more. Make one with lanista.plan(model, task, cluster)."
            )
        planned = [usage.memory for usage in self.plan.usage[self.group.rank : self.group.rank + 1]]
        room = min(self.plan.cluster.devices[self.group.rank].memory, room_for_one_of(self.group.local_size, CPU))
        if self._device == CPU and planned and 3 * planned[0] < room:
            self._surroundings.enter_context(keeping_freed_memory())
        segments = script.segments[script.counts[0]]
        largest = max(sum(value.nbytes for value in values) for one in segments for values in one.exports.values())
        self._mail: Mail = Mail(self.group, min(_LEAST_RING + 2 * largest, _MOST_RING), self._timeout)
        delays = self._table.delays(len(script.counts))
        self._weights: Weights = Weights(self, self._mail, self._device, delays, bool(self.backends.fuse))
        self.executor: Executor = Executor(self._table, self._mail, self._weights, self._device)
        self._is_running = True

    def _tell_obstacle(self) -> None:
        if self._scripts.obstacle and "split" not in self.reasons:
            self.reasons["split"] = f"a batch is taken whole, because {self._scripts.obstacle}"
            if self.group.rank == 0:
                warnings.warn(
                    f"Training needs more time and memory than planned: {self.reasons['split']}.", stacklevel=2
                )


@contextlib.contextmanager
def _refusing(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        raise UsageError(
            f"A plan cannot run this {type(model).__name__}, because {refusal}. DataParallel can."
        ) from None
