"""Matrix products in which both sides differ from sample to sample, as in attention."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.composing import batch_axis, composed
from lanista.fusion.compiled.lanewise import TILE, lanewise
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import expanded
from lanista.fusion.compiled.ops.linear import linear
from lanista.fusion.compiled.ops.reductions import softmax
from lanista.fusion.compiled.program import Slot
from lanista.graph.graph import Value

# Causal attention skips what lies above the diagonal, in blocks of this many lines.
_LINES = 2 * TILE


@lowers("matmul", "mm", "bmm", "causal_mix")
def _matmul(program: Lowering, input: Value, other: Value) -> Buffer | View:
    if len(other.shape) <= 2:
        return linear(program, program.in_lanes(input), program.flat(other), None, input.shape[-1], transposed=True)
    if len(input.shape) == len(other.shape) == 3 and batch_axis(program, input) == 1 and not program.is_batched(other):
        return composed(program, _for_each_member, input, other)[0]
    is_causal = program.node.name == "causal_mix" and program.is_batched(input)
    a, b, stack = _stacked(program, input, other)
    weights = _Weights(stack, input.shape[-2], input.shape[-1], other.shape[-1], is_causal)
    c = program.result(a.rows // weights.columns * weights.width, program.samples, a, b)
    program.emit(lanewise, a.data, b.data, c.data, *weights.applied())

    @program.on_backward(c)
    def backward(dc: Slot) -> None:
        program.emit_gradients(lanewise, dc, b.data, a, *weights.made())
        program.emit_gradients(lanewise, a.data, dc, b, *weights.applied_transposed())

    return c


def _for_each_member(inputs: Tensor, weights: Tensor) -> Tensor:
    """The product in an ensemble whose members come before the batch."""
    return torch.einsum("bki,kio->bko", inputs.transpose(0, 1), weights).transpose(0, 1)


@lowers("causal_shares")
def _causal_shares(program: Lowering, query: Value, key: Value) -> Buffer:
    q, k, stack = _stacked(program, query, key)
    weights = _Weights(stack, query.shape[-2], key.shape[-2], key.shape[-1], is_causal=True)
    scores = program.result(q.rows // weights.width * weights.columns, program.samples, q, k)
    program.emit(lanewise, q.data, k.data, scores.data, *weights.made())

    @program.on_backward(scores)
    def backward(dscores: Slot) -> None:
        program.emit_gradients(lanewise, dscores, k.data, q, *weights.applied())
        program.emit_gradients(lanewise, dscores, q.data, k, *weights.applied_transposed())

    return softmax(program, scores, weights.columns, 1, "safe_softmax", weights.rows)


def _stacked(program: Lowering, left: Value, right: Value) -> tuple[Buffer, Buffer, int]:
    """Both sides broadcast to one stack, and the number of matrices that a lane holds."""
    stack = program.output.shape[:-2]
    if len(left.shape) < 2 or not stack or stack[0] % program.samples:
        raise Unsupported("matmul has no kernel for these shapes")
    a, b = (expanded(program, side, (*stack, *side.shape[-2:]), program.samples) for side in (left, right))
    return a, b, math.prod(stack) // program.samples * a.groups


@dataclass
class _Weights:
    """The operands of `lanewise` for products with a stack of matrices W, whose other side is `width` wide."""

    count: int
    rows: int
    columns: int
    width: int
    is_causal: bool

    def made(self) -> tuple[Any, ...]:
        """W = X Y^T."""
        rows, columns, width = self.rows, self.columns, self.width
        blocks = [(at * width, 0, at * columns, size, self._seen(at + size), width) for at, size in self._blocks(rows)]
        return self._jobs(blocks, rows * width, columns * width, rows * columns), width, 1, 1, width, columns

    def applied(self) -> tuple[Any, ...]:
        """X = W Y."""
        rows, columns, width = self.rows, self.columns, self.width
        blocks = [(at * columns, 0, at * width, size, width, self._seen(at + size)) for at, size in self._blocks(rows)]
        return self._jobs(blocks, rows * columns, columns * width, rows * width), columns, 1, width, 1, width

    def applied_transposed(self) -> tuple[Any, ...]:
        """Y = W^T X."""
        rows, columns, width = self.rows, self.columns, self.width
        blocks = [
            (at * columns + at, at * width, at * width, size, width, rows - at) for at, size in self._blocks(columns)
        ]
        return self._jobs(blocks, rows * columns, rows * width, columns * width), 1, columns, width, 1, width

    def _blocks(self, lines: int) -> list[tuple[int, int]]:
        return [(at, min(_LINES, lines - at)) for at in range(0, lines, _LINES)] if self.is_causal else [(0, lines)]

    def _seen(self, rows: int) -> int:
        return min(rows, self.columns) if self.is_causal else self.columns

    def _jobs(self, blocks: list[Any], *sizes: int) -> np.ndarray:
        table = np.tile(np.array([(*block, False) for block in blocks], np.int64), (self.count, 1, 1))
        table[:, :, :3] += np.outer(np.arange(self.count), sizes)[:, None]
        return table.ravel()


@lowers("addmm")
def _addmm(program: Lowering, input: Value, mat1: Value, mat2: Value) -> Buffer:
    if input.shape != mat2.shape[1:]:
        raise Unsupported("addmm has a kernel only for a bias")
    return linear(program, program.in_lanes(mat1), program.flat(mat2), program.flat(input), mat2.shape[0], True)
