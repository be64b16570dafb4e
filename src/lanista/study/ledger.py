"""The state of a running search: which trials wait, run and are done, and whose weights are kept.

The threads that answer worker processes use it too, so every method takes the lock. None runs user code.
"""

import collections
import math
import threading
import time
from pathlib import Path

from lanista.space.decisions import Decision
from lanista.study import store
from lanista.study.folder import write_whole
from lanista.study.problem import Failure, Outlook, Report, Ticket
from lanista.study.study import Study
from lanista.study.trial import Trial
from lanista.training.saving import Packed, files_needed


class Ledger:
    def __init__(
        self,
        study: Study,
        writer: store.Store,
        decisions: dict[str, Decision],
        keep: float,
        timeout: float | None,
    ) -> None:
        self.study = study
        self.changed = threading.Condition()
        self.running: set[int] = set()
        self.unannounced: collections.deque[Trial] = collections.deque()
        """Finished trials that the callbacks have not seen."""
        self.first_failure: tuple[int, Failure] | None = None
        self.fatal: BaseException | None = None
        self.finished = sum(trial.state in ("complete", "failed") for trial in study.trials)
        self._store, self._decisions, self._keep = writer, decisions, keep
        self._queue: collections.deque[tuple[Trial, Failure | None]] = collections.deque()
        self._kept = [trial for trial in study.trials if trial.has_weights]
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        # A trial that is nearly done at the deadline is worth a short wait.
        self._grace = max(2.0, 0.1 * (timeout or 0))
        for trial in study.trials:
            if trial.state in ("running", "paused"):
                trial.state = "paused"
                self._queue.append((trial, None))
        writer.remove_unused_files(study.trials)
        self._frozen_files = set(study.path.glob(f"frozen-{'[0-9a-f]' * 32}.safetensors"))
        self._remove_unneeded_frozen()
        self._resumed = len(study.trials)

    @property
    def queued(self) -> int:
        return 0 if self.is_closed else len(self._queue)

    @property
    def is_closed(self) -> bool:
        """Whether no more trials may start."""
        if self.study.stop_reason is None and time.monotonic() > self._deadline:
            self.study.stop_reason = "the timeout was reached"
        return self.study.stop_reason is not None or self.fatal is not None

    def enqueue(self, trial: Trial, failure: Failure | None) -> None:
        """A trial is stored only once it starts. `failure` is that of its builder, if it raised."""
        with self.changed:
            self._queue.append((trial, failure))
            self.changed.notify_all()

    def claim(self, most_running: float = math.inf) -> Ticket | None:
        with self.changed:
            while self.queued and len(self.running) < most_running:
                trial, failure = self._queue.popleft()
                if trial.state == "pending":
                    self.study.add(trial)
                trial.state = "running"
                self.running.add(trial.number)
                self._store.save([trial], map(self._decisions.__getitem__, trial.choices))
                if failure is None:
                    file = store.checkpoint_file(self.study.path, trial.number)
                    checkpoint = file if trial.number < self._resumed and file.exists() else None
                    return Ticket(trial.number, trial.choices, checkpoint, trial.number >= self._resumed)
                self.report(Report(trial.number, "failed", failure=failure))
            return None

    def outlook(self) -> Outlook:
        left = self._deadline - time.monotonic()
        return Outlook(len(self.running) + self.queued, left < 0, left + self._grace)

    def report(self, report: Report) -> Outlook:
        with self.changed:
            if report.failure is not None and report.failure.is_fatal:
                self.abort(report.failure.error)
            elif report.number in self.running:
                self._record(self.study.trials[report.number], report)
            return self.outlook()

    def abort(self, error: BaseException) -> None:
        with self.changed:
            self.fatal = self.fatal or error
            self.changed.notify_all()

    def pause_all(self) -> None:
        """An interrupt may have cut any other method short, leaving a trial half claimed or half finished."""
        with self.changed:
            trials = [self.study.trials[number] for number in self.running]
            for trial in trials:
                if trial.state == "running":
                    trial.state, trial.has_weights = "paused", False
            self._store.save(trials, [self._decisions[name] for trial in trials for name in trial.choices])
            self.running.clear()

    def _record(self, trial: Trial, report: Report) -> None:
        checkpoint = store.checkpoint_file(self.study.path, trial.number)
        trial.history, trial.fused, trial.unfused_reason = report.history, report.fused, report.unfused_reason
        trial.seconds, trial.shared, trial.timings = report.seconds, report.shared, report.timings
        if report.state in ("running", "paused"):
            trial.state = report.state
            if report.tensors is not None:
                self._write(checkpoint, report.tensors)
                self._store.save([trial])
        else:
            self._finish(trial, report)
            checkpoint.unlink(missing_ok=True)
            self._remove_unneeded_frozen()
        if report.state != "running":
            self.running.remove(trial.number)
            self.changed.notify_all()

    def _finish(self, trial: Trial, report: Report) -> None:
        outcome = Trial(trial.number, trial.choices, report.state, report.metrics)
        dropped: list[Trial] = []
        if report.tensors is not None:
            rivals = [*self._kept, outcome]
            worth_keeping = set(rivals if len(rivals) <= self._keep else self._best_of(rivals))
            if outcome in worth_keeping:
                self._write(store.weights_file(self.study.path, trial.number), report.tensors)
                dropped = [other for other in self._kept if other not in worth_keeping]
                self._kept = [other for other in self._kept if other in worth_keeping] + [trial]
                trial.has_weights = True
        for other in dropped:
            other.has_weights = False
        trial.metrics, trial.state = report.metrics, report.state
        if report.failure is not None:
            trial.error = report.failure.text
            if self.first_failure is None or trial.number < self.first_failure[0]:
                self.first_failure = trial.number, report.failure
        self._store.save([trial, *dropped])
        for other in dropped:
            store.weights_file(self.study.path, other.number).unlink(missing_ok=True)
        self.finished += 1
        self.unannounced.append(trial)

    def _write(self, file: Path, packed: Packed) -> None:
        for name in packed.frozen:
            if self.study.path / name not in self._frozen_files:
                write_whole(self.study.path / name, packed.frozen_file(name))
                self._frozen_files.add(self.study.path / name)
        write_whole(file, packed.data)

    def _remove_unneeded_frozen(self) -> None:
        unneeded = set(self._frozen_files)
        for file in self._store.tensor_files() if unneeded else ():
            with file.open("rb") as opened:
                unneeded -= {self.study.path / name for name in files_needed(opened)}
            if not unneeded:
                break
        self._frozen_files -= unneeded
        for file in unneeded:
            file.unlink(missing_ok=True)

    def _best_of(self, trials: list[Trial]) -> list[Trial]:
        goal = self.study.goal
        return goal.ranked(trials)[: int(self._keep)] + (goal.pareto(trials) if len(goal.names) > 1 else [])
