"""Whether an optimizer can step each rank's weights without the others' gradients."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from lanista.parallel.server import check_separable, is_known_separable
from lanista.runtime.seeding import private_generators, seed_everything
from lanista.space.choose import Choose
from lanista.training.task import Parameters, Task

_STEPS = 8


def check_optimizer(optimizer: Any, model: nn.Module, task: Task, choose: Choose) -> None:
    """Raises Unsupported. One that is not PyTorch's is tried on tiny weights, with and without every other gradient."""
    is_tried = False
    if not is_known_separable(optimizer):
        with contextlib.suppress(Exception), private_generators():
            together, apart = (_stepped(model, task, choose, stride) for stride in (1, 2))
            is_tried = all(map(torch.equal, together[::2], apart[::2]))
    check_separable(optimizer, set(model.parameters()), is_tried)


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
