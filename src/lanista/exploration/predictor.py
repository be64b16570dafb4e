"""Strategies that fit a small neural network to the scores so far, and try what it likes best."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanista.errors import whole_number
from lanista.exploration import growth
from lanista.exploration.axes import Axes
from lanista.exploration.conditions import Conditions
from lanista.exploration.layout import Layout, Table
from lanista.exploration.numerics import generator_for, one_thread
from lanista.exploration.standing import best_of, has_costs, standing
from lanista.exploration.stepwise import Stepwise, Turn, completed, kept
from lanista.space.decisions import Answer

MOST_ATTEMPTS, POOL, ENSEMBLE = 200, 1000, 3
# The networks are fitted anew whenever the number of ended trials has grown by this factor.
REFIT = 1.25


class Regressor:
    """An ensemble of MLPs that predicts a candidate's standing. It belongs to one search."""

    def __init__(self) -> None:
        self.table = Table()
        self._fitted_to: Any = None

    def update(self, turn: Turn, least: int) -> None:
        ended = turn.ended
        self.table.extend(Axes.of(turn.progress), turn.outcomes)
        count = min(least, len(ended))
        while (more := int(count * REFIT) + 1) <= len(ended):
            count = more
        numbers, targets = [outcome.number for outcome in ended[:count]], standing(ended[:count])
        self.layout = Layout(self.table)
        self.conditions = Conditions(self.layout, self.table.rows)
        if self._fitted_to != (evidence := (numbers, targets.tolist(), len(self.table.axes))):
            features = self.layout.features(self.table.rows[numbers])
            self._networks = [_fitted(features, 3 * (targets - 0.5), seed) for seed in range(ENSEMBLE)]
            self._fitted_to = evidence

    def best_first(self, rows: np.ndarray) -> np.ndarray:
        """The best of the distinct rows that are no trial yet."""
        asked = self.conditions.apply(rows)
        features = self.layout.features(asked)
        with one_thread():
            predicted = sum(network.predict(features) for network in self._networks)
        _, order = np.unique(predicted, return_index=True)
        return rows[list(itertools.islice((index for index in order if asked[index] not in self.table), MOST_ATTEMPTS))]


def _fitted(features: np.ndarray, targets: np.ndarray, seed: int) -> Any:
    from sklearn.neural_network import MLPRegressor

    network = MLPRegressor(hidden_layer_sizes=(16,), solver="lbfgs", alpha=1.0, max_iter=40, random_state=seed)
    with warnings.catch_warnings(action="ignore"), one_thread():  # it is stopped early on purpose
        return network.fit(features, targets)


def _regressor(strategy: Stepwise, turn: Turn, least: int) -> tuple[Regressor, np.random.Generator] | None:
    if not turn.can_model(2):
        return None
    regressor = kept(turn.progress, strategy, Regressor)
    regressor.update(turn, least)
    return regressor, generator_for(turn.key("pool"))


class NeuralPredictor(Stepwise):
    """After `samples` random trials, try the best of 1,000 random candidates by prediction (Wen et al. 2020).

    With `generations`, those candidates first evolve, with the prediction as their fitness.
    """

    def __init__(self, samples: int = 20, generations: int = 0) -> None:
        self.samples = whole_number("samples", samples, least=2)
        self.generations = whole_number("generations", generations, least=0)

    def attempts(self, turn: Turn) -> Iterator[Answer]:
        if turn.number < self.samples or not (found := _regressor(self, turn, self.samples)):
            return
        regressor, rng = found
        rows = drawn = regressor.best_first(regressor.layout.draw(POOL, rng))
        for _ in range(self.generations if len(rows) else 0):
            parents = rows[: MOST_ATTEMPTS // 8]
            rows = regressor.best_first(np.vstack([parents, regressor.layout.mutate(parents.repeat(3, 0), rng)]))
        # What has evolved is much alike, and may all be invalid.
        for attempt, row in enumerate([*rows[: MOST_ATTEMPTS // 8], *drawn] if self.generations else drawn):
            yield regressor.layout.answer(row, turn.key(f"new {attempt}"))


class Progressive(Stepwise):
    """Try `beam` candidates of each size in turn, as in Progressive NAS (Liu et al. 2018).

    Each extends one of the size before, and a predictor picks among the extensions.
    """

    def __init__(self, beam: int = 16) -> None:
        self.beam = whole_number("beam", beam, least=2)

    def attempts(self, turn: Turn) -> Iterator[Answer]:
        size = turn.number // self.beam
        scored = [(growth.sizes_of(turn, one.choices)[1], one) for one in turn.outcomes if has_costs(one)]
        # Where none of the size before has a score, or there is no larger size, it builds on the largest that has.
        while size and scored and growth.resized(turn, scored[0][1].choices, size) is None:
            size -= 1
        before = max((own for own, _ in scored if own < size), default=None)
        if before is None:
            yield from growth.smallest(turn)
            return
        parents = best_of([outcome for own, outcome in scored if own == before], self.beam)
        grown = [growth.resized(turn, parent.choices, size) or {} for parent in parents]
        is_known = any(growth.sizes_of(turn, outcome.choices)[1] == size for outcome in turn.outcomes)
        if is_known and (found := _regressor(self, turn, self.beam)):
            regressor, rng = found
            layout, picks = regressor.layout, rng.integers(len(grown), size=POOL)
            starts = np.array([layout.row(choices) for choices in grown])[picks]
            rows = regressor.best_first(np.where(np.isnan(starts), layout.draw(POOL, rng), starts))
            yield from (layout.answer(row, turn.key(f"new {at}")) for at, row in enumerate(rows))
        # The first of a size shows which decisions that brings.
        for attempt in range(growth.ATTEMPTS_PER_SIZE * len(grown)):
            yield completed(grown[attempt % len(grown)], turn.key(f"grown {attempt}"))
