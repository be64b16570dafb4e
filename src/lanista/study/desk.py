"""The two ends of the line between a search and one worker. Nothing passes by way of a shared file system."""

import dataclasses
import importlib
import math
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lanista.runtime import payloads
from lanista.runtime.devices import borrowed, core_count
from lanista.runtime.failures import Failure
from lanista.runtime.processes import Worker
from lanista.runtime.threads import KernelThreads
from lanista.study.custody import Custody, Hand
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.runner import Runner
from lanista.training.feed import Feed
from lanista.training.task import Task
from lanista.training.tensor_files import Packed

if TYPE_CHECKING:
    from lanista.study.crew import Crew

_SECONDS_FRESH = 1.0


class Desk:
    """The thread that answers one worker. The worker calls its public methods."""

    def __init__(self, crew: "Crew", custody: Custody, worker: Worker, gpu: str | None) -> None:
        self.is_alive, self.is_ready, self.gpu, self.opened_at = True, False, gpu, time.monotonic()
        self._crew, self._ledger, self._worker, self._hand = crew, custody.ledger, worker, Hand(custody)
        self._time_limit, self._is_closing, self._was_overdue = custody.time_limit or math.inf, False, False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def claim(self) -> tuple[Ticket | None, Outlook]:
        """A worker with nothing to do waits here for a while, rather than ask again and again."""
        self.is_ready, hand, ticket = True, self._hand, None
        deadline = time.monotonic() + 1.0
        with self._ledger.changed:
            while not (self._is_closing or self._was_overdue):
                if self._crew.can_spare(self):
                    if not hand.held:
                        self.dismiss()
                    break
                ticket = hand.claim(self._crew.most_running)
                if ticket or hand.held or not self._ledger.changed.wait(max(0.0, deadline - time.monotonic())):
                    break
            return ticket and dataclasses.replace(ticket, rehearsed=False), self.outlook()

    def report(self, report: Report, withheld: list[str]) -> Outlook | None:
        """`withheld` names the frozen weights that it left out. Returns None if they are needed after all."""
        with self._ledger.changed:
            if not all((self._ledger.study.path / name).exists() for name in withheld):
                return None
            return self._hand.report(report)

    def outlook(self) -> Outlook:
        return self._ledger.outlook()

    def read(self, file: Path) -> bytes | OSError:
        try:
            return file.read_bytes()
        except OSError as error:
            return error

    def idle(self) -> None:
        with self._ledger.changed:
            if self._hand.held:
                self._ledger.changed.wait(0.1)

    def has_time_limit(self) -> bool:
        return self._time_limit < math.inf

    def note_compiling(self, is_compiling: bool) -> None:
        self._hand.note_compiling(is_compiling)

    def cannot_start(self, cause: str) -> None:
        self._crew.failed_to_start(self.opened_at, f"a worker could not load it ({cause})", will_recur=True)
        self.dismiss()

    def abort(self, failure: Failure) -> None:
        self._ledger.abort(failure.error)

    def enforce_time_limit(self) -> None:
        with self._ledger.changed:
            if self._was_overdue or not self._hand.is_overdue:
                return
            self._was_overdue = True
        self._worker.kill()

    def dismiss(self) -> None:
        self._is_closing = True
        self._worker.kill()

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        try:
            self._worker.serve(self)
            if self._is_closing or self._crew.is_closing or self._ledger.fatal:
                return
            if not self.is_ready:
                cause = f"a worker {self._worker.ending} as it started"
                self._crew.failed_to_start(self.opened_at, cause, will_recur=False)
            self._hand.lose(self._worker, self._was_overdue)
        except BaseException as error:
            self._ledger.abort(error)
            self._worker.kill()
        finally:
            self.is_alive = self.is_ready = False


class _Line:
    """A worker's office. Each call costs the one driver time, so news that can wait is left for the next."""

    def __init__(self, desk: Any, problem: Problem) -> None:
        self._desk, self._has_stopper = desk, problem.stopper is not None
        self._outlook, self._heard_at = Outlook(0, False, math.inf), -math.inf

    def claim(self) -> Ticket | None:
        ticket, outlook = self._desk.claim()
        self._hear(outlook)
        return ticket and dataclasses.replace(ticket, read=self._read)

    def report(self, report: Report) -> Outlook:
        packed = report.tensors
        if report.state == "running" and packed is None and not self._has_stopper and self._is_fresh:
            return self._outlook
        lean = dataclasses.replace(report, tensors=packed and Packed(packed.data))
        outlook = self._desk.report(lean, list(packed.frozen) if packed else [])
        return self._hear(outlook or self._desk.report(report, []))

    def outlook(self) -> Outlook:
        return self._outlook if self._is_fresh else self._hear(self._desk.outlook())

    @property
    def _is_fresh(self) -> bool:
        return time.monotonic() - self._heard_at < _SECONDS_FRESH

    def _hear(self, outlook: Outlook) -> Outlook:
        self._outlook, self._heard_at = outlook, time.monotonic()
        return outlook

    def _read(self, file: Path) -> bytes:
        content = self._desk.read(file)
        if isinstance(content, OSError):
            raise content
        return content


def _keep_warming_up_off_the_clock(desk: Any, problem: Problem) -> None:
    importlib.import_module("torch._dynamo")  # an optimizer's first step would
    if not problem.backends.fuse:
        return
    from numba.core import event

    class Compiling(event.Listener):
        depth = 0

        def on_start(self, _: Any) -> None:
            self.depth += 1
            if self.depth == 1:
                desk.note_compiling(True)

        def on_end(self, _: Any) -> None:
            self.depth -= 1
            if not self.depth:
                desk.note_compiling(False)

    importlib.import_module("lanista.fusion.compiled.learner")
    event.register("numba:compiler_lock", Compiling())


def work(desk: Any, payload: Path, cores: int | None, threads_each: int | None, device: Any) -> None:
    """A worker's life. `cores` is how many the search uses on its machine: by default, all."""
    try:
        problem: Problem = payloads.read_payload(payload)
    except Exception as error:
        desk.cannot_start(repr(error))
        return
    problem = dataclasses.replace(problem, backends=dataclasses.replace(problem.backends, device=device))
    try:
        feed = Feed(problem.task, problem.seed) if isinstance(problem.task, Task) else None
        if feed is not None and desk.has_time_limit():
            _keep_warming_up_off_the_clock(desk, problem)
        with borrowed(device), KernelThreads(1) as threads:
            runner = Runner(problem, feed, _Line(desk, problem), threads, cores or core_count())
            runner.cores_per_trial = runner.cores_per_trial or threads_each
            while True:
                if not runner.advance(kernel_threads=1):
                    desk.idle()
    except Exception as error:  # of the data, say: a candidate's own errors never get this far
        desk.abort(Failure.of(error))
