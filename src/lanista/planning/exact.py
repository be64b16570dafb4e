"""Optimal k-periodic plans for small chains: branch and bound over allocations, each scheduled by an ILP on HiGHS.

Time is counted in periods, which makes the program linear. With u = 1 / period, operation a starts at x[a] and lasts
d[a] u. For two operations on one resource, the integer K[a, b] = floor(x[b] - x[a]) must satisfy

    d[a] u  <=  x[b] - x[a] - K[a, b]  <=  1 - d[b] u

and when operation c starts, a stage on its device holds K[forward, c] - K[backward, c] batches. u is maximised.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from lanista.planning.chain import BACKWARD, FORWARD, RESIDENT, SAVED, Chain
from lanista.planning.costs import Costs
from lanista.planning.plan import Operation, Plan, Stage
from lanista.planning.problem import Problem
from lanista.planning.simulator import PER_STEP, simulate

MOST_NODES = 24
_BETTER = 1 - 1e-5
_Terms = dict[Any, float]


def best_schedule(problem: Problem, stages: Sequence[Stage], batches: int = 1, below: float = math.inf) -> Plan | None:
    """The best schedule of these stages with so many `batches` in a period, if it takes less than `below` per batch."""
    costs = problem.costs(stages)
    route = costs.route()
    work = {step: costs.of[step[1]].work[step[0]] for step in route}
    closing = [[(kind, cost.work[kind].duration) for kind in PER_STEP if kind in cost.work] for cost in costs.of]
    times = {
        step: work[step].duration + sum(t for _, t in closing[step[1]]) * (step[0] == "backward") for step in route
    }
    unit, program = sum(times.values()), _Program()
    durations = {(*step, batch): times[step] / unit for batch in range(batches) for step in route}
    # No operation need wait a whole period, so none starts later than this.
    horizon = 2.0 * len(route) + 1
    program.variable("u", 1 / (batches * min(below * _BETTER / unit, 1.0)) * (1 - 1e-9), len(route) / batches)
    for key in durations:
        program.variable(key, 0.0, key[2] and 1.0 if key[:2] == route[0] else horizon)
    for batch, (a, b) in itertools.product(range(batches), itertools.pairwise(route)):
        program.require({(*b, batch): 1, (*a, batch): -1, "u": -durations[*a, batch]}, 0.0, 1.0)
    sharing: dict[Any, list[Any]] = collections.defaultdict(list)
    for key in durations:
        sharing[work[key[:2]].resource] += [key] * bool(durations[key])
    for keys in sharing.values():
        _keep_apart(program, {key: durations[key] for key in keys}, horizon)
    for devices in costs.fixed:
        for now in sharing[devices]:
            _keep_within_memory(program, costs, devices, batches, now)
    if (values := program.maximize("u", problem.seconds_left)) is None:
        return None
    period, operations = unit / values["u"], []
    for kind, stage, batch in durations:
        start = max(0.0, values[kind, stage, batch] * period)
        for part, time in [(kind, work[kind, stage].duration), *(closing[stage] if kind == "backward" else ())]:
            operations.append(Operation(part, stage, batch, start, time))
            start += time
    operations.sort(key=lambda operation: operation.start)
    plan = Plan(
        problem.cluster, tuple(stages), tuple(operations), period, batches, f"{batches}-periodic", problem.updates
    )
    return None if plan.time_per_batch >= below * _BETTER or simulate(problem.profile, plan).faults else plan


def _keep_apart(program: "_Program", durations: dict[Any, float], horizon: float) -> None:
    """No two of these operations, which share a resource, overlap. It adds K for each pair."""
    program.require({"u": sum(durations.values())}, 0.0, 1.0)
    for a, b in itertools.combinations(durations, 2):
        program.variable((a, b), -horizon - 1, horizon, is_whole=True)
        program.require({b: 1, a: -1, (a, b): -1, "u": -durations[a]}, 0.0, math.inf)
        program.require({b: 1, a: -1, (a, b): -1, "u": durations[b]}, -math.inf, 1.0)


def _keep_within_memory(program: "_Program", costs: Costs, devices: tuple[int, ...], batches: int, now: Any) -> None:
    """What the device holds fits when its operation `now` starts."""
    memory = costs.cluster.devices[devices[0]].memory
    mine = [index for index, stage in enumerate(costs.stages) if stage.devices == devices]
    terms, constant = collections.defaultdict[Any, float](float), costs.fixed[devices]
    for index, batch in itertools.product(mine, range(batches)):
        for first, last, size in costs.holdings(index):
            # Count those that have begun, less those that have ended. K[b, a] is -1 - K[a, b].
            for key, sign in (((first, index, batch), size), ((last, index, batch), -size)):
                if key == now:
                    constant -= min(sign, 0.0)
                elif (key, now) in program.columns:
                    terms[key, now] += sign / memory
                else:
                    terms[now, key] -= sign / memory
                    constant -= sign
    program.require(terms, -math.inf, 1 - constant / memory + 1e-10)


class _Program:
    def __init__(self) -> None:
        self.columns: dict[Any, int] = {}
        self._variables: list[tuple[float, float, bool]] = []
        self._rows: list[tuple[_Terms, float, float]] = []

    def variable(self, name: Any, low: float, high: float, is_whole: bool = False) -> None:
        self.columns[name] = len(self.columns)
        self._variables.append((low, high, is_whole))

    def require(self, terms: _Terms, low: float, high: float) -> None:
        self._rows.append((terms, low, high))

    def maximize(self, name: Any, seconds: float) -> dict[Any, float] | None:
        matrix, objective = dok_array((len(self._rows), len(self.columns))), np.zeros(len(self.columns))
        for row, (terms, _, _) in enumerate(self._rows):
            for key, factor in terms.items():
                matrix[row, self.columns[key]] = factor
        objective[self.columns[name]] = -1.0
        rows = LinearConstraint(matrix, *np.array([row[1:] for row in self._rows]).T)
        low, high, whole = np.array(self._variables, float).T
        options = {"mip_rel_gap": 1e-7, "time_limit": min(max(seconds, 0.01), 1e9)}
        found = milp(objective, constraints=rows, bounds=Bounds(low, high), integrality=whole, options=options).x
        if found is not None:
            # The search is loose by 1e-6. With the integers fixed, a linear program gives an exact vertex.
            bounds = Bounds(*(np.where(whole, found.round(), ends) for ends in (low, high)))
            found = milp(objective, constraints=rows, bounds=bounds).x
        return None if found is None else dict(zip(self.columns, found.tolist(), strict=True))


def best_plan(problem: Problem, chain: Chain, batches: int = 1, known: Plan | None = None) -> tuple[Plan | None, bool]:
    """The best plan without replicas or offloading, if it beats `known`, and whether there was time to prove it so."""
    search = _Search(problem, chain, known)
    for stages in search.allocations(len(chain), (), 0.0, {}):
        if problem.seconds_left < 0:
            break
        search.best = best_schedule(problem, stages, batches, search.time) or search.best
    return search.best, problem.seconds_left > 0


@dataclasses.dataclass
class _Search:
    problem: Problem
    chain: Chain
    best: Plan | None

    @property
    def time(self) -> float:
        return self.best.time_per_batch if self.best else math.inf

    def allocations(self, end: int, stages: tuple[Stage, ...], span: float, uses: dict[Any, Any]) -> Iterator[Any]:
        """Those that end in `stages` and might beat the best. `span` is the least time that a batch spends in them.

        `uses` has each device's and link's load, fixed bytes and byte-milliseconds held: by Little's law, the last
        over the period is the memory that its batches hold on average.
        """
        if not end:
            yield stages
        devices, (sums, cuts, *_) = self.problem.cluster.devices, self.chain.tables
        unused = {device: number for number, device in enumerate(devices) if number not in uses}.values()
        numbers = [*unused, *(number for number in uses if isinstance(number, int))]
        for first, number, again in itertools.product(range(end), numbers, (False, True)[: 1 + self.problem.recompute]):
            if self.problem.seconds_left < 0:
                return
            forward, backward, saved, resident = (sums[end] - sums[first])[[FORWARD, BACKWARD, SAVED, RESIDENT]]
            load, more, inner = (forward * (1 + again) + backward) / devices[number].speed, dict(uses), span
            changes: list[tuple[Any, tuple[float, float, float]]] = []
            if stages and (other := stages[0].devices[0]) != number:
                both_ways = 2 * self.problem.cluster.among((number, other)).time(cuts[end])
                inner += both_ways
                changes += [(frozenset((number, other)), (both_ways, 0, 0))]
                changes += [(device, (0, 2 * cuts[end], 0)) for device in (number, other)]
            held = cuts[first] * (inner + load) + saved * (load if again else inner + load)
            for key, change in (*changes, (number, (load, resident, held))):
                more[key] = np.add(more.get(key, 0.0), change)
            if more[number][1] + cuts[first] + saved > devices[number].memory or not self._is_promising(more):
                continue
            stage = Stage(tuple(self.chain.order[first:end]), (number,), again)
            yield from self.allocations(first, (stage, *stages), inner + load, more)

    def _is_promising(self, uses: dict[Any, Any]) -> bool:
        devices, time = self.problem.cluster.devices, self.time * _BETTER
        return all(
            load < time and (not isinstance(key, int) or fixed + held / time <= devices[key].memory)
            for key, (load, fixed, held) in uses.items()
        )
