"""Checking the arguments of `search` and `explore`."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lanista.errors import UsageError, whole_number
from lanista.exploration.bayesian import Bayesian
from lanista.exploration.inheritance import InheritedWeights
from lanista.exploration.stoppers import Stopper
from lanista.exploration.strategy import Strategy
from lanista.supernet.settings import Differentiable, SharedWeights
from lanista.training.task import Task

MOST_WORKERS = 4096


def checked_space(space: Any) -> Any:
    if isinstance(space, nn.Module) or not callable(space):
        raise UsageError("The space must be a function builder(choose) that returns a candidate.")
    return space


def checked_keep(keep: Any) -> float:
    return math.inf if keep == "all" else whole_number("keep, unless it is 'all',", keep)


def checked_strategy(strategy: Any) -> Strategy:
    if type(strategy).__module__.startswith("optuna.samplers"):
        raise UsageError("An Optuna sampler needs wrapping: pass strategy=lanista.strategies.FromOptuna(sampler).")
    return _instance("strategy", strategy, Strategy, "Grid") or Bayesian()


def checked_stopper(stopper: Any) -> Stopper | None:
    return _instance("stopper", stopper, Stopper, "Halving")


def checked_weights(weights: Any) -> InheritedWeights | None:
    if isinstance(weights, SharedWeights):
        raise UsageError("SharedWeights needs lanista.search, which trains the supernet.")
    return _instance("weights", weights, InheritedWeights, "InheritedWeights")


def checked_sharing(weights: Any, strategy: Strategy, task: Any, stopper: Any) -> SharedWeights | None:
    """The settings of weight sharing, if `weights` or the strategy asks for it."""
    method = type(strategy).__name__ if isinstance(strategy, Differentiable) else None
    if not (method or weights is SharedWeights or isinstance(weights, SharedWeights)):
        return None
    if method and isinstance(weights, InheritedWeights):
        raise UsageError(f"{method} shares weights, so it cannot inherit them. Leave weights out.")
    sharing = _instance("weights", weights, SharedWeights, "SharedWeights") or SharedWeights()
    if method and sharing.sampling:
        raise UsageError(f"{method} chooses its own paths. Leave sampling out, or use another strategy.")
    if not isinstance(task, Task):
        raise UsageError("Sharing weights needs a Task. An objective function can use weights=InheritedWeights().")
    if stopper is not None:
        raise UsageError("Candidates that share weights are not trained one by one, so a stopper has nothing to stop.")
    return sharing


def checked_callbacks(callbacks: Any) -> list[Callable[..., Any]]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    if not all(map(callable, listed)):
        raise UsageError(f"callbacks must be a list of functions callback(study, trial), not {callbacks!r}.")
    return listed


def checked_workers(workers: Any) -> int | None:
    if workers is not None and whole_number("workers", workers) > MOST_WORKERS:
        raise UsageError(f"workers={workers} is more than the {MOST_WORKERS:,} that one search can have.")
    return workers and int(workers)


def check_task(task: Any) -> None:
    if isinstance(task, Task):
        if task.valid is None:
            raise UsageError("A search ranks candidates on validation data: give the Task valid=...")
    elif not callable(task):
        raise UsageError("The second argument must be a Task, or a function objective(candidate, trial).")


def check_time_limits(**limits: Any) -> None:
    """Unlike a wait, a limit may be infinite."""
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
            raise UsageError(f"{name} must be a number of seconds above 0, not {limit!r}.")


def one_of(argument: str, given: Any, *options: str) -> Any:
    if given not in options:
        raise UsageError(f"{argument} must be {' or '.join(map(repr, options))}, not {given!r}.")
    return given


def _instance(argument: str, given: Any, kind: type, example: str) -> Any:
    if isinstance(given, type) and issubclass(given, kind):
        raise UsageError(f"{argument} is the class {given.__name__}. Pass {given.__name__}() instead.")
    if given is not None and not isinstance(given, kind):
        raise UsageError(f"{argument} must come from lanista.strategies, such as {example}(), not {given!r}.")
    return given
