"""The best cut of one order of the nodes into runs, by dynamic programming (after Tarnawski et al. 2020)."""

from collections.abc import Sequence

import numpy as np

from lanista.placement.graph import Graph

MOST_BLOCKS = 600
"""The program takes O(devices x blocks^2), so a longer order is first cut into blocks where that is cheap."""


def split(
    graph: Graph, order: np.ndarray, devices: Sequence[int], combine: np.ufunc, most: int = MOST_BLOCKS
) -> tuple[float, np.ndarray]:
    """Each of `devices` in turn takes a run, perhaps empty. Returns the least that `combine` makes of their loads.

    That is infinite if nothing fits.
    """
    block = np.argsort(order)
    if len(graph) > most:
        block = _blocks(graph, block, most)[block]
    graph = graph.contracted(block)
    ends, moved = np.arange(len(graph) + 1), _moved(graph)
    fits, best, starts, tables = _spans(graph.size), np.where(ends, np.inf, 0.0), [], dict[bytes, np.ndarray]()
    for device in devices:
        time, banned, pays = graph.time[:, device], ~graph.allowed[:, device], graph.is_accelerator[device]
        key = np.concatenate([time, banned, [graph.capacity[device], pays]]).tobytes()
        if key not in tables:
            is_possible = (fits <= graph.capacity[device]) & (_spans(banned) == 0) & (ends[:, None] >= ends)
            tables[key] = np.where(is_possible, _spans(time) + moved * pays, np.inf)
        totals = combine(best, tables[key])
        starts.append(totals.argmin(1))
        best = totals[ends, starts[-1]]
    where, end = np.full(len(graph), devices[0]), len(graph)
    for device, start in zip(devices[::-1], starts[::-1], strict=True):
        where[start[end] : end], end = device, start[end]
    return float(best[-1]), where[block]


def _spans(values: np.ndarray) -> np.ndarray:
    """At [end, start], the sum of `values[start:end]`."""
    totals = np.concatenate([[0.0], np.cumsum(values)])
    return totals[:, None] - totals


def _moved(graph: Graph) -> np.ndarray:
    """At [end, start], the price of the nets with pins both in and out of that run."""
    is_first = np.diff(graph.net, prepend=-1) > 0
    is_last, price = np.roll(is_first, -1), graph.price[graph.net]
    # A run touches a net through the first pin in it, and holds it whole if it spans them all. Each is a rectangle.
    corners = np.zeros((len(graph) + 1, len(graph) + 1))
    for ends, since, until, prices in (
        (graph.pin + 1, np.where(is_first, 0, np.roll(graph.pin, 1) + 1), graph.pin + 1, price),
        (graph.pin[is_last] + 1, np.zeros(len(graph.price), int), graph.pin[is_first] + 1, -graph.price),
    ):
        np.add.at(corners, (ends, since), prices)
        np.add.at(corners, (ends, until), -prices)
    return np.maximum(corners.cumsum(0).cumsum(1), 0.0)


def _blocks(graph: Graph, position: np.ndarray, most: int) -> np.ndarray:
    """The block of each position. One ends in each window of positions, where the least crosses."""
    left, right, bond = graph.bonds
    low, high = np.sort([position[left], position[right]], axis=0)
    crossing = np.cumsum(np.bincount(low, bond, len(graph)) - np.bincount(high, bond, len(graph)))
    ends = [window[crossing[window].argmin()] for window in np.array_split(np.arange(len(graph) - 1), most - 1)]
    return np.searchsorted(ends, np.arange(len(graph)))


def turns(graph: Graph, cpu_between: bool) -> list[int]:
    """The accelerators, fastest first, and then the CPUs. With `cpu_between`, one may also run before each."""
    ranked = np.lexsort([-graph.capacity, graph.time.sum(0)]).tolist()
    accelerators, cpus = ([one for one in ranked if graph.is_accelerator[one] == kind] for kind in (True, False))
    between = cpus[:1] if cpu_between else []
    return [device for one in accelerators for device in (*between, one)] + cpus
