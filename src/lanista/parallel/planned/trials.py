"""Timing a few real steps, on a copy of the model."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lanista.fusion.backends import Backends
from lanista.graph.copying import copy_model
from lanista.graph.watching import watching_memory
from lanista.parallel.mode import Parallel
from lanista.parallel.planned.learner import PlanLearner
from lanista.parallel.planned.modes import Planned
from lanista.parallel.rank_learner import start_alike
from lanista.planning import Operation, Plan
from lanista.planning.files import PathLike, as_json, write
from lanista.planning.measuring.clock import now
from lanista.planning.measuring.profiler import Step
from lanista.planning.units import in_bytes
from lanista.runtime.collectives.group import Group
from lanista.runtime.devices import borrowed
from lanista.runtime.threads import KernelThreads, finish
from lanista.training.batches import Chunk, LooseChunk, Table, TableChunk, is_tabular
from lanista.training.learner import Learner

_SECONDS, _ROUNDS = 0.6, 3


@dataclass(frozen=True, repr=False)
class Measurement:
    """Of a plan's run. Times are in ms."""

    plan: Plan
    step: float
    predicted_step: float
    memory: Sequence[int]
    """The most bytes that each device's tensors took."""
    operations: Sequence[Operation]
    """Of one step."""

    def save(self, path: PathLike) -> None:
        """As the plan's file, with what `lanista report` needs to draw the measured timeline too."""
        write(path, as_json(self.plan.as_dict() | {"measured": [one._asdict() for one in self.operations]}))

    def __repr__(self) -> str:
        peaks = zip(self.memory, self.plan.usage, strict=False)
        return "\n".join(
            [
                f"A step took {self.step:.2f} ms, against {self.predicted_step:.2f} predicted.",
                *(f"Device {n} held {in_bytes(a)}, against {in_bytes(b.memory)}." for n, (a, b) in enumerate(peaks)),
            ]
        )


def time_alone(step: Step, backends: Backends) -> float:
    """The ms of a step."""
    with borrowed(backends.device), step.leaving_no_trace(), KernelThreads(1) as threads:
        learner = backends.learner(copy_model(step.model), step.task, step.choose, 0, threads)
        return _step_time(learner, step, Group(0, [0]))


def time_mode(mode: Parallel, step: Step, group: Group, backends: Backends) -> float:
    with _spare_learner(mode, step, group, backends) as learner:
        return _step_time(learner, step, group)


def measure_plan(plan: Plan, step: Step, group: Group, backends: Backends) -> Measurement:
    with _spare_learner(Planned.of(plan), step, group, backends) as learner:
        assert isinstance(learner, PlanLearner)
        step_time = _step_time(learner, step, group)
        log = learner.executor.log = list[Operation]()
        group.barrier()
        start = now(backends.device)
        _take(learner, step, 1)
        learner.executor.log, resident = None, learner.resident_bytes()
        with watching_memory() as watcher:
            _take(learner, step, 1 + len(plan.stages) * plan.stale_weights)
        logs = group.gather_objects([one._replace(start=one.start - start) for one in log])
        operations = sorted((one for some in logs for one in some), key=lambda one: one.start)
        parts = 1 + max(one.batch for one in operations)
        predicted = plan.time_per_batch * parts if plan.stale_weights else plan.period * -(-parts // plan.batches)
        return Measurement(plan, step_time, predicted, group.gather_objects(resident + watcher.peak), operations)


def judging(search: Callable[[Callable[[Plan], float]], Any], step: Step, group: Group, backends: Backends) -> Any:
    """Rank 0 runs `search`, which is given a judge that runs each plan on all the ranks."""

    def judge(plan: Plan) -> float:
        measured = measure_plan(group.broadcast_object(plan), step, group, backends)
        fits = all(used <= device.memory for used, device in zip(measured.memory, plan.cluster.devices, strict=True))
        return measured.step if fits else float("inf")

    if group.rank == 0:
        found = search(judge)
        group.broadcast_object(None)
        return group.broadcast_object(found)
    while (plan := group.broadcast_object(None)) is not None:
        measure_plan(plan, step, group, backends)
    return group.broadcast_object(None)


@contextlib.contextmanager
def _spare_learner(mode: Parallel, step: Step, group: Group, backends: Backends) -> Iterator[Learner]:
    # A plan copies the weights that it holds, and never writes to the others.
    borrowed_weights = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad)
        for weight in (step.model.parameters() if isinstance(mode, Planned) and group.is_launched else ())
    }
    with borrowed(backends.device), step.leaving_no_trace():
        start_alike(model := copy_model(step.model, borrowed_weights), group)
        with contextlib.closing(mode.learner(group, model, step.task, step.choose, 0, backends)) as learner:
            yield learner


def _step_time(learner: Learner, step: Step, group: Group) -> float:
    """The median of a few rounds, after one to warm up."""

    def slowest(count: int) -> float:
        return max(group.gather_objects(_take(learner, step, count)))

    learner.begin_epoch()
    _take(learner, step, 2)
    is_stale = isinstance(learner, PlanLearner) and learner.plan.stale_weights
    count = max(1 + 15 * is_stale, min(200, round(1e3 * _SECONDS / _ROUNDS / slowest(1))))
    return statistics.median(slowest(count) for _ in range(_ROUNDS))


def _take(learner: Learner, step: Step, count: int) -> float:
    """The ms of each of `count` steps on the same batch."""
    columns, structure = pytree.tree_flatten(step.batch)
    chunks: list[Chunk] = [LooseChunk(step.batch)] * count
    if is_tabular(columns):
        chunks = [TableChunk(Table(columns, structure), torch.arange(step.size).repeat(count, 1))]
    learner.scheduler = None  # one with a fixed length would run out
    start = now(learner.placement.device)
    for chunk in chunks:
        finish(learner.train(chunk))
    if isinstance(learner, PlanLearner):
        learner.settle()
    return (now(learner.placement.device) - start) / count
