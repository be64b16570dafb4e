"""Schedules with a flush, which give the gradients of the plain loop.

Each is an order of operations for every device. Times follow by starting each operation as soon as it can start.
On three devices, with F for forward and B for backward:

    GPipe   F0 F1 F2 F3 .. .. .. .. B0 B1 B2 B3      1F1B   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
            .. F0 F1 F2 F3 .. .. B0 B1 B2 B3 ..             .. F0 F1 .. B0 F2 B1 F3 B2 .. B3 ..
            .. .. F0 F1 F2 F3 B0 B1 B2 B3 .. ..             .. .. F0 B0 F1 B1 F2 B2 F3 B3 .. ..
"""

import collections
import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from lanista.planning.chain import BACKWARD, FORWARD
from lanista.planning.costs import INSTANT, Costs
from lanista.planning.layout import Layout
from lanista.planning.plan import Operation, Plan, Stage
from lanista.planning.problem import Problem
from lanista.planning.simulator import PER_STEP

Key = tuple[str, int, int]
"""An operation's kind, stage and batch."""


def in_order(problem: Problem, stages: Sequence[Stage], schedule: str) -> Plan | None:
    """The plan of "gpipe", "1f1b", "zero-bubble" or "interleaved", or None if the stages do not suit it."""
    runs = [list(run) for _, run in itertools.groupby(range(len(stages)), lambda index: stages[index].devices)]
    groups, costs = len({stage.devices for stage in stages}), problem.costs(stages)
    if (len(runs) > groups) != (schedule == "interleaved"):
        return None
    if schedule == "interleaved":
        orders = list(_interleaved(runs, groups, problem.flush))
    else:
        orders = list(_one_run_each(costs, runs, problem.flush, schedule))
    return _timed(problem, costs, schedule, [pair for order in orders for pair in itertools.pairwise(order)])


def _passes(stages: Sequence[Stage], run: list[int], kind: str, batch: int) -> Iterator[Key]:
    """Of neighbouring stages on one device. Transfers to and from the host take their turn with the passes."""
    for index in run if kind == "forward" else run[::-1]:
        if stages[index].offload and kind == "backward":
            yield "prefetch", index, batch
        yield kind, index, batch
        if stages[index].offload and kind == "forward":
            yield "offload", index, batch


def _one_run_each(costs: Costs, runs: list[list[int]], count: int, schedule: str) -> Iterator[list[Key]]:
    """Zero-bubble is ZB-H1 (Qi et al., 2024): a device puts off as many weight passes as it has devices before it."""
    stages = costs.stages
    widths = [len(stages[run[0]].devices) for run in runs]
    for number, (run, width) in enumerate(zip(runs, widths, strict=True)):
        ahead = count if schedule == "gpipe" else math.ceil(sum(widths[number:]) / width)
        behind = sum(widths[:number]) // width
        split = [
            index
            for index in run
            if schedule == "zero-bubble" and "weight" in costs.of[index].work
            if not (stages[index].recompute or stages[index].offload)
        ]
        for lane in range(width):
            batches, order = range(lane, count, width), list[Key]()
            for step in range(-ahead, len(batches) + behind):
                if 0 <= step < len(batches):
                    order += _passes(stages, run, "backward", batches[step])
                if 0 <= step - behind < len(batches):
                    order += (("weight", index, batches[step - behind]) for index in split)
                if step + ahead < len(batches):
                    order += _passes(stages, run, "forward", batches[step + ahead])
            yield order


def _interleaved(runs: list[list[int]], devices: int, count: int) -> Iterator[list[Key]]:
    """Megatron's order (Narayanan et al., 2021): rounds of micro-batches go through a device's chunks in turn."""
    chunks = len(runs) // devices
    rounds = [part.tolist() for part in np.array_split(np.arange(count), max(1, count // devices))]
    for device in range(devices):
        mine = runs[device::devices]
        forwards, backwards = (
            [(kind, run[0], batch) for batches in rounds for run in turn for batch in batches]
            for kind, turn in (("forward", mine), ("backward", mine[::-1]))
        )
        ahead = 2 * (devices - device - 1) + (chunks - 1) * len(rounds[0])
        steady = itertools.chain.from_iterable(itertools.zip_longest(forwards[ahead:], backwards))
        yield [*forwards[:ahead], *filter(None, steady)]


def interleaved_stages(problem: Problem, chunks: int, mode: int) -> tuple[Stage, ...] | None:
    """Stages of about equal work, dealt to the devices in turn."""
    chain, devices = problem.chains[0], len(problem.cluster.devices)
    sums, cuts, count = chain.tables.sums, chain.tables.cuts, chunks * devices
    if len(chain) < count or devices < 2:
        return None
    work, firsts = sums[:, FORWARD] + sums[:, BACKWARD], [0]
    for number in range(1, count):
        allowed = slice(firsts[-1] + 1, len(chain) - count + number + 1)
        off = abs(work[allowed] - work[-1] * number / count) + cuts[allowed] * problem.links[..., 0].max()
        firsts.append(allowed.start + int(off.argmin()))
    return Layout.of(problem, chain, [(first, (n % devices,), mode) for n, first in enumerate(firsts)], 0.0).stages


def unrolled(layout: Layout) -> Plan | None:
    """A periodic schedule's order, from an empty pipeline until it is empty again. It needs no more memory."""
    problem, per_period = layout.problem, len(layout.shifts)
    costs, period = problem.costs(layout.stages), layout.period * per_period
    events: dict[int, list[tuple[float, bool, Key]]] = collections.defaultdict(list)
    for kind, stage, first, start, duration in layout.operations():
        devices = costs.stages[stage].devices
        for batch in range(first, problem.flush, per_period) if kind not in ("send", "return") else ():
            moment, key = start + batch // per_period * period, (kind, stage, batch)
            events[devices[batch % len(devices)]] += (moment, False, key), (moment + duration - INSTANT / 10, True, key)
    waits: list[tuple[Key, Key]] = []
    for found in events.values():
        # Whatever takes memory waits for all that gave some back before it: the last pass, and the last offload.
        ended: dict[bool, Key] = {}
        for _, is_end, key in sorted(found):
            is_offload = key[0] == "offload"
            if not is_end and not is_offload:
                waits += ((earlier, key) for earlier in ended.values())
            elif is_end and key[0] != "prefetch":
                waits += [(ended[True], key)] if is_offload and True in ended else []
                ended[is_offload] = key
    return _timed(problem, costs, "unrolled", waits)


def _timed(problem: Problem, costs: Costs, schedule: str, waits: list[tuple[Key, Key]]) -> Plan | None:
    """Each resource serves what is ready first. `waits` has pairs whose second waits for the first to end."""
    route, batches = costs.route(), range(problem.flush)
    split = {key[1] for pair in waits for key in pair if key[0] == "weight"}
    steps = list(itertools.pairwise(route))
    for index, cost in enumerate(costs.of):
        if "offload" in cost.work:
            steps += itertools.pairwise((kind, index) for kind in ("forward", "offload", "prefetch", "backward"))
    readers, missing = collections.defaultdict(list), collections.Counter[Key]()
    for earlier, later in itertools.chain(waits, (((*a, n), (*b, n)) for a, b in steps for n in batches)):
        readers[earlier].append(later)
        missing[later] += 1
    ready = [(0.0, key) for key in (("forward", 0, batch) for batch in batches) if not missing[key]]
    free, earliest = collections.defaultdict[Hashable, float](float), collections.defaultdict[Key, float](float)
    operations = []
    while ready:
        moment, key = heapq.heappop(ready)
        kind, stage, batch = key
        duration, resource, width = costs.of[stage].work[kind]
        duration -= costs.of[stage].work["weight"].duration if kind == "backward" and stage in split else 0.0
        start = max(moment, free[resource, batch % width])
        free[resource, batch % width] = start + duration
        operations.append(Operation(kind, stage, batch, start, duration))
        for later in readers[key]:
            earliest[later], missing[later] = max(earliest[later], start + duration), missing[later] - 1
            if not missing[later]:
                heapq.heappush(ready, (earliest[later], later))
    if any(missing.values()):
        return None
    for kind, stage in itertools.product(PER_STEP, range(len(costs.of))):
        if kind in costs.of[stage].work:
            duration, resource, width = costs.of[stage].work[kind]
            start = max(free[resource, lane] for lane in range(width))
            free[resource, 0] = start + duration
            operations.append(Operation(kind, stage, 0, start, duration))
    operations.sort(key=lambda operation: operation.start)
    return Plan(
        problem.cluster, tuple(costs.stages), tuple(operations), max(free.values()), problem.flush, schedule, "flush"
    )
