"""`Auto`: choosing among one device, data parallelism, a pipeline, a placement and hybrids."""

import contextlib
import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lanista.errors import seconds, whole_number
from lanista.fusion.backends import Backends
from lanista.graph.watching import stored_bytes
from lanista.parallel.data_parallel import DataParallel
from lanista.parallel.mode import Parallel, default_workers, on_workers
from lanista.parallel.planned.modes import Planned
from lanista.planning import Cluster, Plan
from lanista.planning.units import size
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.joining import TIMEOUT, is_one_of_several_ranks

if TYPE_CHECKING:
    from lanista.parallel.planned.planning import Subject

_SHORT_SECONDS = 30.0
"""Starting workers and trying each way would cost a shorter run more than it could save."""


@dataclass(frozen=True)
class Auto:
    """See docs/pipelines.md. `parallel="auto"` is `Auto()`."""

    workers: int | None = None
    memory: float | str | None = field(default=None, kw_only=True)
    timeout: float = field(default=TIMEOUT, kw_only=True)

    def __post_init__(self) -> None:
        if self.workers is not None:
            whole_number("workers", self.workers)
        if self.memory is not None:
            size("memory", self.memory)
        seconds("timeout", self.timeout)

    def choose(self, subject: "Subject", steps: float, backends: Backends) -> Parallel | None:
        """For a run of so many `steps`. None stands for one device. Every choice keeps the plain loop's maths."""
        from lanista.parallel.planned.surveying import room_for
        from lanista.parallel.planned.trials import time_alone

        needed, alone = subject.bytes_needed(1), math.inf
        room = room_for(subject.step.model, 1, backends.device, self.memory)
        if needed <= room and not is_one_of_several_ranks():
            if default_workers(self.workers, backends) == 1 or backends.deterministic:
                return None
            # A trial needs room for a copy.
            if needed + stored_bytes(list(subject.step.model.parameters())) > room:
                return None
            if steps * (alone := time_alone(subject.step, backends)) < 1e3 * _SHORT_SECONDS:
                return None
        work = functools.partial(self._race, subject, alone)
        return on_workers(work, self.workers, backends, timeout=self.timeout)

    def _race(self, subject: "Subject", alone: float, group: Group, backends: Backends) -> Parallel | None:
        from lanista.parallel.planned.surveying import survey
        from lanista.parallel.planned.trials import time_mode

        cluster = survey(group, subject.step.model, backends.device, self.memory, self.timeout)
        modes = group.broadcast_object(self._entrants(subject, cluster, backends) if group.rank == 0 else None)
        # Where memory is short, there is no room for a trial's copy, and the prediction decides.
        if (alone == math.inf and (len(modes) == 1 or isinstance(modes[0], Planned))) or backends.deterministic:
            return modes[0]
        times = [time_mode(mode, subject.step, group, backends) for mode in modes]
        return modes[times.index(min(times))] if min(times, default=math.inf) < alone else None

    def _entrants(self, subject: "Subject", cluster: Cluster, backends: Backends) -> list[Parallel]:
        """Those that fit, and are not predicted to be far behind. The first is the choice by rule."""
        from lanista.placement import place
        from lanista.planning import NoFit

        count = len(cluster.devices)
        fits = subject.bytes_needed(count) <= min(device.memory for device in cluster.devices)
        modes: list[Parallel] = [DataParallel(count, timeout=self.timeout)] * fits
        if modes and (backends.deterministic or subject.obstacle()):
            return modes
        plans, failure = list[Plan](), None
        for replicate in (True, False)[: 1 + fits]:
            try:
                plans.append(subject.plan(cluster, time_limit=1.0, replicate=replicate, by_rule=backends.deterministic))
            except NoFit as error:
                failure = error
        if not backends.deterministic and (not plans or plans[0].batches == 1):
            with contextlib.suppress(NoFit):
                plans.append(place(subject.profile(sharing=count), cluster, time_limit=1.0))
        if not (plans or modes):
            assert failure is not None
            raise failure
        plans = sorted({tuple(plan.stages): plan for plan in plans}.values(), key=lambda plan: plan.period)
        close = [plan for plan in plans if plan.period <= 1.3 * plans[0].period]
        return modes + [Planned(count, plan=plan, timeout=self.timeout) for plan in close]
