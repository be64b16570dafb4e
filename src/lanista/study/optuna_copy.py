"""A study as Optuna stores one, for its plots and its dashboard."""

import datetime
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lanista.errors import UsageError, from_extra
from lanista.space.decisions import Continuous, Decision, Integer
from lanista.study import store
from lanista.study.goal import Goal
from lanista.study.trial import Trial

_STATES = {"complete": "COMPLETE", "stopped": "PRUNED", "failed": "FAIL"}


def copy_to_optuna(folder: Path, trials: Sequence[Trial], goal: Goal, storage: Any, name: str | None) -> Any:
    optuna, contents = from_extra("optuna", "optuna", "to_optuna"), store.read(folder)
    if contents is None:
        raise UsageError(f"to_optuna reads the ranges of the choices from {folder}, where there is no longer a study.")
    if isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage):
        raise UsageError(f"storage is a database's URL or an Optuna storage. For a file, pass 'sqlite:///{storage}'.")
    distributions = {key: _distribution(optuna, decision) for key, decision in contents.decisions.items()}
    directions, name = ["maximize"] * len(goal.maximize) + ["minimize"] * len(goal.minimize), name or folder.name
    frozen = [_frozen(optuna, trial, goal, distributions) for trial in trials]
    try:
        copy = optuna.create_study(storage=storage, study_name=name, directions=directions)
    except optuna.exceptions.DuplicatedStudyError:
        raise UsageError(f"That storage has a study called {name!r} already. Pass another name.") from None
    copy.set_user_attr("metrics", list(goal.names))
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        copy.set_metric_names(list(goal.names))  # or its plots and dashboard say "Objective 0"
    copy.add_trials(frozen)
    return copy


def _plain(value: Any) -> Any:
    """Optuna's storages take only these."""
    return value if value is None or isinstance(value, bool | int | float | str) else repr(value)


def _distribution(optuna: Any, decision: Decision) -> Any:
    if isinstance(decision, Continuous):
        return optuna.distributions.FloatDistribution(decision.low, decision.high, log=decision.log)
    if isinstance(decision, Integer):
        return optuna.distributions.IntDistribution(decision.low, decision.high)
    return optuna.distributions.CategoricalDistribution(list(map(_plain, decision.values)))


def _frozen(optuna: Any, trial: Trial, goal: Goal, distributions: dict[str, Any]) -> Any:
    values = [trial.metrics.get(name, math.nan) for name in goal.names]
    has_values = trial.state in ("complete", "stopped") and not any(map(math.isnan, values))
    state = "FAIL" if trial.state == "complete" and not has_values else _STATES.get(trial.state, "RUNNING")
    # Optuna has curves only for one objective, and its dashboard sends attributes as strict JSON.
    first = goal.names[0] if len(goal.names) == 1 else None
    attributes = {name: value if math.isfinite(value) else str(value) for name, value in trial.metrics.items()}
    frozen = optuna.trial.create_trial(
        state=optuna.trial.TrialState[state],
        values=values if has_values else None,
        params={name: _plain(value) for name, value in trial.choices.items()},
        distributions={name: distributions[name] for name in trial.choices},
        intermediate_values={
            step: epoch[first] for step, epoch in enumerate(trial.history, 1) if first and first in epoch
        },
        user_attrs={"metrics": attributes, "fused": trial.fused} | ({"error": trial.error} if trial.error else {}),
    )
    frozen.datetime_start -= datetime.timedelta(seconds=trial.seconds)
    if trial.violation:
        frozen.set_constraint("violation", trial.violation)
    return frozen
