"""A large linear layer on a CPU, by the fastest library, whose weight's gradient goes straight into its bucket.

With few rows, a fresh gradient costs more in page faults and copying than in arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from lanista.fusion import onednn

Lender = Callable[[nn.Parameter], Tensor | None]
"""Gives the memory for a weight's gradient, if that is free."""
_LARGE_BYTES, _CACHED_BYTES = 2**20, 2**20


def large_linear(lend: Lender, may_time: bool, x: Any, weight: Any, bias: Any) -> Tensor:
    """`functional.linear`, for any arguments."""
    is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.ndim == 2 and weight.is_contiguous()
    is_plain = is_plain and type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    is_transformed = torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
    if is_plain and weight.is_floating_point() and not is_transformed:
        with torch.no_grad():
            uses_onednn = may_time and onednn.prefers(x, weight)
        if uses_onednn or (weight.requires_grad and weight.nbytes >= _LARGE_BYTES):
            return _Linear.apply(lend, uses_onednn, x, weight, bias)
    return functional.linear(x, weight, bias)


def fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for dense tensors."""
    with torch.no_grad():
        uses_onednn = onednn.prefers(x, weight)
    return (
        _Linear.apply(lambda weight: None, True, x, weight, bias) if uses_onednn else functional.linear(x, weight, bias)
    )


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, lend: Lender, uses_onednn: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.lend, ctx.uses_onednn, ctx.weight = lend, uses_onednn, weight
        # Not a view, which a custom function's caller could not change in place.
        return (onednn.linear if uses_onednn else functional.linear)(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        (x, weight), rows = ctx.saved_tensors, gradient.reshape(-1, gradient.shape[-1])
        *_, needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        is_final = not torch.is_grad_enabled()
        product = onednn.linear if ctx.uses_onednn and is_final else functional.linear
        for_weight = None
        if needs_weight:
            x, place = x.reshape(-1, x.shape[-1]), ctx.lend(ctx.weight) if is_final else None
            if place is None:
                for_weight = product(rows.t(), x.t())
            elif not ctx.uses_onednn:
                for_weight = torch.mm(rows.t(), x, out=place)
            else:
                # oneDNN allocates its result, so it makes pieces that stay in cache.
                count, for_weight = max(len(x), _CACHED_BYTES // place[0].nbytes), place
                for part, columns in zip(place.split(count), rows.t().split(count), strict=True):
                    part.copy_(product(columns, x.t()))
        for_x = product(gradient, weight.t()) if needs_x else None
        return None, None, for_x, for_weight, rows.sum(0) if needs_bias else None
