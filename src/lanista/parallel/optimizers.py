"""Stepping each rank's weights by the user's optimizer, without the others' gradients."""

import contextlib
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import Unsupported
from lanista.fusion.optimizers import is_hooked
from lanista.runtime.seeding import private_generators, seed_everything
from lanista.space.choose import Choose
from lanista.training.task import Parameters, Task

_SEPARABLE = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam".split()
_STEPS = 8


def settings_for_later(optimizer: Any) -> list[dict[str, Any]]:
    """A copy of its groups, for a step that is due only after a schedule may have changed them."""
    optimizer._opt_called = True  # or a scheduler warns that it was stepped first
    return [
        {name: value.clone() if isinstance(value, Tensor) else value for name, value in group.items()}
        for group in optimizer.param_groups
    ]


def check_separable(optimizer: Any, weights: Container[Tensor], is_tried: bool = False) -> None:
    """Raises Unsupported unless a step on some of the weights is known to be a part of the step on all."""
    if not (is_tried or _is_known_separable(optimizer)):
        raise Unsupported(f"the optimizer {type(optimizer).__name__} may need all the gradients in one place")
    if is_hooked(optimizer):
        raise Unsupported("the optimizer's step has a hook or a wrapper")
    if any(weight not in weights for group in optimizer.param_groups for weight in group["params"]):
        raise Unsupported("the optimizer holds a tensor that is not a parameter of the model")


def check_optimizer(optimizer: Any, model: nn.Module, task: Task, choose: Choose) -> None:
    """`check_separable`, but one that is not PyTorch's is tried on tiny weights, with and without some gradients."""
    is_tried = False
    if not _is_known_separable(optimizer):
        with contextlib.suppress(Exception), private_generators():
            together, apart = (_stepped(model, task, choose, stride) for stride in (1, 2))
            is_tried = all(map(torch.equal, together[::2], apart[::2]))
    check_separable(optimizer, set(model.parameters()), is_tried)


def _is_known_separable(optimizer: Any) -> bool:
    name = type(optimizer).__name__
    return name in _SEPARABLE and type(optimizer) is getattr(torch.optim, name, None)


def _stepped(model: nn.Module, task: Task, choose: Choose, stride: int) -> list[Tensor]:
    seed_everything(0)
    weights = Parameters(model)
    weights[:] = [nn.Parameter(torch.randn([2] * weight.ndim, dtype=torch.float64)) for weight in weights]
    optimizer, gradients = task.optimizer(weights, choose), [10 * torch.randn_like(weight) for weight in weights]
    for step in range(_STEPS):
        for weight, gradient in zip(weights[::stride], gradients[::stride], strict=True):
            weight.grad = gradient + step
        optimizer.step()
    return [weight.detach() for weight in weights]
