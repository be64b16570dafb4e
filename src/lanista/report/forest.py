"""A random forest that is grown only to learn which columns predict a target.

Importing scikit-learn's takes several times as long as all the rest of a report. Here the trees grow together, a level
at a time, and are not kept. Each split is credited with how well it sorts the rows that its tree did not draw, so a
column of noise earns nothing on average (Li et al., 2019, "A debiased MDI feature importance measure").
"""

from collections.abc import Sequence

import numpy as np

_BINS, _DEPTH, _LEAST_LEAF, _COLUMNS_AT_ONCE = 16, 7, 3, 20


def credits(columns: Sequence[np.ndarray], are_ordered: Sequence[bool], target: np.ndarray) -> np.ndarray:
    """Each column's share of what the forest predicts, or zeros if it does no better than the mean.

    A column has a code from 0 up for each row.
    """
    dice, rows = np.random.default_rng(0), len(target)
    trees = int(np.clip(20_000 // rows, 24, 200))  # few rows need many trees, and can afford them
    drawn = dice.multinomial(rows, np.full(rows, 1 / rows), trees)
    bins = np.stack([_binned(*column, drawn, target) for column in zip(columns, are_ordered, strict=True)])
    tree, row = np.indices(drawn.shape).reshape(2, -1)
    weight, wanted = drawn.ravel().astype(float), target[row]
    node, credit = tree, np.zeros(len(columns))
    guess = _means(node, weight, wanted)[node]
    for _ in range(_DEPTH):
        # Sorted, so that a tie goes to the earlier column.
        offered = np.sort(dice.random((trees, len(columns))).argsort()[:, :_COLUMNS_AT_ONCE]).T
        values = np.stack([bins[column, np.arange(trees)].ravel() for column in offered])
        pick, cut = _best_splits(values, node, weight, wanted)
        is_above = values[pick[node], np.arange(len(node))] > cut[node]
        column = offered[pick[node], tree]
        node = np.unique(2 * node + is_above, return_inverse=True)[1]
        before, guess = guess, _means(node, weight, wanted)[node]
        credit += np.bincount(column, (weight == 0) * (guess - before) * (wanted - before), len(columns))
    unseen = _means(row, (weight == 0).astype(float), guess)
    credit = credit.clip(0) * (np.mean((unseen - target) ** 2) < target.var())
    return credit / (credit.sum() or 1)


def _means(groups: np.ndarray, weight: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A group without weight gets the mean of all."""
    counts, sums = np.bincount(groups, weight), np.bincount(groups, weight * values)
    return np.where(counts, sums / counts.clip(1), sums.sum() / counts.sum())


def _binned(codes: np.ndarray, is_ordered: bool, drawn: np.ndarray, target: np.ndarray) -> np.ndarray:
    """For each tree. Options are put in order of their mean target, so that one split parts the good from the bad."""
    count = codes.max() + 1
    order = np.broadcast_to(np.arange(count), (len(drawn), count))
    if not is_ordered:
        groups = (count * np.arange(len(drawn))[:, None] + codes).ravel()
        means = _means(groups, drawn.ravel(), np.tile(target, len(drawn)))
        order = means.reshape(-1, count).argsort().argsort()
    return (order * _BINS // count).astype(np.int8)[:, codes]


def _best_splits(
    values: np.ndarray, node: np.ndarray, weight: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each node, which of `values` to cut, and above which bin. Nothing lies above the cut of a leaf."""
    nodes, weighted = node.max() + 1, weight * target
    best, pick, cut = np.zeros(nodes), np.zeros(nodes, int), np.full(nodes, _BINS)
    for index, column in enumerate(values):
        cells = node * _BINS + column
        below, sums = (np.bincount(cells, w, nodes * _BINS).reshape(nodes, -1).cumsum(1) for w in (weight, weighted))
        count, above = below[:, -1:], below[:, -1:] - below
        gains = (sums * count - below * sums[:, -1:]) ** 2 / (below * above).clip(1)
        gains *= np.minimum(below, above) >= _LEAST_LEAF
        is_better = gains.max(1) > best
        best[is_better], pick[is_better], cut[is_better] = gains.max(1)[is_better], index, gains.argmax(1)[is_better]
    return pick, cut
