"""`Timed`: a problem whose score is the end of a schedule, which a kernel finds and anneals."""

import abc
import functools
import threading
from typing import Any

import numpy as np

from lanista.placement.graph import packed, runs
from lanista.placement.grouping import colocated, levels
from lanista.placement.kernels import Moves
from lanista.placement.problem import Operations, Problem, scored


class Timed(Problem):
    _kernel: Any

    def __init__(self, operations: Operations) -> None:
        super().__init__(operations)
        self._local = threading.local()

    @abc.abstractmethod
    def _new_model(self) -> Any:
        """The kernel's tables, with room for it to work in."""

    @property
    def model(self) -> Any:
        """This thread's own. It holds the details of the last placement that was timed."""
        if not hasattr(self._local, "model"):
            self._local.model = self._new_model()
        return self._local.model

    def timed(self, where: np.ndarray) -> tuple[float, float]:
        """Its time, and how many devices' worth of memory it lacks."""
        rows = np.array([where] * 3, np.int64)
        return self._kernel(self.model, self._no_moves, rows, 0, 0.0, 0.0, 0.0, np.zeros(1, np.int64))

    def score(self, where: np.ndarray) -> float:
        return scored(*self.timed(where))

    def anneal(
        self, moves: Moves, rows: np.ndarray, steps: int, heat: tuple[float, float], fine: float, seed: int
    ) -> None:
        """See `kernels._annealer`."""
        self._kernel(self.model, moves, rows, steps, *heat, fine, np.array([seed]))

    @functools.cached_property
    def _no_moves(self) -> Moves:
        nothing = np.zeros(0, np.int64)
        return Moves(nothing, nothing, nothing, nothing, self.graph.allowed)

    def moves(self, rng: np.random.Generator) -> Moves:
        """Groups of every size that are cheap to cut out, with and without the users of a weight kept together."""
        graph, together, groups = self.graph, colocated(self), list[np.ndarray]()
        most = graph.work.sum() / graph.devices
        labellings = [labels for _, labels in levels(graph, most, rng, 4)]
        labellings += [labels[together] for _, labels in levels(graph.contracted(together), most, rng, 4)]
        for labels in labellings:
            starts, members = runs(labels, labels.max() + 1)
            found = np.split(members, starts[1:-1])
            groups += found * max(1, len(graph) // (4 * len(found)))  # a coarse level is drawn about as often as a fine
        return Moves(*packed(groups), *graph.neighbours[:2], graph.allowed)
