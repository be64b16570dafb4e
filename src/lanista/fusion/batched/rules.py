"""Operator batching: the same call of several candidates, as one call on stacks of their operands.

`vmap` merges calls of equal shapes: linear layers become one batched product, convolutions one grouped
convolution, and a frozen layer takes every candidate's input at once. Dense layers of unequal widths are
first padded with zeros. Each padded call keeps both the padding and its gradient at zero.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lanista.fusion.batched.calls import RECURRENT, as_function
from lanista.graph.graph import Node, Value, substitute
from lanista.training.dropout import RESOLUTION, is_active, random_bits

Shape = tuple[int, ...]

_NARROWEST, _WIDEST = 64, 1024
_ZERO_AT_ZERO = {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "hardswish", "tanh"}
_SEPARATE = {*RECURRENT, *(f"{name}_cell" for name in RECURRENT), "instance_norm", "setitem"}


def can_merge(node: Node) -> bool:
    if node.name == "embedding":
        return node.kwargs["padding_idx"] is None and not node.kwargs["scale_grad_by_freq"]
    return node.name not in _SEPARATE


def dropout_rate(node: Node) -> float | None:
    """The rate of a call that draws a counter-based mask."""
    if node.function not in (functional.dropout, torch.dropout):
        return None
    given = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
    return given["p"] if is_active(given["p"], given.get("training", given.get("train", True))) else None


def padded_shapes(node: Node) -> list[Shape]:
    """The shapes that the node's operands take in a merged call."""
    values = node.operands
    shapes = [value.shape for value in values]
    if node.name == "linear" and values[1].requires_grad and len(shapes[1]) == 2:
        return [_widened(shapes[0]), *(tuple(map(_width, shape)) for shape in shapes[1:])]
    ignores_padding = (
        node.name in _ZERO_AT_ZERO
        or (node.name in ("add", "sub", "mul") and len(shapes) == 2 and shapes[0] == shapes[1])
        or (node.function is functional.batch_norm and len(shapes[0]) == 2)
        or _has_own_rule(node)
    )
    return list(map(_widened, shapes)) if ignores_padding and len(shapes[0]) in (2, 3) else shapes


def settings(node: Node) -> str:
    """What calls must have in common to be merged, apart from their operands."""
    if dropout_rate(node) is not None:
        return ""
    return repr(substitute((() if _has_own_rule(node) else node.args, node.kwargs), Value, lambda _: ...))


def merged(nodes: Sequence[Node], device: torch.device) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
    """A function for one of these calls, and the stacks of the further operands that tell the calls apart."""
    rates = [rate for node in nodes if (rate := dropout_rate(node)) is not None]
    if not (rates or (len(nodes) > 1 and _has_own_rule(nodes[0]))):
        return as_function(nodes[0]), []
    stack = functools.partial(torch.tensor, device=device)
    widths = stack([(1, *node.outputs[0].shape)[-1] for node in nodes], dtype=torch.int32)
    if not rates:
        kwargs = nodes[0].kwargs
        affine = [name for name in ("weight", "bias") if kwargs[name] is not None]
        return functools.partial(_layer_norm, affine, kwargs["eps"]), [widths]
    thresholds = stack([round(rate * RESOLUTION) for rate in rates], dtype=torch.int32)
    return _dropout, [widths, thresholds, stack([1 / (1 - rate) for rate in rates], dtype=nodes[0].outputs[0].dtype)]


def _has_own_rule(node: Node) -> bool:
    return (node.function is functional.layer_norm and len(node.args[1]) == 1) or dropout_rate(node) is not None


def _width(size: int) -> int:
    return size if size > _WIDEST else max(_NARROWEST, 2 ** math.ceil(math.log2(size or 1)))


def _widened(shape: Shape) -> Shape:
    return (*shape[:-1], _width(shape[-1]))


def _dropout(x: Tensor, width: Tensor, threshold: Tensor, scale: Tensor, key: Tensor) -> list[Tensor]:
    """Elements are numbered as they would be without padding."""
    count = functools.partial(torch.arange, dtype=torch.int32, device=x.device)
    elements = count(math.prod(x.shape[:-1]))[:, None] * width + count((1, *x.shape)[-1])
    kept = random_bits(elements, key[0], key[1]) >= threshold
    return [x * (kept * scale).reshape(x.shape)]


def _layer_norm(affine: list[str], eps: float, x: Tensor, *rest: Tensor) -> list[Tensor]:
    *weights, width = rest
    is_real = torch.arange(x.shape[-1], device=x.device) < width
    x = x * is_real  # for its gradient
    centred = (x - x.sum(-1, keepdim=True) / width) * is_real
    y = centred * torch.rsqrt((centred * centred).sum(-1, keepdim=True) / width + eps)
    for name, weight in zip(affine, weights, strict=True):
        y = y * weight if name == "weight" else y + weight
    return [y]
