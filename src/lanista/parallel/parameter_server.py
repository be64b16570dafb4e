"""`ParameterServer`: ranks push their shares of the gradient, and each updates only the weights that it serves."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lanista.errors import Unsupported, UsageError, whole_number
from lanista.fusion.backends import Backends
from lanista.parallel.data_parallel import DataParallel
from lanista.parallel.mode import Parallel
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.collectives.group import Group
from lanista.space.choose import Choose
from lanista.training.task import Task


@dataclass(frozen=True)
class ParameterServer(Parallel):
    """See docs/kvstore.md."""

    staleness: int = field(default=0, kw_only=True)
    """A gradient is taken at weights that lack this many of the latest updates."""
    accumulate: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("staleness", self.staleness, 0)
        whole_number("accumulate", self.accumulate)

    @property
    def method(self) -> Any:
        return {"staleness": int(self.staleness)} if self.staleness else None

    def learner(
        self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends
    ) -> RankLearner:
        from lanista.parallel.pushing import PushingLearner  # it loads Numba

        arguments = group, model, task, choose, seed, backends
        try:
            return PushingLearner(
                *arguments, accumulate=self.accumulate, staleness=self.staleness, timeout=self.timeout
            )
        except Unsupported as refusal:
            if self.staleness:
                raise UsageError(f"staleness must be 0 here, because {refusal}.") from None
            reason = f"every worker updates all the weights, because {refusal}"
        learner = DataParallel(accumulate=self.accumulate).learner(*arguments)
        learner.reasons["servers"] = reason
        if group.rank == 0:
            warnings.warn(f"ParameterServer trains as DataParallel does: {reason}.", stacklevel=2)
        return learner
