"""Answering a task's choices outside a search: from the caller, or from the trial that the model came from."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from lanista.errors import UsageError
from lanista.space.choose import Choose
from lanista.space.decisions import Decision

_remembered: "weakref.WeakKeyDictionary[nn.Module, Mapping[str, Any]]" = weakref.WeakKeyDictionary()


def remember_choices(model: nn.Module, choices: Mapping[str, Any]) -> None:
    _remembered[model] = choices


def choices_for(model: nn.Module, choices: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return _remembered.get(model, {}) if choices is None else choices


def choose_from(given: Mapping[str, Any]) -> Choose:
    def answer(decision: Decision) -> Any:
        if decision.name not in given:
            raise UsageError(
                f"The task asks for choice {decision.name!r} ({decision}), and there is no search to decide it. "
                f"Pass choices={{{decision.name!r}: ...}}, or choices=trial.choices."
            )
        return given[decision.name]

    return Choose(answer)
