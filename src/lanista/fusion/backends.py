"""Choosing what steps a candidate."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from lanista.errors import UsageError
from lanista.runtime.startup import importing
from lanista.runtime.threads import KernelThreads
from lanista.space.choose import Choose
from lanista.training.learner import Learner
from lanista.training.task import Task

Fuse = bool | Literal["always"]


@dataclass(frozen=True)
class Backends:
    """Makes learners, on the fastest path that the user allows."""

    fuse: Fuse
    deterministic: bool
    device: torch.device

    def __post_init__(self) -> None:
        if self.fuse not in (True, False, "always"):
            raise UsageError(f"fuse must be True, False or 'always', not {self.fuse!r}.")

    def learner(self, model: nn.Module, task: Task, choose: Choose, seed: int, threads: KernelThreads) -> Learner:
        if self.fuse and self.device.type == "cpu":
            measure = self.fuse != "always" and not self.deterministic
            return _compiled_learner()(model, task, choose, seed, self.device, threads=threads, measure=measure)
        learner = Learner(model, task, choose, seed, self.device)
        learner.reasons["all"] = f"{self.device.type} has no fast path" if self.fuse else "fuse=False"
        return learner


@functools.cache
def _compiled_learner() -> Any:
    with importing():
        from lanista.fusion.compiled.learner import CompiledLearner
    return CompiledLearner
