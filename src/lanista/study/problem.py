"""What a search is asked to do, and the messages between its ledger and whoever trains its trials."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lanista.exploration.inheritance import InheritedWeights
from lanista.exploration.stoppers import Stopper
from lanista.fusion.backends import Backends
from lanista.runtime.failures import Failure
from lanista.space.build import Builder
from lanista.space.decisions import Choices
from lanista.study.criteria import Criteria
from lanista.study.goal import Goal
from lanista.study.trial import State
from lanista.supernet.settings import Differentiable, SharedWeights
from lanista.training.feed import Feed
from lanista.training.task import Task
from lanista.training.tensor_files import Packed

Objective = Callable[[Any, Any], Any]
Verdict = Literal["go", "stop", "wait", "pause"]


@dataclass(frozen=True)
class Problem:
    """All that a worker needs."""

    space: Builder
    task: Task | Objective
    goal: Goal
    seed: int
    keep_epoch: str
    backends: Backends
    criteria: Criteria = field(default_factory=Criteria)
    stopper: Stopper | None = None
    weights: InheritedWeights | None = None
    has_small_cohorts: bool = False
    """Whether it proposes a few trials at a time, or stops most of them early."""
    sharing: SharedWeights | None = None
    method: Differentiable | None = None
    """The strategy, if it trains the supernet."""
    duplicates: Literal["exact", "architecture"] = "exact"

    @property
    def epochs(self) -> int | None:
        return self.task.epochs if isinstance(self.task, Task) else None

    @property
    def maximized(self) -> list[str]:
        """The task's metrics that should rise. A reward stands for its accuracy."""
        rising = {reward.name: reward.metric for reward in self.criteria.rewards}
        names = (rising.get(name, name) for name in self.goal.maximize)
        return [name for name in names if name not in self.criteria.measured]

    def new_feed(self) -> Feed | None:
        """None for an objective function, which reads its own data."""
        return Feed(self.task, self.seed) if isinstance(self.task, Task) else None

    def judges(self, ticket: "Ticket", epoch: int) -> bool:
        """Whether the stopper has a say once the trial has trained this many epochs."""
        if self.stopper is None or ticket.is_exempt or epoch in (0, self.epochs):
            return False
        return self.stopper.judges(ticket.number, epoch, self.epochs)


@dataclass
class Ticket:
    """A trial to train."""

    number: int
    choices: Choices
    checkpoint: Path | None = None
    rehearsed: bool = False
    """Whether the process that runs the search has rehearsed its build."""
    measures: dict[str, float] = field(default_factory=dict)
    is_exempt: bool = False
    """Whether it trains to the end whatever the stopper thinks."""
    parent: tuple[Choices, Path] | None = None
    """The choices and the weights of the trial that it starts from."""
    read: Callable[[Path], bytes] = Path.read_bytes
    """Gives those files, which may be on another machine."""
    is_oversized: bool = False
    """Whether it is to be trained by a plan."""


@dataclass
class Report:
    """News of a trial. `tensors` are its weights if it is complete, and otherwise a checkpoint."""

    number: int
    state: State
    history: list[dict[str, float]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    fused: bool = False
    unfused_reason: str | None = None
    seconds: float = 0.0
    tensors: Packed | None = None
    failure: Failure | None = None
    shared: str | None = None
    timings: dict[str, float] = field(default_factory=dict)
    violation: float = 0.0
    wants_verdict: bool = False

    def failed(self, error: Exception) -> "Report":
        return dataclasses.replace(self, state="failed", failure=Failure.of(error))


@dataclass(frozen=True)
class Outlook:
    """What a trainer needs to know of the rest of the search."""

    unfinished: int
    """Trials that are running or queued."""
    is_overdue: bool
    """Whether the timeout has passed."""
    grace_left: float
    """Seconds until even a trial that is nearly done must be put aside. Infinite if there is no timeout."""
    company: int = 2**31
    """The most trials that a cohort should take at once, so that the strategy can learn in between."""
    is_unhurried: bool = False
    """Whether some trial is complete and the timeout is far off, so that survivors may wait for company."""
    shares: int = 1
    """Among how many GPUs, or workers of a cluster, the trials are divided."""
    verdict: Verdict = "go"
    """The stopper's, if a report wanted one."""
