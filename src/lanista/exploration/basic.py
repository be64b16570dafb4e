"""The strategies that ignore scores: a list, a grid, and random sampling."""

import functools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lanista.errors import UsageError
from lanista.exploration.explored import rotated
from lanista.exploration.strategy import Progress, Proposal, Strategy
from lanista.space.decisions import Decision


class Manual(Strategy):
    """Try these dicts of choices, in order. Each must answer every decision that its candidate asks."""

    finite = True

    def __init__(self, candidates: Iterable[Mapping[str, Any]]) -> None:
        listed = list(candidates)
        if not listed or not all(isinstance(choices, Mapping) for choices in listed):
            raise UsageError("Manual takes a list of one or more dicts, such as [{'depth': 2, 'lr': 0.01}].")
        self.candidates = [dict(choices) for choices in listed]

    def propose(self, count: int, progress: Progress) -> Iterator[Proposal]:
        return iter(self.candidates)


class Grid(Strategy):
    """Try every combination, the last decision changing fastest."""

    finite = True

    def propose(self, count: int, progress: Progress) -> Iterator[Proposal]:
        while not progress.explored.exhausted:
            yield progress.explored.first_unexplored(self._values)

    @staticmethod
    def _values(decision: Decision) -> Iterable[Any]:
        if decision.values is None:
            raise UsageError(
                f"Grid cannot list the {decision} of choice {decision.name!r}. Name the points with "
                f"choose({decision.name!r}, [...]), or use Random."
            )
        return decision.values


class Random(Strategy):
    """Draw each decision independently and uniformly.

    A draw depends only on the seed, the trial's number and the attempt, so a resumed search proposes what
    an uninterrupted one would.
    """

    # After this many draws in a row that were not new, walk the tree to a choice set that is.
    ATTEMPTS = 50

    def propose(self, count: int, progress: Progress) -> Iterator[Proposal]:
        number, attempt = len(progress.trials), 0
        while not progress.explored.exhausted:
            if len(progress.trials) > number:
                number, attempt = len(progress.trials), 0
            attempt += 1
            key = f"{progress.seed} {number} {attempt}"
            # Walking alone could stay for ever among ruled-out candidates that differ in a float.
            if attempt % self.ATTEMPTS:
                yield functools.partial(self._draw, key)
            else:
                yield progress.explored.first_unexplored(functools.partial(self._preference, key))

    @staticmethod
    def _draw(key: str, decision: Decision) -> Any:
        return decision.sample(random.Random(f"{key} {decision.name}"))

    def _preference(self, key: str, decision: Decision) -> Iterable[Any]:
        first = self._draw(key, decision)
        return [first] if decision.values is None else rotated(decision.values, first)
