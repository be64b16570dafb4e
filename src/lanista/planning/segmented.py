"""Starting points for the search when memory is tight, where the annealer finds few: one more batch fits only after
many boundaries have moved together.

It is the dynamic program of `contiguous.best_split`, on fewer places and the worst link, with two more freedoms. A run
of the chain may be recomputed in segments, and may have only a share of a device, so that another run has the rest.
"""

import functools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lanista.planning.chain import BACKWARD, FORWARD, Chain
from lanista.planning.contiguous import bytes_of_runs
from lanista.planning.layout import Layout, by_score
from lanista.planning.problem import Problem

_MOST_DEVICES, _PLACES, _CAPS, _TRIES = 32, 128, 24, 10


class _Slot(NamedTuple):
    """Room for a run: a device, and shares of its memory and time."""

    device: int
    memory: float = 1.0
    time: float = 1.0


class Starts:
    """Each is annealed a little, since the program only estimates what shared devices and segments need."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._program = problem, functools.cache(functools.partial(_Program, problem))
        self._slots = [_Slot(device) for device in range(len(problem.cluster.devices))]

    def in_each_order(self) -> list[Layout]:
        """The best two, with one run on each device."""
        return self._solved(((chain, self._slots) for chain in self._problem.chains), math.inf)[:2]

    def at_random(self, dice: random.Random, score: float) -> Layout | None:
        """The best of a few with shared devices, if any comes near the `score`."""
        tries = ((dice.choice(self._problem.chains), self._shared(dice)) for _ in range(_TRIES))
        return next(iter(self._solved(tries, 1.1 * score)), None)

    def _shared(self, dice: random.Random) -> list[_Slot]:
        """Shares sum to more than 1, because the runs of a device need not be fullest at once."""
        slots = list(self._slots)
        for slot in dice.sample(slots, min(len(slots), dice.choice((1, 1, 1, 2, 2, 3)))):
            first, memory, time = slots.index(slot), dice.uniform(0.3, 1.0), dice.uniform(0.25, 1.0)
            slots[first] = _Slot(slot.device, memory, time)
            again = _Slot(slot.device, 1 - memory + 0.5 * dice.random() ** 2, 1.3 - time)
            slots.insert(dice.randint(min(first + 2, len(slots)), len(slots)), again)
        return slots

    def _solved(self, tries: Iterable[tuple[Chain, list[_Slot]]], below: float) -> list[Layout]:
        found = list[Layout]()
        for chain, slots in tries:
            if len(self._slots) > _MOST_DEVICES or self._problem.seconds_left < 0:
                break
            if layout := self._program(chain).best(slots, below):
                steps = min(30 * len(chain), 50_000 // len(layout.rows))
                found.append(layout.annealed(steps, len(found), 0.01, 0.002).tightened())
        return sorted(found, key=by_score)


class _Runs(NamedTuple):
    """Those that a slot can take, in order of their first places."""

    firsts: np.ndarray
    ends: np.ndarray
    modes: np.ndarray
    loads: np.ndarray
    counts: np.ndarray
    """Of the batches that it has room for."""
    time: float


class _Program:
    """O(places^3) to set up, and then O(slots x places^2) for each period that is tried."""

    def __init__(self, problem: Problem, chain: Chain) -> None:
        self._problem, self._chain, self._places = problem, chain, chain.places(_PLACES)
        sums, cuts = chain.tables.sums[self._places], chain.tables.cuts[self._places]
        forward, backward = (sums[:, column] - sums[:, column, None] for column in (FORWARD, BACKWARD))
        self._loads = np.stack([forward + backward, 2 * forward + backward], 2)
        self._links = 2 * (cuts * problem.links[..., 0].max() + problem.links[..., 1].max())
        saved, self._fixed = bytes_of_runs(chain, self._places)
        self._whole = np.maximum(cuts[:, None] + saved, 1e-9)
        if problem.recompute:
            caps = np.linspace(0, max(device.memory for device in problem.cluster.devices), _CAPS + 1)[1:]
            totals, self._peaks, self._starts = _segments(cuts, saved, caps)
            self._totals = totals.clip(1e-9, caps[-1])

    def best(self, slots: Sequence[_Slot], below: float) -> Layout | None:
        """The runs fill the first of the `slots`, in order. None if no period `below` that is reached."""
        devices = self._problem.cluster.devices
        kinds = [(devices[slot.device].memory * slot.memory, devices[slot.device].speed, slot.time) for slot in slots]
        known = {kind: self._runs(*kind) for kind in set(kinds)}
        offers, speeds = [known[kind] for kind in kinds], [device.speed for device in devices]
        low = self._loads[0, -1, 0] / sum(speeds)
        high = min(below, 1.01 * (self._loads[0, -1, 1] / min(speeds) + len(slots) * self._links.max()))
        if not (runs := self._probe(high, offers)):
            return None
        while high > 1.005 * low:
            middle = math.sqrt(low * high)
            found = self._probe(middle, offers)
            low, high, runs = (low, middle, found) if found else (middle, high, runs)
        stages = [
            (int(self._places[place]), (slot.device,), mode)
            for slot, kind, (first, end, mode) in zip(slots, kinds, runs, strict=False)
            for place in (sorted(self._segment_starts(first, end, kind[0])) if mode else [first])
        ]
        return Layout.of(self._problem, self._chain, stages, high)

    def _runs(self, memory: float, speed: float, time: float) -> _Runs:
        by_mode = [(memory - self._fixed) / self._whole]
        if self._problem.recompute:
            by_mode.append(self._batches_held(memory, np.s_[:, :]).max(0))
        counts = np.floor(np.triu(by_mode, 1)).transpose(1, 2, 0)
        counts[counts >= (self._problem.flush or math.inf)] = math.inf
        which = np.nonzero(counts > 0)
        return _Runs(which[0], which[1], which[2], self._loads[which] / speed, counts[which], time)

    def _batches_held(self, memory: float, runs: tuple[slice, slice] | tuple[int, int]) -> np.ndarray:
        """Of recomputed runs, for each cap."""
        return 1 + (memory - self._fixed[runs] - self._peaks[:, *runs]) / self._totals[:, *runs]

    def _segment_starts(self, first: int, end: int, memory: float) -> Iterator[int]:
        cap = self._batches_held(memory, (first, end)).argmax()
        while end > first:
            end = self._starts[cap, first, end]
            yield end

    def _probe(self, period: float, offers: Sequence[_Runs]) -> list[tuple[int, int, int]]:
        """The first place, end and mode of each run, if the period can be reached."""
        spans, options = np.full(len(self._places), np.inf), []
        for runs in offers[::-1]:
            inner = np.where(self._links <= period, _outer_spans(spans, self._links, period), np.inf)
            inner[-1] = 0.0
            able = np.flatnonzero(runs.loads <= period * runs.time)
            outer = _outer_spans(inner[runs.ends[able]], runs.loads[able], period)
            outer[outer > runs.counts[able] * period] = np.inf
            options.append((runs, able, outer))
            spans[:] = np.inf
            np.minimum.at(spans, runs.firsts[able], outer)
        found, place = [], 0
        while spans[0] < np.inf and place < len(spans) - 1:
            runs, able, outer = options.pop()
            best = able[np.where(runs.firsts[able] == place, outer, np.inf).argmin()]
            found.append((place, place := int(runs.ends[best]), int(runs.modes[best])))
        return found


def _outer_spans(inner: np.ndarray, loads: np.ndarray, period: float) -> np.ndarray:
    """`kernels.outer_span`, of arrays."""
    turn = (np.floor(inner / period) + 1) * period
    return np.where(inner + loads <= turn, inner, turn) + loads


def _segments(cuts: np.ndarray, saved: np.ndarray, caps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each [cap, first, end], the segments that keep the least of a batch, if one batch needs at most the cap.

    Returns the sum of their cuts, what one batch needs, and where the last starts.
    """
    totals = np.tile(np.where(np.eye(len(cuts)), 0.0, np.inf), (len(caps), 1, 1))
    peaks, starts = totals.copy(), np.zeros(totals.shape, np.int64)
    for end in range(1, len(cuts)):
        kept = totals[:, :end, :end] + cuts[:end]
        kept[kept > caps[:, None, None] - saved[:end, end]] = np.inf
        start = starts[:, :end, end] = kept.argmin(2)
        totals[:, :end, end], before = (
            np.take_along_axis(one, start[..., None], 2)[..., 0] for one in (kept, peaks[:, :end])
        )
        peaks[:, :end, end] = np.maximum(before, totals[:, :end, end] + saved[start, end])
    return totals, peaks, starts
