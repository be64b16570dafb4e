"""Any of Optuna's samplers as a strategy.

A sampler's random state and caches would make its proposals depend on how the search was interrupted. So each
proposal gets a fresh, freshly seeded copy, and all that lasts is an Optuna study rebuilt from the outcomes. Samplers
that keep their generations in that study, as CMA-ES and NSGA-II do, are taken through each trial again to rebuild them.
"""

import contextlib
import copy
import functools
import math
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanista.errors import UsageError, from_extra
from lanista.exploration.axes import Axes, Axis
from lanista.exploration.mutation import mutants
from lanista.exploration.replay import Replay
from lanista.exploration.standing import has_costs
from lanista.exploration.stepwise import Recorded, Stepwise, Turn, kept
from lanista.exploration.strategy import Outcome
from lanista.space.decisions import Answer, Continuous, Decision, Integer

# A sampler cannot know what was tried or is invalid, and may insist. After this many, its last idea is mutated.
MOST_ATTEMPTS = 3
# Optuna's time and memory grow with the length of a categorical list, so a longer one is given as a range.
MOST_CATEGORIES = 1000


class FromOptuna(Stepwise):
    """Propose what `sampler` suggests. The search's seed replaces the sampler's own."""

    def __init__(self, sampler: Any) -> None:
        if not isinstance(sampler, _optuna().samplers.BaseSampler):
            raise UsageError(f"FromOptuna takes a sampler, such as optuna.samplers.TPESampler(), not {sampler!r}.")
        if isinstance(sampler, _optuna().samplers.GridSampler | _optuna().samplers.BruteForceSampler):
            raise UsageError(f"{type(sampler).__name__} only works in Optuna's own loop. Use lanista.strategies.Grid.")
        if getattr(sampler, "_with_margin", False):
            raise UsageError("CmaEsSampler(with_margin=True) cannot be rebuilt from a study's trials. Leave it False.")
        if isinstance(sampler, _optuna().samplers.CmaEsSampler):
            from_extra("cmaes", "optuna", "FromOptuna")
        self.sampler = sampler

    def attempts(self, turn: Turn) -> Iterator[Answer]:
        objectives = next((len(outcome.costs) for outcome in turn.outcomes if has_costs(outcome)), 0)
        if not objectives:
            return
        progress, axes = turn.progress, Axes.of(turn.progress)
        if objectives > 1 and isinstance(self.sampler, _optuna().samplers.CmaEsSampler):
            raise UsageError("CmaEsSampler takes one objective. For several, use NSGAIISampler or TPESampler.")
        with _quiet():
            feed = functools.partial(self._feed, progress.seed, axes)
            replay = kept(progress, self, lambda: Replay(_Mirror(objectives), feed))
            scratch = copy.copy(replay.after(turn.outcomes))
        for attempt in range(MOST_ATTEMPTS):
            with _quiet():
                trial = scratch.study(self.sampler, turn.key(attempt)).ask()
            # If it is dropped, it stays in the scratch study as running, which steers samplers away from it.
            yield (answer := Recorded(functools.partial(_suggest, trial, axes)))
        yield from mutants(turn, answer.trace)

    def _feed(self, seed: int, axes: Axes, mirror: "_Mirror", outcome: Outcome) -> None:
        optuna = _optuna()
        study = mirror.study(self.sampler, f"{seed} {outcome.number} again")
        study.enqueue_trial({name: _to_optuna(axes[name], value) for name, value in outcome.choices.items()})
        trial = study.ask({name: _distribution(axes[name]) for name in outcome.choices})
        if outcome.state == "running":
            return
        if not isinstance(self.sampler, optuna.samplers.TPESampler | optuna.samplers.GPSampler):
            trial.relative_params  # noqa: B018  (sampling is what records a generation)
        trial.set_constraint("violation", outcome.violation)
        if outcome.state == "stopped":
            for epoch, costs in enumerate(outcome.curve or [outcome.costs]):
                if len(costs) == 1:
                    trial.report(costs[0], epoch)
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        elif outcome.violation and isinstance(self.sampler, optuna.samplers.CmaEsSampler):
            # It takes no constraints, but uses only the order of costs.
            study.tell(trial, 1e100 * outcome.violation)
        else:
            # Samplers ignore a failed trial, and so would go on failing. The worst cost teaches them.
            study.tell(trial, outcome.costs or [math.inf] * len(study.directions))


class _Mirror:
    """The trials as Optuna stores them."""

    def __init__(self, objectives: int) -> None:
        self._storage = _optuna().storages.InMemoryStorage()
        _optuna().create_study(storage=self._storage, study_name="mirror", directions=["minimize"] * objectives)

    def __copy__(self) -> "_Mirror":
        # The storage replaces a trial that changes, so copies may share them.
        trials = self._storage.get_all_trials(self._storage.get_study_id_from_name("mirror"), deepcopy=False)
        return copy.deepcopy(self, {id(trial): trial for trial in trials})

    def study(self, sampler: Any, key: str) -> Any:
        # Locks cannot be copied, and may as well be shared.
        locks = {id(part): part for part in _parts(sampler) if hasattr(part, "acquire")}
        fresh, rng = copy.deepcopy(sampler, locks), random.Random(key)
        # Optuna has no call that seeds an existing sampler, but each of its generators is some part's `rng`.
        for part in _parts(fresh):
            if isinstance(generator := getattr(part, "rng", part), np.random.RandomState):
                generator.seed(rng.getrandbits(32))
        return _optuna().Study("mirror", self._storage, fresh)


def _parts(sampler: Any) -> Iterator[Any]:
    """The attributes of a sampler, and of the samplers within it."""
    for part in vars(sampler).values():
        yield from _parts(part) if isinstance(part, _optuna().samplers.BaseSampler) else [part]


def _distribution(axis: Axis) -> Any:
    distributions, decision = _optuna().distributions, axis.decision
    if isinstance(decision, Continuous):
        return distributions.FloatDistribution(decision.low, decision.high, log=decision.log)
    if _is_small_range(decision):
        return distributions.IntDistribution(axis.value(0), axis.value(1))
    if not axis.levels:
        return distributions.FloatDistribution(0, 1)
    if axis.ordered or axis.levels > MOST_CATEGORIES:
        return distributions.IntDistribution(0, axis.levels - 1)
    return distributions.CategoricalDistribution(range(axis.levels))


def _is_small_range(decision: Decision) -> bool:
    """Whether Optuna, which stores every value as a float, can take these integers as they are."""
    return isinstance(decision, Integer) and max(-decision.low, decision.high) < 2**40


def _to_optuna(axis: Axis, value: Any) -> Any:
    """Numbers go as they are. Options go by their index, as Optuna takes only the plainest values."""
    if isinstance(axis.decision, Continuous) or _is_small_range(axis.decision):
        return value
    return round(axis.position(value) * (axis.levels - 1)) if axis.levels else axis.position(value)


def _suggest(trial: Any, axes: Axes, decision: Decision) -> Any:
    axis, name = axes(decision), decision.name
    distribution, kinds = _distribution(axis), _optuna().distributions
    with _quiet():
        if isinstance(distribution, kinds.CategoricalDistribution):
            value = trial.suggest_categorical(name, distribution.choices)
        elif isinstance(distribution, kinds.IntDistribution):
            value = trial.suggest_int(name, distribution.low, distribution.high)
        else:
            value = trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log)
    if isinstance(decision, Continuous) or _is_small_range(decision):
        return min(max(value, distribution.low), distribution.high)
    return axis.value(value / max(axis.levels - 1, 1))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging = _optuna().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


@functools.cache
def _optuna() -> Any:
    return from_extra("optuna", "optuna", "FromOptuna")
