"""What a search asks of a trial besides the task's own metrics: measures, rewards and constraints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanista.errors import TrialError, UsageError, suggest
from lanista.exploration.constraints import Constraint, MnasNetReward, parsed
from lanista.study.goal import Goal, listed
from lanista.training.measures import MEASURES
from lanista.training.task import Task

VIOLATION = "constraint_violation"
"""The key, in an epoch of a trial's history, of how far it was from meeting the constraints."""


class Assessment(NamedTuple):
    metrics: dict[str, float]
    """With the rewards."""
    violation: float = 0.0
    error: TrialError | None = None
    """Why the trial cannot be ranked, if it cannot."""


@dataclass(frozen=True)
class Criteria:
    constraints: tuple[Constraint, ...] = ()
    rewards: tuple[MnasNetReward, ...] = ()
    measured: tuple[str, ...] = ()
    """The names that are taken from each candidate before it trains."""
    example: Any = None
    """The user's inputs for a forward pass, if any."""

    @staticmethod
    def of(goal: Goal, maximize: Any, constraints: Any, example: Any, task: Any) -> "Criteria":
        checked = parsed(constraints)
        rewards = tuple(one for one in listed(maximize) if isinstance(one, MnasNetReward))
        derived = [reward.name for reward in rewards]
        asked = [*goal.names, *(name for part in (*checked, *rewards) for name in part.names)]
        if isinstance(task, Task):
            own, measurable = task.metric_names, MEASURES
            if clashing := set(derived) & set(own):
                raise UsageError(f"The Task has its own metric {clashing.pop()!r}. Give the reward another name=...")
            check_among(asked, [*own, *derived, *MEASURES], "List it in the Task's metrics.")
        else:
            own, measurable = [], MEASURES[: 1 if example is None else None]
        return Criteria(checked, rewards, tuple(n for n in measurable if n in asked and n not in own), example)

    @property
    def needs(self) -> list[str]:
        """The metrics that the constraints and rewards read."""
        return [name for part in (*self.rewards, *self.constraints) for name in part.names]

    @property
    def constrains_training(self) -> bool:
        """Whether a constraint reads a metric that only training gives."""
        return any(name not in self.measured for one in self.constraints for name in one.names)

    def rewarded(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The rewards that follow from `metrics`."""
        return {one.name: one(metrics) for one in self.rewards if all(name in metrics for name in one.names)}

    def broken(self, metrics: Mapping[str, float]) -> dict[Constraint, float]:
        """The violation of each constraint that `metrics` is enough to show broken."""
        known = (one for one in self.constraints if all(name in metrics for name in one.names))
        return {one: excess for one in known if (excess := one.violation(metrics))}

    def violation(self, metrics: Mapping[str, float]) -> float:
        return sum(self.broken(metrics).values(), 0.0)

    def assess(self, scores: Mapping[str, float], goal: Goal) -> Assessment:
        """`scores` are a trial's metrics and measures."""
        metrics = {**scores, **self.rewarded(scores)}
        for name in goal.names:
            if math.isnan(metrics[name]):
                error = TrialError(f"The metric {name!r} is nan, so the trial cannot be ranked.")
                return Assessment(metrics, error=error)
        return Assessment(metrics, self.violation(metrics))

    def annotate(self, epoch: dict[str, float], measures: Mapping[str, float]) -> None:
        """Add to an epoch of history what a stopper needs to know of it."""
        epoch |= self.rewarded({**measures, **epoch})
        if any(name in epoch for one in self.constraints for name in one.names):
            epoch[VIOLATION] = self.violation({**measures, **epoch})


def check_among(names: Any, available: Any, advice: str) -> None:
    known = list(dict.fromkeys(available))
    for name in names:
        if name not in known:
            raise UsageError(f"Unknown metric {name!r}: there is only {known}.{suggest(name, known)} {advice}")
