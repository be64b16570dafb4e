"""Running a trial through the user's own function."""

import dataclasses
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from lanista.errors import UsageError
from lanista.study import candidates
from lanista.study.criteria import VIOLATION, check_among
from lanista.study.problem import Objective, Outlook, Problem, Report, Ticket
from lanista.training import saving, tensor_files
from lanista.training.measures import count_parameters

_SECONDS_BETWEEN_ASKS = 0.01


class Halted(BaseException):
    """Leaves an objective function whose trial the stopper has ended. `except Exception` lets it through."""


class RunningTrial:
    """The `trial` that an objective function is given."""

    def __init__(self, ticket: Ticket, problem: Problem, send: Callable[[Report], Outlook]) -> None:
        self.number, self.choices = ticket.number, dict(ticket.choices)
        self.seed, self.device = problem.seed, problem.backends.device
        self._ticket, self._problem, self._send, self._started = ticket, problem, send, time.monotonic()
        self._history: list[dict[str, float]] = []
        self._has_left = False

    def report(self, result: Any = None, /, **metrics: Any) -> Any:
        """Add an epoch to the trial's history: a number, a dict, or metrics by keyword. A stopper ends it here."""
        if not self._goes_on(self._merged(result, metrics)):
            raise Halted

    def _merged(self, result: Any, metrics: dict[str, Any]) -> Any:
        if result is None:
            return metrics
        return self._scores(result, metrics) | metrics if metrics else result

    def _goes_on(self, result: Any) -> bool:
        if self._has_left:
            return False
        problem = self._problem
        epoch = {"epoch": len(self._history) + 1, **self._scores(result)}
        problem.criteria.annotate(epoch, self._ticket.measures)
        self._history.append(epoch)
        news = dataclasses.replace(self._news(), wants_verdict=problem.judges(self._ticket, len(self._history)))
        if news.wants_verdict and not (problem.goal.is_reported_in(epoch) or VIOLATION in epoch):
            raise UsageError(
                f"The stopper judges trials by {list(problem.goal.names)}, but trial.report gave only "
                f"{list(epoch)[1:]}. Report at least one of them after each epoch."
            )
        while (verdict := self._send(news).verdict) == "wait":
            time.sleep(_SECONDS_BETWEEN_ASKS)
        if verdict != "go":
            scores = {name: value for name, value in epoch.items() if name not in ("epoch", VIOLATION)}
            state: Any = "stopped" if verdict == "stop" else "paused"
            self._leave(dataclasses.replace(self._news(), state=state, metrics=self._ticket.measures | scores))
        return verdict == "go"

    def _completed(self, candidate: Any, result: Any) -> Report:
        goal, criteria = self._problem.goal, self._problem.criteria
        metrics = self._ticket.measures | self._scores(result)
        is_module = isinstance(candidate, nn.Module)
        if is_module and "parameters" in criteria.measured and (count := count_parameters(candidate)) is not None:
            metrics.setdefault("parameters", count)  # its lazy layers have only now been filled
        advice = "The objective function must return it, unless it can be measured on a module, given example=..."
        check_among([*criteria.needs, *goal.names], metrics | criteria.rewarded(metrics), advice)
        metrics, violation, error = criteria.assess(metrics, goal)
        if error:
            raise error
        report = dataclasses.replace(self._news(), state="complete", metrics=metrics, violation=violation)
        if is_module:
            report.tensors = tensor_files.pack(saving.model_state(candidate), frozen_apart=True)
        return report

    def _leave(self, report: Report) -> None:
        if not self._has_left:
            self._has_left = True
            self._send(report)

    def _scores(self, result: Any, named: Collection[str] = ()) -> dict[str, float]:
        rewards = {reward.name: reward.names for reward in self._problem.criteria.rewards}
        names = list(dict.fromkeys(part for name in self._problem.goal.names for part in rewards.get(name, [name])))
        # A bare number is the one metric that Lanista does not measure itself, and that is not `named` beside it.
        known = {*self._ticket.measures, *named}
        constrained = [name for name in dict.fromkeys(self._problem.criteria.needs) if name not in known]
        names = [name for name in names if name not in known] or constrained or names
        try:
            if isinstance(result, Mapping):
                return {str(name): float(value) for name, value in result.items()}
            if len(names) == 1:
                return {names[0]: float(result)}
        except (TypeError, ValueError, RuntimeError):
            pass
        form = "a number or a dict of numbers" if len(names) == 1 else f"a dict with {names}"
        raise UsageError(f"An objective function must give {form}, not {result!r:.200}.")

    def _news(self) -> Report:
        seconds = time.monotonic() - self._started
        return Report(
            self.number,
            "running",
            list(self._history),
            unfused_reason="an objective function trains it",
            seconds=seconds,
        )


def run_objective(objective: Objective, problem: Problem, ticket: Ticket, send: Callable[[Report], Outlook]) -> None:
    trial = RunningTrial(ticket, problem, send)
    try:
        candidate = candidates.starting(problem, ticket)
        report = trial._completed(candidate, objective(candidate, trial))
    except Halted:
        return
    except Exception as error:
        report = trial._news().failed(error)
    trial._leave(report)
