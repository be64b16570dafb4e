"""Text in which users' names are never terminal commands, and strict JSON."""

import json
from collections.abc import Mapping
from typing import Any

from lanista.errors import printable
from lanista.markup import strict_json
from lanista.study.trial import Trial

_TRIALS_AT_ONCE = 200


def print_lines(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


def listed(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def print_json(content: dict[str, Any]) -> None:
    for index, (key, value) in enumerate(content.items()):
        print("," if index else "{", f" {json.dumps(key)}: ", sep="\n", end="")
        if isinstance(value, list) and value and isinstance(value[0], Trial):
            _print_trials(value)
        else:
            print(strict_json(value, indent=1).replace("\n", "\n "), end="")
    print("\n}" if content else "{}")


def _print_trials(trials: list[Trial]) -> None:
    """A line for each, and many in a call: Python indents JSON ten times as slowly as it writes it."""
    for start in range(0, len(trials), _TRIALS_AT_ONCE):
        text = strict_json([trial.as_dict() for trial in trials[start : start + _TRIALS_AT_ONCE]])
        # No string holds this, as its quotes would be escaped.
        lines = text[1:-1].replace(', {"number": ', ',\n  {"number": ')
        print("," if start else "[", lines, sep="\n  ", end="")
    print("\n ]", end="")
