"""The direction of a search, and the one comparator that ranks its trials."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lanista.errors import UsageError, suggest
from lanista.study.trial import Trial

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Goal:
    maximize: tuple[str, ...]
    minimize: tuple[str, ...]

    @staticmethod
    def of(maximize: Names, minimize: Names) -> "Goal":
        goal = Goal(_names("maximize", maximize), _names("minimize", minimize))
        if not goal.names:
            raise UsageError("Say which way is better: pass maximize='accuracy' or minimize='loss', for instance.")
        if len(set(goal.names)) < len(goal.names):
            raise UsageError(f"A metric may have only one direction, but the search is to {goal}.")
        return goal

    @property
    def names(self) -> tuple[str, ...]:
        return self.maximize + self.minimize

    def check_among(self, available: Iterable[str], advice: str) -> None:
        known = list(available)
        for name in self.names:
            if name not in known:
                raise UsageError(f"Unknown metric {name!r}: there is only {known}.{suggest(name, known)} {advice}")

    def costs(self, metrics: dict[str, float]) -> tuple[float, ...]:
        """Lower is better. The first metric decides, and later ones break ties."""
        return (*(-metrics[name] for name in self.maximize), *(metrics[name] for name in self.minimize))

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        complete = (trial for trial in trials if trial.state == "complete")
        return sorted(complete, key=lambda trial: (self.costs(trial.metrics), trial.number))

    def pareto(self, trials: Iterable[Trial]) -> list[Trial]:
        """The trials that no other beats on one metric without losing on another, best first."""
        front: dict[Trial, tuple[float, ...]] = {}
        for trial in self.ranked(trials):
            costs = self.costs(trial.metrics)
            if not any(other != costs and all(map(float.__le__, other, costs)) for other in front.values()):
                front[trial] = costs
        return list(front)

    def __str__(self) -> str:
        sides = {"maximize": self.maximize, "minimize": self.minimize}
        return " and ".join(f"{verb} {', '.join(names)}" for verb, names in sides.items() if names)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    names = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{argument} takes a metric's name or a list of names, such as {argument}='score'.")
    return names
