"""A rank's rows of a batch, and the differentiable operations that join the ranks' results.

The gradient of a step is the sum over ranks. So a value that every rank computes alike starts its backward pass from
1 / ranks, and the backward pass of a gather sums over ranks.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from lanista.runtime.collectives.group import Group


@dataclass(frozen=True)
class Shard:
    """The ranks have `counts` rows each, the first of which is row `first` of a batch of `whole`."""

    counts: list[int]
    rank: int
    first: int
    whole: int

    @staticmethod
    def of(rows: int, group: Group, first: int = 0, whole: int | None = None) -> "Shard":
        return Shard(evenly(rows, group.size), group.rank, first, whole or rows)

    @property
    def rows(self) -> int:
        return self.counts[self.rank]

    @property
    def start(self) -> int:
        return sum(self.counts[: self.rank])

    def take(self, tree: Any) -> Any:
        return rows_of(tree, slice(self.start, self.start + self.rows), sum(self.counts))


def evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def has_only_tensors_and_numbers(tree: Any) -> bool:
    """Anything else, such as a list of texts, may have rows that `rows_of` would not split."""
    return all(isinstance(leaf, Tensor | bool | int | float | None) for leaf in pytree.tree_leaves(tree))


def length_of(tree: Any) -> int:
    return next((len(leaf) for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.ndim), 0)


def rows_of(tree: Any, rows: Any, length: int) -> Any:
    """Of each tensor that has `length` rows."""
    return pytree.tree_map_only(Tensor, lambda tensor: tensor[rows] if tensor.shape[:1] == (length,) else tensor, tree)


class Gather(Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, shard: Shard, group: Group) -> Tensor:
        each = len(part) // shard.rows
        ctx.group, ctx.rows = group, slice(shard.start * each, (shard.start + shard.rows) * each)
        return torch.cat(group.all_gather(part, [count * each for count in shard.counts]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return ctx.group.all_reduce(gradient.clone(memory_format=torch.contiguous_format))[ctx.rows], None, None


class Total(Function):
    """A sum over ranks, which they all go on to use alike."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.ranks = group.size
        return group.all_reduce(part.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return gradient * ctx.ranks, None
