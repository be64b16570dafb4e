"""The state of a running search: which trials wait, run and are done.

The threads that answer worker processes use it too, so every method takes the lock. None runs user code, apart from
a stopper.
"""

import bisect
import collections
import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

from lanista.errors import StorageError
from lanista.runtime.failures import Failure
from lanista.study import store
from lanista.study.deadline import TIMED_OUT, Deadline
from lanista.study.problem import Outlook, Problem, Report, Ticket, Verdict
from lanista.study.proposer import Proposer
from lanista.study.referee import Referee
from lanista.study.study import Study
from lanista.study.trial import Trial
from lanista.study.vault import Vault

# The state comes last, so that an interrupt cannot leave a duplicate ended with half of them.
_RESULTS = "metrics history fused unfused_reason shared error violation has_weights reprieved_at state".split()


class Ledger:
    def __init__(
        self,
        problem: Problem,
        study: Study,
        writer: store.Store,
        proposer: Proposer,
        keep: float,
        timeout: float | None,
    ) -> None:
        self.study, self.deadline = study, Deadline(timeout)
        self.changed = threading.Condition()
        self.running: set[int] = set()
        self.unannounced: collections.deque[Trial] = collections.deque()
        """Finished trials that the callbacks have not seen."""
        self.first_failure: tuple[int, Failure] | None = None
        self.fatal: BaseException | None = None
        self.finished = sum(trial.has_ended for trial in study.trials)
        self.has_succeeded = any(trial.state == "complete" for trial in study.trials)
        self.company, self.shares = Outlook.company, Outlook.shares
        self.interrupted = [one.number for one in study.trials if one.state == "running" and one.duplicate_of is None]
        """The trials that were running when an earlier search died."""
        self._problem, self._store, self._decisions = problem, writer, proposer.explored.decisions
        self._untold, self._lineage = proposer.briefing.ended, proposer.lineage
        self._referee = None if problem.stopper is None else Referee(problem, problem.stopper, study.trials)
        self._queue: collections.deque[tuple[Trial, Failure | None]] = collections.deque()
        self._duplicates: dict[int, list[Trial]] = collections.defaultdict(list)
        for trial in study.trials:
            if not trial.has_ended:
                trial.state = "paused"
                self._queue.append((trial, None))
            elif trial.duplicate_of is not None:
                self._duplicates[trial.duplicate_of].append(trial)
        self._vault = Vault(study, writer, keep, self._is_parent)

    @property
    def queued(self) -> int:
        return 0 if self.is_closed else len(self._queue)

    @property
    def is_closed(self) -> bool:
        """Whether no more trials may start."""
        if self.study.stop_reason is None and self.deadline.has_passed:
            self.study.stop_reason = TIMED_OUT
        return self.study.stop_reason is not None or self.fatal is not None

    def enqueue(self, trial: Trial, failure: Failure | None) -> None:
        """A trial is stored only once it starts. `failure` is that of its builder, if it raised."""
        with self.changed:
            self._queue.append((trial, failure))
            self.changed.notify_all()

    def put_back(self, number: int) -> None:
        """Its process is gone. It goes on from its checkpoint."""
        with self.changed:
            trial = self.study.trials[number]
            if number in self.running:
                trial.state = "paused"
                self._store.save([trial])
                self._requeue(trial)
                self.running.remove(number)
                self.changed.notify_all()

    def fact(self, name: str) -> Any:
        with self.changed:
            return self._store.fact(name)

    def set_facts(self, **facts: Any) -> None:
        with self.changed:
            self._store.set_facts(**facts)

    def reprieve(self, trial: Trial) -> None:
        """Train a stopped trial after all, from its start to its end."""
        with self.changed:
            if trial.duplicate_of is not None:
                self._duplicates[trial.duplicate_of].remove(trial)
            trial.reprieved_at, trial.state, trial.metrics = len(trial.history), "paused", {}
            trial.duplicate_of = trial.borrowed = None
            self.finished -= 1
            self.enqueue(trial, None)

    def claim(self, most_running: float = math.inf, admits: Callable[[int], bool] = lambda _: True) -> Ticket | None:
        """The first in the queue, if `admits` takes its number. None overtakes it: a verdict may depend on it."""
        with self.changed:
            while self.queued and len(self.running) < most_running and admits(self._queue[0][0].number):
                trial, failure = self._queue.popleft()
                if is_new := trial.state == "pending":
                    self.study.add(trial)
                trial.state = "running"
                self.running.add(trial.number)
                self._store.save([trial], map(self._decisions.__getitem__, trial.choices))
                if failure is not None:
                    self.report(Report(trial.number, "failed", failure=failure))
                elif trial.duplicate_of is not None:
                    self._duplicates[trial.duplicate_of].append(trial)
                    self.running.remove(trial.number)
                    self._pass_on(self.study.trials[trial.duplicate_of])
                else:
                    self.deadline.note_trial_started()
                    return self._ticket(trial, is_new)
            return None

    def outlook(self) -> Outlook:
        deadline, unfinished = self.deadline, len(self.running) + self.queued
        is_overdue, is_unhurried = deadline.seconds_left < 0, self.has_succeeded and deadline.is_far_off
        return Outlook(unfinished, is_overdue, deadline.grace_left, self.company, is_unhurried, self.shares)

    def report(self, report: Report) -> Outlook:
        with self.changed:
            trial = self.study.trials[report.number]
            if report.failure is not None and report.failure.is_fatal:
                self.abort(report.failure.error)
            elif report.number in self.running:
                try:
                    self._record(trial, report)
                except StorageError as error:  # raised into the trial, it would be taken for the candidate's
                    self.abort(error)
            if report.wants_verdict:
                return dataclasses.replace(self.outlook(), verdict=self._verdict(trial))
            return self.outlook()

    def drop_retired_parents(self) -> None:
        with self.changed:
            if dropped := self._vault.surplus():
                self._save([], dropped)

    def abort(self, error: BaseException) -> None:
        with self.changed:
            self.fatal = self.fatal or error
            self.changed.notify_all()

    def pause_all(self) -> None:
        """An interrupt may have cut any other method short, leaving a trial half claimed or half finished."""
        with self.changed:
            trials = [self.study.trials[number] for number in self.running]
            trials += [trial for copies in self._duplicates.values() for trial in copies if not trial.has_ended]
            for trial in trials:
                if trial.state == "running":
                    trial.state, trial.has_weights = "paused", False
            self._store.save(trials, [self._decisions[name] for trial in trials for name in trial.choices])
            self.running.clear()

    def _requeue(self, trial: Trial) -> None:
        self._queue.insert(bisect.bisect(self._queue, trial.number, key=lambda entry: entry[0].number), (trial, None))

    def _ticket(self, trial: Trial, is_new: bool) -> Ticket:
        folder = self.study.path
        file = store.checkpoint_file(folder, trial.number)
        checkpoint = file if not is_new and file.exists() else None
        ticket = Ticket(trial.number, trial.choices, checkpoint, is_new, trial.measures, trial.reprieved_at > 0)
        parent = None if self._lineage is None or trial.parent is None else self.study.trials[trial.parent]
        if parent is not None and parent.has_weights:
            ticket.parent = parent.choices, store.weights_file(folder, parent.number)
        return ticket

    def _verdict(self, trial: Trial) -> Verdict:
        if self._referee is None or self.fatal is not None or trial.number not in self.running:
            return "pause"
        return self._referee.verdict(trial)

    def _is_parent(self, trial: Trial) -> bool:
        if self._lineage is None:
            return False
        unfinished = (*(self.study.trials[number] for number in self.running), *(child for child, _ in self._queue))
        return self._lineage.may_be_parent(trial.number) or any(child.parent == trial.number for child in unfinished)

    def _record(self, trial: Trial, report: Report) -> None:
        checkpoint = store.checkpoint_file(self.study.path, trial.number)
        has_advanced = len(report.history) != len(trial.history)
        # Others have been judged against a reprieved trial's first epochs, so those stay until it repeats them.
        if len(report.history) >= trial.reprieved_at:
            trial.history = report.history
        trial.fused, trial.unfused_reason = report.fused, report.unfused_reason
        trial.seconds, trial.shared, trial.timings = report.seconds, report.shared, report.timings
        if report.state in ("running", "paused"):
            trial.state = report.state
            if report.tensors is not None:
                self._vault.write(checkpoint, report.tensors)
            if report.tensors is not None or report.state == "paused":
                self._store.save([trial])
            if report.state == "paused":
                self._requeue(trial)
        else:
            self._finish(trial, report)
        if report.state != "running":
            self.running.remove(trial.number)
        if report.state != "running" or (has_advanced and self._referee and self._problem.backends.deterministic):
            self.changed.notify_all()

    def _finish(self, trial: Trial, report: Report) -> None:
        outcome = Trial(trial.number, trial.choices, report.state, report.metrics, violation=report.violation)
        dropped = [] if report.tensors is None else self._vault.offer(trial, outcome, report.tensors)
        trial.metrics, trial.violation, trial.state = report.metrics, report.violation, report.state
        if report.failure is not None:
            trial.error = report.failure.text
            if self.first_failure is None or trial.number < self.first_failure[0]:
                self.first_failure = trial.number, report.failure
        self._save([trial], dropped)
        self._ended(trial)
        self._pass_on(trial)

    def _save(self, ended: list[Trial], dropped: list[Trial]) -> None:
        dropped = [*dropped, *(copy for trial in dropped for copy in self._duplicates.get(trial.number, ()))]
        for trial in dropped:
            trial.has_weights = False
        self._store.save([*ended, *dropped])
        for trial in ended:
            store.checkpoint_file(self.study.path, trial.number).unlink(missing_ok=True)
        self._vault.remove(dropped)

    def _pass_on(self, original: Trial) -> None:
        """Give a trial's results to the duplicates that wait for them."""
        for copy in self._duplicates.get(original.number, ()) if original.has_ended else ():
            if not copy.has_ended:
                for name in _RESULTS:
                    setattr(copy, name, getattr(original, name))
                self._store.save([copy])
                self._ended(copy)

    def _ended(self, trial: Trial) -> None:
        self.finished += 1
        self.has_succeeded |= trial.state == "complete"
        self.unannounced.append(trial)
        self._untold.append(trial)
