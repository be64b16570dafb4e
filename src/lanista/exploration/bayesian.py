"""Bayesian optimisation: try the candidate that a Gaussian process expects to improve most on the best."""

from collections.abc import Iterator

import numpy as np

from lanista.errors import whole_number
from lanista.exploration.gaussian_process import squared_distances
from lanista.exploration.numerics import generator_for, one_thread
from lanista.exploration.stepwise import Stepwise, Turn, kept
from lanista.exploration.surrogate import Surrogate
from lanista.space.decisions import Answer

MOST_ATTEMPTS = 40
# How many candidates are drawn anywhere, near the best trials, and in each round near the most promising so far.
ANYWHERE, NEAR_THE_BEST, PER_ROUND, ROUNDS = 64, 160, 96, 2


class Bayesian(Stepwise):
    """Model the scores with a Gaussian process, once `warmup` random trials have ended."""

    def __init__(self, warmup: int = 8) -> None:
        self.warmup = whole_number("warmup", warmup, least=2)

    def attempts(self, turn: Turn) -> Iterator[Answer]:
        if not turn.can_model(self.warmup):
            return
        surrogate = kept(turn.progress, self, Surrogate)
        rng = generator_for(turn.key("pool"))
        with one_thread():
            surrogate.update(turn.progress, turn.outcomes, turn.ended)
            rows, asked, promise = _pool(surrogate, rng)
        for attempt, index in enumerate(_in_order(surrogate, asked, promise)):
            yield surrogate.layout.answer(rows[index], turn.key(f"new {attempt}"))


def _pool(surrogate: Surrogate, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidates, the same with gaps where they will not be asked, and their promise.

    They are drawn anywhere and near the best trials, and then near the most promising of themselves.
    """
    layout, best = surrogate.layout, surrogate.best_rows
    near = best[(rng.random(NEAR_THE_BEST) ** 3 * min(len(best), 24)).astype(int)]
    rows = np.vstack([layout.draw(ANYWHERE, rng), layout.mutate(near, rng)])
    asked = surrogate.conditions.apply(rows)
    promise = surrogate.promise(asked)
    for _ in range(ROUNDS):
        _, distinct = np.unique(-promise, return_index=True)
        leaders = distinct[(rng.random(PER_ROUND) ** 2 * min(len(distinct), 6)).astype(int)]
        more = layout.mutate(asked[leaders], rng)
        more_asked = surrogate.conditions.apply(more)
        rows, asked = np.vstack([rows, more]), np.vstack([asked, more_asked])
        promise = np.concatenate([promise, surrogate.promise(more_asked)])
    return rows, asked, promise


def _in_order(surrogate: Surrogate, rows: np.ndarray, promise: np.ndarray) -> Iterator[int]:
    """Untried rows, the most promising first.

    One that is passed over was invalid. No trial ever lands there, so it would look promising for ever: from then
    on, prefer rows that are nearer to a trial than to anything invalid.
    """
    left, merit = np.ones(len(rows), dtype=bool), promise
    to_invalid = np.full(len(rows), np.inf)
    for attempt in range(MOST_ATTEMPTS):
        order = np.argsort(-merit, kind="stable")
        index = next((int(index) for index in order[left[order]] if rows[index] not in surrogate.table), None)
        if index is None:
            return
        yield index
        with one_thread():
            if attempt == 0:
                features = surrogate.layout.features(rows)
                evenly = np.exp(surrogate.layout.blocks.log_weight)[surrogate.layout.blocks.of_feature]
                to_valid = squared_distances(features, surrogate.features, evenly).min(1)
            to_invalid = np.minimum(to_invalid, squared_distances(features, features[[index]], evenly)[:, 0])
        left &= to_invalid > 1e-12
        merit = promise - 4 * (1 + attempt) * np.log1p(to_valid / np.maximum(to_invalid, 1e-12))
