"""Choosing what steps a candidate, and where."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from lanista.errors import UsageError
from lanista.runtime.devices import ANY_GPU, CPU, resolve_device
from lanista.runtime.ray_cluster import Backend
from lanista.runtime.startup import importing
from lanista.runtime.threads import KernelThreads
from lanista.space.choose import Choose
from lanista.training.learner import Learner
from lanista.training.losses import loss_name
from lanista.training.task import Task

Fuse = bool | Literal["always", "batched"]

# Dense networks this small finish sooner on compiled kernels than on a GPU.
_TINY_WEIGHTS = 2**15
_HEAVY_LAYERS = (nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding)
_troupes: "weakref.WeakKeyDictionary[KernelThreads, Any]" = weakref.WeakKeyDictionary()
"""The learners of one run have the same threads, and meet in the same troupe."""


@dataclass(frozen=True)
class Backends:
    """Makes learners, on the fastest path that the user allows."""

    fuse: Fuse
    deterministic: bool
    device: torch.device
    cluster: Backend = "local"
    """Where any further ranks are started."""
    prefix_device: torch.device | None = None
    """Where a shared frozen prefix runs, if not beside its candidates."""

    def __post_init__(self) -> None:
        if self.fuse not in (True, False, "always", "batched"):
            raise UsageError(f"fuse must be True, False, 'always' or 'batched', not {self.fuse!r}.")

    def learner(self, model: nn.Module, task: Task, choose: Choose, seed: int, threads: KernelThreads) -> Learner:
        learner = self._fastest(model, task, choose, seed, threads)
        if self.prefix_device not in (None, learner.placement.device):
            learner.prefix_device = self.prefix_device  # type: ignore[attr-defined]
        return learner

    def _fastest(self, model: nn.Module, task: Task, choose: Choose, seed: int, threads: KernelThreads) -> Learner:
        device = self.device
        if device == ANY_GPU:
            device = CPU if self.fuse in (True, "always") and _is_tiny(model, task) else resolve_device("cuda")
        arguments = model, task, choose, seed, device
        if self.fuse == "batched" or (self.fuse and device.type == "cuda"):
            from lanista.fusion.batched.learner import BatchedLearner
            from lanista.fusion.batched.troupe import Troupe

            return BatchedLearner(*arguments, troupe=_troupes.setdefault(threads, Troupe(device)))
        if self.fuse and device.type == "cpu":
            measure = self.fuse != "always" and not self.deterministic
            return _compiled_learner()(*arguments, threads=threads, measure=measure)
        learner = plain_learner(*arguments)
        learner.reasons["all"] = f"{device.type} has no fast path" if self.fuse else "fuse=False"
        return learner


def plain_learner(model: nn.Module, task: Task, choose: Choose, seed: int, device: torch.device) -> Learner:
    """The reference trainer. On a GPU it guards indices, because a bad one there would end the process."""
    if device.type == "cpu":
        return Learner(model, task, choose, seed, device)
    from lanista.fusion.batched.bounds import ConfinedLearner

    return ConfinedLearner(model, task, choose, seed, device)


def wants_company(learner: Learner) -> bool:
    """Whether it gains from a cohort even when its data costs nothing to read."""
    return hasattr(learner, "troupe")


def _is_tiny(model: nn.Module, task: Task) -> bool:
    """Whether it is a small dense network, with no code of the user's that may expect a GPU."""
    weights = list(model.parameters())
    if task.step or not loss_name(task.loss) or any(isinstance(part, _HEAVY_LAYERS) for part in model.modules()):
        return False
    settings = task.loss.buffers() if isinstance(task.loss, nn.Module) else getattr(task.loss, "keywords", {}).values()
    if any(nn.parameter.is_lazy(part) or getattr(part, "is_cuda", False) for part in (*weights, *settings)):
        return False
    return sum(weight.numel() for weight in weights) <= _TINY_WEIGHTS


@functools.cache
def _compiled_learner() -> Any:
    with importing():
        from lanista.fusion.compiled.learner import CompiledLearner
    return CompiledLearner
