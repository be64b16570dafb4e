"""A time per batch that no plan can beat, whatever its order of nodes, allocation and schedule."""

import math
import time

import numpy as np

from lanista.planning import jit
from lanista.planning.costs import versions_of
from lanista.planning.ideals import Ideals, ideals_of
from lanista.planning.kernels import KEEP
from lanista.planning.problem import Problem

_MOST_IDEALS, _LABELS, _PRECISION, _SLACK = 1000, 16, 1.001, 1 + 1e-6
_CUT, _LINK, _WORK, _AFTER, _HELD, _SAVED, _RESIDENT = range(7)


def lower_bound(problem: Problem) -> float:
    """It takes about a tenth of the time that is left at most, and is looser if that is too little."""
    profile, devices = problem.profile, problem.cluster.devices
    fastest, work = max(device.speed for device in devices), profile.total("forward") + profile.total("backward")
    bounds = [work / sum(device.speed for device in devices)]
    if not problem.replicate:
        bounds.append(max(node.forward + node.backward for node in profile.nodes) / fastest)
    if problem.flush:
        # The last micro-batch passes through every stage, and only its weights' gradients can overlap.
        bounds.append((work - profile.total("weight_backward")) / fastest / problem.flush)
    if problem.modes == [KEEP]:
        bounds.append(_held_too_long(problem) / fastest)
    return max(bounds) if problem.replicate else _with_links(problem, max(bounds), fastest)


def _held_too_long(problem: Problem) -> float:
    """Little's law: what is saved stays for the forward and backward of all that depends on it, and must fit."""
    profile, after, held = problem.profile, dict.fromkeys(problem.profile.named, 0.0), 0.0
    for node in map(profile.named.__getitem__, reversed(problem.chains[0].order)):
        span = after[node.name] + node.forward + node.backward - node.weight_backward * bool(problem.flush)
        held += node.kept * span
        for name in node.inputs:
            after[name] = max(after[name], span)
    resident = sum(part.resident(versions_of(problem.updates)) for part in (*profile.nodes, *profile.ties))
    free = sum(device.memory for device in problem.cluster.devices) - resident
    return held / free if free > 0 else 0.0


def _with_links(problem: Problem, low: float, speed: float) -> float:
    """Raises `low` by bisection over `_may_reach`."""
    deadline = time.monotonic() + problem.seconds_left / 10
    if problem.seconds_left < 0 or (ideals := ideals_of(problem.profile, _MOST_IDEALS)) is None:
        return low
    table, memories = _table(problem, ideals, speed), [device.memory * _SLACK for device in problem.cluster.devices]
    serial, high, count = table[-1, _WORK] + table[:, _LINK].sum(), math.inf, len(table)
    room = np.empty((count, count)), np.empty((count, _LABELS)), np.empty((count, _LABELS))
    while low < serial and high > low * _PRECISION and time.monotonic() < deadline:
        middle = min(2 * low, math.sqrt(low * high))
        may = _may_reach(table, ideals.within, middle * _SLACK, max(memories), sum(memories), *room)
        low, high = (low, middle) if may else (middle, high)
    return low


def _table(problem: Problem, ideals: Ideals, speed: float) -> np.ndarray:
    """A row for each ideal, with the columns above, on the best device and link. `_AFTER` is of the other nodes."""
    versions, nodes = versions_of(problem.updates), problem.profile.nodes
    figures = [
        (node.forward + node.backward, node.weight_backward, node.kept, node.resident(versions)) for node in nodes
    ]
    work, put_off, saved, resident = np.einsum("in,nc->ci", ideals.members, np.array(figures, float))
    waited_for, cuts = (work - put_off * bool(problem.flush)) / speed, ideals.cuts
    links = [link for link in (problem.cluster.link, problem.cluster.network) if link]
    crossing = np.array([2 * min((link.time(cut) for link in links), default=0.0) for cut in cuts.tolist()])
    crossing[[0, -1]] = 0.0
    held, kept = cuts * (not problem.offloads), saved * (problem.modes == [KEEP])
    return np.column_stack([cuts, crossing, work / speed, waited_for[-1] - waited_for, held, kept, resident])


@jit.entry
def _may_reach(
    table: np.ndarray,
    within: np.ndarray,
    period: float,
    memory: float,
    total: float,
    areas: np.ndarray,
    delays: np.ndarray,
    needs: np.ndarray,
) -> bool:
    """False proves that no plan without replicas has this time per batch. O(ideals^3).

    A plan is a series of runs, each of one or more stages on one device, from an ideal i to an ideal j. Here no batch
    ever waits, and each run has a device of its own, but all runs together must fit in the `total` memory on average.

    A batch that is further on holds all the bytes of a run, so only some c can be. While a stage runs for whose batch
    there is no more room, only c - 1 can. So from the first such stage, k, a batch is back within c periods.

    Each ideal has a few labels for the rest of the plan: its time on links (`delays`) and average memory (`needs`).
    Two labels merge into the least of each. `areas[i, j]` is the least byte-milliseconds of a run, links apart.
    """
    last = len(table) - 1
    for i in range(last, -1, -1):
        for label in range(_LABELS):
            delays[i, label] = needs[i, label] = 0.0 if i == last and not label else np.inf
        for j in range(i + 1, last + 1):
            areas[i, j] = np.inf
            resident = table[j, _RESIDENT] - table[i, _RESIDENT]
            whole = table[i, _HELD] + table[j, _SAVED] - table[i, _SAVED] + 1e-30
            if not within[i, j] or table[j, _WORK] - table[i, _WORK] > period or resident + whole > memory:
                continue
            fixed = resident + 2 * (table[i, _CUT] + table[j, _CUT])
            area, longest = whole * table[i, _AFTER], np.floor((memory - fixed) / whole) * period - table[i, _AFTER]
            for k in range(i + 1, j):
                if within[i, k] and within[k, j]:
                    outer = table[i, _HELD] + table[k, _SAVED] - table[i, _SAVED]
                    area = min(area, outer * table[i, _AFTER] + areas[k, j])
                    count = np.floor((memory - fixed - outer) / (whole + table[k, _HELD]))
                    longest = max(longest, count * period - table[k, _AFTER])
            areas[i, j] = area
            if table[i, _LINK] > period or fixed + whole > memory:
                continue
            for label in range(_LABELS):
                need = needs[j, label] + fixed + (area + whole * delays[j, label]) / period
                if delays[j, label] <= longest and need + table[i, _RESIDENT] <= total:
                    delay = delays[j, label] + table[i, _LINK]
                    mine = int(min(_LABELS - 1.0, _LABELS * delay / table[last, _WORK]))
                    delays[i, mine], needs[i, mine] = min(delays[i, mine], delay), min(needs[i, mine], need)
    least = np.inf
    for label in range(_LABELS):
        least = min(least, needs[0, label])
    return least < np.inf
