"""`Search`: one budget, one judge, and the best placement that it has seen."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from lanista.placement.problem import UNFIT, Problem

Judge = Callable[[np.ndarray], float]


class Search:
    """A judge other than the problem is taken to be slow: it sees a placement once, and only if it fits."""

    def __init__(
        self,
        problem: Problem,
        seconds: float,
        samples: float = math.inf,
        seed: int = 0,
        workers: int = 1,
        judge: Judge | None = None,
    ) -> None:
        self.problem, self.seconds, self.workers, self.judge = problem, seconds, workers, judge
        self.rng, self.most_samples, self.samples = np.random.default_rng(seed), samples, 0
        self.best, self.least, self.bound = np.zeros(0, int), math.inf, 0.0
        self.history: list[tuple[int, float]] = []
        """After how many samples each new best came, and its score."""
        self.finalists: list[tuple[float, np.ndarray]] = []
        """The results of whole runs of a method, best first and one for each score."""
        self.judged: dict[bytes, float] = {}
        self._began, self._lock = time.monotonic(), threading.Lock()

    @property
    def seconds_left(self) -> float:
        return self._began + self.seconds - time.monotonic()

    @property
    def progress(self) -> float:
        """From 0 to 1. A budget of samples is counted in them, so that a seed repeats a search that ends on it."""
        if self.seconds_left <= 0 or self.least <= self.bound * (1 + 1e-7):
            return 1.0
        return (
            self.samples / self.most_samples if self.most_samples < math.inf else 1 - self.seconds_left / self.seconds
        )

    @property
    def is_over(self) -> bool:
        return self.progress >= 1

    def stop(self) -> None:
        self.seconds = 0.0

    def scores(self, placements: Iterable[np.ndarray]) -> np.ndarray:
        """Of a batch, which the workers share. Those that a slow judge had no budget left for are NaN."""
        rows = list(placements)
        parts = self.together(lambda worker: [self._score(row) for row in rows[worker :: self.workers]])
        scores = np.empty(len(rows))
        for worker, part in enumerate(parts):
            scores[worker :: self.workers] = part
        return scores

    def _score(self, where: np.ndarray) -> float:
        score, key = self.problem.score(where), where.astype(np.int16).tobytes()
        with self._lock:
            if self.judge and self.is_over and self.least < UNFIT:
                return self.judged.get(key, math.nan)
            if self.judge and self.samples >= self.most_samples:
                return math.nan
            self.samples += 1
        if self.judge and score < UNFIT:
            score = self.judged[key] = self.judged[key] if key in self.judged else min(self.judge(where), UNFIT)
        self._note(where, score)
        return score

    def submit(self, where: np.ndarray, score: float | None = None) -> float:
        """Enter the result of a run."""
        where, score = where.copy(), self.problem.score(where) if score is None else score
        self._note(where, score)
        with self._lock:
            if not any(math.isclose(score, other, rel_tol=1e-9) for other, _ in self.finalists):
                self.finalists = sorted([*self.finalists, (score, where)], key=lambda entry: entry[0])
        return score

    def _note(self, where: np.ndarray, score: float) -> None:
        with self._lock:
            if score < self.least * (1 - 1e-12):
                self.best, self.least = where.copy(), score
                self.history.append((self.samples, score))

    def together(self, work: Callable[[int], Any]) -> list[Any]:
        """Calls `work` with the number of each worker, on a thread of its own."""
        if self.workers == 1:
            return [work(0)]
        with ThreadPoolExecutor(self.workers, "lanista-placement") as pool:
            try:
                return list(pool.map(work, range(self.workers)))
            except BaseException:
                self.stop()
                raise
