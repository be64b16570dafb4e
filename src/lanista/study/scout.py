"""Rehearsing a candidate in another process first, where there is reason to fear it.

A proposal is built in the search's own process before it is a trial, to learn which decisions it asks, and may be run
there to see if it is a duplicate. If that kills the process, no trial is there to blame, and a resumed search would
propose the same again. So a flag on disk is up meanwhile, and a search that finds it up sends a scout ahead.
"""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lanista.errors import TrialError, UsageError, WorkerError
from lanista.exploration.stepwise import Recorded
from lanista.runtime import payloads
from lanista.runtime.devices import borrowed
from lanista.runtime.failures import Failure
from lanista.runtime.processes import LocalWorker, job_of
from lanista.space.choose import Choose
from lanista.space.decisions import Answer, Decision, Trace
from lanista.study.custody import Custody
from lanista.study.duplicates.index import Duplicates
from lanista.study.folder import storing
from lanista.study.parcel import Parcel
from lanista.study.problem import Problem
from lanista.study.screening import Screening
from lanista.study.trial import Trial

_SECONDS_TO_START = 600.0


class Scout:
    def __init__(self, parcel: Parcel, custody: Custody, is_wary: bool) -> None:
        self._parcel, self._custody, self._limit = parcel, custody, custody.time_limit or math.inf
        self._file = parcel.path.with_name("rehearsal.flag")
        with storing(self._file.parent):
            self._flag = open(os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
            self._is_wary = self._flag.read(1) == b"1" or is_wary or custody.time_limit is not None
            self._set_flag(b"0")
        self._worker: LocalWorker | None = None
        self._has_given_up = False
        self._deadly: set[int] = set()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        self._set_flag(b"1")
        try:
            yield
        finally:
            self._set_flag(b"0")

    def casualty(self, answer: Answer) -> tuple[Trace, Failure] | None:
        """If the candidate kills or hangs its process: the decisions that it had asked by then, and its failure."""
        asked = Recorded(lambda decision: decision.accept(answer(decision)))
        if ending := self._send(None, asked):
            return list(asked.asked.values()), Failure.of(TrialError(f"The process that built it {ending}."))
        return None

    def survives(self, trial: Trial, batch_size: int | None) -> bool:
        """Whether it may be examined as a duplicate. If not, it is left to fail in a worker."""
        bare = Trial(trial.number, trial.choices, "running", measures=trial.measures)
        if trial.number not in self._deadly and self._send((bare, batch_size), None):
            self._deadly.add(trial.number)
        # With no scout to send, it is safer to train a duplicate twice. An interrupted trial is too little reason.
        is_feared = self._has_given_up and (self._is_wary or self._custody.has_killers)
        return trial.number not in self._deadly and not is_feared

    def _send(self, order: Any, answer: Any) -> str | None:
        """How the scout ended, if it did not come back."""
        deaths = 0
        while (self._is_wary or self._custody.wants_isolation) and (worker := self._ready_worker()):
            with _killing(worker, self._limit) as is_late:
                call = worker.exchange(order)
                while call and call[0] == "answer":
                    call = worker.exchange(_answer(answer, *call[1]))
            if call and not is_late.is_set():
                return None
            self._dismiss()
            deaths += 1
            if is_late.is_set() or deaths > worker.was_killed:  # one kill may be somebody else's doing
                self._custody.note_killer()
                return f"passed trial_timeout={self._limit:g} seconds" if is_late.is_set() else worker.ending
        return None

    def close(self) -> None:
        self._dismiss()
        self._flag.close()
        with contextlib.suppress(OSError):
            self._file.unlink()

    def _set_flag(self, value: bytes) -> None:
        with contextlib.suppress(OSError):  # the store will report a bad disk
            self._flag.seek(0)
            self._flag.write(value)

    def _ready_worker(self) -> LocalWorker | None:
        """None if the problem cannot travel, which the crew reports where it matters."""
        for _ in range(2):
            if self._worker or self._has_given_up:
                return self._worker
            with contextlib.suppress(UsageError, WorkerError):
                self._worker = LocalWorker(job_of(_scout), self._parcel.pack())
                with _killing(self._worker, _SECONDS_TO_START):
                    if not self._worker.exchange(None):
                        self._worker = None
        self._has_given_up = self._worker is None
        return self._worker

    def _dismiss(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            while self._worker.exchange(None):
                pass
        self._worker = None


@contextlib.contextmanager
def _killing(worker: LocalWorker, seconds: float) -> Iterator[threading.Event]:
    is_late = threading.Event()

    def expire() -> None:
        is_late.set()
        worker.kill()

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
    if seconds < math.inf:
        timer.start()
    try:
        yield is_late
    finally:
        timer.cancel()


def _answer(answer: Answer, decision: Decision) -> list[Any]:
    try:
        return [answer(decision)]
    except Exception:
        return []  # the search's own rehearsal will meet the same error


def _scout(parent: Any, payload: Path) -> None:
    try:
        problem: Problem = payloads.read_payload(payload)
        feed = problem.new_feed()
        screening, duplicates = Screening(problem, feed), feed and Duplicates(problem, feed, [])
        screening.load_sample()
    except Exception:
        return
    with borrowed(problem.backends.device):
        while True:
            order = parent.next()
            with contextlib.suppress(Exception):
                if order and duplicates:
                    duplicates.exercise(*order)
                else:
                    screening.examine(Choose(lambda decision: parent.answer(decision)[0]))
