"""`Graph`: operations, the tensors between them and the devices, as arrays. Times are in ms and sizes in bytes."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


def runs(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the run of each of `count` keys starts once they are sorted, and the order that sorts them."""
    return np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))]), np.argsort(keys, kind="stable")


def packed(lists: Iterable[Sequence[int] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each list starts, and their items one after another."""
    arrays = [np.zeros(0, np.int64), *(np.asarray(one, np.int64) for one in lists)]
    return np.cumsum([len(one) for one in arrays]), np.concatenate(arrays)


def renumbered(labels: np.ndarray) -> np.ndarray:
    """From 0, in order of first appearance."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def sums(labels: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Of the rows of `values` that have each label."""
    total = np.zeros((count, *values.shape[1:]))
    np.add.at(total, labels, values)
    return total


@dataclass(frozen=True)
class Graph:
    """A tensor is a *net*: its source and its readers, which are its *pins*. It moves if they are not on one device."""

    time: np.ndarray
    """Of each node on each device."""
    allowed: np.ndarray
    size: np.ndarray
    capacity: np.ndarray
    is_accelerator: np.ndarray
    source: np.ndarray
    price: np.ndarray
    """The time that it takes to move each net."""
    net: np.ndarray
    pin: np.ndarray
    """Node `pin[i]` is on net `net[i]`. The pairs are distinct and sorted, and a net has two or more."""

    def __len__(self) -> int:
        return len(self.size)

    @property
    def devices(self) -> int:
        return len(self.capacity)

    @staticmethod
    def without_nets(
        time: np.ndarray, allowed: np.ndarray, size: np.ndarray, capacity: np.ndarray, is_accelerator: np.ndarray
    ) -> "Graph":
        return Graph(time, allowed, size, capacity, is_accelerator, *[np.zeros(0, int)] * 4)

    def with_nets(self, nets: Sequence[Sequence[int]], prices: Sequence[float] | np.ndarray) -> "Graph":
        """In place of its own. The first pin of each is its source."""
        starts, pins = packed(nets)
        owners = np.repeat(np.arange(len(nets)), np.diff(starts))
        return self._wired(pins[starts[:-1]], np.asarray(prices, float), owners, pins)

    def contracted(self, labels: np.ndarray) -> "Graph":
        """With one node for each label."""
        count = int(labels.max()) + 1
        time, size, bans = (sums(labels, values, count) for values in (self.time, self.size, 1.0 - self.allowed))
        merged = dataclasses.replace(self, time=time, size=size, allowed=bans == 0)
        return merged._wired(labels[self.source], self.price, self.net, labels[self.pin])

    def _wired(self, source: np.ndarray, price: np.ndarray, net: np.ndarray, pin: np.ndarray) -> "Graph":
        net, pin = np.divmod(np.unique(net * len(self) + pin), len(self))
        is_kept = np.bincount(net, minlength=len(source)) > 1
        net, pin = (np.cumsum(is_kept) - 1)[net[is_kept[net]]], pin[is_kept[net]]
        return dataclasses.replace(self, source=source[is_kept], price=price[is_kept], net=net, pin=pin)

    @functools.cached_property
    def edges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sources, readers and prices."""
        is_read = self.pin != self.source[self.net]
        return self.source[self.net[is_read]], self.pin[is_read], self.price[self.net[is_read]]

    @functools.cached_property
    def inputs(self) -> list[dict[int, float]]:
        """Of each node: those that it reads, and the price of moving what it reads of them."""
        found: list[dict[int, float]] = [{} for _ in range(len(self))]
        for source, reader, price in zip(*(column.tolist() for column in self.edges), strict=True):
            found[reader][source] = found[reader].get(source, 0.0) + price
        return found

    @functools.cached_property
    def bonds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pair of neighbours once, and their share of the price of the nets between them."""
        sources, readers, prices = self.edges
        shares = prices / (np.bincount(self.net)[self.net[self.pin != self.source[self.net]]] - 1)
        keys = np.minimum(sources, readers) * len(self) + np.maximum(sources, readers)
        pairs, inverse = np.unique(keys, return_inverse=True)
        return pairs // len(self), pairs % len(self), sums(inverse, shares, len(pairs))

    @functools.cached_property
    def neighbours(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where those of each node start, who they are, and the bonds to them."""
        left, right, bond = self.bonds
        starts, order = runs(np.concatenate([left, right]), len(self))
        return starts, np.concatenate([right, left])[order], np.tile(bond, 2)[order]

    @functools.cached_property
    def work(self) -> np.ndarray:
        """The least time of each node."""
        return np.where(self.allowed, self.time, np.inf).min(1)

    def loads(self, where: np.ndarray) -> np.ndarray:
        """Each device's time, and for an accelerator the price of each tensor that enters or leaves it."""
        touches = np.zeros((len(self.price), self.devices), bool)
        touches[self.net, where[self.pin]] = True
        moved = (self.price * (touches.sum(1) > 1)) @ touches
        return np.bincount(where, self.time[np.arange(len(self)), where], self.devices) + moved * self.is_accelerator

    def order(self, rng: np.random.Generator | None = None) -> np.ndarray:
        """Depth first from the sinks, so that branches stay whole. Only edges that close cycles lead back."""

        def arranged(nodes: Iterable[int]) -> list[int]:
            return sorted(nodes, reverse=True) if rng is None else sorted(nodes, key=lambda _: rng.random())

        is_read, seen, done = set(self.source.tolist()), set(), []
        sinks = arranged(node for node in range(len(self)) if node not in is_read)
        stack = [(-1, [*range(len(self)), *sinks])]
        while stack:
            node, waiting = stack[-1]
            if not waiting:
                done.append(stack.pop()[0])
            elif (node := waiting.pop()) not in seen:
                seen.add(node)
                stack.append((node, arranged(self.inputs[node])))
        return np.array(done[:-1])

    def remaining(self, cost: np.ndarray) -> np.ndarray:
        """The dearest path from each node to the end, its own cost included, along edges that lead to later nodes."""
        after, own = [0.0] * len(self), cost.tolist()
        for node in reversed(range(len(self))):
            after[node] += own[node]
            for source in self.inputs[node]:
                if source < node:
                    after[source] = max(after[source], after[node])
        return np.array(after)

    def by_urgency(self) -> np.ndarray:
        """A topological order that takes the critical path first."""
        return np.argsort(-self.remaining(self.work), kind="stable")
