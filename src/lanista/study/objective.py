"""Running a trial through the user's own function."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lanista.errors import TrialError, UsageError
from lanista.space.build import build
from lanista.study.goal import Goal
from lanista.study.problem import Objective, Problem, Report, Ticket
from lanista.training import saving


class RunningTrial:
    """The `trial` that an objective function is given."""

    def __init__(self, ticket: Ticket, problem: Problem, send: Callable[[Report], Any]) -> None:
        self.number, self.choices = ticket.number, dict(ticket.choices)
        self.seed, self.device = problem.seed, problem.backends.device
        self._goal, self._send, self._started = problem.goal, send, time.monotonic()
        self._history: list[dict[str, float]] = []

    def report(self, result: Any = None, /, **metrics: Any) -> None:
        """Add an epoch to the trial's history: a number, a dict, or metrics by keyword."""
        scores = _metrics(metrics if result is None else result, self._goal)
        self._history.append({"epoch": len(self._history) + 1, **scores})
        self._send(self._news())

    def _news(self) -> Report:
        seconds = time.monotonic() - self._started
        return Report(
            self.number,
            "running",
            list(self._history),
            unfused_reason="an objective function trains it",
            seconds=seconds,
        )


def run_objective(objective: Objective, problem: Problem, ticket: Ticket, send: Callable[[Report], Any]) -> None:
    trial = RunningTrial(ticket, problem, send)
    try:
        candidate = build(problem.space, ticket.choices, problem.seed, ticket.rehearsed)
        metrics = _metrics(objective(candidate, trial), problem.goal)
        problem.goal.check_among(metrics, "The objective function must return it.")
        if undefined := [name for name in problem.goal.names if math.isnan(metrics[name])]:
            raise TrialError(f"The objective function returned nan for {undefined[0]!r}.")
        report = trial._news()
        report.state, report.metrics = "complete", metrics
        if isinstance(candidate, nn.Module):
            report.tensors = saving.pack(saving.model_state(candidate), frozen_apart=True)
    except Exception as error:
        report = trial._news().failed(error)
    send(report)


def _metrics(result: Any, goal: Goal) -> dict[str, float]:
    try:
        if isinstance(result, Mapping):
            return {str(name): float(value) for name, value in result.items()}
        if len(goal.names) == 1:
            return {goal.names[0]: float(result)}
    except (TypeError, ValueError, RuntimeError):
        pass
    form = "a number or a dict of numbers" if len(goal.names) == 1 else f"a dict with {list(goal.names)}"
    raise UsageError(f"An objective function must give {form}, not {result!r:.200}.")
