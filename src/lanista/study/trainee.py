"""One trial as a member of a cohort: its checkpoints, its kept epoch, and its reports."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from lanista.errors import LanistaError
from lanista.study.criteria import Assessment
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.trial import State
from lanista.training import saving, tensor_files
from lanista.training.learner import Learner


class Trainee:
    def __init__(self, problem: Problem, ticket: Ticket, learner: Learner, report: Callable[[Report], Outlook]):
        self.learner = learner
        self.has_waited = False
        """Whether it once waited for company in vain."""
        learner.maximized = problem.maximized
        self._problem, self._ticket, self._report = problem, ticket, report
        self._checkpoints = saving.Checkpointer()
        self._best_weights: tensor_files.Packed | None = None
        self._best_metrics: dict[str, float] = {}
        self._started, self._earlier_seconds = time.monotonic(), 0.0
        if state := _readable(ticket):
            saving.load_learner_state(learner, state)
            self._best_weights, self._best_metrics = state["best_weights"], state["best_metrics"]
            self._earlier_seconds = state["seconds"]
            learner.timings.update(state["timings"])
        self._earlier_epochs = len(learner.history)
        self.awaits_verdict = problem.judges(ticket, len(learner.history))

    def epoch_ended(self) -> bool:
        learner, problem = self.learner, self._problem
        problem.criteria.annotate(learner.history[-1], self._ticket.measures)
        metrics, _, error = self._latest()
        if error and learner.finished and not self._best_metrics:
            raise error
        may_keep = (problem.keep_epoch == "best" or learner.finished) and not error
        if may_keep and (not self._best_metrics or self._standing(metrics) < self._standing(self._best_metrics)):
            self._best_weights = tensor_files.pack(saving.model_state(learner.model), frozen_apart=True)
            self._best_metrics = metrics
        if learner.finished:
            news = self._news("complete", self._best_weights)
            news.metrics, news.violation = self._best_metrics, problem.criteria.violation(self._best_metrics)
            self._report(news)
            return False
        self.awaits_verdict = problem.judges(self._ticket, len(learner.history))
        outlook = self._report(self._news("running", self._checkpoints.take_if_due(self._checkpoint)))
        epoch_seconds = (time.monotonic() - self._started) / (len(learner.history) - self._earlier_epochs)
        if outlook.is_overdue and epoch_seconds * (learner.task.epochs - len(learner.history)) > outlook.grace_left:
            self._report(self._news("paused", self._checkpoint()))
            return False
        return True

    def stays(self) -> bool:
        """Ask for the stopper's verdict, if one is due. Returns False if the trial has left."""
        if not self.awaits_verdict:
            return True
        news = self._news("running", None)
        verdict = self._report(dataclasses.replace(news, wants_verdict=True)).verdict
        if verdict == "stop":
            self._report(dataclasses.replace(news, state="stopped", metrics=self._latest().metrics))
        elif verdict == "pause":
            self._report(self._news("paused", self._checkpoint()))
        self.awaits_verdict = verdict == "wait"
        return verdict in ("go", "wait")

    def failed(self, error: Exception) -> None:
        self._report(self._news("failed", None).failed(error))

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _latest(self) -> Assessment:
        epoch = self.learner.history[-1]
        scores = {name: epoch[name] for name in self.learner.task.metric_names} | self._ticket.measures
        return self._problem.criteria.assess(scores, self._problem.goal)

    def _standing(self, metrics: dict[str, float]) -> tuple[Any, ...]:
        return self._problem.criteria.violation(metrics), self._problem.goal.costs(metrics)

    def _checkpoint(self) -> tensor_files.Packed:
        own = {
            "best_weights": self._best_weights,
            "best_metrics": self._best_metrics,
            "seconds": self._seconds,
            "timings": self.learner.timings,
        }
        return tensor_files.pack(saving.learner_state(self.learner) | own, frozen_apart=True)

    def _news(self, state: State, tensors: tensor_files.Packed | None) -> Report:
        learner = self.learner
        return Report(
            self._ticket.number,
            state,
            list(learner.history),
            {},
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
        file = ticket.checkpoint
        return file and tensor_files.unpack(ticket.read(file), file.parent, ticket.read)
    except (LanistaError, OSError):
        return None
