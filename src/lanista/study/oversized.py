"""Training a trial that ran out of memory on one device. It is planned, and has the machine's devices to itself."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lanista.errors import TrialError, UsageError
from lanista.fusion.backends import Backends
from lanista.parallel.feed import SharedReader
from lanista.parallel.planned.learner import PlanLearner
from lanista.parallel.planned.modes import Pipeline
from lanista.runtime.collectives.group import Group
from lanista.runtime.devices import borrowed
from lanista.runtime.threads import finish
from lanista.space.choose import Choose
from lanista.space.decisions import Choices
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.trainee import Trainee
from lanista.training.feed import Feed
from lanista.training.loop import fit
from lanista.training.task import Task


def train_oversized(
    problem: Problem, ticket: Ticket, build: Callable[[], nn.Module], report: Callable[[Report], Outlook]
) -> None:
    gc.collect()  # the traceback of its first try may hold its tensors
    torch.cuda.empty_cache()
    # A worker of a cluster has only the device that it was given.
    mode = Pipeline(None if problem.backends.cluster == "local" else 1, replicate=True)
    try:
        assert isinstance(problem.task, Task)
        job = _Job(mode, build(), problem.task, ticket.choices, problem.seed)
        job.enrol = functools.partial(Trainee, problem, ticket, report=report)
        mode.run(job.as_rank, dataclasses.replace(problem.backends, cluster="local"))
    except UsageError as refusal:  # the fault is this candidate's, and must not end the search
        error = TrialError(f"It ran out of memory on one device, and could not be split. {refusal}")
        report(Report(ticket.number, "failed").failed(error))
    except Exception as error:
        report(Report(ticket.number, "failed").failed(error))


@dataclasses.dataclass
class _Job:
    """As a cohort's member on every rank. Rank 0 has the trainee, and tells the others what that decides."""

    mode: Pipeline
    model: nn.Module
    task: Task
    choices: Choices
    seed: int
    enrol: Callable[..., Trainee] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"enrol": None}

    def as_rank(self, group: Group, backends: Backends) -> None:
        with borrowed(backends.device):
            feed = Feed(self.task, self.seed, functools.partial(SharedReader, group))
            learner = self.mode.learner(group, self.model, self.task, Choose.fixed(self.choices), self.seed, backends)
            assert isinstance(learner, PlanLearner)
            with contextlib.closing(learner), feed.reading():
                learner.reasons["all"] = f"it ran out of memory on one device, and was trained by a {learner.plan!r}"
                self.learner: Any = learner
                self._trainee = self.enrol and self.enrol(learner)
                learner.follow_rank_0()
                finish(fit([self], feed))

    def epoch_ended(self) -> bool:
        learner: PlanLearner = self.learner
        with learner.collected():
            goes_on = self._trainee and self._trainee.epoch_ended()
        return learner.group.broadcast_object(goes_on)

    def failed(self, error: Exception) -> None:
        raise error
