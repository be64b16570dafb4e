"""The search loop. It keeps the queue filled, trains trials itself, and runs the callbacks."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from lanista.errors import UsageError
from lanista.runtime.threads import KernelThreads
from lanista.study.crew import Crew
from lanista.study.ledger import Ledger
from lanista.study.problem import Problem, Ticket
from lanista.study.proposer import Proposer
from lanista.study.runner import LARGEST_COHORT, Runner
from lanista.study.study import Study
from lanista.study.trial import Trial
from lanista.training.feed import Feed

Callback = Callable[[Study, Trial], Any]
MOST_FAILURES_BEFORE_A_SUCCESS = 500


class Driver:
    def __init__(
        self,
        problem: Problem,
        feed: Feed | None,
        ledger: Ledger,
        proposer: Proposer,
        callbacks: Sequence[Callback],
        cores: int,
    ) -> None:
        self._problem, self._feed, self._ledger, self._proposer = problem, feed, ledger, proposer
        self._callbacks, self._cores = callbacks, cores
        self._has_succeeded = bool(ledger.study.ranked)
        self.report, self.outlook = ledger.report, ledger.outlook

    def run(self, patience: float, total: int | None) -> None:
        """`patience` is how long Python may be the bottleneck before workers are started."""
        ledger, study = self._ledger, self._ledger.study
        with contextlib.ExitStack() as stack:
            stack.callback(ledger.pause_all)
            if self._feed is not None:
                stack.enter_context(self._feed.reading())
            threads = stack.enter_context(KernelThreads(self._cores))
            runner = Runner(self._problem, self._feed, self, threads, self._cores)
            self._crew = crew = stack.enter_context(
                Crew(self._problem, ledger, runner, self._cores, patience, total or math.inf)
            )
            while ledger.fatal is None:
                self._announce()
                self._fill_queue()
                crew.pack_if_wanted()
                if not runner.advance(max(1, self._cores - crew.ready)) and not self._wait():
                    break
        if ledger.fatal is not None:
            raise ledger.fatal
        study.stop_reason = study.stop_reason or self._proposer.end_reason
        self._raise_if_fruitless()

    def claim(self) -> Ticket | None:
        if self._feed is None and self._crew.ready:
            return None
        self._fill_queue()
        return self._ledger.claim()

    def _fill_queue(self) -> None:
        ledger, proposer = self._ledger, self._proposer
        is_streamed = self._feed is not None and not self._feed.in_memory
        # Enough for workers to go on while this thread is busy, and no more, so that strategies learn early.
        depth = LARGEST_COHORT if is_streamed else 2 * self._cores - 1
        while ledger.queued < depth and proposer.end_reason is None and not ledger.is_closed:
            if accepted := proposer.consider_next(depth - ledger.queued):
                ledger.enqueue(*accepted)

    def _announce(self) -> None:
        ledger = self._ledger
        while ledger.unannounced:
            trial = ledger.unannounced.popleft()
            self._has_succeeded |= trial.state == "complete"
            if not self._has_succeeded and ledger.finished >= MOST_FAILURES_BEFORE_A_SUCCESS:
                ledger.study.stop_reason = f"its first {MOST_FAILURES_BEFORE_A_SUCCESS} trials failed"
            for callback in self._callbacks:
                callback(ledger.study, trial)

    def _wait(self) -> bool:
        """Wait a moment for the workers. Returns False if the search is over."""
        ledger = self._ledger
        with ledger.changed:
            may_propose = self._proposer.end_reason is None and not ledger.is_closed
            if ledger.unannounced or (may_propose and not ledger.queued):
                return True
            if ledger.running or ledger.queued:
                ledger.changed.wait(0.1)
                return True
            return False

    def _raise_if_fruitless(self) -> None:
        study, failure = self._ledger.study, self._ledger.first_failure
        if failure is not None and all(trial.state == "failed" for trial in study.trials):
            number, error = failure[0], failure[1].error
            error.add_note(f"Every trial failed. This is the error of trial {number}: {study.trials[number].choices}")
            raise error
        if not study.trials and (invalid := self._proposer.first_invalid) is not None:
            raise UsageError(
                f"Every candidate was ruled out by lanista.Invalid ({invalid}), until {study.stop_reason}."
            ) from invalid
