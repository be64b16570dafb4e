"""`choose`, the object through which user code asks for its decisions."""

import builtins
import copy
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from lanista.errors import UsageError, suggest, whole_number
from lanista.space.decisions import Answer, Categorical, Continuous, Decision, Integer, Trace, check_same

Option = TypeVar("Option")
MOST_OPTIONS = 100_000
MOST_DECISIONS = 10_000


class Mixer(Protocol):
    """Builds all the options of a decision into one module, for a supernet."""

    def mix_layers(self, decision: Categorical, factories: list[Callable[[], nn.Module]]) -> nn.Module: ...

    def mix_inputs(self, decision: Categorical, picks: list[tuple[int, ...]]) -> nn.Module: ...


class Choose:
    """Answers the decisions of one candidate. One name is one decision, wherever it is asked."""

    def __init__(self, answer: Answer, mixer: Mixer | None = None) -> None:
        self._answer, self.mixer = answer, mixer
        self._full_name: Callable[[str], str] = str
        self._asked: dict[str, tuple[Decision, Any]] = {}

    @classmethod
    def fixed(cls, choices: Mapping[str, Any]) -> "Choose":
        """A `choose` that gives these values, for building one candidate by hand."""
        return cls(FixedAnswers(choices))

    @property
    def trace(self) -> Trace:
        return list(self._asked.values())

    def __call__(self, name: str, options: Iterable[Option]) -> Option:
        """One of `options`."""
        decision, by_label = _among(name, options)
        return by_label[repr(self._decide(decision))]

    def int(self, name: str, low: builtins.int, high: builtins.int) -> builtins.int:
        """A whole number from `low` to `high`, both included."""
        if not (isinstance(low, numbers.Integral) and isinstance(high, numbers.Integral) and low <= high):
            raise UsageError(f"choose.int({name!r}) needs whole numbers low <= high, not {low!r}, {high!r}.")
        return self._decide(Integer(name, builtins.int(low), builtins.int(high)))

    def float(self, name: str, low: builtins.float, high: builtins.float, log: bool = False) -> builtins.float:
        """A number from `low` to `high`, log-uniform if `log`."""
        finite = all(isinstance(end, numbers.Real) and math.isfinite(end) for end in (low, high))
        if not finite or low > high:
            raise UsageError(f"choose.float({name!r}) needs finite low <= high, not {low!r}, {high!r}.")
        if log and low <= 0:
            raise UsageError(f"choose.float({name!r}, log=True) needs low above 0, not {low!r}.")
        return self._decide(Continuous(name, builtins.float(low), builtins.float(high), bool(log)))

    def layer(self, name: str, factories: Mapping[Any, Callable[[], nn.Module]]) -> nn.Module:
        """The module made by one of `factories`. The others are not built."""
        if not isinstance(factories, Mapping) or not all(map(callable, factories.values())):
            raise UsageError(
                f"choose.layer({name!r}) takes a dict of factories, such as "
                "{'relu': nn.ReLU, 'wide': lambda: nn.Linear(8, 64)}."
            )
        if self.mixer is None or len(factories) < 2:
            return _made(factories[self(name, list(factories))])
        decision, labels = self.offer(name, factories)
        return self.mixer.mix_layers(decision, [functools.partial(_made, factories[label]) for label in labels])

    def inputs(self, name: str, count: builtins.int, pick: builtins.int = 1) -> Any:
        """A module that takes a list of `count` tensors and returns the sum of `pick` of them."""
        count, pick = whole_number("count", count), whole_number("pick", pick)
        if pick > count:
            raise UsageError(f"choose.inputs({name!r}) cannot pick {pick} of {count} inputs.")
        options: Iterable[Any] = range(count) if pick == 1 else itertools.combinations(range(count), pick)
        if self.mixer is not None and pick < count:
            decision, picks = self.offer(name, options)
            return self.mixer.mix_inputs(decision, [(one,) for one in picks] if pick == 1 else picks)
        return SelectInputs(count, (self(name, options),) if pick == 1 else self(name, options))

    def offer(self, name: str, options: Iterable[Option]) -> tuple[Categorical, list[Option]]:
        """For a mixer: the decision that these options make, unanswered, and the option for each of its values."""
        decision, by_label = _among(self._full_name(name), options)
        return decision, [by_label[repr(value)] for value in decision.values]

    def renamed(self, rename: Callable[[str], str]) -> "Choose":
        """A `choose` that asks this one, under other names."""
        inner = Choose(lambda decision: self._decide(dataclasses.replace(decision, name=rename(decision.name))))
        inner.mixer, inner._full_name = self.mixer, lambda name: self._full_name(rename(name))
        return inner

    def _decide(self, decision: Decision) -> Any:
        if not isinstance(decision.name, str):
            raise UsageError(f"A choice's name comes first and must be a string, not {decision.name!r}.")
        if decision.name not in self._asked:
            if len(self._asked) >= MOST_DECISIONS:
                raise UsageError(
                    f"A candidate asks for more than {MOST_DECISIONS:,} decisions, such as {decision.name!r}. Is "
                    "there a loop that never ends?"
                )
            self._asked[decision.name] = decision, decision.accept(self._answer(decision))
        earlier, value = self._asked[decision.name]
        check_same(earlier, decision)
        return value


def _among(name: str, options: Iterable[Any]) -> tuple[Categorical, dict[str, Any]]:
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise UsageError(f"The options of choice {name!r} must be a list, not {options!r}.")
    # The order of a set of strings differs from process to process.
    ordered = sorted(options, key=repr) if isinstance(options, Set) else options
    listed = list(itertools.islice(ordered, MOST_OPTIONS + 1))
    if not 0 < len(listed) <= MOST_OPTIONS:
        raise UsageError(
            f"Choice {name!r} has {'too many' if listed else 'no'} options. List 1 to "
            f"{MOST_OPTIONS:,}, or use choose.int for a range."
        )
    return Categorical.among(name, listed)


def _made(factory: Callable[[], nn.Module]) -> nn.Module:
    return copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory()


class FixedAnswers:
    """Answers from a dict. Values that are never asked for are ignored."""

    def __init__(self, choices: Mapping[str, Any]) -> None:
        self.choices = choices

    def __call__(self, decision: Decision) -> Any:
        if decision.name in self.choices:
            return self.choices[decision.name]
        if decision.values is not None and len(decision.values[:2]) == 1:
            return decision.values[0]
        raise UsageError(
            f"Choice {decision.name!r} ({decision}) has no value among the given choices "
            f"{dict(self.choices)}.{suggest(decision.name, map(str, self.choices))}"
        )


class SelectInputs(nn.Module):
    """The sum of the `picked` tensors in a list of `count`."""

    def __init__(self, count: int, picked: tuple[int, ...]) -> None:
        super().__init__()
        self.count, self.picked = count, picked

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        if isinstance(tensors, Tensor) or len(tensors) != self.count:
            raise UsageError(f"This choose.inputs module takes a list of {self.count} tensors.")
        first, *others = (tensors[index] for index in self.picked)
        return sum(others, first)

    def extra_repr(self) -> str:
        return f"count={self.count}, picked={self.picked}"
