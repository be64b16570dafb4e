"""Candidates as rows of numbers, for drawing, mutating and comparing hundreds at once.

A row holds a position for each known decision, or NaN where the builder does not ask it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lanista.exploration.axes import Axes, Axis
from lanista.exploration.gaussian_process import Blocks
from lanista.exploration.stepwise import draw
from lanista.exploration.strategy import Outcome
from lanista.space.decisions import Answer, Choices, Decision

# Longer lists of options share their indicator features.
MOST_INDICATORS = 64
# A short list of numbers also gets indicators, as it may hold indices and have no order after all.
SHORT_LIST = 12
# Where builders make up ever new names, decisions beyond about this many are left to chance.
MOST_COLUMNS = 256
# How much each kind of feature is first believed to matter: its weight in distances, and its linear variance.
POSITION, CATEGORY, LISTED_NUMBER = (9.0, 0.5), (1.1, 0.4), (0.45, 0.05)
SUM_WEIGHT = 0.5


class Table:
    """The trials as rows. Columns come in the order that trials first asked them, which a resume keeps."""

    def __init__(self) -> None:
        self.axes: list[Axis] = []
        self.rows = np.zeros((0, 0))
        self.depth = 0
        """About how many decisions one trial asks. It changes only when a column is added."""
        self._columns: dict[str, int] = {}
        self._seen: set[bytes] = set()

    def extend(self, axes: Axes, outcomes: Sequence[Outcome]) -> None:
        new = [outcome.choices for outcome in outcomes[len(self.rows) :]]
        for choices in new:
            for name in choices:
                if name not in self._columns and len(self.axes) < MOST_COLUMNS + 2 * len(choices):
                    self._columns[name], self.depth = len(self.axes), max(self.depth, len(choices))
                    self.axes.append(axes[name])
        rows = np.full((len(outcomes), len(self.axes)), np.nan)
        rows[: len(self.rows), : self.rows.shape[1]] = self.rows
        for row, choices in zip(rows[len(self.rows) :], new, strict=True):
            for name in choices.keys() & self._columns.keys():
                row[self._columns[name]] = axes[name].position(choices[name])
            self._seen.add(_fingerprint(row))
        self.rows = rows

    def __contains__(self, row: np.ndarray) -> bool:
        return _fingerprint(row) in self._seen


def _fingerprint(row: np.ndarray) -> bytes:
    asked = np.flatnonzero(~np.isnan(row))
    return asked.tobytes() + np.rint(row[asked] * 1e9).tobytes()


def _blocks(axis: Axis) -> Iterator[tuple[range, tuple[float, float]]]:
    """Each block of an axis's features, with its prior. A feature indicates one level, or is the position if -1."""
    if axis.ordered:
        yield range(-1, 0), POSITION
    if not axis.ordered or 2 < axis.levels <= SHORT_LIST:
        yield range(min(axis.levels, MOST_INDICATORS)), LISTED_NUMBER if axis.ordered else CATEGORY


class Layout:
    """The features, random draws and mutations of the rows of a table, as wide as it is now."""

    def __init__(self, table: Table) -> None:
        self.axes = axes = list(table.axes)
        self._column_of = {axis.decision.name: column for column, axis in enumerate(axes)}
        self._levels = np.array([axis.levels for axis in axes], dtype=float)
        self._steps = np.maximum(self._levels - 1, 1)
        self._ordered = np.array([axis.ordered for axis in axes], dtype=bool)
        features: list[tuple[int, int]] = []
        blocks: list[tuple[int, float, float]] = []
        alike = defaultdict(list)
        for column, axis in enumerate(axes):
            options = repr({**vars(axis.decision), "name": None})
            for levels, prior in _blocks(axis):
                alike[options, len(levels), prior].append(range(len(features), len(features) + len(levels)))
                features += [(column, level) for level in levels]
                blocks.append((len(levels), *prior))
        self._columns, self._level = np.array(features).T
        # Decisions with the same options, such as each layer's operation, often favour the same ones. Their sums
        # are features too, so what is learnt of one layer carries over to the rest.
        self._summed = [np.array(members) for members in alike.values() if len(members) > 1]
        blocks += [
            (size, SUM_WEIGHT * prior[0], prior[1]) for (_, size, prior), members in alike.items() if members[1:]
        ]
        sizes, weights, slopes = np.array(blocks).T
        # The more decisions there are, the less each one matters.
        owners = np.repeat(np.arange(len(blocks)), sizes.astype(int))
        self.blocks = Blocks(owners, np.log(weights / table.depth), np.log(slopes / table.depth))

    def features(self, rows: np.ndarray) -> np.ndarray:
        """A decision that is not asked lies in the middle of its options."""
        level = np.rint(rows * self._steps)
        if self._levels.max() > MOST_INDICATORS:
            level %= MOST_INDICATORS
        own = (level[:, self._columns] == self._level) * 0.5**0.5
        lines = self._level < 0
        centred = rows[:, self._columns[lines]] - 0.5
        own[:, lines] = np.where(np.isnan(centred), 0, centred)
        return np.hstack([own, *(own[:, members].sum(1) for members in self._summed)])

    def row(self, choices: Choices) -> np.ndarray:
        axes = ((axis, axis.decision.name) for axis in self.axes)
        return np.array([axis.position(choices[name]) if name in choices else np.nan for axis, name in axes])

    def answer(self, row: np.ndarray, key: str) -> Answer:
        """Gives the choices of a row without gaps, and draws those of decisions that have no column."""

        def answer(decision: Decision) -> Any:
            column = self._column_of.get(decision.name)
            return draw(key, decision) if column is None else self.axes[column].value(float(row[column]))

        return answer

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        uniform = rng.random((count, len(self.axes)))
        return np.where(self._levels > 0, np.floor(uniform * self._levels) / self._steps, uniform)

    def mutate(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Change one decision or a few in each row, and fill its gaps, as the change may bring them to life."""
        count, width = rows.shape
        asked = ~np.isnan(rows) & (self._levels != 1)
        lots = rng.random(rows.shape) + ~asked
        rate = rng.random((count, 1)) ** 2 * min(0.5, 8 / width)
        changed = (lots == lots.min(1, keepdims=True)) | (lots < rate)
        # Steps come in all sizes, so that the same move explores at first and polishes later.
        step = rng.standard_normal(rows.shape) * 0.5 * 0.03 ** rng.random((count, 1))
        whole = np.copysign(np.ceil(np.abs(step) * self._steps), step)
        nudged = np.where(self._levels > 0, (np.rint(rows * self._steps) + whole) / self._steps, rows + step)
        fresh = self.draw(count, rng)
        moved = np.where(self._ordered & (rng.random(rows.shape) < 0.7), np.clip(nudged, 0, 1), fresh)
        return np.where(asked, np.where(changed, moved, rows), fresh)

    def bits(self, rows: np.ndarray) -> np.ndarray:
        """Each value as one of 62 bits, in order where there is one. The lowest bit stands for a gap."""
        bins = np.where(self._ordered, np.rint(rows * 60), np.rint(rows * self._steps) % 61)
        return np.left_shift(1, np.where(np.isnan(rows), 0, bins + 1).astype(np.int64))
