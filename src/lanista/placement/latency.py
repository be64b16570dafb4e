"""The latency model: an accelerator runs all its nodes as one call, and each node on a CPU has a core of its own."""

import dataclasses
import functools
import itertools

import numpy as np

from lanista.placement import chain, kernels
from lanista.placement.graph import Graph, runs
from lanista.placement.timed import Timed

_LONGEST_PATH = 1500


class Latency(Timed):
    objective = "latency"
    _kernel = staticmethod(kernels.anneal_latency)

    @functools.cached_property
    def _calls(self) -> Graph:
        """Of operations, not units. Tied weights make none of them wait."""
        operations = self.operations
        return dataclasses.replace(operations.flow, size=operations.graph.size) if self.ties else operations.graph

    def _new_model(self) -> kernels.Calls:
        graph = self._calls
        source, reader, _ = graph.edges
        starts, order = runs(source, len(graph))
        price, tasks = np.bincount(graph.source, graph.price, len(graph)).astype(float), len(graph) + graph.devices
        return kernels.Calls(
            *(self.unit, starts, reader[order], price, graph.time, graph.size, graph.capacity, graph.is_accelerator),
            task=np.zeros(len(graph) + tasks, np.int64),
            state=np.zeros((4, tasks), np.int64),
            clock=np.zeros((2, tasks)),
            held=np.zeros(graph.devices),
        )

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """Topological, and unit by unit if it can be."""
        order, (sources, readers, _) = self._calls.order(), self.flow.edges
        return order if (sources > readers).any() else order[np.argsort(self.unit[order], kind="stable")]

    @functools.cached_property
    def _needs(self) -> list[list[int]]:
        """What each operation reads. The first of a unit, which places it, also has the others' inputs so far."""
        needs, first, done = [list(inputs) for inputs in self._calls.inputs], dict[int, int](), np.argsort(self._order)
        for node in self._order.tolist():
            head = first.setdefault(self.unit[node], node)
            needs[head] += [source for source in needs[node] if head != node and done[source] < done[head]]
        return needs

    def legal(self, where: np.ndarray) -> np.ndarray:
        """If calls wait for each other: a unit that would close a cycle or overfill one joins another, or a CPU."""
        where, allowed = super().legal(where), self.graph.allowed.copy()
        if self.timed(where)[0] < np.inf:
            return where
        while True:
            placed, stuck = self._untangled(where.tolist(), allowed.tolist())
            if self.graph.is_accelerator.all() or not allowed[stuck][:, self.graph.is_accelerator].any():
                return np.array(placed)
            # These have operations both before and after another call. On a CPU each is a task of its own.
            allowed[stuck] = ~self.graph.is_accelerator

    def _untangled(self, where: list[int], allowed: list[list[bool]]) -> tuple[list[int], list[int]]:
        """A unit is placed at its first operation. Also returns the units for which that proved a mistake."""
        graph, inputs, units = self.graph, self._needs, self.unit.tolist()
        pays, room, sizes = graph.is_accelerator.tolist(), graph.capacity.tolist(), graph.size.tolist()
        devices, placed, stuck = chain.turns(graph, False), set[int](), []
        # Bit masks: of the calls that each call waits for, and of those that a reader of each operation would.
        waits, calls, latest = [0] * graph.devices, [0] * len(units), devices[0]
        for node in self._order.tolist():
            unit, direct, barred = units[node], 0, 0
            for source in inputs[node]:
                direct |= calls[source]
                barred |= 0 if pays[where[units[source]]] else calls[source]
            barred = functools.reduce(int.__or__, (waits[one] for one in devices if direct >> one & 1), barred)
            for device in (where[unit], latest, *devices) if unit not in placed else ():
                if allowed[unit][device] and sizes[unit] <= room[device] and not barred >> device & 1:
                    where[unit], room[device] = device, room[device] - sizes[unit]
                    break
            placed.add(unit)
            device, calls[node] = where[unit], direct
            if barred >> device & 1:
                stuck.append(unit)
            elif pays[device]:
                latest, calls[node], news = device, 1 << device, (direct | barred) & ~(1 << device)
                waits = [mask | news * (one == device or mask >> device & 1) for one, mask in enumerate(waits)]
        return where, stuck

    def lower_bound(self) -> float:
        """A call holds one run of any path, so the best split of a path alone, on the best devices, is a bound."""
        graph, units = self._calls.contracted(np.argsort(self._order)), self.unit[self._order]
        graph = dataclasses.replace(graph, allowed=self.graph.allowed[units])
        bound = float(graph.remaining(graph.work).max())
        pays = graph.is_accelerator
        if pays.all() or not pays.any():
            return bound
        for cost in (graph.work, graph.work / (bound or 1.0) + graph.size / (graph.size.sum() or 1.0)):
            if len(path := _dearest_path(graph, cost)) <= _LONGEST_PATH:
                size = np.zeros(len(path))
                found, first = np.unique(units[path], return_index=True)
                size[first] = self.graph.size[found]
                time = np.stack([graph.time[path][:, kind].min(1) for kind in (pays, ~pays)], 1)
                allowed = np.stack([graph.allowed[path][:, kind].any(1) for kind in (pays, ~pays)], 1)
                machine = np.array([graph.capacity[pays].max(), np.inf]), np.array([True, False])
                line = Graph.without_nets(time, allowed, size, *machine).with_nets(
                    [(step, step + 1) for step in range(len(path) - 1)],
                    [graph.inputs[reader][source] for source, reader in itertools.pairwise(path)],
                )
                turns = [1, 0] * int(pays.sum()) + [1]
                bound = max(bound, chain.split(line, np.arange(len(path)), turns, np.add, _LONGEST_PATH)[0])
        return bound


def _dearest_path(graph: Graph, cost: np.ndarray) -> list[int]:
    remaining, (sources, readers, _) = graph.remaining(cost), graph.edges
    path = [int(remaining.argmax())]
    while len(path) <= _LONGEST_PATH and len(later := readers[(sources == path[-1]) & (readers > path[-1])]):
        path.append(int(later[remaining[later].argmax()]))
    return path
