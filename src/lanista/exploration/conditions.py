"""Which decisions bring which others to life, learnt from the trials so far."""

import numpy as np

from lanista.exploration.layout import Layout


class Conditions:
    """Guesses which decisions a candidate will be asked, as only building it would tell for sure.

    Without this, changing the width of a layer that does not exist would look like something new to try. A decision
    is taken to need the values of a few earlier ones that were always there when it was asked.
    """

    MOST_GATES = 3

    def __init__(self, layout: Layout, rows: np.ndarray) -> None:
        self._layout = layout
        self._gates: list[tuple[int, int, int]] = []
        bits, asked = layout.bits(rows), ~np.isnan(rows)
        ordered = np.array([axis.ordered for axis in layout.axes])
        for column in np.flatnonzero(asked.any(0) & ~asked.all(0)).tolist():
            on, off = bits[asked[:, column], :column], bits[~asked[:, column], :column]
            allowed = np.where(ordered[:column], 2 * on.max(0) - on.min(0), np.bitwise_or.reduce(on))
            explained = (off & allowed) == 0
            for _ in range(self.MOST_GATES):
                if not explained.any():
                    break
                gate = int(explained.sum(0).argmax())
                self._gates.append((column, gate, int(allowed[gate])))
                explained = explained[~explained[:, gate]]

    def apply(self, rows: np.ndarray) -> np.ndarray:
        if not self._gates:
            return rows
        bits = self._layout.bits(rows)
        for column, gate, allowed in self._gates:
            bits[bits[:, gate] & allowed == 0, column] = 1
        return np.where(bits == 1, np.nan, rows)
