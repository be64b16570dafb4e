"""The search's end of the line to one worker. Nothing passes by way of a shared file system."""

import dataclasses
import math
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from lanista.runtime.failures import Failure
from lanista.runtime.processes import Worker
from lanista.study.custody import Custody, Hand
from lanista.study.problem import Outlook, Report, Ticket

if TYPE_CHECKING:
    from lanista.study.crew import Crew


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
