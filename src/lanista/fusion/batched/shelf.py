"""Flat storage for the stacks of a program.

Models and optimizers keep their own tensors, so PyTorch can take any step. These are copied in before a run
and out after it, which also means that a run that fails has changed nothing.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lanista.fusion.batched.program import Stack

BLOCK = 64
"""No block of this many elements holds parts of two stacks, or of two trained tensors."""


class Shelf:
    """Stacks of one role and type, end to end in `flat`."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self.stacks = stacks
        self.tensors = [tensor for stack in stacks for tensor in stack.tensors]
        self._pitches = [
            _whole_blocks(math.prod(stack.shape)) if stack.role == "trained" else math.prod(stack.shape)
            for stack in stacks
        ]
        pitches = [[pitch] * len(stack.tensors) for pitch, stack in zip(self._pitches, stacks, strict=True)]
        self.blocks = [pitch // BLOCK for row in pitches for pitch in row]
        """How many blocks each trained tensor takes."""
        self._sizes = [_whole_blocks(sum(row)) for row in pitches]
        self.flat = self.tensors[0].new_zeros(sum(self._sizes))
        numbered = self.views(torch.arange(len(self.flat), device=self.flat.device)).values()
        self._positions = torch.cat(
            [
                (view[row] if len(stack.tensors) > 1 else view)[tuple(map(slice, tensor.shape))].flatten()
                for stack, view in zip(stacks, numbered, strict=True)
                for row, tensor in enumerate(stack.tensors)
            ]
        )
        # By way of a copy with no padding, a transfer takes two kernels however many tensors there are.
        self._dense = self.flat.new_zeros(len(self._positions))
        parts = self._dense.split([tensor.numel() for tensor in self.tensors])
        self._parts = [part.view(tensor.shape) for part, tensor in zip(parts, self.tensors, strict=True)]

    def views(self, flat: Tensor) -> dict[int, Tensor]:
        """Each stack's part of `flat`, or of another tensor like it, by slot."""
        views = {}
        for stack, pitch, part in zip(self.stacks, self._pitches, flat.split(self._sizes), strict=True):
            height = len(stack.tensors)
            rows = part.as_strided((height, math.prod(stack.shape)), (pitch, 1))
            # As `data`, so that autograd does not take a write to one stack for a write to all.
            views[stack.slot] = rows.view((height, *stack.shape) if height > 1 else stack.shape).data
        return views

    @torch.no_grad()
    def load(self, flat: Tensor, sources: Sequence[Tensor | None]) -> None:
        """Fill `flat` from a source for each of `tensors`. None stands for zeros."""
        self._dense.zero_()
        _copy(self._parts, sources)
        flat.zero_().index_copy_(0, self._positions, self._dense)

    def read(self, flat: Tensor) -> list[Tensor]:
        """What `flat` holds for each of `tensors`, until the next transfer."""
        torch.index_select(flat, 0, self._positions, out=self._dense)
        return self._parts

    @torch.no_grad()
    def store(self, flat: Tensor, targets: Sequence[Tensor | None]) -> None:
        _copy(targets, self.read(flat))


def _whole_blocks(size: int) -> int:
    return math.ceil(size / BLOCK) * BLOCK


def _copy(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] is not None and pair[1] is not None]
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(targets, sources)
