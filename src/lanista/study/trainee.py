"""One trial as a member of a cohort: its checkpoints, its kept epoch, and its reports."""

import math
import time
from collections.abc import Callable
from typing import Any

from lanista.errors import LanistaError, TrialError
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.trial import State
from lanista.training import saving
from lanista.training.learner import Learner


class Trainee:
    def __init__(self, problem: Problem, ticket: Ticket, learner: Learner, report: Callable[[Report], Outlook]):
        self.learner, learner.maximized = learner, problem.goal.maximize
        self._problem, self._number, self._report = problem, ticket.number, report
        self._checkpoints = saving.Checkpointer()
        self._best_weights: saving.Packed | None = None
        self._best_metrics: dict[str, float] = {}
        self._started, self._earlier_seconds = time.monotonic(), 0.0
        if state := _readable(ticket):
            saving.load_learner_state(learner, state)
            self._best_weights, self._best_metrics = state["best_weights"], state["best_metrics"]
            self._earlier_seconds = state["seconds"]
            learner.timings.update(state["timings"])
        self._earlier_epochs = len(learner.history)

    def epoch_ended(self) -> bool:
        learner, goal = self.learner, self._problem.goal
        metrics = {name: learner.history[-1][name] for name in learner.task.metric_names}
        undefined = [name for name in goal.names if math.isnan(metrics[name])]
        may_keep = (self._problem.keep_epoch == "best" or learner.finished) and not undefined
        if may_keep and (not self._best_metrics or goal.costs(metrics) < goal.costs(self._best_metrics)):
            self._best_weights, self._best_metrics = (
                saving.pack(saving.model_state(learner.model), frozen_apart=True),
                metrics,
            )
        if learner.finished:
            if not self._best_metrics:
                raise TrialError(f"The metric {undefined[0]!r} is nan, so the trial cannot be ranked.")
            self._report(self._news("complete", self._best_weights))
            return False
        outlook = self._report(self._news("running", self._checkpoints.take_if_due(self._checkpoint)))
        epoch_seconds = (time.monotonic() - self._started) / (len(learner.history) - self._earlier_epochs)
        if outlook.is_overdue and epoch_seconds * (learner.task.epochs - len(learner.history)) > outlook.grace_left:
            self._report(self._news("paused", self._checkpoint()))
            return False
        return True

    def failed(self, error: Exception) -> None:
        self._report(self._news("failed", None).failed(error))

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _checkpoint(self) -> saving.Packed:
        own = {
            "best_weights": self._best_weights,
            "best_metrics": self._best_metrics,
            "seconds": self._seconds,
            "timings": self.learner.timings,
        }
        return saving.pack(saving.learner_state(self.learner) | own, frozen_apart=True)

    def _news(self, state: State, tensors: saving.Packed | None) -> Report:
        learner = self.learner
        metrics = self._best_metrics if state == "complete" else {}
        return Report(
            self._number,
            state,
            list(learner.history),
            metrics,
            learner.fused or learner.shared is not None,
            learner.reason,
            self._seconds,
            tensors,
            shared=learner.shared,
            timings=dict(learner.timings),
        )


def _readable(ticket: Ticket) -> Any:
    """A power cut can damage a checkpoint. Training the trial from its start gives the same result."""
    try:
        return ticket.checkpoint and saving.unpack(ticket.checkpoint.read_bytes(), ticket.checkpoint.parent)
    except LanistaError:
        return None
