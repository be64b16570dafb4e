"""What a Gaussian process makes of the trials so far: how promising any candidate is."""

from collections.abc import Sequence

import numpy as np

from lanista.exploration.axes import Axes
from lanista.exploration.conditions import Conditions
from lanista.exploration.gaussian_process import Kernel, Posterior, log_chance, log_expected_gain
from lanista.exploration.layout import Layout, Table
from lanista.exploration.standing import comparable_costs, overall, places, shares, violations
from lanista.exploration.stepwise import count_settled
from lanista.exploration.strategy import Outcome, Progress

# These bound the time of a suggestion, however long the search.
MOST_FITTED, MOST_MODELLED, MOST_RUNNING = 96, 144, 96


class Evidence:
    """At most `most` of the ended trials, best first, with their scores on a scale that suits a Gaussian."""

    def __init__(self, ended: Sequence[Outcome], most: int) -> None:
        place, violation = places(ended), violations(ended)
        order = np.argsort(overall(place, violation), kind="stable")
        if len(ended) > most:
            # The best say where to look, the latest what has just been ruled out, and the rest give the outline.
            chosen = np.zeros(len(ended), dtype=bool)
            chosen[order[: most // 2]] = chosen[-most // 4 :] = True
            others = order[~chosen[order]]
            chosen[others[np.linspace(0, len(others) - 1, most - chosen.sum()).astype(int)]] = True
            order = order[chosen[order]]
        trials = [ended[index] for index in order]
        self.numbers = np.array([outcome.number for outcome in trials])
        self.rough = np.array([outcome.state == "stopped" for outcome in trials], dtype=float)
        self.usable = violation[order] == 0
        self.objectives = place.shape[1]
        costs = comparable_costs(trials, self.objectives)
        columns = [_warp(place[order, column], costs[:, column]) for column in range(self.objectives)]
        if not self.usable.all():
            # Whether a trial is of use is one more output, which is positive where it is not.
            columns.append(np.where(self.usable, -0.6, 0.3 + 2 * shares(violation[order])))
        self.targets = np.column_stack(columns)


def _warp(place: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Scores in the order of `place`, as far apart as `costs` are, with the worst drawn in by a logarithm.

    Raw costs would let one diverged trial flatten all the rest. Ranks alone would make the crowd around the best
    trial look like a steep pit, which the search would never leave.
    """
    share = shares(place)
    # A little of the rank keeps apart the trials that differed only later, or only among the very worst.
    scores = 0.05 * share
    finite = costs[np.isfinite(costs)] / 2
    if len(finite) and finite.min() < finite.max():
        excess = np.sort(np.clip(costs / 2, finite.min(), finite.max())) - finite.min()
        typical = np.quantile(excess[excess > 0], 0.5)
        spaced = np.logaddexp(np.log(np.maximum(excess, 1e-300)) - np.log(typical), 0)
        spaced = np.minimum(spaced - spaced[0], 3.0)
        scores += np.interp(share * len(share) - 0.5, np.arange(len(spaced)), spaced)
    return (scores - scores.mean()) / max(scores.std(), 1e-9)


class Surrogate:
    """Keeps what is slow to work out. Each part is a function of the outcomes, so keeping it changes nothing."""

    def __init__(self) -> None:
        self.table = Table()
        self._ended: list[Outcome] = []
        self._sifted: list[Outcome] = []
        self._shortlist: list[Outcome] = []
        self._fitted_to: list[Outcome] = []
        self._width = 0

    def update(self, progress: Progress, outcomes: Sequence[Outcome], ended: list[Outcome]) -> None:
        self.table.extend(Axes.of(progress), outcomes)
        rows = self.table.rows
        if self._width != rows.shape[1]:
            self.layout, self._width, self._fitted_to = Layout(self.table), rows.shape[1], []
        # The slow parts read only the trials before the first that is running, as those never change.
        settled = count_settled(outcomes)
        if self._sifted != (old := ended[: max(settled // MOST_MODELLED - 1, 0) * MOST_MODELLED]):
            self._sifted, self._shortlist = old, _sift(old)
        if self._ended != (candidates := self._shortlist + ended[len(old) :]):
            self._evidence, self._ended = Evidence(candidates, MOST_MODELLED), candidates
        if self._fitted_to != (early := ended[: _milestone(settled if 2 * settled > len(ended) else len(ended))]):
            evidence = Evidence(early, MOST_FITTED)
            known = rows[evidence.numbers]
            self._kernel = Kernel.fit(self.layout.blocks, self.layout.features(known), evidence.targets, evidence.rough)
            self.conditions, self._fitted_to = Conditions(self.layout, known), early
        evidence = self._evidence
        running = [outcome.number for outcome in outcomes if outcome.state == "running"][-MOST_RUNNING:]
        self.best_rows = rows[evidence.numbers]
        self.features = self.layout.features(rows[[*evidence.numbers, *running]])
        self._posterior = Posterior(self._kernel, self.features, evidence.targets, evidence.rough)
        fitted = self._posterior.fitted
        hopeful = (fitted[len(evidence.numbers) :, evidence.objectives :] < 0).all(1)
        scores = fitted[np.concatenate([evidence.usable, hopeful]), : evidence.objectives]
        self._to_beat = scores.min(0, keepdims=True) if evidence.objectives == 1 and len(scores) else scores

    def promise(self, rows: np.ndarray) -> np.ndarray:
        """The log of the expected improvement, times the chance of being of use."""
        mean, deviation = self._posterior.predict(self.layout.features(rows))
        objectives = self._evidence.objectives
        # Cubed, or the fine costs of trials that break a constraint outweigh even a slim chance of keeping it.
        promise = 3 * log_chance(-mean[:, -1] / deviation) if mean.shape[1] > objectives else np.zeros(len(rows))
        if len(self._to_beat):
            # How far the candidate is from being dominated. With one objective, its lead over the best.
            leads = [self._to_beat[:, column] - mean[:, column, None] for column in range(objectives)]
            promise += log_expected_gain(np.maximum.reduce(leads).min(1), deviation)
        return promise


def _sift(ended: Sequence[Outcome]) -> list[Outcome]:
    """The trials that are worth ranking again at each suggestion. They are numbered from 0, without gaps."""
    return [ended[number] for number in np.sort(Evidence(ended, MOST_MODELLED).numbers)] if ended else []


def _milestone(count: int) -> int:
    """`count`, rounded down by less than an eighth. The kernel is fitted again only when this grows."""
    return count - count % (1 << max(count.bit_length() - 4, 0))
