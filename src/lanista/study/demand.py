"""Whether a search that trains in its own process would gain from workers, judged by watching it work."""

import math
import statistics
import time

from lanista.study.ledger import Ledger
from lanista.study.runner import Runner
from lanista.study.sites import Site

TICK = 0.1
_SECONDS_TO_START, _SECONDS_TO_HAND_OVER = 3.0, 0.0005
# A task's trial that PyTorch steps is sure to keep its thread busy.
_PATIENCE_IF_UNFUSED = 0.3


class Demand:
    def __init__(self, ledger: Ledger, runner: Runner, site: Site, total: float) -> None:
        self.patience = _PATIENCE_IF_UNFUSED if site.has_gpus and site.patience == math.inf else site.patience
        """How long Python may be the bottleneck. It is 0 if the user asked for workers."""
        self._ledger, self._runner, self._total = ledger, runner, total
        self._cores, self._has_gpus, self._is_task = site.cores, site.has_gpus, runner.feed is not None
        self._started, self._finished_before = time.monotonic(), ledger.finished
        self._busy_seconds = self._seconds_waited = 0.0

    def calls_for_workers(self) -> bool:
        """Ask once every `TICK`."""
        runner = self._runner
        earlier, self._seconds_waited = self._seconds_waited, runner.cohorts.seconds_waited
        is_busy = self._is_held_up_by_python(self._seconds_waited - earlier) or (self._has_gpus and runner.uses_gpu)
        self._busy_seconds = self._busy_seconds + TICK if is_busy else 0.0
        is_sure = self._is_task and runner.is_unfused
        patience = min(self.patience, _PATIENCE_IF_UNFUSED) if is_sure else self.patience
        if self._busy_seconds <= patience or not self._ledger.queued:
            return False
        return not (self.patience and (self._ends_before_workers_start or self._are_trials_trivial))

    @property
    def _done(self) -> int:
        return self._ledger.finished - self._finished_before

    def _is_held_up_by_python(self, waited_for_kernels: float) -> bool:
        # The first compiled trials look busy too, while they load their kernels.
        is_steady = self._runner.is_unfused or self._done >= 2 * self._cores
        return is_steady and waited_for_kernels < 0.1 * TICK and self._runner.threads.busy < self._cores - 1

    @property
    def _ends_before_workers_start(self) -> bool:
        left = self._total - len(self._ledger.study.trials)
        return (time.monotonic() - self._started) * left < _SECONDS_TO_START * self._done

    @property
    def _are_trials_trivial(self) -> bool:
        """Whether handing one to a worker would cost more than running it."""
        latest = [trial.seconds for trial in self._ledger.study.trials[-16:] if trial.has_ended]
        return not self._is_task and bool(latest) and statistics.median(latest) < _SECONDS_TO_HAND_OVER
