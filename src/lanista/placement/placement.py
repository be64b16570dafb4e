"""`Placement`: the device of each operation, and how good that is."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanista.placement.drawing import as_svg
from lanista.placement.problem import Problem
from lanista.planning.files import PathLike, write
from lanista.planning.plan import Plan
from lanista.planning.report import text_table
from lanista.planning.units import in_bytes

_MEANINGS = {"throughput": "for the largest load", "latency": "of latency", "step": "a step"}


@dataclass(frozen=True, repr=False, eq=False)
class Placement:
    problem: Problem
    where: np.ndarray
    method: str
    lower_bound: float
    seconds: float
    history: Sequence[tuple[int, float]]
    """For a learned method: after how many samples each new best came, and its time."""
    plan: Plan | None = None
    """If it is of a profile."""

    @functools.cached_property
    def time(self) -> float:
        """In ms: the largest load, the latency, or the step."""
        return self.problem.score(self.where)

    @property
    def gap(self) -> float:
        """The most, as a share of its time, that any other placement could save."""
        return max(0.0, 1 - self.lower_bound / self.time) if self.time else 0.0

    @property
    def assignment(self) -> dict[str, str]:
        operations = self.problem.operations
        devices = self.where[self.problem.unit].tolist()
        return {name: operations.devices[device] for name, device in zip(operations.names, devices, strict=True)}

    def _devices(self) -> list[dict[str, Any]]:
        problem = self.problem
        counts = np.bincount(self.where[problem.unit], minlength=problem.graph.devices)
        columns = counts.tolist(), problem.graph.loads(self.where).tolist(), problem.memory(self.where).tolist()
        rows = zip(problem.operations.devices, *columns, strict=True)
        return [dict(zip(("device", "nodes", "load", "memory"), row, strict=True)) for row in rows]

    def as_dict(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("method", "time", "lower_bound", "gap", "seconds")}
        content = {"objective": self.problem.objective, **facts, "devices": self._devices()}
        return content | {"assignment": self.assignment} | ({"plan": self.plan.as_dict()} if self.plan else {})

    def draw(self, path: PathLike) -> None:
        """Write the graph as SVG, coloured by device."""
        write(path, as_svg(self.problem, self.where))

    def __repr__(self) -> str:
        return f"Placement({self.problem.objective}, {self.method}, {self.time:.4g} ms)"

    def __str__(self) -> str:
        rows = [("device", "nodes", "load ms", "memory")]
        rows += [(r["device"], str(r["nodes"]), f"{r['load']:.2f}", in_bytes(r["memory"])) for r in self._devices()]
        return (
            f"{self.time:.2f} ms {_MEANINGS[self.problem.objective]}, by the method {self.method} in "
            f"{self.seconds:.1f} s.\nThe lower bound is {self.lower_bound:.2f} ms, a gap of {self.gap:.1%}.\n\n"
            + text_table(rows, "<>>>")
        )
