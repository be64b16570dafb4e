"""Checks a plan's table of operations against a profile, and finds each device's peak memory and idle time."""

import collections
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanista.errors import UsageError
from lanista.planning.cluster import Cluster
from lanista.planning.costs import INSTANT, Costs, versions_of
from lanista.planning.plan import Plan, Usage
from lanista.planning.profile import Profile

_SLACK = INSTANT / 2
PER_STEP = ("reduce", "update")
"""With a flush, every replica does these once a step."""


@dataclass(frozen=True)
class Simulation:
    period: float
    usage: tuple[Usage, ...]
    faults: tuple[str, ...]
    """Why the plan cannot run as it is written. Empty if it can."""


def simulate(profile: Profile, plan: Plan, cluster: Cluster | None = None) -> Simulation:
    """The plan's steady state. Durations come from the profile and the cluster, not from the plan."""
    if plan.schedule == "placed":
        raise UsageError("This simulates pipelines. To time a placement again, pass its assignment to placement.place.")
    costs = Costs(profile, cluster or plan.cluster, plan.stages, versions_of(plan.updates))
    return _Simulator(costs, plan).run()


class _Simulator:
    def __init__(self, costs: Costs, plan: Plan) -> None:
        self._costs, self._plan, self._is_flushed = costs, plan, plan.updates == "flush"
        self._faults: list[str] = []
        self._times: dict[tuple[str, int, int], tuple[float, float]] = {}
        self._split = {operation.stage for operation in plan.operations if operation.kind == "weight"}
        if plan.batches > 1 and not self._is_flushed and any(len(stage.devices) > 1 for stage in plan.stages):
            raise UsageError("Without a flush, a plan with replicas must have one batch in its period.")
        for kind, stage, batch, start, _ in plan.operations:
            work = costs.of[stage].work
            if kind not in work or (kind, stage, batch) in self._times:
                raise UsageError(f"Stage {stage} has no use for this {kind} of batch {batch}.")
            spared = work["weight"].duration if kind == "backward" and stage in self._split else 0.0
            self._times[kind, stage, batch] = start, start + work[kind].duration - spared

    def run(self) -> Simulation:
        try:
            self._check_order()
        except KeyError as error:
            raise UsageError("The plan has no {} of stage {} for batch {}.".format(*error.args[0])) from None
        busy, memory, usage = self._check_resources(), self._memory(), []
        lanes = {device: (group, lane) for group in self._costs.fixed for lane, device in enumerate(group)}
        for index, device in enumerate(self._costs.cluster.devices):
            group, lane = lanes.get(index, ((), 0))
            key = group, lane if self._is_flushed else 0
            usage.append(Usage(memory.get(key, 0.0), max(0.0, self._plan.period - busy.get(key, 0.0))))
            if usage[-1].memory > device.memory * (1 + 1e-9):
                self._faults.append(f"device {index} needs {usage[-1].memory:.0f} bytes of {device.memory:.0f}")
        return Simulation(self._plan.period, tuple(usage), tuple(dict.fromkeys(self._faults)))

    def _last(self, stage: int) -> str:
        return "weight" if stage in self._split else "backward"

    def _lane(self, batch: int, width: int) -> int:
        """Without a flush all replicas do the same, a period apart, so one stands for them all."""
        return batch % width if self._is_flushed else 0

    def _cycle(self, width: int) -> float:
        return self._plan.period * (1 if self._is_flushed else width)

    def _check_order(self) -> None:
        route = self._costs.route()
        pairs, closing = list(itertools.pairwise(route)), list[Any]()
        for index, cost in enumerate(self._costs.of):
            kinds = ["forward", "offload", "prefetch", "backward"] if "offload" in cost.work else ["backward"]
            kinds += ["weight"] if index in self._split else []
            pairs += itertools.pairwise((kind, index) for kind in kinds)
            closing += itertools.pairwise(
                (kind, index) for kind in kinds[-1:] + [k for k in PER_STEP if k in cost.work]
            )
        for batch in range(self._plan.batches):
            for earlier, later in pairs + closing:
                first, second = (
                    self._times[kind, stage, 0 if self._is_flushed and kind in PER_STEP else batch]
                    for kind, stage in (earlier, later)
                )
                if second[0] < first[1] - _SLACK:
                    self._faults.append("{} of stage {} starts before {} of stage {} ends".format(*later, *earlier))
        if self._is_flushed and max(end for _, end in self._times.values()) > self._plan.period + _SLACK:
            self._faults.append("an operation ends after the flush")

    def _check_resources(self) -> dict[Hashable, float]:
        """Returns how long each is busy in a period."""
        spans: dict[Any, list[tuple[float, float, str, int]]] = collections.defaultdict(list)
        cycles = {}
        for (kind, stage, batch), (start, end) in self._times.items():
            _, resource, width = self._costs.of[stage].work[kind]
            for lane in range(width) if self._is_flushed and kind in PER_STEP else [self._lane(batch, width)]:
                cycle = cycles[resource, lane] = self._cycle(width)
                if end - start > _SLACK:
                    spans[resource, lane].append((start % cycle, end - start, kind, stage))
        for key, found in spans.items():
            found.sort()
            following = [span[0] for span in found[1:]] + [found[0][0] + cycles[key]]
            for (start, length, kind, stage), later in zip(found, following, strict=True):
                if start + length > later + _SLACK:
                    self._faults.append(f"{kind} of stage {stage} overlaps the next operation on its device or link")
        return {key: sum(span[1] for span in found) * self._plan.period / cycles[key] for key, found in spans.items()}

    def _memory(self) -> dict[Hashable, float]:
        held: dict[Any, list[tuple[float, float, float]]] = collections.defaultdict(list)
        fixed = dict(self._costs.fixed)
        for index, stage in enumerate(self._plan.stages):
            width, batches = len(stage.devices), range(self._plan.batches)
            for (first, last, count), batch in itertools.product(
                self._costs.holdings(index, self._last(index)), batches
            ):
                span = self._times[first, index, batch][0], self._times[last, index, batch][1], count
                held[stage.devices, self._lane(batch, width)].append(span)
            if self._plan.updates == "stash":
                flights = [
                    (self._times["forward", index, b][0], self._times["backward", index, b][1], 1) for b in batches
                ]
                fixed[stage.devices] += max(0, _peak(flights, self._cycle(width)) - 2) * self._costs.of[index].trained
        return {
            (group, lane): count + _peak(held[group, lane], self._cycle(len(group)))
            for group, count in fixed.items()
            for lane in range(len(group))
        }


def _peak(spans: list[Any], cycle: float) -> float:
    """The most that is held at once, if each (start, end, size) repeats every cycle."""
    if not spans:
        return 0.0
    starts, ends, sizes = np.array(spans, float).T
    # A release that is due just as something is acquired comes first, whatever the rounding.
    moments, changes = np.concatenate([starts, ends - INSTANT / 10]), np.concatenate([sizes, -sizes])
    turns, phases = np.divmod(moments, cycle)
    return float(np.cumsum(changes[np.argsort(phases)]).max() - math.fsum(turns * changes))
