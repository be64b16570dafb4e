"""Which choices matter: each one's share in a random forest's prediction of the trials' places.

A search tries good values together, so the effect of each choice taken alone would credit those that merely came along.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanista.markup import is_number
from lanista.report.forest import credits
from lanista.study.goal import Goal
from lanista.study.trial import Trial

LEAST_TRIALS = 12
_ABSENT = object()


def importances(trials: Sequence[Trial], goal: Goal) -> dict[str, float]:
    """Shares that sum to 1, the largest first. The trials are complete or stopped. Empty if nothing can be told."""
    names = list(dict.fromkeys(name for trial in trials for name in trial.choices))
    if len(trials) < LEAST_TRIALS or not names:
        return {}
    # Places, because one diverged loss would be all the variance. A trial that was stopped sooner is worse.
    keys = [(-len(one.history) if one.state == "stopped" else -math.inf, goal.costs(one.metrics)[0]) for one in trials]
    ranks = {key: place for place, key in enumerate(sorted(keys))}
    places = np.array([ranks[key] for key in keys], float)
    coded = [_coded([trial.choices.get(name, _ABSENT) for trial in trials]) for name in names]
    shares = credits([codes for codes, _ in coded], [is_ordered for _, is_ordered in coded], places)
    return {names[index]: float(shares[index]) for index in np.argsort(-shares, kind="stable") if shares.any()}


def _coded(values: Sequence[Any]) -> tuple[np.ndarray, bool]:
    """A code for each value, and whether the codes' order means anything."""
    are_numbers = all(value is _ABSENT or is_number(value) for value in values)
    keys = [-math.inf if one is _ABSENT else float(one) for one in values] if are_numbers else list(map(repr, values))
    return np.unique(keys, return_inverse=True)[1], are_numbers
