"""A mode under which a pass over some rows of a batch gives what a pass over all of it would give for them.

Norms take their statistics from all ranks, PyTorch's losses divide by the whole batch's denominator, and random
numbers are those that the rows would have drawn in their place.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lanista.fusion.compiled.ops.dropout import KernelDropout
from lanista.graph.composites import SPELT_OUT, drops_out
from lanista.parallel.batch_norm import synchronised_batch_norm
from lanista.parallel.linear import Lender, large_linear
from lanista.parallel.shards import Shard, Total
from lanista.runtime.collectives.group import Group
from lanista.training.dropout import skipping
from lanista.training.losses import CLASS_LOSSES, loss_name

_FILLS = {Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.random_}
_LIKES = {torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, Tensor.bernoulli}
_LAYERS = {
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.gumbel_softmax,
}
_FACTORIES = {torch.rand, torch.randn, torch.randint}
_RANDOM = _FILLS | _LIKES | _LAYERS | {torch.normal}
LOSSES: dict[Any, str] = {
    call: name for call in vars(functional).values() if callable(call) and (name := loss_name(call))
}


class SplitBatch(KernelDropout):
    def __init__(self, group: Group, may_time: bool) -> None:
        super().__init__()
        self._may_time = may_time
        self.shard: Shard | None = None
        """None while the rank works on the whole batch."""
        self.lend: Lender | None = None
        self.is_rehearsing = False
        """Whether to keep each row to itself, with no word to other ranks."""
        self.drawn: list[torch.Size] = []
        """The shapes of the random tensors of this pass."""
        self.losses: list[tuple[Tensor, float]] = []
        """Each loss that was made whole, and its denominator, which is 0 for a sum."""
        self._group, self._alone = group, Group(0, [0])
        self._sites: list[tuple[torch.Size, int | None]] = []

    @property
    def _ranks(self) -> Group:
        return self._group if self.shard and len(self.shard.counts) > 1 else self._alone

    def learn_axes(self, fewer: list[torch.Size], more: list[torch.Size]) -> None:
        """From the shapes that were drawn for two sizes of batch: which axis of each runs over its rows."""
        for first, second in zip(fewer, more, strict=False):
            growing = (axis for axis, sizes in enumerate(zip(first, second, strict=False)) if sizes[0] != sizes[1])
            self._sites.append((first, next(growing, None)))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and self.lend and len(args) == 3:
            return large_linear(self.lend, self._may_time, *args)
        if self.shard is not None:
            if func is functional.batch_norm and kwargs.get("training"):
                return args[0].clone() if self.is_rehearsing else synchronised_batch_norm(self._ranks, *args, **kwargs)
            if func in LOSSES and kwargs.get("reduction") in ("mean", "sum"):
                return self._whole_loss(func, *args, **kwargs)
            is_spelt_out = func in SPELT_OUT and drops_out(func, args, kwargs)
            if func in _FACTORIES or (
                func is torch.normal and args and isinstance(kwargs.get("size", args[-1]), tuple)
            ):
                return self._make(func, args, kwargs)
            if func in _RANDOM and args and kwargs.get("training", True) and not is_spelt_out:
                return self._draw(func, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _whole_loss(self, func: Any, outputs: Tensor, targets: Tensor, *, reduction: str, **settings: Any) -> Tensor:
        part = func(outputs, targets, reduction="sum", **settings)
        count = denominator_of(LOSSES[func], outputs, targets, settings) * (reduction == "mean")
        both = torch.stack([part.double(), torch.as_tensor(count, dtype=torch.float64, device=part.device)])
        total, denominator = Total.apply(both, self._ranks)
        size = float(denominator.detach())
        loss = total if reduction == "sum" else total / size if size else total * 0 + torch.nan
        self.losses.append((loss.to(part.dtype), size))
        return self.losses[-1][0]

    def _span(self, shape: torch.Size) -> tuple[int, int, list[int]] | None:
        """The axis of the rows, where this rank's begin on it, and the shape for the whole batch."""
        shard = self.shard
        if shard is None:
            return None
        self.drawn.append(shape)
        if not shape:
            return None

        def unlikeness(site: int) -> tuple[int, bool]:
            """The order of the calls only breaks ties, as it may depend on the data."""
            sizes, rows = self._sites[site]
            differing = sum(axis != rows and size != shape[axis] for axis, size in enumerate(sizes))
            return differing, site != (len(self.drawn) - 1) % len(self._sites)

        alike = [site for site, (sizes, _) in enumerate(self._sites) if len(sizes) == len(shape)]
        axis = self._sites[min(alike, key=unlikeness)][1] if alike else 0
        if axis is None or shape[axis] % shard.rows:
            return None
        each = shape[axis] // shard.rows
        return axis, (shard.first + shard.start) * each, [*shape[:axis], shard.whole * each, *shape[axis + 1 :]]

    def _mask(self, like: Tensor, key: int, p: float) -> Tensor:
        if (span := self._span(like.shape)) is None:
            return super()._mask(like, key, p)
        axis, start, whole = span
        if axis == 0:
            return super()._mask(like, skipping(key, start * like[:1].numel()), p)
        return super()._mask(like.new_empty(whole), key, p).narrow(axis, start, like.shape[axis])

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        shapes = {one.shape for one in args if isinstance(one, Tensor)}
        if len(shapes) != 1 or (span := self._span(shape := shapes.pop())) is None:
            return func(*args, **kwargs)
        axis, start, whole = span
        margins = [0, 0] * (len(shape) - axis - 1) + [start, whole[axis] - start - shape[axis]]
        padded = (functional.pad(one, margins) if isinstance(one, Tensor) else one for one in args)
        drawn = func(*padded, **kwargs).narrow(axis, start, shape[axis])
        return args[0].copy_(drawn) if func in _FILLS or kwargs.get("inplace") else drawn

    def _make(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if "size" not in kwargs:
            is_spread = not isinstance(args[-1], tuple | list)
            args, kwargs = () if is_spread else args[:-1], kwargs | {"size": args if is_spread else args[-1]}
        if (span := self._span(torch.Size(kwargs["size"]))) is None:
            return func(*args, **kwargs)
        axis, start, whole = span
        return func(*args, **kwargs | {"size": whole}).narrow(axis, start, kwargs["size"][axis])


def denominator_of(name: str, outputs: Tensor, targets: Tensor, settings: dict[str, Any]) -> Any:
    weight = settings.get("weight")
    if name not in CLASS_LOSSES:
        return outputs.numel() if weight is None or name not in ("mse_loss", "l1_loss") else weight.sum()
    if targets.is_floating_point():
        return outputs.numel() // outputs.shape[min(1, outputs.ndim - 1)]
    counted = targets[targets != settings.get("ignore_index", -100)]
    return len(counted) if weight is None else weight[counted].sum()
