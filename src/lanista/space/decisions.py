"""Decisions as plain data: what a builder asked, in a form that can be compared, stored and searched."""

import math
import numbers
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lanista.errors import UsageError

Choices = dict[str, Any]


def label(option: Any) -> Any:
    """The plain value that stands for `option` in a trial's choices: itself if possible, else its name."""
    if option is None or type(option) in (bool, int, float, str):
        return option
    if isinstance(option, tuple):
        return tuple(map(label, option))
    if isinstance(option, list):
        return list(map(label, option))
    if isinstance(option, dict):
        return {str(key): label(value) for key, value in option.items()}
    if type(option).__module__ == "numpy" and hasattr(option, "tolist"):
        return label(option.tolist())
    name = getattr(option, "__name__", None)
    return name if isinstance(name, str) else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(option))


def _distinct_labels(options: Sequence[Any]) -> list[Any]:
    """Labels, numbered where different objects (two lambdas, say) would share one."""
    labels = [label(option) for option in options]
    uses = Counter(map(repr, labels))
    return [
        f"{name}#{index}" if uses[repr(name)] > 1 and repr(name) != repr(option) else name
        for index, (name, option) in enumerate(zip(labels, options, strict=True))
    ]


@dataclass(frozen=True)
class Categorical:
    """One of several listed options."""

    name: str
    values: tuple[Any, ...]

    @staticmethod
    def among(name: str, options: Sequence[Any]) -> tuple["Categorical", dict[str, Any]]:
        """The decision, and its options by the repr of their labels. Repeated options count once."""
        labels = _distinct_labels(options)
        unique = {repr(value): value for value in labels}
        return Categorical(name, tuple(unique.values())), dict(zip(map(repr, labels), options, strict=True))

    def sample(self, rng: random.Random) -> Any:
        return rng.choice(self.values)

    def accept(self, value: Any) -> Any:
        """The label that `value` means. An exact match wins, which keeps 1, 1.0 and True apart."""
        wanted = label(value)
        loose = tuple(wanted) if isinstance(wanted, list) else wanted
        matches = [known for known in self.values if repr(known) == repr(wanted)]
        for known in matches or [known for known in self.values if known == loose]:
            return known
        raise UsageError(f"{value!r} is not an option of choice {self.name!r}, which offers {self}.")

    def __str__(self) -> str:
        return repr(list(self.values))


@dataclass(frozen=True)
class Integer:
    """A whole number from `low` to `high`, both included."""

    name: str
    low: int
    high: int

    @property
    def values(self) -> range:
        return range(self.low, self.high + 1)

    def sample(self, rng: random.Random) -> int:
        return rng.randint(self.low, self.high)

    def accept(self, value: Any) -> int:
        return int(_within(self, value, whole=True))

    def __str__(self) -> str:
        return f"whole numbers from {self.low} to {self.high}"


@dataclass(frozen=True)
class Continuous:
    """A real number from `low` to `high`, uniform or log-uniform."""

    name: str
    low: float
    high: float
    log: bool

    @property
    def values(self) -> tuple[float] | None:
        """None, as there are infinitely many, unless the range is a single point."""
        return (self.low,) if self.low == self.high else None

    def sample(self, rng: random.Random) -> float:
        if not self.log:
            return rng.uniform(self.low, self.high)
        drawn = math.exp(rng.uniform(math.log(self.low), math.log(self.high)))
        return min(max(drawn, self.low), self.high)

    def accept(self, value: Any) -> float:
        return float(_within(self, value, whole=False))

    def __str__(self) -> str:
        return f"{'log-uniform ' if self.log else ''}numbers from {self.low} to {self.high}"


def _within(decision: Integer | Continuous, value: Any, whole: bool) -> Any:
    number: Any = value
    in_range = isinstance(value, numbers.Real) and decision.low <= number <= decision.high
    if in_range and not (whole and number % 1):
        return value
    raise UsageError(f"{value!r} is not an option of choice {decision.name!r}, which offers {decision}.")


Decision = Categorical | Integer | Continuous
Trace = list[tuple[Decision, Any]]
"""The decisions that one candidate asked, in order, each with its answer."""
Answer = Callable[[Decision], Any]
"""Gives the value for each decision as a builder asks it."""


def check_same(earlier: Decision, later: Decision) -> None:
    if earlier != later:
        raise UsageError(
            f"Choice {later.name!r} is asked with two option lists: {earlier} and {later}. One name is "
            "one decision. Give the two different names, or keep one list and raise lanista.Invalid "
            "for the combinations that make no sense."
        )


def choices_of(trace: Trace) -> Choices:
    return {decision.name: value for decision, value in trace}
