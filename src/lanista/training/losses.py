"""PyTorch's own losses: knowing them by name, and fitting targets to them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lanista.errors import TrialError, UsageError

_MODULES: dict[type, str] = {
    nn.CrossEntropyLoss: "cross_entropy",
    nn.NLLLoss: "nll_loss",
    nn.BCELoss: "binary_cross_entropy",
    nn.BCEWithLogitsLoss: "binary_cross_entropy_with_logits",
    nn.MSELoss: "mse_loss",
    nn.L1Loss: "l1_loss",
    nn.SmoothL1Loss: "smooth_l1_loss",
    nn.HuberLoss: "huber_loss",
}
LOSS_NAMES = tuple(_MODULES.values())
_FUNCTIONS = {getattr(functional, name): name for name in LOSS_NAMES}
CLASS_LOSSES = ("cross_entropy", "nll_loss")


def loss_name(loss: Any) -> str | None:
    """The functional name of one of PyTorch's common losses, given as a module, function or partial."""
    function = getattr(loss, "func", loss)
    return _MODULES.get(type(loss)) or next((name for known, name in _FUNCTIONS.items() if known is function), None)


def check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss must be a tensor with one element, but got {found}. Take its mean.")
    if not loss.requires_grad:
        raise TrialError("The loss does not depend on any trainable parameter.")


def fit_targets(name: str | None, outputs: Any, targets: Any) -> Any:
    """Targets with the type and shape that the named loss needs, where only one reading is possible."""
    if name is None or not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return targets
    if name in CLASS_LOSSES and (targets.shape != outputs.shape or outputs.shape[1:] == (1,)):
        if targets.ndim == outputs.ndim > 1 and targets.shape[1] == 1:
            targets = targets.squeeze(1)
        return targets if targets.dtype == torch.int64 else targets.long()
    if targets.shape != outputs.shape and without_ones(targets) == without_ones(outputs):
        targets = targets.reshape(outputs.shape)
    if not targets.is_floating_point():
        return targets.to(torch.promote_types(outputs.dtype, torch.float32))
    return targets


def without_ones(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]
