"""The dynamic program of Beaumont, Eyraud-Dubois and Shilova: one device takes any set of stages, each other one stage.

It keeps allocation apart from scheduling, and so only estimates memory: a stage holds as many batches as 1F1B* would
give it. What it finds is then scheduled for real, which may take a longer period.
"""

import math
from typing import NamedTuple

from lanista.planning.chain import BACKWARD, FORWARD, RESIDENT, SAVED, Chain
from lanista.planning.kernels import KEEP, RECOMPUTE, outer_span
from lanista.planning.layout import Layout, by_score
from lanista.planning.problem import Problem

_PLACES, _LEVELS, _PROBES = 30, 12, 12


class _Suffix(NamedTuple):
    """A way to run the chain from some place on. `load` and `memory` are the special device's."""

    span: float
    load: float
    memory: float
    stages: tuple[tuple[int, tuple[int, ...], int], ...]


def special_split(problem: Problem, chain: Chain, upper: float) -> Layout | None:
    """Device 0 is the special one. The period is found by bisection below `upper`."""
    total, found = chain.tables.sums[-1], []
    low, high = (total[FORWARD] + total[BACKWARD]) / sum(device.speed for device in problem.cluster.devices), upper
    for number in range(_PROBES):
        period = math.sqrt(low * high) if number else high * (1 + 1e-6)
        suffixes = _probe(problem, chain, period)
        low, high = (low, period) if suffixes else (period, high)
        found += [Layout.of(problem, chain, suffix.stages, period).tightened() for suffix in suffixes[:8]]
        if low >= high or (found and problem.seconds_left < 0):
            break
    return min(found, key=by_score, default=None)


def _probe(problem: Problem, chain: Chain, period: float) -> list[_Suffix]:
    places, devices = chain.places(_PLACES).tolist(), problem.cluster.devices
    sums, cuts, links = chain.tables.sums[places], chain.tables.cuts[places].tolist(), problem.links.tolist()
    # For each place and number of ordinary devices, the shortest span at each level of the special one's use.
    table: list[dict[tuple[int, int, int, bool], _Suffix]] = [{} for _ in places]
    table[-1][0, 0, 0, False] = _Suffix(0.0, 0.0, 0.0, ())
    for j in range(len(places) - 1, 0, -1):
        runs = [(i, *(sums[j] - sums[i])[[FORWARD, BACKWARD, SAVED, RESIDENT]].tolist()) for i in range(j - 1, -1, -1)]
        for (used, *_), after in table[j].items():
            for number in {0, len(devices) - 1 - used}:
                device, following, inner = (
                    devices[number],
                    after.stages[0][1][0] if after.stages else number,
                    after.span,
                )
                buffers = 2 * cuts[j] * (following != number)
                if following != number:
                    both_ways = 2 * (links[number][following][0] * cuts[j] + links[number][following][1])
                    if both_ways > period:
                        continue
                    inner = outer_span(inner, both_ways, period)
                load, memory = after.load, after.memory + buffers * (not number or not following)
                if memory > devices[0].memory:
                    continue
                for i, forward, backward, saved, resident in runs:
                    if (forward + backward) / device.speed + load * (not number) > period:
                        break
                    for mode in (KEEP, RECOMPUTE)[: 1 + problem.recompute]:
                        time = (forward * (1 + mode) + backward) / device.speed
                        span = outer_span(inner, time, period)
                        count = math.ceil(span / period - 1e-9)
                        need = resident + count * cuts[i] + (saved if mode else count * saved)
                        own = (time, need + buffers + 2 * cuts[i]) if number else (load + time, memory + need)
                        if own[0] <= period and own[1] <= device.memory:
                            use = (load, memory) if number else own
                            levels = int(use[0] / period * _LEVELS), int(use[1] / devices[0].memory * _LEVELS / 3)
                            key = used + bool(number), *levels, not number
                            if key not in table[i] or (span, *use) < table[i][key][:3]:
                                table[i][key] = _Suffix(span, *use, ((places[i], (number,), mode), *after.stages))
    return sorted(table[0].values())
