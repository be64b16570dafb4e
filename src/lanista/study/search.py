"""`search`: checking the call, opening or resuming its study, and handing over to the loop."""

import functools
import numbers
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

from lanista.errors import UsageError, whole_number
from lanista.exploration.basic import Manual
from lanista.exploration.constraints import Constraints
from lanista.exploration.inheritance import InheritedWeights
from lanista.exploration.stoppers import Stopper
from lanista.exploration.strategy import Strategy
from lanista.fusion.backends import Backends, Fuse
from lanista.runtime.devices import borrowed, resolve_device
from lanista.runtime.ray_cluster import Backend
from lanista.space.build import Builder
from lanista.space.choose import FixedAnswers
from lanista.space.decisions import label
from lanista.study.arguments import (
    checked_keep,
    checked_sharing,
    checked_space,
    checked_stopper,
    checked_strategy,
    checked_weights,
)
from lanista.study.briefing import is_blind
from lanista.study.criteria import Criteria
from lanista.study.driver import Callback, Driver
from lanista.study.folder import PathLike, absolute, fresh_folder
from lanista.study.goal import Goal, Names
from lanista.study.inputs import InputWatcher
from lanista.study.ledger import Ledger
from lanista.study.opening import opened
from lanista.study.problem import Objective, Problem
from lanista.study.progress import Status, shown
from lanista.study.proposer import MOST_TRIALS, Proposer
from lanista.study.sites import site_of
from lanista.study.stand_alone import train_alone
from lanista.study.study import Study
from lanista.study.trial import Trial
from lanista.supernet.settings import Differentiable, SharedWeights
from lanista.training.feed import Feed
from lanista.training.task import Task

DEFAULT_TRIALS = 100
MOST_WORKERS = 4096


def search(
    space: Builder,
    task: Task | Objective,
    *,
    maximize: Names = None,
    minimize: Names = None,
    trials: int | None = None,
    timeout: float | None = None,
    trial_timeout: float | None = None,
    strategy: Strategy | None = None,
    stopper: Stopper | None = None,
    weights: InheritedWeights | SharedWeights | None = None,
    constraints: Constraints = None,
    example: Any = None,
    fuse: Fuse = True,
    keep: int | Literal["all"] = 5,
    keep_epoch: Literal["last", "best"] = "last",
    duplicates: Literal["exact", "architecture"] = "exact",
    workers: int | None = None,
    device: Any = None,
    prefix_device: Any = None,
    backend: Backend = "local",
    path: PathLike | None = None,
    overwrite: bool = False,
    seed: int = 0,
    deterministic: bool = False,
    progress: bool | None = None,
    callbacks: Iterable[Callback] | Callback | None = (),
) -> Study:
    """Train candidates from `space` on `task`, and return the study. The same call again resumes it.

    The arguments are described in docs/searching.md.
    """
    site, own_device = site_of(backend, device, _checked_workers(workers))
    if prefix_device is not None and (device is None or backend != "local"):
        raise UsageError("prefix_device needs a local search, and the candidates' own device, such as device='cpu'.")
    prefix_device = None if prefix_device is None else resolve_device(prefix_device)
    backends = Backends(fuse, deterministic, own_device, backend, prefix_device)
    goal, strategy = Goal.of(maximize, minimize), checked_strategy(strategy)
    _check(task, keep_epoch, duplicates, timeout=timeout, trial_timeout=trial_timeout)
    sharing = checked_sharing(weights, strategy, task, stopper)
    problem = Problem(
        checked_space(space),
        task,
        goal,
        whole_number("seed", seed, 0),
        keep_epoch,
        backends,
        Criteria.of(goal, maximize, constraints, example, task),
        checked_stopper(stopper),
        None if sharing else checked_weights(weights),
        has_small_cohorts=stopper is not None or weights is not None or not is_blind(strategy),
        sharing=sharing,
        method=strategy if isinstance(strategy, Differentiable) else None,
        duplicates=duplicates,
    )
    if problem.method and sharing and trials is None:
        trials = max(1, sharing.retrain, sharing.trust)
    if trials is not None or not (timeout or strategy.finite):
        trials = whole_number("trials", DEFAULT_TRIALS if trials is None else trials)
    kept = checked_keep(keep)
    if trials and trials > MOST_TRIALS and not (timeout or strategy.finite):
        raise UsageError(f"trials={trials:,} is more than the {MOST_TRIALS:,} that a study holds. Use several studies.")
    listeners = _checked_callbacks(callbacks)
    feed = Feed(task, problem.seed) if isinstance(task, Task) else None

    study = Study(absolute(fresh_folder() if path is None else path), goal, problem.seed, space)
    with opened(study, problem, overwrite) as (writer, decisions), borrowed(backends.device):
        driver: Callable[..., Driver] = Driver
        if sharing is not None:
            from lanista.study import one_shot

            started = time.monotonic()
            prepared = one_shot.prepare(study, problem, feed, strategy, timeout, progress)
            if prepared is None:
                return study
            strategy, driver = prepared
            timeout = timeout and max(timeout - (time.monotonic() - started), timeout / 10)
        proposer = Proposer(problem, feed, strategy, trials, study.trials, decisions)
        ledger = Ledger(problem, study, writer, proposer, kept, timeout)
        if feed is not None and example is None:
            feed.watch_validation = InputWatcher(lambda inputs: ledger.set_facts(inputs=inputs))
        total = _add_listed(strategy, problem, ledger, proposer, trials) if isinstance(strategy, Manual) else trials
        with shown(Status(study, total, timeout), progress):
            driver(problem, feed, ledger, proposer, listeners, site, trial_timeout).run(total)
        if sharing is not None:
            settings = {"maximize": maximize, "minimize": minimize, "constraints": constraints, "example": example}
            settings |= {"fuse": fuse, "keep": keep, "keep_epoch": keep_epoch, "workers": workers, "device": device}
            settings |= {"seed": seed, "deterministic": deterministic, "progress": progress}
            settings |= {"backend": backend, "trial_timeout": trial_timeout}
            train_alone(study, problem, functools.partial(search, space, task, **settings), ledger.seconds_left)
    return study


def _add_listed(manual: Manual, problem: Problem, ledger: Ledger, proposer: Proposer, trials: int | None) -> int:
    """Make ready to train a list in a study that may have trials already. Returns how many it will then have."""
    earlier = ledger.study.trials
    new = sum(not proposer.explored.contains(FixedAnswers(choices)) for choices in manual.candidates)
    if new and trials is not None and len(earlier) >= trials and trials >= len(manual.candidates):
        warnings.warn(
            f"{new} of the listed candidates will not be trained: trials={trials} is the study's total, and it has "
            f"{len(earlier)}. Leave trials out to add them all.",
            stacklevel=3,
        )
    # Whoever lists a stopped trial, and gives no stopper, wants it finished.
    for trial in earlier if problem.stopper is None else ():
        if trial.state == "stopped" and any(_describes(choices, trial) for choices in manual.candidates):
            ledger.reprieve(trial)
    return trials or len(earlier) + new


def _describes(choices: dict[str, Any], trial: Trial) -> bool:
    return all(label(choices.get(name, value)) == value for name, value in trial.choices.items())


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    if not all(map(callable, listed)):
        raise UsageError(f"callbacks must be a list of functions callback(study, trial), not {callbacks!r}.")
    return listed


def _checked_workers(workers: Any) -> int | None:
    if workers is not None and whole_number("workers", workers) > MOST_WORKERS:
        raise UsageError(f"workers={workers} is more than the {MOST_WORKERS:,} that one search can have.")
    return workers and int(workers)


def _check(task: Any, keep_epoch: str, duplicates: str, **limits: Any) -> None:
    if isinstance(task, Task):
        if task.valid is None:
            raise UsageError("A search ranks candidates on validation data: give the Task valid=...")
    elif not callable(task):
        raise UsageError("The second argument must be a Task, or a function objective(candidate, trial).")
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
            raise UsageError(f"{name} must be a number of seconds above 0, not {limit!r}.")
    if keep_epoch not in ("last", "best"):
        raise UsageError(f"keep_epoch must be 'last' or 'best', not {keep_epoch!r}.")
    if duplicates not in ("exact", "architecture"):
        raise UsageError(f"duplicates must be 'exact' or 'architecture', not {duplicates!r}.")
