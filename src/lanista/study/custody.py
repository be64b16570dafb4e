"""Which process holds which trials, and what becomes of them when it dies, hangs or runs out of memory.

Nothing says which of a process's trials killed it, or whether any did. So all of them go on from their checkpoints,
each alone in a worker, and only one that also kills those is failed. Suspicion is counted in points, because a
segfault is better evidence than a kill, which may be the user's, and that is better than the loss of a machine.
"""

import dataclasses
import math
import time

from lanista.errors import TrialError
from lanista.runtime.processes import KILLED, Worker
from lanista.study.ledger import Ledger
from lanista.study.problem import Outlook, Report, Ticket

_LOSS, _KILL, _CRASH = 1, 2, 4
_ISOLATED, _GUILTY = 2, 6


class Custody:
    """Its methods are called under the ledger's lock."""

    def __init__(self, ledger: Ledger, time_limit: float | None, may_plan: bool, has_gpus: bool, stays_home: bool):
        """`has_gpus` says that each worker sees one of this machine's GPUs, and the search's process sees all.

        With `stays_home`, a suspect goes to a worker only once the search has died with it alone.
        """
        self.ledger, self.time_limit, self.may_plan, self.has_gpus = ledger, time_limit, may_plan, has_gpus
        self.has_killers = ledger.fact("has_killers") is True
        """Whether a candidate of this study has been found to kill its process."""
        stored = ledger.fact("suspects") or {}
        self.suspects = {n: _ISOLATED for n in map(int, stored) if not ledger.study.trials[n].has_ended}
        self.suspects |= {number: stored.get(str(number), _ISOLATED) for number in ledger.interrupted}
        self._at_home = {number for number, points in self.suspects.items() if stays_home and points <= _ISOLATED}
        self._losses: dict[int, int] = {}
        self._cramped: set[int] = set()
        self.oversized: set[int] = set()
        """These ran out of memory alone, and are tried again by a plan."""
        self._limits: list[_Limit] = []
        if self.suspects:
            self._save()

    @property
    def wants_isolation(self) -> bool:
        """Whether the search's own process should train nothing."""
        return self.has_killers or not self._at_home.issuperset(self.suspects)

    def is_solitary(self, number: int) -> bool:
        return number in self.suspects or number in self._cramped or number in self.oversized

    def most_held(self, is_driver: bool) -> float:
        return min((limit.size for limit in self._limits if limit.is_driver == is_driver), default=math.inf)

    def shrink(self, hand: "Hand", numbers: set[int]) -> None:
        """These did not fit together. They are retried one by one, and processes like theirs take half as many."""
        self._limits.append(_Limit(hand.is_driver, max(1, hand.peak // 2), numbers))
        self._cramped |= numbers

    def accuse(self, number: int, points: int, was_alone: bool) -> bool:
        """Returns whether it is guilty."""
        if number in self.suspects:
            self.suspects[number] += points if was_alone else 0
        elif points + self._losses.get(number, 0) < _ISOLATED:
            self._losses[number] = points
            return False
        else:
            self.suspects[number] = _ISOLATED
        self._save()
        return self.suspects[number] >= _GUILTY

    def note_killer(self) -> None:
        self.has_killers = True
        self._save()

    def convict(self, number: int, cause: str, is_killer: bool = True) -> None:
        if is_killer:
            self.note_killer()
        trial = self.ledger.study.trials[number]
        report = Report(number, "failed", trial.history, fused=trial.fused, seconds=trial.seconds)
        self.record(report.failed(TrialError(cause)), is_to_blame=True)

    def record(self, report: Report, is_to_blame: bool = False) -> Outlook:
        number = report.number
        outlook = self.ledger.report(report)
        if is_to_blame:  # and not the size of its cohort
            self._limits = [limit for limit in self._limits if number not in limit.numbers]
        if self.ledger.study.trials[number].has_ended:
            self._losses.pop(number, None)
            self._cramped.discard(number)
            if self.suspects.pop(number, None):
                self._save()
        elif report.tensors is not None or report.state == "paused":
            # It has come further, or left its process alive. So a long trial may outlive any number of machines.
            self._losses.pop(number, None)
            if self.suspects.get(number, 0) > _ISOLATED:
                self.suspects[number] = _ISOLATED
                self._save()
        return outlook

    def _save(self) -> None:
        self.ledger.set_facts(suspects=self.suspects, has_killers=self.has_killers)


@dataclasses.dataclass
class _Limit:
    is_driver: bool
    size: int
    numbers: set[int]


class Hand:
    """The trials that one process holds."""

    def __init__(self, custody: Custody, is_driver: bool = False) -> None:
        self.is_driver, self._custody, self._ledger = is_driver, custody, custody.ledger
        self.held: dict[int, float] = {}
        """When each began, moved on by any time that it has waited for a verdict or for the compiler."""
        self.peak = 0
        """The most that it has held at once since it last held none."""
        self._waiting: dict[int, float] = {}
        self._compiling_since: float | None = None

    def claim(self, most_running: float = math.inf) -> Ticket | None:
        custody = self._custody
        with self._ledger.changed:
            if self.held and (
                len(self.held) >= custody.most_held(self.is_driver) or custody.is_solitary(next(iter(self.held)))
            ):
                return None
            while ticket := self._ledger.claim(most_running, self._admits):
                # In the search's own process, a suspect is charged beforehand, as nobody may be left to do it.
                is_risky = self.is_driver and ticket.number in custody.suspects
                if is_risky and custody.suspects[ticket.number] >= _GUILTY:
                    custody.convict(ticket.number, "The search's own process died three times while training it.")
                    continue
                if is_risky:
                    custody.accuse(ticket.number, _KILL, was_alone=True)
                self.peak = max(self.peak, len(self.held) + 1) if self.held else 1
                self.held[ticket.number] = time.monotonic()
                if ticket.number in custody.oversized:  # its ranks could not wait for a stopper's verdict
                    ticket.is_oversized = ticket.is_exempt = True
                break
            return ticket

    def report(self, report: Report) -> Outlook:
        number, now = report.number, time.monotonic()
        lacks_memory = report.failure is not None and report.failure.is_lack_of_memory
        with self._ledger.changed:
            if lacks_memory and self.peak > 1:
                self._custody.shrink(self, {number})
                report, lacks_memory = dataclasses.replace(report, state="paused", failure=None), False
            elif lacks_memory and self._custody.may_plan and number not in self._custody.oversized:
                self._custody.oversized.add(number)
                report = dataclasses.replace(report, state="paused", failure=None)
            outlook = self._custody.record(report, is_to_blame=lacks_memory)
            since = self._waiting.pop(number, now)
            if report.state != "running":
                self.held.pop(number, None)
            elif number in self.held:
                self.held[number] += now - since
                if outlook.verdict == "wait":
                    self._waiting[number] = now
            return outlook

    def note_compiling(self, is_compiling: bool) -> None:
        """A machine's first trials compile kernels, which may take longer than any of them trains."""
        with self._ledger.changed:
            now = time.monotonic()
            for number in self.held.keys() - self._waiting.keys():
                self.held[number] += now - (self._compiling_since or now)
            self._compiling_since = now if is_compiling else None

    @property
    def is_overdue(self) -> bool:
        with self._ledger.changed:
            limit, now = self._custody.time_limit or math.inf, self._compiling_since or time.monotonic()
            return any(self._waiting.get(number, now) - start > limit for number, start in self.held.items())

    def lose(self, worker: Worker, was_overdue: bool) -> None:
        """Its process has ended, by itself or for passing the time limit."""
        custody, was_alone = self._custody, self.peak == 1
        points = _LOSS if worker.code is None else _KILL if worker.was_killed else _CRASH
        with self._ledger.changed:
            if self.held and not was_alone and (was_overdue or worker.code == KILLED):
                custody.shrink(self, set(self.held))
            for number in self.held:
                if was_overdue and was_alone:
                    cause = f"It passed the time limit, trial_timeout={custody.time_limit:g} seconds."
                    custody.convict(number, cause, is_killer=False)
                elif not was_overdue and custody.accuse(number, points, was_alone):
                    hint = " It may need more memory than there is." * (worker.code == KILLED)
                    custody.convict(number, f"The process that trained it alone {worker.ending}.{hint}")
                else:
                    self._ledger.put_back(number)
            self.held.clear()

    def _admits(self, number: int) -> bool:
        custody = self._custody
        if number in custody.oversized and custody.has_gpus and not (self.is_driver or custody.wants_isolation):
            return False
        return not (self.held and custody.is_solitary(number))
