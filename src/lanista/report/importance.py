"""Which choices matter: how much worse a random forest predicts the trials' places when one choice is shuffled.

A search tries good values together, so the effect of each choice taken alone would credit those that merely came along.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanista.study.goal import Goal
from lanista.study.trial import Trial

LEAST_TRIALS = 12


def importances(trials: Sequence[Trial], goal: Goal) -> dict[str, float]:
    """Shares that sum to 1, the largest first. The trials are complete or stopped. Empty if nothing can be told."""
    names = list(dict.fromkeys(name for trial in trials for name in trial.choices))
    if len(trials) < LEAST_TRIALS or not names:
        return {}
    from sklearn.ensemble import RandomForestRegressor

    # Places, because one diverged loss would be all the variance. A trial that was stopped sooner is worse.
    keys = [(-len(one.history) if one.state == "stopped" else -math.inf, goal.costs(one.metrics)[0]) for one in trials]
    ranks = {key: place for place, key in enumerate(sorted(keys))}
    places = np.array([ranks[key] for key in keys], float)
    table = np.column_stack([_coded([trial.choices.get(name) for trial in trials], places) for name in names])
    share = min(1.0, 20 / len(names))
    forest = RandomForestRegressor(32, min_samples_leaf=3, max_features=share, random_state=0).fit(table, places)
    fit, dice, losses = forest.score(table, places), np.random.default_rng(0), {}
    for name, column in zip(names, table.T, strict=True):
        original = column.copy()
        dice.shuffle(column)
        losses[name], column[:] = max(0.0, fit - forest.score(table, places)), original
    total = sum(losses.values())
    return {name: losses[name] / total for name in sorted(names, key=lambda name: -losses[name]) if total > 1e-9}


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _coded(values: Sequence[Any], places: np.ndarray) -> np.ndarray:
    """Numbers by their order, and options by their mean place, so that one split can part the good from the bad."""
    if all(value is None or is_number(value) for value in values):
        return np.unique([-math.inf if value is None else float(value) for value in values], return_inverse=True)[1]
    codes = np.unique(list(map(repr, values)), return_inverse=True)[1]
    return (np.bincount(codes, places) / np.bincount(codes))[codes]
