"""Minimising the largest load by multilevel annealing, with restarts and recombination, as hypergraph partitioners do.

Where transfers are dear, no single node is worth moving, so whole clusters move first. A clustering that respects
two placements can express both and any mix of them. Temperatures and sizes are drawn anew for each cycle, from
ranges that are relative to the load, so that some cycles suit any graph.
"""

import math

import numpy as np

from lanista.placement import kernels
from lanista.placement.graph import Graph, runs, sums
from lanista.placement.grouping import coarse, levels
from lanista.placement.problem import UNFIT
from lanista.placement.search import Search

_PATIENCE = 250
_MOST_STEPS = 1_000_000


def warm_up(graph: Graph) -> None:
    """Compiles the kernel, or loads it."""
    _annealed(graph, graph.allowed.argmax(1), 0, (1.0, 1.0), 1.0, 0.0, np.random.default_rng(0))


def improve_loads(search: Search, rng: np.random.Generator, reserve: float) -> None:
    """Until `reserve` seconds are left, or nothing has improved for long."""
    graph, stalled = search.problem.graph, 0

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def parent() -> np.ndarray:
        return search.finalists[int(rng.random() ** 2 * min(len(search.finalists), 3 + 20 * (1 - search.progress)))][1]

    while not search.is_over and search.seconds_left > reserve and stalled < _PATIENCE:
        least, where, is_fresh = search.least, parent(), rng.random() < 1 - 2 * search.progress
        sides = None if is_fresh else where * graph.devices + (parent() if rng.random() < 0.6 else 0)
        load = (least if least < UNFIT else graph.loads(where).max()) or 1.0
        stack = levels(graph, load * between(0.08, 0.7), rng, 3 * graph.devices, sides)
        hot, target, thrift = (
            between(0.01, 0.2) if is_fresh else between(1e-3, 0.1),
            1 - between(1e-3, 0.03),
            between(0.03, 0.5),
        )
        sweeps = between(15, 100)
        for depth, (level, labels) in reversed(list(enumerate(stack))):
            steps = int(min(_MOST_STEPS, sweeps * level.devices * (len(level) + 60)))
            # The last cycles of a level are cold enough to tell apart the loads that its smallest nodes make.
            cold = hot / 10 if depth else min(hot / 10, 2e-5)
            last, best = _annealed(level, coarse(where, labels), steps, (hot, cold), load * target, thrift, rng)
            where, hot = last[labels], hot * 0.6
        _, polished = _annealed(
            graph,
            best,
            steps // 2,
            (between(1e-4, 3e-3), 1e-6),
            graph.loads(best).max() * 0.997 or 1.0,
            thrift / 5,
            rng,
        )
        search.submit(min(best, polished, key=search.problem.score))
        stalled = 0 if search.least < least else stalled + 1


def _annealed(
    graph: Graph,
    where: np.ndarray,
    steps: int,
    heat: tuple[float, float],
    target: float,
    thrift: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Where it ends, and the best on the way."""
    starts, order = runs(graph.pin, len(graph))
    count, rows = np.zeros((len(graph.price), graph.devices), np.int64), np.array([where, where])
    np.add.at(count, (graph.net, where[graph.pin]), 1)
    nets = kernels.Nets(
        *(starts, graph.net[order], count.sum(1), graph.price, *graph.neighbours[:2], graph.time, graph.allowed),
        *(graph.size, graph.capacity, graph.is_accelerator.astype(float), count),
        load=graph.loads(where),
        held=sums(where, graph.size, graph.devices),
    )
    kernels.balance(nets, rows, steps, *heat, float(target), thrift, rng.integers(2**62, size=1))
    return rows
