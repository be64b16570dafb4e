"""Calls that need no kernel of their own, because a few simpler ones do their work."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lanista.errors import Unsupported
from lanista.fusion.compiled.composing import spells
from lanista.fusion.compiled.windows import each_dimension

# The most elements in a temporary that PyTorch's own routine does without.
_MOST_HELD = 2**22


def _only_if(has_kernel: bool) -> None:
    if not has_kernel:
        raise Unsupported("it has no kernel for these options")


def _reduced(losses: Tensor, reduction: str, *deprecated: Any) -> Tensor:
    _only_if(all(option is None for option in deprecated))
    return losses if reduction == "none" else losses.sum() / {"sum": 1, "mean": losses.numel()}[reduction]


@spells("broadcast_tensors")
def _broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [tensor.expand(shape) for tensor in tensors]


@spells("lerp")
def _lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return input + (end - input) * weight


@spells("addcmul")
def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: float = 1) -> Tensor:
    return input + tensor1 * tensor2 * value


@spells("or", "logical_or")
def _either(input: Tensor, other: Tensor) -> Tensor:
    _only_if(input.dtype == getattr(other, "dtype", None) == torch.bool)
    return ~(~input & ~other)


@spells("isnan")
def _isnan(input: Tensor) -> Tensor:
    return input != input


@spells("nan_to_num")
def _nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    _only_if(input.is_floating_point() and posinf is None and neginf is None)
    largest = torch.finfo(input.dtype).max
    finite = input.masked_fill(input == math.inf, largest).masked_fill(input == -math.inf, -largest)
    return finite.masked_fill(input != input, nan or 0.0)


@spells("argmax")
def _argmax(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return input.detach().max(dim, keepdim).indices


@spells("argmin")
def _argmin(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return input.detach().min(dim, keepdim).indices


@spells("logsumexp")
def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    top = input.detach().amax(dim, keepdim=True)
    top = top.masked_fill(top.abs() == math.inf, 0.0)
    result = (input - top).exp().sum(dim, keepdim=True).log() + top
    return result if keepdim else result.squeeze(dim)


@spells("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (side[(None,) * (max(x1.ndim, x2.ndim) - side.ndim)] for side in (x1, x2))
    _only_if(first.shape[dim] == second.shape[dim])

    def direction(side: Tensor) -> Tensor:
        # Unlike `normalize`, it lets the gradient through a length that it raises to `eps`.
        length = torch.linalg.vector_norm(side, 2, dim, True)
        return side / (length + (eps - length.detach()).clamp(min=0))

    return (direction(first) * direction(second)).sum(dim)


@spells("pairwise_distance")
def _pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)


@spells("triplet_margin_loss")
def _triplet_margin_loss(
    anchor: Tensor, positive: Tensor, negative: Tensor, margin: float = 1.0, p: float = 2, eps: float = 1e-6,
    swap: bool = False, size_average: Any = None, reduce: Any = None, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    near, far = (_pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = far.minimum(_pairwise_distance(positive, negative, p, eps))
    return _reduced((margin + near - far).clamp(min=0), reduction, size_average, reduce)


@spells("baddbmm")
def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor) -> Tensor:
    return input + batch1 @ batch2


@spells("bilinear")
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, firsts, seconds = weight.shape
    _only_if(input1.numel() * min(outputs, seconds) <= _MOST_HELD)
    if seconds <= outputs:
        return functional.linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)
    halfway = functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, (outputs, firsts))
    result = (halfway * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@spells("embedding_bag")
def _embedding_bag(
    input: Tensor, weight: Tensor, offsets: Any = None, max_norm: Any = None, norm_type: float = 2,
    scale_grad_by_freq: bool = False, mode: str = "mean", sparse: bool = False, per_sample_weights: Any = None,
    include_last_offset: bool = False, padding_idx: int | None = None,
) -> Tensor:  # fmt: skip
    _only_if(input.ndim == 2 and mode in ("sum", "mean") and max_norm is None)
    _only_if(input.numel() * weight.shape[1] <= _MOST_HELD)
    vectors = functional.embedding(input, weight, None, None, norm_type, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights.unsqueeze(2)
    if padding_idx is None:
        return vectors.sum(1) if mode == "sum" else vectors.mean(1)
    is_real = (input != padding_idx % len(weight)).unsqueeze(2)
    summed = vectors.masked_fill(~is_real, 0.0).sum(1)
    return summed if mode == "sum" else summed / is_real.float().sum(1).clamp(min=1)


@spells("kl_div")
def _kl_div(
    input: Tensor, target: Tensor, size_average: Any = None, reduce: Any = None, reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:  # fmt: skip
    shares, logs = (target.exp(), target) if log_target else (target, target.masked_fill(target == 0, 1.0).log())
    losses = shares * (logs - input)
    if reduction == "batchmean":
        return _reduced(losses, "sum", size_average, reduce) / (*input.shape, 1)[0]
    return _reduced(losses, reduction, size_average, reduce)


@spells("poisson_nll_loss")
def _poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool = True, full: bool = False, size_average: Any = None,
    eps: float = 1e-8, reduce: Any = None, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    _only_if(not full)
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    return _reduced(losses, reduction, size_average, reduce)


def patches(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """What `functional.unfold` gives. It shares its name with the method that it is made of."""
    size, gap, margin, step = (each_dimension(setting, 2) for setting in (kernel_size, dilation, padding, stride))
    windows = functional.pad(input, (margin[1], margin[1], margin[0], margin[0]))
    for axis in (0, 1):
        windows = windows.unfold(input.ndim - 2 + axis, (size[axis] - 1) * gap[axis] + 1, step[axis])[..., :: gap[axis]]
    return windows.flatten(-4, -3).flatten(-2).transpose(-2, -1).flatten(-3, -2)
