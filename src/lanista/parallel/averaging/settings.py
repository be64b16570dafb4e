"""`ModelAveraging`: many learners train copies of the model on small batches, and are pulled towards a central one."""

import numbers
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lanista.errors import UsageError, whole_number
from lanista.fusion.backends import Backends
from lanista.parallel.mode import Parallel
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.collectives.group import Group
from lanista.space.choose import Choose
from lanista.training.task import Task


@dataclass(frozen=True)
class ModelAveraging(Parallel):
    """See docs/averaging.md."""

    learners: int | None = None
    """On each worker. By default, tuned from throughput."""
    correction: float | None = field(default=None, kw_only=True)
    """The part of its distance from the central model that a learner gives up. By default, 1 / all learners."""
    momentum: float = field(default=0.9, kw_only=True)
    """Of the central model."""
    period: int = field(default=1, kw_only=True)
    """The steps that each learner takes between corrections."""

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("period", self.period)
        if self.learners is not None:
            whole_number("learners", self.learners)
        if not (isinstance(self.momentum, numbers.Real) and 0 <= self.momentum < 1):
            raise UsageError(f"momentum must be a number from 0 to below 1, not {self.momentum!r}.")
        if not (self.correction is None or (isinstance(self.correction, numbers.Real) and 0 < self.correction <= 1)):
            raise UsageError(f"correction must be a number above 0 and at most 1, or None, not {self.correction!r}.")

    @property
    def method(self) -> Any:
        return "ModelAveraging", self.correction, self.momentum, self.period

    def correction_among(self, learners: int) -> float:
        """The sum of all corrections moves the central model, so with more than their mean it overshoots."""
        return min(float(self.correction or 1), 1 / learners)

    def learner(
        self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends
    ) -> RankLearner:
        from lanista.parallel.averaging.learner import AveragingLearner  # it loads Numba

        return AveragingLearner(group, model, task, choose, seed, backends, settings=self)
