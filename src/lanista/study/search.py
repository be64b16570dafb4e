"""`search`: checking the call, opening or resuming its study, and handing over to the loop."""

import functools
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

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
from lanista.study import arguments
from lanista.study.briefing import is_blind
from lanista.study.criteria import Criteria
from lanista.study.driver import Callback, Driver
from lanista.study.folder import PathLike, study_folder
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
from lanista.training.task import Task

DEFAULT_TRIALS = 100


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
    site, own_device = site_of(backend, device, arguments.checked_workers(workers))
    prefix_device = _prefix_device(prefix_device, device, backend)
    backends = Backends(fuse, deterministic, own_device, backend, prefix_device)
    goal, strategy = Goal.of(maximize, minimize), arguments.checked_strategy(strategy)
    arguments.check_task(task)
    arguments.check_time_limits(timeout=timeout, trial_timeout=trial_timeout)
    sharing = arguments.checked_sharing(weights, strategy, task, stopper)
    problem = Problem(
        arguments.checked_space(space),
        task,
        goal,
        whole_number("seed", seed, 0),
        arguments.one_of("keep_epoch", keep_epoch, "last", "best"),
        backends,
        Criteria.of(goal, maximize, constraints, example, task),
        arguments.checked_stopper(stopper),
        None if sharing else arguments.checked_weights(weights),
        has_small_cohorts=stopper is not None or weights is not None or not is_blind(strategy),
        sharing=sharing,
        method=strategy if isinstance(strategy, Differentiable) else None,
        duplicates=arguments.one_of("duplicates", duplicates, "exact", "architecture"),
    )
    trials = _budget(trials, timeout, strategy, sharing)
    kept, listeners = arguments.checked_keep(keep), arguments.checked_callbacks(callbacks)
    feed = problem.new_feed()

    study = Study(study_folder(path), goal, problem.seed, space)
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
            search_afresh = functools.partial(search, space, task, **settings)
            train_alone(study, problem, search_afresh, ledger.deadline.seconds_left)
    return study


def _prefix_device(named: Any, device: Any, backend: Backend) -> torch.device | None:
    if named is not None and (device is None or backend != "local"):
        raise UsageError("prefix_device needs a local search, and the candidates' own device, such as device='cpu'.")
    return None if named is None else resolve_device(named)


def _budget(trials: Any, timeout: float | None, strategy: Strategy, sharing: SharedWeights | None) -> int | None:
    """The study's total of trials. None if only the timeout or the strategy is to end it."""
    if trials is None and sharing and isinstance(strategy, Differentiable):
        trials = max(1, sharing.retrain, sharing.trust)
    if timeout or strategy.finite:
        return None if trials is None else whole_number("trials", trials)
    trials = whole_number("trials", DEFAULT_TRIALS if trials is None else trials)
    if trials > MOST_TRIALS:
        raise UsageError(f"trials={trials:,} is more than the {MOST_TRIALS:,} that a study holds. Use several studies.")
    return trials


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
