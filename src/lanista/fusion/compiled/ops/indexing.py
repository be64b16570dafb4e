"""Picking elements by indices that depend on the batch."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.composing import composed
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import broadcast, expanded, per_sample
from lanista.fusion.compiled.spans import Floats, Longs
from lanista.fusion.compiled.vectors import LANES
from lanista.graph.graph import Value


@lowers("gather")
def _gather(program: Lowering, input: Value, dim: int, index: Value, sparse_grad: bool = False) -> Buffer:
    samples = program.samples if program.is_batched(input) or program.is_batched(index) else 1
    if not index.shape or sparse_grad:
        raise Unsupported("gather has no kernel for these arguments")
    dim %= len(index.shape)
    if dim == 0 or input.shape[0] != index.shape[0] or input.shape[0] % samples:
        raise program.mixes_samples()
    x, indices = (expanded(program, value, value.shape, samples) for value in (input, index))
    rows, wanted = np.arange(x.rows).reshape(per_sample(input.shape, samples)), per_sample(index.shape, samples)
    firsts = rows[tuple(slice(1 if axis == dim else size) for axis, size in enumerate(wanted))]
    places = indices.data, np.broadcast_to(firsts, wanted).ravel().copy(), math.prod(input.shape[dim + 1 :])
    y = program.result(indices.rows, samples, x)
    program.emit(_pick, x.data, y.data, *places, input.shape[dim], samples)
    program.on_backward(y)(lambda dy: program.emit_gradients(_put, x, dy, *places, input.shape[dim], samples))
    return y


@lowers("one_hot")
def _one_hot(program: Lowering, input: Value, num_classes: int = -1) -> Buffer:
    if num_classes < 0:
        raise Unsupported("one_hot has a kernel only for a given number of classes")
    indices, ones = broadcast(program, input, 1.0, shape=input.shape)
    y = program.result(indices.rows * num_classes, indices.samples)
    firsts = np.arange(indices.rows) * num_classes
    program.emit(_put, y.data, ones.data, indices.data, firsts, 1, num_classes, indices.samples)
    return y


def indexed(program: Lowering, input: Value, key: Any) -> list[Buffer | View]:
    """`table[indices]`, or one entry for each sample, as in `x[torch.arange(len(x)), indices]`."""
    *lines, indices = key if isinstance(key, tuple) else (key,)
    if isinstance(indices, Value) and indices.dtype == torch.int64:
        if not lines and not program.is_batched(input):
            return composed(program, _from_table, input, indices)
        if len(lines) == 1 and indices.shape == input.shape[:1] and _counts_up(lines[0], input.shape[0]):
            return composed(program, _from_each, input, indices)
    raise Unsupported("it indexes with values that depend on the batch")


def _counts_up(index: Any, count: int) -> bool:
    if isinstance(index, Value):
        return index.constant and index.dtype == torch.int64 and index.tensor.tolist() == list(range(count))  # type: ignore[union-attr]
    return isinstance(index, range) and index == range(count)


def _wrapped(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices)


def _from_table(table: Tensor, indices: Tensor) -> Tensor:
    lines = functional.embedding(_wrapped(indices, len(table)), table.reshape(len(table), -1))
    return lines.reshape(indices.shape + table.shape[1:])


def _from_each(x: Tensor, indices: Tensor) -> Tensor:
    indices = _wrapped(indices, x.shape[1]).view(-1, *[1] * (x.ndim - 1))
    return x.gather(1, indices.expand(-1, 1, *x.shape[2:])).squeeze(1)


@inline
def _checked(index: float, size: int) -> int:
    if not (index >= 0 and index < size):
        raise IndexError("An index that was computed from the data is out of range.")
    return int(index)


@Kernel
def _pick(x: Floats, y: Floats, indices: Floats, firsts: Longs, stride: int, size: int, samples: int) -> None:
    """Each row of `y` takes, in each lane, the row of `x` that lies so many strides past its first."""
    groups = (samples + LANES - 1) // LANES
    for group in range(groups):
        start, last_lane = group * (len(x) // groups), samples - 1 - group * LANES
        for row in range(len(firsts)):
            at = (group * len(firsts) + row) * LANES
            for lane in range(LANES):
                source = firsts[row] + _checked(indices[at + min(lane, last_lane)], size) * stride
                y[at + lane] = x[start + source * LANES + lane]


@Kernel
def _put(x: Floats, y: Floats, indices: Floats, firsts: Longs, stride: int, size: int, samples: int) -> None:
    """The transpose of `_pick`: it writes `x`."""
    groups = (samples + LANES - 1) // LANES
    for index in range(len(x)):
        x[index] = 0.0
    for group in range(groups):
        start = group * (len(x) // groups)
        for row in range(len(firsts)):
            at = (group * len(firsts) + row) * LANES
            for lane in range(min(LANES, samples - group * LANES)):
                x[start + (firsts[row] + _checked(indices[at + lane], size) * stride) * LANES + lane] += y[at + lane]
