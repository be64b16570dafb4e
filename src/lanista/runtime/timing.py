"""Where the time goes."""

import time
from typing import Any


class Timings(dict[str, float]):
    """Seconds by activity. `with timings.of(activity)` adds to one; such blocks must not nest or yield."""

    def add(self, activity: str, seconds: float) -> None:
        self[activity] = self.get(activity, 0.0) + seconds

    def of(self, activity: str) -> "Timings":
        self._activity = activity
        return self

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *exception: Any) -> None:
        self.add(self._activity, time.perf_counter() - self._start)
