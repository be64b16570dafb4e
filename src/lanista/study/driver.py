"""The search loop. It keeps the queue filled, trains trials itself, and runs the callbacks."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from lanista.runtime.threads import KernelThreads
from lanista.study import briefing
from lanista.study.crew import Crew
from lanista.study.custody import Custody, Hand
from lanista.study.ledger import Ledger
from lanista.study.parcel import Parcel
from lanista.study.problem import Problem, Ticket
from lanista.study.proposer import Proposer
from lanista.study.runner import Runner
from lanista.study.scout import Scout
from lanista.study.sites import Site
from lanista.study.study import Study
from lanista.study.trial import Trial
from lanista.training.feed import Feed

Callback = Callable[[Study, Trial], Any]
MOST_FAILURES_BEFORE_A_SUCCESS = 500
# An objective function this quick gains more from up-to-date proposals than from worker processes.
_QUICK_SECONDS = 0.05


class Driver:
    def __init__(
        self,
        problem: Problem,
        feed: Feed | None,
        ledger: Ledger,
        proposer: Proposer,
        callbacks: Sequence[Callback],
        site: Site,
        time_limit: float | None,
    ) -> None:
        self._problem, self._feed, self._ledger, self._proposer = problem, feed, ledger, proposer
        self._callbacks, self._site = callbacks, site
        self._cores = 1 if site.is_remote else site.cores
        may_plan = feed is not None and problem.sharing is None
        has_gpus = site.has_gpus and not site.is_remote
        self._custody = Custody(ledger, time_limit, may_plan, has_gpus, stays_home=site.is_one_process)
        self._parcel = Parcel(problem, ledger.study.path)
        self._hand = Hand(self._custody, is_driver=True)
        self.report, self.outlook = self._hand.report, ledger.outlook

    def run(self, total: int | None) -> None:
        ledger, study = self._ledger, self._ledger.study
        with contextlib.ExitStack() as stack:
            stack.callback(ledger.pause_all)
            stack.callback(self._parcel.close)
            scout = Scout(self._parcel, self._custody, is_wary=self._site.is_remote)
            self._proposer.employ(stack.enter_context(contextlib.closing(scout)))
            if self._feed is not None:
                stack.enter_context(self._feed.reading())
            self._work(total)
        if ledger.fatal is not None:
            raise ledger.fatal
        study.stop_reason = study.stop_reason or self._proposer.end_reason
        self._proposer.is_ready()  # so that it knows which parents a longer search would still need
        if self._proposer.lineage is not None:
            ledger.drop_retired_parents()
        self._proposer.briefing.catch_up(fully=True)
        if ruled_out := self._proposer.infeasible:
            study.notes.append(f"The constraints ruled out {ruled_out:,} of the candidates before training.")
        if self._problem.stopper and ledger.has_succeeded and not any(trial.history for trial in study.trials):
            study.notes.append("The stopper had nothing to judge: call trial.report(...) after each epoch.")
        self._raise_if_fruitless()

    def _work(self, total: int | None) -> None:
        ledger = self._ledger
        with KernelThreads(self._cores) as threads:
            self._runner = runner = Runner(self._problem, self._feed, self, threads, self._cores)
            with Crew(self._site, self._parcel, self._custody, runner, total or math.inf) as self._crew:
                while ledger.fatal is None:
                    self._announce()
                    self._fill_queue(self._reserve(), is_drained=bool(self._crew.ready))
                    self._crew.pack_if_wanted()
                    if not runner.advance(max(1, self._cores - self._crew.ready)) and not self._wait():
                        break
            if ledger.fatal is None:
                self._announce()

    def claim(self) -> Ticket | None:
        if self._crew.is_isolating or (self._feed is None and self._crew.ready):
            return None
        self._fill_queue(max(1, self._reserve()))
        with self._ledger.changed:  # a worker may have died meanwhile, leaving suspects
            return None if self._crew.is_isolating else self._hand.claim()

    def _reserve(self) -> int:
        """How many trials wait in the queue: enough for workers to go on while this thread is busy."""
        runner, site = self._runner, self._site
        in_cohorts = site.has_gpus or (runner.feed is not None and not runner.feed.in_memory)
        if not self._proposer.briefing.learns:
            return runner.tuner.size * site.shares if in_cohorts else 2 * site.cores - 1
        # A proposal that waits was made without the latest results. One is kept to show the crew that there is work.
        if not (self._crew.ready or site.has_gpus or self._crew.is_isolating):
            if not self._may_want_workers():
                return 0
            if not runner.is_unfused:
                return 1
        return max(site.cores, self._company() * site.shares * in_cohorts)

    def _may_want_workers(self) -> bool:
        latest = self._ledger.study.trials[-8:]
        is_quick = self._feed is None and latest and all(trial.seconds < _QUICK_SECONDS for trial in latest)
        return self._crew.may_grow and not (is_quick and self._site.patience)

    def _company(self) -> int:
        # On a GPU, a cohort costs little more than one of its members.
        is_on_gpu = self._site.has_gpus or self._problem.backends.device.type != "cpu"
        smallest = briefing.SMALLEST_BATCH * (2 if is_on_gpu else 1)
        return briefing.batch_size(self._ledger.finished, smallest)

    def _fill_queue(self, depth: int, is_drained: bool = False) -> None:
        """Workers may drain it as fast as it fills, so then only `depth` are added: the callbacks must get a turn."""
        ledger, proposer = self._ledger, self._proposer
        left = depth if is_drained else math.inf
        if proposer.briefing.learns:
            ledger.company = self._company()
        while left and proposer.is_ready() and ledger.queued < depth and not ledger.is_closed:
            if accepted := proposer.consider_next(depth - ledger.queued):
                ledger.enqueue(*accepted)
                left -= 1

    def _announce(self) -> None:
        ledger = self._ledger
        while ledger.unannounced:
            trial = ledger.unannounced.popleft()
            is_at_the_limit = not ledger.has_succeeded and ledger.finished >= MOST_FAILURES_BEFORE_A_SUCCESS
            if is_at_the_limit and not any(other.state == "stopped" for other in ledger.study.trials):
                ledger.study.stop_reason = f"its first {MOST_FAILURES_BEFORE_A_SUCCESS} trials failed"
            for callback in self._callbacks:
                callback(ledger.study, trial)

    def _wait(self) -> bool:
        """Wait a moment for the workers. Returns False if the search is over."""
        ledger = self._ledger
        may_propose = self._proposer.is_ready() and not ledger.is_closed
        with ledger.changed:
            # A trial that has ended since then is still unannounced.
            if ledger.unannounced or (may_propose and not ledger.queued):
                return True
            if ledger.running or ledger.queued:
                ledger.changed.wait(0.1)
                return True
        return self._reprieve()

    def _reprieve(self) -> bool:
        """If every trial that outlived the others has failed, the best stopped one was not beaten after all."""
        ledger, goal = self._ledger, self._problem.goal
        stopped = [trial for trial in ledger.study.trials if trial.state == "stopped"]
        if ledger.is_closed or ledger.has_succeeded or not stopped:
            return False
        ledger.reprieve(min(stopped, key=lambda trial: (-len(trial.history), goal.standing(trial))))
        return True

    def _raise_if_fruitless(self) -> None:
        study, failure = self._ledger.study, self._ledger.first_failure
        if failure is not None and all(trial.state == "failed" for trial in study.trials):
            number, error = failure[0], failure[1].error
            error.add_note(f"Every trial failed. This is the error of trial {number}: {study.trials[number].choices}")
            raise error
        self._proposer.raise_if_all_ruled_out(study.stop_reason)
