"""The ways to ask for a plan's run: `Planned` has the plan, and `Pipeline` makes one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lanista.errors import UsageError, one_of, whole_number
from lanista.fusion.backends import Backends
from lanista.parallel.mode import Parallel, Result, on_workers
from lanista.parallel.rank_learner import RankLearner
from lanista.planning import Cluster, Plan
from lanista.planning.schedules import SCHEDULES, STALE
from lanista.planning.units import size
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.joining import TIMEOUT
from lanista.space.choose import Choose
from lanista.training.task import Task


def on_devices(
    cluster: Cluster, work: Callable[[Group, Backends], Result], backends: Backends, timeout: float = TIMEOUT
) -> Result:
    """A rank for each. One that is a CPU beside GPUs records on the first of those, so that all have one graph."""
    is_gpu = [device.kind != "cpu" for device in cluster.devices]
    gpus = None if all(is_gpu) else [sum(is_gpu[:rank]) * flag for rank, flag in enumerate(is_gpu)]
    return on_workers(work, len(is_gpu), backends, timeout=timeout, gpus=gpus)


@dataclass(frozen=True)
class Planned(Parallel):
    plan: Plan = field(kw_only=True)

    @staticmethod
    def of(plan: Plan) -> "Planned":
        if plan.stale_weights and not plan.allows_staleness:
            if plan.flushed is None:
                raise UsageError(
                    "Only a plan with stale weights fits. To train with those, make it with --schedule periodic."
                )
            plan = plan.flushed
        return Planned(len(plan.cluster.devices), plan=plan)

    @property
    def method(self) -> Any:
        plan = self.plan
        if plan.updates == "stash":  # the table decides how stale each stage is
            return repr((plan.stages, plan.operations, plan.batch_size))
        return plan.updates if plan.stale_weights else None

    def run(self, work: Callable[[Group, Backends], Result], backends: Backends) -> Result:
        return on_devices(self.plan.cluster, work, backends, self.timeout)

    def learner(
        self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends
    ) -> RankLearner:
        from lanista.parallel.planned.learner import PlanLearner  # it loads Numba

        return PlanLearner(self.plan, self.timeout, group, model, task, choose, seed, backends)


@dataclass(frozen=True)
class Pipeline(Parallel):
    """See docs/pipelines.md."""

    microbatches: int | None = field(default=None, kw_only=True)
    schedule: str = field(default="flush", kw_only=True)
    memory: float | str | None = field(default=None, kw_only=True)
    replicate: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.microbatches is not None:
            whole_number("microbatches", self.microbatches)
        if self.memory is not None:
            size("memory", self.memory)
        one_of("schedule", self.schedule, SCHEDULES)

    @property
    def method(self) -> Any:
        return STALE.get(self.schedule)

    def learner(
        self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends
    ) -> RankLearner:
        from lanista.parallel.planned.planning import Subject, step_of
        from lanista.parallel.planned.surveying import survey

        cluster, plan = survey(group, model, backends.device, self.memory, self.timeout), None
        if group.rank == 0:
            subject = Subject(step_of(model, task, choose), backends.device)
            options = {name: getattr(self, name) for name in ("microbatches", "schedule", "replicate")}
            plan = subject.plan(cluster, time_limit=1.0 + group.size / 4, by_rule=backends.deterministic, **options)
        mode = Planned(plan=group.broadcast_object(plan), timeout=self.timeout)
        return mode.learner(group, model, task, choose, seed, backends)
