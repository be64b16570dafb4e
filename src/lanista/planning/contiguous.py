"""Allocations that give each device, or each group of replicas, one run of the chain."""

import dataclasses
import itertools
import math

import numpy as np

from lanista.planning import kernels
from lanista.planning.chain import BACKWARD, FORWARD, RESIDENT, SAVED, TRAINED, UPDATE, Chain
from lanista.planning.costs import INSTANT, Group
from lanista.planning.kernels import KEEP, MEMORY, RECOMPUTE, REDUCE_PACE, SPEED
from lanista.planning.layout import Layout
from lanista.planning.problem import Problem

_Stages = list[tuple[int, tuple[int, ...], int]]


def best_split(
    problem: Problem, chain: Chain, schedule: str = "1f1b*", effort: float = 4e6, limited: bool = True
) -> Layout | None:
    """The least period of one stage to a group, with the memory of `schedule`, by bisection over a dynamic program.

    A probe takes O(places^2 x the sum of the widths), and `effort` bounds that. With every place and no replicas it
    is optimal for the chain. Not `limited` by memory, it solves PipeDream's problem (Narayanan et al., SOSP 2019).
    """
    cluster, devices = problem.cluster, len(problem.cluster.devices)
    widths = np.array(_widths(problem))
    places = chain.places(max(int(math.sqrt(effort / widths.sum())), 2 * devices // widths[-1]))
    groups = np.zeros((devices, len(widths), len(Group._fields) + 1))
    for number, width in enumerate(widths):
        for device in range(devices - width + 1):
            held = {"gpipe": problem.flush, "1f1b": devices - device, "zero-bubble": devices}.get(schedule, 0)
            groups[device, number] = *Group.of(cluster, range(device, device + width)), math.ceil(held / width)
    groups[:, :, MEMORY] = groups[:, :, MEMORY] if limited else np.inf
    choices = np.zeros((len(places), devices + 1, 3), np.int64)

    def probe(period: float) -> _Stages:
        spans = np.full((len(places), devices + 1), np.inf)
        spans[-1] = 0.0
        rules = problem.flush, problem.recompute, problem.updates == "stash"
        kernels.split(chain.tables, places, widths, groups, problem.links, period, *rules, spans, choices)
        place, device, stages = 0, int(spans[0].argmin()), []
        while place < len(places) - 1 and spans[0].min() < np.inf:
            end, number, mode = choices[place, device].tolist()
            stages.append((int(places[place]), tuple(range(device, device + widths[number])), mode))
            place, device = end, device + int(widths[number])
        return stages

    total, speeds = chain.tables.sums[-1], groups[:, 0, SPEED]
    crossing = 2 * devices * (chain.tables.cuts.max() * problem.links[..., 0].max() + problem.links[..., 1].max())
    closing = total[TRAINED] * groups[..., REDUCE_PACE].max()
    serial = (2 * total[FORWARD] + total[BACKWARD] + total[UPDATE]) / speeds.min() + crossing + closing
    # From below, because probes at long periods cost the most.
    low = (total[FORWARD] + total[BACKWARD]) / speeds.sum()
    high = 1.1 * low
    while not (best := probe(high)):
        if high > serial + 2 * devices * INSTANT:
            return None
        low, high = high, 2 * high
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        found = probe(middle)
        low, high, best = (low, middle, found) if found else (middle, high, best)
    return Layout.of(problem, chain, best, high).tightened()


def _widths(problem: Problem) -> list[int]:
    devices = len(problem.cluster.devices)
    most = min(devices, problem.flush or devices) if problem.replicate else 1
    return [width for width in range(1, most + 1) if most <= 16 or width == most or width.bit_count() == 1]


def pipedream_split(problem: Problem) -> tuple[Layout, float]:
    """PipeDream's allocation, which ignores memory, and the time per batch that its model predicts."""
    plain = dataclasses.replace(problem, recompute=False)
    # PipeDream cuts the graph itself. Further orders, at random, stand in for that.
    chains = itertools.chain(problem.chains, problem.shuffled_chains())
    found = (best_split(plain, chain, effort=3e7, limited=False) for chain in problem.in_time(chains))
    loads = [(layout.at(0.0).period, layout) for layout in found if layout]
    predicted, layout = min(loads, key=lambda pair: pair[0])
    return dataclasses.replace(layout, problem=problem), predicted


def bytes_of_runs(chain: Chain, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[first, end] is what a batch saves in the run between two places, and what its device always holds."""
    sums, cuts, scratch, uses, tied = chain.tables
    saved, fixed = (sums[places, column] - sums[places, column][:, None] for column in (SAVED, RESIDENT))
    fixed += 2 * (cuts[places] + cuts[places, None])
    fixed += np.tensordot(tied, uses[:, None, places] > uses[:, places, None], 1)
    stretches = np.maximum.reduceat(scratch[0], places[:-1])
    fixed[:, 1:] += np.maximum.accumulate(np.triu(np.tile(stretches, (len(places), 1))), 1)
    return saved, fixed


def leanest(problem: Problem, chain: Chain, mode: int, most: int = 250) -> Layout:
    """The contiguous allocation whose fullest device is least full, with one batch in flight and segments in `mode`.

    It is where the search starts when memory is tight. O(places^3), and optimal for the chain if it takes every place.
    """
    places = chain.places(most)
    cuts, count, (saved, fixed) = chain.tables.cuts[places], len(places), bytes_of_runs(chain, places)
    # peaks[i, j] is the least peak of the run from i to j, whose first segment then ends at ends[i, j].
    peaks, ends = np.full((count, count), np.inf), np.tile(np.arange(count), (count, 1))
    np.fill_diagonal(peaks, 0.0)
    for i in range(count - 2, -1, -1):
        own, later = cuts[i] + saved[i, i + 1 :], peaks[i + 1 :, i + 1 :] + cuts[i] * (mode == RECOMPUTE)
        options = np.maximum(own[:, None], later)
        peaks[i, i + 1 :] = own if mode == KEEP else options.min(0)
        if mode != KEEP:
            ends[i, i + 1 :] = count - 1 - options[::-1].argmin(0)
    needs = np.where(np.eye(count, dtype=bool), 0.0, peaks + fixed)
    fullest, starts = np.where(np.arange(count) == 0, 0.0, np.inf), []
    for device in problem.cluster.devices:
        options = np.maximum(fullest[:, None], needs / device.memory)
        starts.append(count - 1 - options[::-1].argmin(0))
        fullest = options.min(0)
    stages, end = [], count - 1
    for number in range(len(starts) - 1, -1, -1):
        first = place = starts[number][end]
        while place < end:
            stages.append((int(places[place]), (number,), KEEP if ends[place, end] == end else mode))
            place = ends[place, end]
        end = first
    return Layout.of(problem, chain, sorted(stages), 0.0).tightened()
