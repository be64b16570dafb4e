"""`search`: checking the call, opening or resuming its study, and handing over to the loop."""

import contextlib
import math
import numbers
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lanista.errors import LanistaError, UsageError, whole_number
from lanista.exploration.basic import Manual, Random
from lanista.exploration.strategy import Strategy
from lanista.fusion.backends import Backends, Fuse
from lanista.runtime.devices import borrowed, core_count, resolve_device
from lanista.space.build import Builder
from lanista.study import store
from lanista.study.driver import Callback, Driver
from lanista.study.fingerprint import Fingerprint, refusal, task_parts
from lanista.study.folder import PathLike, absolute, fresh_folder, writing_to
from lanista.study.goal import Goal, Names
from lanista.study.ledger import Ledger
from lanista.study.problem import Objective, Problem
from lanista.study.progress import Status, shown
from lanista.study.proposer import Proposer
from lanista.study.study import Study
from lanista.training.feed import Feed
from lanista.training.task import Task

DEFAULT_TRIALS = 100
_SECONDS_BEFORE_WORKERS = 1.0


def search(
    space: Builder,
    task: Task | Objective,
    *,
    maximize: Names = None,
    minimize: Names = None,
    trials: int | None = None,
    timeout: float | None = None,
    strategy: Strategy | None = None,
    fuse: Fuse = True,
    keep: int | Literal["all"] = 5,
    keep_epoch: Literal["last", "best"] = "last",
    workers: int | None = None,
    device: Any = None,
    backend: Literal["local"] = "local",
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
    backends = Backends(fuse, deterministic, resolve_device(device))
    problem = Problem(space, task, Goal.of(maximize, minimize), whole_number("seed", seed, 0), keep_epoch, backends)
    strategy = _checked_strategy(strategy)
    _check(problem, timeout, backend)
    if trials is not None or not (timeout or strategy.finite):
        trials = whole_number("trials", DEFAULT_TRIALS if trials is None else trials)
    kept = math.inf if keep == "all" else whole_number("keep, unless it is 'all',", keep)
    cores = core_count() if workers is None else whole_number("workers", workers)
    # Processes would only take turns on one accelerator.
    patience = 0.0 if workers else _SECONDS_BEFORE_WORKERS if backends.device.type == "cpu" else math.inf
    listeners = _checked_callbacks(callbacks)
    feed = Feed(task, problem.seed) if isinstance(task, Task) else None
    fingerprint = _fingerprint(problem)

    folder = absolute(fresh_folder() if path is None else path)
    study = Study(folder, problem.goal, problem.seed, space)
    with writing_to(folder), borrowed(backends.device):
        earlier = None if overwrite else _resumable(folder, fingerprint)
        contents = earlier or store.Contents({"drifting": []}, {}, [])
        for trial in contents.trials:
            study.add(trial)
        with contextlib.closing(store.Store(folder, afresh=earlier is None)) as writer:
            writer.set_facts(**contents.facts | _opening_facts(problem, fingerprint, contents))
            proposer = Proposer(problem, feed, strategy, trials, study.trials, contents.decisions)
            ledger = Ledger(study, writer, proposer.explored.decisions, kept, timeout)
            total = trials or (len(strategy.candidates) if isinstance(strategy, Manual) else None)
            try:
                with shown(Status(study, total, timeout), progress):
                    Driver(problem, feed, ledger, proposer, listeners, cores).run(patience, total)
            except BaseException as error:
                study.stop_reason = f"{type(error).__name__} was raised"
                raise
            finally:
                drifting = sorted({*contents.facts["drifting"], *fingerprint.drifted()})
                writer.set_facts(stop_reason=study.stop_reason, notes=study.notes, drifting=drifting)
    return study


def _checked_strategy(strategy: Any) -> Strategy:
    if isinstance(strategy, type) and issubclass(strategy, Strategy):
        raise UsageError(f"strategy is the class {strategy.__name__}. Pass {strategy.__name__}() instead.")
    if strategy is not None and not isinstance(strategy, Strategy):
        raise UsageError(f"strategy must come from lanista.strategies, such as Grid(), not {strategy!r}.")
    return strategy or Random()


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    if not all(map(callable, listed)):
        raise UsageError(f"callbacks must be a list of functions callback(study, trial), not {callbacks!r}.")
    return listed


def _check(problem: Problem, timeout: Any, backend: str) -> None:
    if isinstance(problem.space, nn.Module) or not callable(problem.space):
        raise UsageError("The space must be a function builder(choose) that returns a candidate.")
    if isinstance(problem.task, Task):
        if problem.task.valid is None:
            raise UsageError("A search ranks candidates on validation data: give the Task valid=...")
        problem.goal.check_among(problem.task.metric_names, "List it in the Task's metrics.")
    elif not callable(problem.task):
        raise UsageError("The second argument must be a Task, or a function objective(candidate, trial).")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if problem.keep_epoch not in ("last", "best"):
        raise UsageError(f"keep_epoch must be 'last' or 'best', not {problem.keep_epoch!r}.")
    if backend != "local":
        raise UsageError(f"backend must be 'local', not {backend!r}.")


def _fingerprint(problem: Problem) -> Fingerprint:
    training = task_parts(problem.task) if isinstance(problem.task, Task) else {"objective": problem.task}
    settings = {"direction": str(problem.goal), "seed": problem.seed, "keep_epoch": problem.keep_epoch}
    return Fingerprint({"space builder": problem.space, **training, **settings})


def _resumable(folder: Path, fingerprint: Fingerprint) -> store.Contents | None:
    try:
        contents = store.read(folder)
    except UsageError:
        raise
    except LanistaError as error:
        raise LanistaError(f"{error}. Use another path, or overwrite=True.") from None
    if contents is None or all(trial.state == "failed" for trial in contents.trials):
        return None
    changes = fingerprint.changes(contents.facts["fingerprint"], contents.facts["drifting"])
    if not changes:
        return contents
    if any(trial.state == "complete" or (trial.state != "failed" and trial.history) for trial in contents.trials):
        raise refusal(folder, changes, "Undo the change, use another path, or pass overwrite=True to start afresh.")
    return None  # it holds no work to lose


def _opening_facts(problem: Problem, fingerprint: Fingerprint, contents: store.Contents) -> dict[str, Any]:
    return {
        "maximize": problem.goal.maximize,
        "minimize": problem.goal.minimize,
        "seed": problem.seed,
        "fingerprint": contents.facts.get("fingerprint", fingerprint.digests),
        "stop_reason": None,
        "notes": [],
    }
