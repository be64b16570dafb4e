"""Dropout whose masks are a function of seed, step, call site and element, so that every path can agree.

A step seeds PyTorch's generator with its key, and each dropout call moves that seed on by a constant. The
seed is part of the generator's state, so activation checkpointing, which restores that state, redraws the
same masks.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lanista.graph.composites import SPELT_OUT, drops_out
from lanista.runtime.seeding import GOLDEN, MASK

RESOLUTION = 2**24


def random_bits(element: Any, low: Any, high: Any) -> Any:
    """24 random bits for each element number, under the key with these two halves.

    It takes 32-bit integers that wrap around: tensors here, and vectors in the compiled kernel.
    """
    bits = element * -1640531535 + low
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 2146121005
    bits = (bits ^ ((bits >> 15) & 0x1FFFF) ^ high) * -2073254261
    return (bits >> 8) & 0xFFFFFF


def site_offset(site: int) -> int:
    """What is added to the key of a step to give the key of its dropout call number `site`."""
    return (site * GOLDEN) & MASK


def signed(value: int, bits: int) -> int:
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def is_active(p: float, training: bool) -> bool:
    return training and 0 < p < 1


class CounterDropout(TorchFunctionMode):
    """Replaces `dropout` while it is entered. `used` says whether any call drew a mask."""

    used = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.dropout or func is torch.dropout:
            return self._dropout(*args, **kwargs or {})
        if func in SPELT_OUT and drops_out(func, args, kwargs or {}):
            with self:
                result = SPELT_OUT[func](*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs or {})

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
    ) -> Tensor:
        training = training and train
        if not is_active(p, training) or input.is_nested or input.layout != torch.strided:
            return functional.dropout(input, p, training, inplace)
        self.used = True
        key = torch.default_generator.initial_seed()
        torch.default_generator.manual_seed((key + site_offset(1)) & MASK)
        mask = self._mask(input, key, p)
        return input.mul_(mask) if inplace else input * mask

    def _mask(self, like: Tensor, key: int, p: float) -> Tensor:
        elements = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
        kept = random_bits(elements, signed(key, 32), signed(key >> 32, 32)) >= round(p * RESOLUTION)
        return kept.to(like.dtype).div_(1 - p)
