"""`Problem`: what every method sees. Its subclasses are the built-in judges."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from lanista.placement.graph import Graph, renumbered

UNFIT = 1e30
"""The score of a placement that cannot run is this, times one more than the devices' worth of memory that it lacks."""


def scored(time: float, lacking: float) -> float:
    return time if not lacking and time < UNFIT else UNFIT * (1 + min(lacking, 1e6))


class Shared(NamedTuple):
    """Weights that several units use. Each device that runs any of them holds a copy."""

    users: list[int]
    size: float
    price: float


@dataclass(frozen=True)
class Operations:
    """A model and a machine, as the user gave them."""

    names: Sequence[str]
    kinds: Sequence[str]
    devices: Sequence[str]
    graph: Graph
    flow: Graph
    """With the nets of the forward pass alone."""
    colours: np.ndarray
    """Operations of one colour share a device."""
    ties: Sequence[Shared] = ()


class Problem(abc.ABC):
    """Methods place *units*: the classes of operations that must share a device, numbered as they run."""

    objective: ClassVar[str]

    def __init__(self, operations: Operations) -> None:
        self.operations, self.ties = operations, operations.ties
        self.unit = renumbered(operations.colours)
        flow = operations.flow.contracted(self.unit)
        if (flow.edges[0] > flow.edges[1]).any() or len(flow) < len(self.unit):
            self.unit = np.argsort(flow.order())[self.unit]
        graph, flow = operations.graph.contracted(self.unit), operations.flow.contracted(self.unit)
        # A unit is kept off devices that could not hold it even alone, unless that is all of them.
        holds = graph.allowed & (graph.size[:, None] <= graph.capacity)
        allowed = np.where(holds.any(1, keepdims=True), holds, graph.allowed)
        self.graph, self.flow = (dataclasses.replace(one, allowed=allowed) for one in (graph, flow))

    @abc.abstractmethod
    def score(self, where: np.ndarray) -> float:
        """In ms, or `UNFIT` and more. Each unit must be on a device that it is allowed on."""

    @abc.abstractmethod
    def lower_bound(self) -> float:
        """A score that no placement can beat."""

    def memory(self, where: np.ndarray) -> np.ndarray:
        return np.bincount(where, self.graph.size, self.graph.devices)

    def legal(self, where: np.ndarray) -> np.ndarray:
        """The nearest placement that keeps the rules, memory aside, for methods that know nothing of them."""
        allowed = self.graph.allowed
        return np.where(allowed[np.arange(len(where)), where], where, allowed.argmax(1))

    @functools.cached_property
    def likeness(self) -> np.ndarray:
        """The same number for devices that could be exchanged."""
        graph = self.graph
        facts = np.vstack([graph.time, graph.allowed, graph.capacity, graph.is_accelerator, self._machines()])
        return renumbered(np.unique(facts, axis=1, return_inverse=True)[1].ravel())

    def _machines(self) -> np.ndarray:
        return np.zeros(self.graph.devices)
