"""The direction of a search, and the one comparator that ranks its trials."""

import functools
import heapq
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanista.errors import UsageError
from lanista.exploration.constraints import MnasNetReward
from lanista.study.trial import Trial

Names = str | MnasNetReward | Sequence[str | MnasNetReward] | None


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

    def is_reported_in(self, metrics: Mapping[str, float]) -> bool:
        return any(name in metrics for name in self.names)

    def costs(self, metrics: Mapping[str, float]) -> tuple[float, ...]:
        """Lower is better. The first metric decides, and later ones break ties. NaN or nothing is the worst."""
        costs = []
        for name, sign in self._signs:
            cost = sign * metrics.get(name, math.nan)
            costs.append(cost if cost == cost else math.inf)
        return tuple(costs)

    @functools.cached_property
    def _signs(self) -> list[tuple[str, int]]:
        return [(name, -1 if name in self.maximize else 1) for name in self.names]

    def standing(self, trial: Trial) -> tuple[Any, ...]:
        return trial.violation, self.costs(trial.metrics), trial.number

    def ranked(self, trials: Iterable[Trial], top: int | None = None) -> list[Trial]:
        """The trials that are complete and meet the constraints, best first: all, or the `top` few."""
        eligible = (one for one in trials if one.state == "complete" and not one.violation)
        return sorted(eligible, key=self.standing) if top is None else heapq.nsmallest(top, eligible, self.standing)

    def pareto(self, trials: Iterable[Trial]) -> list[Trial]:
        """The trials that no other beats on one metric without losing on another, best first."""
        front: list[Trial] = []
        corners: dict[tuple[float, ...], None] = {}  # each once, however many trials tie there
        if len(self.names) == 1:  # no need to sort those that cannot tie with the best
            trials = list(trials)
            best = [one.metrics.get(self.names[0]) for one in self.ranked(trials, 1)]
            if best and best[0] is not None and math.isfinite(best[0]):
                trials = [one for one in trials if one.metrics.get(self.names[0]) == best[0]]
        for trial in self.ranked(trials):
            costs = self.costs(trial.metrics)
            if costs in corners or not any(all(map(operator.le, other, costs)) for other in reversed(corners)):
                corners[costs] = None
                front.append(trial)
        return front

    def __str__(self) -> str:
        sides = {"maximize": self.maximize, "minimize": self.minimize}
        return " and ".join(f"{verb} {', '.join(names)}" for verb, names in sides.items() if names)


def listed(given: Any) -> tuple[Any, ...]:
    return () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    if argument == "minimize" and any(isinstance(one, MnasNetReward) for one in listed(given)):
        raise UsageError("A higher reward is better: pass it as maximize, not minimize.")
    names = tuple(one.name if isinstance(one, MnasNetReward) else one for one in listed(given))
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{argument} takes a metric's name or a list of names, such as {argument}='score'.")
    return names
