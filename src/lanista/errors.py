"""The exceptions that Lanista raises, and helpers that word them."""

import difflib
import importlib
import numbers
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any


class LanistaError(Exception):
    """The base of every error that Lanista itself raises."""


class UsageError(LanistaError, ValueError):
    """A mistake in the call, which no candidate could survive. It ends a search at once."""


class TrialError(LanistaError, ValueError):
    """A candidate cannot go on, for instance because it diverged. It fails that trial alone."""


class MutationError(TrialError):
    """A mutator's edit cannot be made, or leaves a model that does not run."""


class Invalid(LanistaError):
    """Raised by a builder to rule out a combination of choices, at no cost to the budget."""


class WorkerError(LanistaError):
    """Another process of a parallel run failed, ended or did not answer."""


class StorageError(LanistaError, OSError):
    """A run's folder cannot be written to. What was stored before stands, and the same call resumes."""


class Unsupported(LanistaError):
    """A fast path cannot do this. The message becomes the trial's reason for running in PyTorch."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A ' Did you mean ...?' for the nearest known name, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a user's name is never a terminal command."""
    return "".join(letter if letter.isprintable() or _is_spacing(letter) else repr(letter)[1:-1] for letter in text)


def _is_spacing(letter: str) -> bool:
    """Other scripts' spaces, and the joiners that Persian and emoji are spelt with."""
    return unicodedata.category(letter) == "Zs" or letter in "\u200c\u200d"


def headline(traceback: str) -> str:
    """The line of a traceback that names the exception."""
    last = traceback.rpartition("Traceback (most recent call last):\n")[2]
    return next((line for line in last.splitlines() if not line.startswith(" ")), traceback)


def from_extra(module: str, extra: str, feature: str) -> Any:
    """The module, or a UsageError that names the extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UsageError(f"{feature} needs {package}. Install it with: pip install 'lanista[{extra}]'") from error


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or a UsageError that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def one_of(name: str, value: Any, known: Sequence[Any]) -> None:
    """Raises a UsageError that names the argument, unless `value` is `known`."""
    if value not in known:
        names = list(map(str, known))
        raise UsageError(f"{name} must be one of {', '.join(names)}, not {value!r}.{suggest(str(value), names)}")


def seconds(name: str, value: Any) -> float:
    """`value` as the length of a wait, or a UsageError that names the argument."""
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1e9):
        raise UsageError(f"{name} must be a number of seconds above 0, not {value!r}.")
    return float(value)


def why_uncompiled(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it could not be compiled ({error!r})"
