"""The default method: exact if the graph is small, and otherwise annealing from every cheap method's result."""

import math
import time

import numpy as np

from lanista.placement import baselines, exact
from lanista.placement.grouping import islands
from lanista.placement.multilevel import improve_loads
from lanista.placement.problem import UNFIT
from lanista.placement.search import Search
from lanista.placement.timed import Timed

_ROUNDS, _PATIENCE = 30, 40
_TIDYING = 1e-3
_MOST_FOR_PROGRAM = 300
"""Nodes times devices. Beyond that, an integer program proves nothing in a second or two."""


def default(search: Search) -> None:
    _search(search)
    if search.problem.objective == "step" and search.least < UNFIT:
        search.best = tidied(search, search.best)
        search.least = search.problem.score(search.best)


def tidied(search: Search, where: np.ndarray, among: int = 1) -> np.ndarray:
    """With the lightest islands joined to their neighbours, for as long as that costs next to nothing.

    A search sends small nodes anywhere to gain a microsecond, and a real run pays more than that for each stage. The
    time for this is shared `among` that many placements.
    """
    problem, deadline = search.problem, time.monotonic() + min(0.3, search.seconds / 4) / among
    graph, limit = problem.graph, problem.score(where) * (1 + _TIDYING)
    (left, right, _), before = graph.bonds, None
    while before is not where:
        before, labels = where, islands(graph, where)
        for island in np.argsort(np.bincount(labels, graph.work)):
            if time.monotonic() > deadline:
                return where
            is_in, cut = labels == island, np.count_nonzero(where[left] != where[right])
            trials = [
                np.where(is_in, device, where) for device in {*where[left[is_in[right]]], *where[right[is_in[left]]]}
            ]
            fewer = [one for one in trials if np.count_nonzero(one[left] != one[right]) < cut]
            if fewer and problem.score(best := min(fewer, key=problem.score)) <= limit:
                where = best
    return where


def _search(search: Search) -> None:
    problem, graph = search.problem, search.problem.graph
    baselines.single(search)
    if exact.enumerated(search, 10_000):
        return
    baselines.cut_in_runs(search, np.arange(len(graph)))
    baselines.list_scheduling(search)
    rngs = search.rng.spawn(search.workers)
    if isinstance(problem, Timed):
        search.together(lambda worker: _improve_schedule(search, problem, rngs[worker]))
        return
    reserve = search.seconds_left / 4 if len(graph) * graph.devices <= _MOST_FOR_PROGRAM else 0.0
    search.together(lambda worker: improve_loads(search, rngs[worker], reserve))
    if reserve and not search.is_over:
        exact.integer_program(search, min(search.seconds_left, 2 * reserve) * 0.7)


def _improve_schedule(search: Search, problem: Timed, rng: np.random.Generator) -> None:
    """Rounds of annealing: hot and from many starts at first, and in the end cold and from the best."""
    graph, stalled, pace = problem.graph, 0, 2e-7 * len(problem.unit)
    while search.progress < 0.12 and stalled < 8:
        least = search.least
        baselines.cut_in_runs(search, problem.flow.order(rng))
        stalled = 0 if search.least < least else stalled + 1
    moves, stalled = problem.moves(rng), 0
    while not search.is_over and stalled < _PATIENCE:
        least, left, began = search.least, 1 - search.progress, time.monotonic()
        start = search.finalists[int(rng.random() ** 2 * left**2 * min(12, len(search.finalists)))][1]
        seconds = min(search.seconds / _ROUNDS, search.seconds_left)
        steps = int(np.clip(seconds / pace, 10, 100 * len(graph) * graph.devices))
        hot = math.exp(rng.uniform(math.log(5e-4), math.log(2e-2))) * (0.1 + left)
        fine = math.exp(rng.uniform(0, 3)) if least < UNFIT else 100.0
        rows = np.array([start] * 3)
        problem.anneal(moves, rows, steps, (hot, hot / 100), fine, int(rng.integers(2**62)))
        search.submit(rows[1])
        pace = (time.monotonic() - began) / steps
        stalled = 0 if search.least < least else stalled + 1
