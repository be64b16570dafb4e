"""What the sampling strategies share: trial number n is the first new candidate in a fixed series of attempts.

The series depends only on the seed and on the outcomes before n. It must not depend on which candidates are
known to be invalid, because a resumed search has forgotten those. Knowing them only saves building them again.
"""

import functools
import itertools
import random
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lanista.exploration.explored import Explored, rotated
from lanista.exploration.strategy import Outcome, Progress, Strategy
from lanista.space.decisions import Answer, Choices, Decision, Trace

Kept = TypeVar("Kept")
# After this many random draws that were not new, draws avoid each other, so that any space is exhausted in the end.
FREE_DRAWS = 50

_caches: "weakref.WeakKeyDictionary[Explored, dict[Hashable, Any]]" = weakref.WeakKeyDictionary()


def kept(progress: Progress, key: Hashable, make: Callable[[], Kept]) -> Kept:
    """A cache that belongs to the search and not to the strategy, which may serve several."""
    cache = _caches.setdefault(progress.explored, {})
    if key not in cache:
        cache[key] = make()
    return cache[key]


@dataclass(frozen=True)
class Turn:
    """The making of one trial."""

    progress: Progress
    number: int

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        return list(self.progress.outcomes[: self.number])

    @functools.cached_property
    def ended(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.state != "running"]

    def can_model(self, least: int) -> bool:
        """Whether so many trials have ended, and have choices to learn from."""
        return len(self.ended) >= least and any(outcome.choices for outcome in self.ended)

    def key(self, purpose: object) -> str:
        """A seed that no other turn or purpose has."""
        return f"{self.progress.seed} {self.number} {purpose}"


def count_settled(outcomes: Sequence[Outcome]) -> int:
    """How many trials come before the first that is running. Nothing that follows from those alone will change."""
    return next((outcome.number for outcome in outcomes if outcome.state == "running"), len(outcomes))


def draw(key: str, decision: Decision) -> Any:
    """A uniform value that does not depend on what else was drawn."""
    return decision.sample(random.Random(f"{key} {decision.name}"))


def completed(choices: Choices, key: str) -> Answer:
    """Gives these choices, and draws any other."""
    return lambda decision: choices[decision.name] if decision.name in choices else draw(key, decision)


class Stepwise(Strategy):
    """Proposes one trial at a time, and draws it at random if none of its own attempts is new."""

    @abstractmethod
    def attempts(self, turn: Turn) -> Iterable[Answer]:
        """Candidates for one trial, best first. The next is taken only if the last was a repeat or invalid."""

    def propose(self, count: int, progress: Progress) -> Iterator[Answer]:
        for _ in range(count):
            turn = Turn(progress, len(progress.trials))
            for attempt in itertools.chain(self.attempts(turn), _draws(turn)):
                if progress.explored.exhausted:
                    return
                if not progress.explored.contains(attempt):
                    yield attempt
                    if len(progress.trials) > turn.number:
                        break


class Recorded:
    """Answers each decision once, and remembers what was asked."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self.asked: dict[str, tuple[Decision, Any]] = {}

    @property
    def trace(self) -> Trace:
        return list(self.asked.values())

    def __call__(self, decision: Decision) -> Any:
        if decision.name not in self.asked:
            self.asked[decision.name] = decision, self._answer(decision)
        return self.asked[decision.name][1]


def _draws(turn: Turn) -> Iterator[Answer]:
    for attempt in range(1, FREE_DRAWS):
        yield functools.partial(draw, turn.key(attempt))
    dropped = Explored()
    for attempt in itertools.count(FREE_DRAWS):
        walk = Recorded(dropped.first_unexplored(functools.partial(_preference, turn.key(attempt))))
        yield walk
        dropped.add(walk.trace)
        if dropped.exhausted:
            return


def _preference(key: str, decision: Decision) -> Iterator[Any]:
    yield (first := draw(key, decision))
    if decision.values is not None:
        yield from rotated(decision.values, first)
