"""The live display of a search."""

import collections
import contextlib
import math
import sys
import time
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lanista.study.study import Study
from lanista.study.trial import Trial


class Status:
    """One line: trials done, their rate, the time left and the best score so far."""

    def __init__(self, study: Study, total: int | None, timeout: float | None) -> None:
        self._study, self._total, self._timeout = study, total, timeout
        self._started = time.monotonic()
        self._ended: collections.Counter[str] = collections.Counter()
        self._unfinished: list[Trial] = []
        self._best: list[Trial] = []
        self._seen = 0
        self._done_before = self._done()

    def _done(self) -> int:
        """It looks only at what may have changed, as a study can have a million trials."""
        new = self._study.trials[self._seen :]
        self._seen += len(new)
        ended: list[Trial] = []
        watched, self._unfinished = self._unfinished + new, []
        for trial in watched:
            (ended if trial.has_ended else self._unfinished).append(trial)
        self._ended.update(trial.state for trial in ended)
        self._best = self._study.goal.ranked(self._best + ended)[:1]
        return self._ended.total()

    def __rich__(self) -> RenderableType:
        if self._study.stop_reason is not None and not self._unfinished:  # a stopped trial may have been reprieved
            self._ended, self._best, self._seen = collections.Counter(), [], 0
        done, elapsed = self._done(), time.monotonic() - self._started
        rate = (done - self._done_before) / max(elapsed, 1e-9)
        parts = [f"{done}/{self._total} trials" if self._total else f"{done} trials"]
        for state in ("stopped", "failed"):
            if count := self._ended[state]:
                parts.append(f"{count} {state}")
        if rate:
            parts.append(f"{rate:.1f}/s" if rate >= 1 else f"{_duration(1 / rate)} each")
        estimates = [self._timeout - elapsed] if self._timeout and self._timeout < math.inf else []
        estimates += [(self._total - done) / rate] if self._total and rate else []
        if estimates and self._study.stop_reason is None:
            parts.append(f"{_duration(max(0.0, min(estimates)))} left")
        for best in self._best:
            parts.append("best " + ", ".join(f"{name} {best.metrics[name]:.4g}" for name in self._study.goal.names))
        return bar(self._total, done, parts)


def bar(total: float | None, done: float, parts: list[str]) -> RenderableType:
    line = Table.grid(padding=(0, 1))
    line.add_row(ProgressBar(total, done, width=16), Text(" | ".join(parts)))
    return line


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


@contextlib.contextmanager
def shown(status: RenderableType, wanted: bool | None) -> Iterator[None]:
    """By default, only on a terminal or in a notebook."""
    console = Console(stderr=True)
    if wanted or (wanted is None and (console.is_terminal or console.is_jupyter)):
        with Live(status, console=console, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()):
            yield
    else:
        yield
