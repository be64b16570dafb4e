"""Profiling and planning a live model, as the executor will run it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lanista.errors import Unsupported, UsageError, one_of, whole_number
from lanista.fusion.compiled.optimizers import Updater
from lanista.graph.graph import Node, Value
from lanista.graph.undoing import keeping_modes
from lanista.graph.watching import stored_bytes
from lanista.parallel.optimizers import check_optimizer
from lanista.parallel.planned.calls import use_fastest_kernels
from lanista.parallel.planned.rows import Roles, roles_of
from lanista.parallel.planned.studio import Stateful, Studio, inputs_of
from lanista.parallel.shards import rows_of
from lanista.planning import Cluster, Plan, Profile
from lanista.planning.measuring.profiler import BATCH_NORM_NOTE, Engines, Step, profile_graph, profile_step
from lanista.planning.planner import TIME_LIMIT, solve
from lanista.planning.schedules import SCHEDULES, STALE
from lanista.planning.shortfall import NoFit
from lanista.planning.units import amount
from lanista.runtime.allocator import keeping_freed_memory
from lanista.runtime.cores import core_count
from lanista.runtime.devices import CPU, borrowed, device_of
from lanista.runtime.seeding import private_generators
from lanista.runtime.startup import without_loading_dynamo
from lanista.space.choose import Choose
from lanista.training.batches import Placement, map_tensors
from lanista.training.feed import Reader
from lanista.training.learner import Predictor
from lanista.training.task import Parameters, Task

_NORM_NOTE = "Batch norm's statistics would change if the batch were split. To allow that, pass microbatches."


class Subject:
    """A model's training step, to be profiled on `device`. Unless it is estimated, that takes little memory.

    Every method leaves the model and the task's functions as they were.
    """

    def __init__(self, step: Step, device: torch.device, meta: bool | None = None, flops: float | None = None) -> None:
        self.step = dataclasses.replace(step, engines=Engines(use_fastest_kernels, Updater))
        self._device, self._meta = device, meta
        self._flops = None if flops is None else amount("flops", flops, positive=True)
        self._profiles: dict[tuple[int, int], Profile] = {}

    def profile(self, rows: int | None = None, sharing: int = 1, is_lean: bool = True) -> Profile:
        """On the first `rows` of the batch, and on a CPU with the threads that each of `sharing` workers has."""
        if (key := (rows or self.step.size, sharing)) not in self._profiles:
            self._profiles[key] = self._profiled(self._first(key[0]), sharing, is_lean)
        return self._profiles[key]

    def _profiled(self, step: Step, sharing: int, is_lean: bool) -> Profile:
        with borrowed(self._device), step.leaving_no_trace():
            if sharing > 1 and self._device.type == "cpu":
                torch.set_num_threads(max(1, core_count() // sharing))
            if is_lean and not self._meta and self._flops is None:
                # A lazy layer needs a copy of the model, and a fault of its own shows again there.
                with contextlib.suppress(Exception), self._studio() as (studio, batch):
                    batch = rows_of(batch, slice(step.size), self.step.size)
                    graph = studio.record(batch, 0).graph
                    with studio.standing_in(), keeping_freed_memory():
                        return profile_graph(step, graph, [one.to(self._device) for one in inputs_of(batch)])
            return profile_step(step, self._meta, self._flops)

    def roles(self) -> Roles | str:
        """Or why its batch cannot be split. A model that is only estimated is taken at its word."""
        if self._meta or self._flops is not None or device_of(self.step.model).type == "meta" or self.step.size < 2:
            return Roles(splits_norms=BATCH_NORM_NOTE in self.profile(min(2, self.step.size)).notes)
        try:
            with borrowed(self._device), self._studio() as (studio, batch):
                return roles_of(studio, batch, studio.record(rows_of(batch, slice(2), self.step.size), 0))
        except (Unsupported, Stateful) as refusal:
            return str(refusal)
        except Exception as error:  # a fault of the model's own shows again when it is profiled
            return f"a part of the batch raises {error!r}"

    def obstacle(self) -> str | None:
        """Why no plan can run it, if that shows beforehand."""
        try:
            with borrowed(self._device), self._studio() as (studio, batch):
                with without_loading_dynamo():
                    model, task, choose = self.step.model, self.step.task, self.step.choose
                    check_optimizer(task.optimizer(Parameters(model), choose), model, task, choose)
                with contextlib.suppress(Stateful):
                    recording = studio.record(batch, 0)
                    if any(not recording.weighted.isdisjoint(_deciders(node)) for node in recording.steering):
                        return "its control flow or sizes may depend on its weights"
        except Unsupported as refusal:
            return str(refusal)
        return None

    def bytes_needed(self, replicas: int) -> float:
        """About what each of so many data-parallel workers needs. Only the weights count if it cannot be profiled."""
        if self._sample is None:
            return 4 * stored_bytes(list(self.step.model.parameters()))
        sample, rows = self._sample, math.ceil(self.step.size / replicas) / (self._sample.batch_size or 1)
        buckets = sample.total("trained") * (replicas > 1)
        fixed = sum(part.resident(1) for part in (*sample.nodes, *sample.ties)) + buckets
        return fixed + rows * (sample.total("kept") + 2 * max(node.output for node in sample.nodes))

    @functools.cached_property
    def _sample(self) -> Profile | None:
        with contextlib.suppress(UsageError):
            return self.profile(min(self.step.size, 2))
        return None

    def plan(
        self,
        cluster: Cluster,
        *,
        microbatches: int | None = None,
        time_limit: float = TIME_LIMIT,
        by_rule: bool = False,
        **options: Any,
    ) -> Plan:
        """`by_rule` keeps timings from deciding how the batch is split, and so from changing the rounding."""
        size, devices, schedule = self.step.size, len(cluster.devices), options.get("schedule", "flush")
        one_of("schedule", schedule, SCHEDULES)  # before the seconds that profiling takes
        if microbatches is not None and whole_number("microbatches", microbatches) > size:
            raise UsageError(f"A batch of {size} cannot be split into {microbatches} micro-batches.")
        time_limit, roles = amount("time_limit", time_limit, positive=True), self.roles()
        counts, notes = [microbatches] if microbatches else _counts(size, devices), []
        if isinstance(roles, str):
            counts, notes = [1], [f"The batch is taken whole, because {roles}."]
        elif roles.splits_norms and not microbatches:
            counts, notes = [1], [_NORM_NOTE]
        elif schedule in STALE and not microbatches:
            # Two versions last for two steps, which must be enough to fill the pipeline.
            counts = [1] if schedule == "stash" else [next((n for n in counts if n >= 2 * devices), counts[-1])]
        elif roles.gathered and schedule == "flush":
            options["schedule"], notes = "gpipe", ["The loss needs the whole batch, so all forward passes come first."]
        options |= {"replicate": False} if by_rule else {}
        try:
            best = self._best_of(counts, cluster, by_rule, time_limit=time_limit / min(3, len(counts)), **options)
        except NoFit as failure:
            failure.args = (" ".join([str(failure), *notes]),)
            raise
        kept = (note for note in best.notes if _NORM_NOTE not in notes or note != BATCH_NORM_NOTE)
        return dataclasses.replace(best, notes=(*notes, *kept))

    def _best_of(self, counts: list[int], cluster: Cluster, takes_first: bool, **options: Any) -> Plan:
        """A profile takes as long as several steps on its rows. So from a likely count it goes on while that helps."""
        devices = len(cluster.devices)

        def plan_at(place: int) -> Plan:
            profile = self.profile(math.ceil(self.step.size / counts[place]), devices)
            return self._solved(profile, cluster, microbatches=counts[place], **options)

        likely = start = next((place for place, count in enumerate(counts) if count >= 4 * devices), len(counts) - 1)
        while True:
            try:
                best = first = plan_at(start)
                break
            except NoFit:
                if (start := start + 1) == len(counts):
                    raise
        more = [place for place in range(start + 1, len(counts)) if counts[place] <= 8 * devices]
        for places in () if takes_first else (more, range(start)[::-1] if start == likely else ()):
            with contextlib.suppress(NoFit):
                for plan in map(plan_at, places if best is first else ()):
                    if self._cost(plan) > self._cost(best):
                        break
                    best = plan
        return best

    def _solved(self, profile: Profile, cluster: Cluster, **options: Any) -> Plan:
        plans = [solve(profile, cluster, **options)]
        if self._device.type == "cpu" and options.get("schedule", "flush") == "flush":
            options["schedule"] = "zero-bubble"  # it has the fewest transfers
            with contextlib.suppress(NoFit):
                plans.append(solve(profile, cluster, **options))
        return min(plans, key=self._cost)

    def _cost(self, plan: Plan) -> float:
        """On a CPU a transfer is not free beside the computing: each end copies it."""
        copying = sum(one.duration for one in plan.operations if one.kind in ("send", "return"))
        return plan.period + (self._device.type == "cpu") * 2 * copying / len(plan.cluster.devices)

    def _first(self, rows: int) -> Step:
        step = self.step
        if whole_number("batch_size", rows) > step.size:
            raise UsageError(f"The batch has {step.size} rows, so {rows} of them cannot be profiled.")
        return dataclasses.replace(step, batch=rows_of(step.batch, slice(rows), step.size), size=rows)

    @contextlib.contextmanager
    def _studio(self) -> Iterator[tuple[Studio, Any]]:
        step = self.step
        predictor = Predictor(step.model, step.task, step.choose, 0, None)
        studio = Studio(predictor, self._device)
        if isinstance(predictor.loss_function, nn.Module):
            predictor.loss_function.to(self._device)
        with keeping_modes(step.model), step.leaving_no_trace():
            step.model.train()
            yield studio, map_tensors(predictor.placement.convert, step.batch)


def step_of(model: nn.Module, task: Task, choose: Choose, batch_size: int | None = None) -> Step:
    """On the task's first batch."""
    size = batch_size or (task.batch_size(choose) if callable(task.batch_size) else task.batch_size)
    reader = Reader(task.train, "train", 0, shuffle=False)
    with private_generators():
        try:
            chunk = next(reader.chunks(whole_number("batch_size", size)))
        finally:
            reader.rewind()
    return Step(model, task, choose, chunk.batch(0, Placement(CPU, None)), chunk.size(0))


def _deciders(node: Node) -> list[Value]:
    """The operands that decide a branch, or the size of a result."""
    return node.operands[1:] if node.name in ("getitem", "pack_padded_sequence", "masked_select") else node.operands


def _counts(size: int, devices: int) -> list[int]:
    """Of micro-batches: one, and then one, two, four and so on for each device.

    They are equal if that needs under twice the rows in each.
    """
    limits = [1, *(devices * 2**power for power in range(size.bit_length() + 1))]
    divisors = [count for count in range(1, size + 1) if not size % count]
    equal = [max(count for count in divisors if count <= limit) for limit in limits]
    rows = [-(-size // min(limit, size)) for limit in limits]
    return sorted(
        {count if size < 2 * count * each else -(-size // each) for count, each in zip(equal, rows, strict=True)}
    )
