"""Finding out, on a few rows and a spare copy, whether a model treats the rows of a batch apart."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.graph.bytecode import is_library_module
from lanista.graph.copying import copy_model
from lanista.parallel.shards import Shard, has_only_tensors_and_numbers, length_of, rows_of
from lanista.parallel.split_batch import SplitBatch
from lanista.runtime.seeding import private_generators, seed_everything


class _Pass(NamedTuple):
    outputs: list[Tensor]
    model: nn.Module
    drawn: list[torch.Size]
    rounding: float
    """Of the coarsest type that it may have computed in."""


def rehearse(model: nn.Module, inputs: tuple[Any, Any], mode: SplitBatch, gathers: bool) -> None:
    """Raises Unsupported if calls like `model(*args, **kwargs)` cannot be split by rows."""
    length = length_of(inputs)
    if not length or not has_only_tensors_and_numbers(inputs):
        raise Unsupported("the model's inputs are not tensors with a row for each example")
    if gathers and _is_hooked(model):
        raise Unsupported("a forward hook would see only some rows, and may pass them to the loss")

    def run(rows: list[int], scale: float = 1.0, first: int = 0, spare: nn.Module | None = None) -> _Pass:
        args, kwargs = rows_of(inputs, torch.tensor(rows) % length, length)
        for leaf in pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 1 and len(leaf) == len(rows):
                leaf.detach()[1:] *= scale
        spare = _awakened(model) if spare is None else spare
        mode.shard, mode.is_rehearsing, mode.drawn = Shard([len(rows)], 0, first, first + len(rows)), True, []
        seed_everything(0)
        try:
            with torch.no_grad(), mode:
                result = spare(*args, **kwargs)
        except Exception as error:
            raise Unsupported(f"on {len(rows)} rows the model raises {error!r}") from error
        finally:
            mode.shard, mode.is_rehearsing = None, False
        leaves = pytree.tree_leaves(result if gathers else getattr(result, "logits", result))
        if not (outputs := [leaf for leaf in leaves if isinstance(leaf, Tensor)]):
            raise Unsupported("the model's output is not made of tensors, tuples, lists and dicts")
        losses, mode.losses = [loss for loss, _ in mode.losses], []
        types = [one.dtype for one in (*outputs, *spare.parameters()) if one.is_floating_point()]
        types += [torch.bfloat16] * torch.is_autocast_enabled(outputs[0].device.type)
        rounding = max(torch.finfo(dtype).eps for dtype in (torch.float32, *types))
        return _Pass([one for one in outputs if not any(one is loss for loss in losses)], spare, mode.drawn, rounding)

    with private_generators():
        mode.learn_axes(run([0, 1]).drawn, run([0, 1, 2]).drawn)
        whole, part, other = run([0, 1, 2]), run([1, 2], first=1), run([0, -1, -2], scale=0.5)
        _compare(whole, part, other)
        if not all(map(_agree, whole.model.buffers(), other.model.buffers())):
            raise Unsupported("the model updates a buffer from its batch, other than by batch norm")
        if not all(map(_agree, *(run([0, 1, 2], spare=one.model).outputs for one in (whole, other)))):
            raise Unsupported("the model remembers something of one batch for the next")


def _compare(whole: _Pass, part: _Pass, other: _Pass) -> None:
    """Of three rows: `part` has the last two as a shard, and `other` has only the first in common."""
    for one, small, changed in zip(whole.outputs, part.outputs, other.outputs, strict=False):
        if not one.ndim or 3 * len(small) != 2 * len(one) or small.shape[1:] != one.shape[1:]:
            raise Unsupported("an output of the model has no row for each example")
        each = len(one) // 3
        if one.shape != changed.shape or not _agree(one[:each], changed[:each]):
            raise Unsupported("what the model gives for an example depends on the rest of its batch")
        # Kernels round differently for another number of rows, so this finds only gross differences.
        if (small.double() - one[each:].double()).norm() > 2 * whole.rounding**0.5 * one.double().norm():
            raise Unsupported("what the model gives or draws for an example depends on its place in the batch")


def _is_hooked(model: nn.Module) -> bool:
    hooks = (hook for module in list(model.modules())[1:] for hook in module._forward_hooks.values())
    return not all(is_library_module(getattr(hook, "func", hook).__module__ or "") for hook in hooks)


def _awakened(model: nn.Module) -> nn.Module:
    """A copy with no weight that is all zeros, which would hide whatever comes before it."""
    spare = copy_model(model)
    seed_everything(0)
    for weight in spare.parameters():
        if weight.requires_grad and not nn.parameter.is_lazy(weight) and not weight.any():
            weight.detach().normal_(0, 0.1)
    return spare


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), 1e-5, 1e-7, equal_nan=True)
