"""Worker processes for a search, started only once the search turns out to need them.

A worker takes seconds to start, which is all the time that a small search has, and compiled trials fill
the cores from threads. So the search begins in its own process, and a watcher calls in workers when Python
has been the bottleneck for a while. On a cluster, under a time limit, or after a crash, workers train everything.
"""

import math
import threading
import time

from lanista.errors import UsageError, WorkerError
from lanista.study.custody import Custody
from lanista.study.demand import TICK, Demand
from lanista.study.desk import Desk
from lanista.study.parcel import Parcel
from lanista.study.runner import Runner
from lanista.study.sites import Site

_MOST_FAILED_STARTS = 3
MOST_SECONDS_WITHOUT_WORKERS = 900.0


class Crew:
    def __init__(self, site: Site, parcel: Parcel, custody: Custody, runner: Runner, total: float) -> None:
        """`total` is how many trials the study will have, or infinity if that is not known."""
        self.desks: list[Desk] = []
        self._site, self._parcel, self._custody, self._ledger = site, parcel, custody, custody.ledger
        self._runner, self._is_task = runner, runner.feed is not None
        self._demand = Demand(custody.ledger, runner, site, total)
        self._is_required = site.is_remote or custody.time_limit is not None
        self._is_wanted = self._has_given_up = False
        self._failed_starts, self._failed_at = 0, -math.inf
        self._dismissed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._ledger.shares = site.shares

    @property
    def ready(self) -> int:
        """How many workers are taking trials."""
        return sum(desk.is_ready for desk in self.desks)

    @property
    def is_isolating(self) -> bool:
        """Whether the search's own process takes no trials."""
        return self._is_required or (self._custody.wants_isolation and not self._has_given_up)

    @property
    def may_grow(self) -> bool:
        return self._site.places > 1 and self._demand.patience < math.inf and not self._has_given_up

    @property
    def is_closing(self) -> bool:
        return self._dismissed.is_set()

    @property
    def most_running(self) -> float:
        """An objective function that is still running in the search's own process has one of the cores."""
        return math.inf if self._is_task or self._site.is_remote else self._site.cores

    def __enter__(self) -> "Crew":
        if self.is_isolating:
            self._ledger.deadline.hold_for_first_trial()
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._dismissed.set()
        self._watcher.join()
        for desk in self.desks:
            desk.dismiss()
        with self._ledger.changed:
            self._ledger.changed.notify_all()
        for desk in self.desks:
            desk.join()

    def pack_if_wanted(self) -> None:
        # An objective function may not give this thread back for hours, so it is packed beforehand.
        is_likely = self.may_grow and (self._is_wanted or (not self._is_task and self._ledger.queued > 1))
        if not self._parcel.is_packed and (is_likely or (self.is_isolating and self._ledger.queued)):
            try:
                self._parcel.pack()
            except UsageError as error:
                self._give_up(str(error))

    def can_spare(self, desk: Desk) -> bool:
        """Whether it was called in to isolate trials that have since been cleared."""
        return not self.is_isolating and not self._has_given_up and desk in self.desks[self._places() :]

    def failed_to_start(self, opened_at: float, cause: str, will_recur: bool) -> None:
        """Workers that started together count once, as one lost node ends many."""
        if opened_at > self._failed_at:
            self._failed_starts, self._failed_at = self._failed_starts + 1, time.monotonic()
        is_alone = not (self._is_required and self.ready)
        if is_alone and (self._failed_starts >= _MOST_FAILED_STARTS or (will_recur and not self._site.is_remote)):
            self._give_up(cause)
        elif will_recur and (note := f"Some places went unused, because {cause}.") not in self._ledger.study.notes:
            self._ledger.study.notes.append(note)

    def _give_up(self, cause: str) -> None:
        if self._is_required:
            setting = "backend='ray'" if self._site.is_remote else "trial_timeout"
            self._ledger.abort(UsageError(f"With {setting}, the search runs in worker processes, but {cause}."))
        elif not self._has_given_up:
            self._has_given_up = True
            self._ledger.study.notes.append(f"The search ran in one process, because {cause}.")
            self._runner.cores_per_trial = self._runner.cores_per_trial or self._site.cores

    def _places(self) -> int:
        if self.is_isolating:
            return self._site.places
        # With an objective function, the search's own process steps back once there are workers.
        return self._site.places - self._is_task if self._is_wanted and self.may_grow else 0

    def _watch(self) -> None:
        try:
            self._tend()
        except Exception as error:
            self._ledger.abort(error)
            self._dismissed.wait()  # workers die with this thread

    def _tend(self) -> None:
        staffed_at = time.monotonic()
        while not self._dismissed.wait(TICK):
            self._is_wanted |= self._demand.calls_for_workers()
            if self.ready or not self.is_isolating or not self._ledger.queued:
                staffed_at = time.monotonic()
            elif time.monotonic() - staffed_at > MOST_SECONDS_WITHOUT_WORKERS:
                raise WorkerError(
                    f"No worker has started for {MOST_SECONDS_WITHOUT_WORKERS:g} s. On a cluster, see `ray status` "
                    "for what is free. The same call resumes the search."
                )
            for desk in self.desks if self._custody.time_limit else ():
                desk.enforce_time_limit()
            if self._parcel.is_packed:
                self._replace_the_dead()

    def _replace_the_dead(self) -> None:
        self._site.survey()
        self._ledger.shares = self._site.shares
        self.desks = [desk for desk in self.desks if desk.is_alive]
        if any(desk.is_ready and desk.opened_at > self._failed_at for desk in self.desks):
            self._failed_starts = 0
        if time.monotonic() - self._failed_at < min(60, 2**self._failed_starts - 2):
            return
        starting = len(self.desks) - self.ready
        for _ in range(min(self._places() - len(self.desks), self._ledger.queued - starting)):
            trains_here = self._is_task and not self.is_isolating
            taken = [desk.gpu for desk in self.desks] + [None] * trains_here
            try:
                worker, gpu = self._site.start(self._parcel.path, taken)
            except WorkerError as error:
                self.failed_to_start(time.monotonic(), str(error), will_recur=not self.desks)
                break
            self.desks.append(Desk(self, self._custody, worker, gpu))
