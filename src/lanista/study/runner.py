"""Training trials in one process: the search's own, or a worker."""

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import Protocol

import torch

from lanista.fusion.backends import wants_company
from lanista.runtime.threads import Interleaver, KernelThreads
from lanista.space.choose import Choose
from lanista.study import candidates
from lanista.study.lobby import Lobby
from lanista.study.objective import run_objective
from lanista.study.packing import CohortTuner
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.replay import ReplayingFeed
from lanista.study.trainee import Trainee
from lanista.training.feed import Feed
from lanista.training.learner import Work
from lanista.training.loop import fit
from lanista.training.task import Task


class Office(Protocol):
    """Where a runner gets its trials, and reports on them."""

    def claim(self) -> Ticket | None: ...

    def report(self, report: Report) -> Outlook: ...

    def outlook(self) -> Outlook: ...


class Runner:
    """Trains cohorts in turn on this thread, and has several in hand so that the kernel threads stay busy.

    Data in memory costs nothing to read, so there each trial is a cohort of its own and finishes early.
    Data that must be loaded is read once for a cohort of many. So is any data for the batched back end.
    """

    def __init__(self, problem: Problem, feed: Feed | None, office: Office, threads: KernelThreads, cores: int):
        self.cohorts = Interleaver()
        self.is_unfused = not isinstance(problem.task, Task)
        """Whether the latest trial runs in Python, and so uses one core however many there are."""
        self.uses_gpu = feed is None
        """Whether the latest trial may be on one."""
        self.cores_per_trial: int | None = 1 if problem.backends.deterministic else None
        self._sample = feed.sample if feed is not None and problem.weights else None  # before any cohort reads
        if feed is not None and not feed.in_memory and problem.has_small_cohorts:
            feed = ReplayingFeed(feed, cores)
        self._problem, self.feed, self._office = problem, feed, office
        self._lobby = Lobby(feed, office.outlook)
        self.threads, self._cores = threads, cores
        self._latest: list[Trainee] = []
        self._ramp = 0 if problem.stopper is None else 2  # with one, four trials cost little more than the first
        device = problem.backends.device
        self.tuner = CohortTuner(device, cores if device.type == "cpu" else 1, problem.backends.deterministic)

    def advance(self, kernel_threads: int) -> bool:
        """Do a little work. Returns False if there was none to do."""
        feed = self.feed
        most = 1
        if feed is not None and feed.in_memory:
            # Short jobs need a longer queue, to last while this thread prepares a new candidate.
            most = 3 * kernel_threads if self.threads.latest_job_seconds < 0.02 else kernel_threads + 1
        has_room = self.cohorts.is_blocked and len(self.cohorts) < most
        if has_room and self._resume(is_idle=False):
            return True
        if has_room and not self._lobby.is_full and (ticket := self._office.claim()):
            outlook = self._share_cores(self._office.outlook())
            if feed is None:
                run_objective(self._problem.task, self._problem, ticket, self._office.report)  # type: ignore[arg-type]
            elif ticket.is_oversized:
                from lanista.study.oversized import train_oversized

                build = functools.partial(candidates.starting, self._problem, ticket, self._sample)
                train_oversized(self._problem, ticket, build, self._office.report)
            else:
                self.cohorts.add(self._train(ticket, outlook, feed))
            return True
        if not self.cohorts:
            return self._resume(is_idle=True)
        self.cohorts.advance(patience=0.1)
        if self._latest and self._latest[0].learner.steps > 1:
            self.is_unfused = not self._latest[0].learner.fused
        return True

    def _resume(self, is_idle: bool) -> bool:
        """Go on with some trials from the lobby, if any should."""
        group = self._lobby.release(is_idle)
        if group:
            self.cohorts.add(self._fit(group))
        return bool(group)

    def _fit(self, cohort: list[Trainee], recruit: Callable[[], list[Trainee]] = list) -> Work:
        def regroup(remaining: list[Trainee]) -> list[Trainee]:
            self.tuner.note_activations(trainee.learner for trainee in cohort)
            cohort[:] = self._lobby.regroup(remaining)  # in place, so that nothing holds on to those that left
            return list(cohort)

        assert self.feed is not None
        self._latest = cohort
        return fit(cohort, self.feed, recruit, regroup)

    def _largest_cohort(self, outlook: Outlook) -> int:
        # With a timeout, the first cohorts are small, so that some trials finish in time.
        self._ramp = min(2 * self._ramp, self.tuner.size) or 1
        size = self._ramp if outlook.grace_left < math.inf else self.tuner.size
        return min(size, math.ceil(outlook.unfinished / outlook.shares)) if outlook.shares > 1 else size

    def _train(self, first: Ticket, outlook: Outlook, feed: Feed) -> Work:
        largest = min(self._largest_cohort(outlook), outlook.company)
        tickets = itertools.islice(itertools.chain([first], iter(self._office.claim, None)), largest)
        waiting: dict[tuple[int, int], list[Trainee]] = collections.defaultdict(list)
        members = weight_bytes = 0

        def enrol(count: int) -> None:
            nonlocal members, weight_bytes
            has_room = self.tuner.room() if members else lambda *_: True
            for ticket in itertools.islice(tickets, count if has_room(members, weight_bytes) else 0):
                if trainee := self._enrol(ticket, feed):
                    learner = trainee.learner
                    waiting[feed.batching_of(learner.batch_size), len(learner.history)].append(trainee)
                    members, weight_bytes = members + 1, weight_bytes + learner.weight_bytes
                if not has_room(members, weight_bytes):
                    break
            self.tuner.formed(members)

        def recruit() -> list[Trainee]:
            if not feed.in_memory and any(trainee.learner.fused for trainee in self._latest):
                self.tuner.note_activations(trainee.learner for trainee in self._latest)
                enrol(largest)
            return waiting.pop(kind, [])

        enrol(1)
        if any(wants_company(trainees[0].learner) for trainees in waiting.values()):
            enrol(largest)
        elif not feed.in_memory:
            # Until a fast path is known to fill the cores, leave workers their share.
            enrol(max(0, math.ceil(outlook.unfinished / self._cores) - 1))
        while waiting:
            kind, cohort = waiting.popitem()
            yield from self._fit(cohort, recruit)
        self._latest = []

    def _enrol(self, ticket: Ticket, feed: Feed) -> Trainee | None:
        problem, task = self._problem, feed.task
        try:
            model = candidates.starting(problem, ticket, self._sample)
            learner = problem.backends.learner(model, task, Choose.fixed(ticket.choices), problem.seed, self.threads)
            self.uses_gpu = learner.placement.device.type == "cuda"
            feed.train.check_batch_size(learner.batch_size)
            trainee = Trainee(problem, ticket, learner, self._report)
        except Exception as error:
            self._office.report(Report(ticket.number, "failed").failed(error))
            return None
        if not trainee.awaits_verdict:
            return trainee
        self._lobby.trainees.append(trainee)  # it was interrupted at a rung
        return None

    def _report(self, report: Report) -> Outlook:
        self.tuner.observe(report)
        return self._share_cores(self._office.report(report))

    def _share_cores(self, outlook: Outlook) -> Outlook:
        """PyTorch gets more threads only when there are fewer trials left than cores."""
        threads = self.cores_per_trial or max(1, self._cores // max(1, outlook.unfinished))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        return outlook
