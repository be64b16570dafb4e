"""Sums, means and softmax."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.composing import batch_axis, composed
from lanista.fusion.compiled.functions import exp, log
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.layout import channels_last, is_channels_last
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.activations import absolute, clamp, hardtanh, root, sigmoid, square
from lanista.fusion.compiled.ops.arithmetic import divide
from lanista.fusion.compiled.ops.elementwise import affine, minus, per_sample, times
from lanista.fusion.compiled.spans import Vectors
from lanista.fusion.compiled.vectors import at_least, splat, where
from lanista.graph.graph import Value


class Reduction:
    """A sum over some dimensions of a buffer, which may include the batch."""

    def __init__(self, program: Lowering, x: Buffer, shape: tuple[int, ...], dim: Any = None) -> None:
        shape = shape or (1,)
        listed = [dim] if isinstance(dim, int) else dim or range(len(shape))
        dims = {axis % len(shape) for axis in listed}
        if shape[0] % x.samples:
            if len(dims) < len(shape):
                raise program.mixes_samples()
            shape, dims = (math.prod(shape),), {0}
        own = per_sample(shape, x.samples)
        kept = [1 if axis in dims else size for axis, size in enumerate(own)]
        self.program, self.samples, self.rows = program, x.samples, math.prod(kept)
        self.count = math.prod(shape[axis] for axis in dims)
        self.across_samples = 0 in dims and x.samples > 1
        self.targets = np.broadcast_to(np.arange(self.rows).reshape(kept), own).ravel()

    def sum(self, x: Buffer) -> Buffer:
        if self.rows < x.rows:
            x = self.program.place(self.rows, [(x, np.arange(x.rows), self.targets)], add=True)
        return self.program.spread(self.program.total(x), 1) if self.across_samples else x

    def mean(self, x: Buffer, correction: float = 0) -> Buffer:
        return affine(self.program, self.sum(x), 1 / (self.count - correction) if self.count > correction else math.nan)

    def undo(self, reduced: Buffer) -> Buffer:
        """Broadcast a result back over the dimensions that were summed."""
        return self.program.take(self.program.spread(reduced, self.samples), self.targets)


@lowers("sum", "mean")
def _sum(
    program: Lowering,
    input: Value,
    dim: Any = None,
    keepdim: bool = False,
    axis: Any = None,
    dtype: Any = None,
) -> Buffer | list[Buffer | View]:
    dim, rank = axis if dim is None else dim, len(input.shape)
    if isinstance(dim, int) and (moved := batch_axis(program, input)) and moved > dim % rank:
        reduce, shape = getattr(Tensor, program.node.name), program.output.shape

        def with_batch_first(x: Tensor) -> Tensor:
            return reduce(x.movedim(moved, 0), dim % rank + 1, True, dtype=dtype).movedim(0, moved).reshape(shape)

        return composed(program, with_batch_first, input)
    if (
        isinstance(dim, tuple | list)
        and is_channels_last(program, input)
        and {axis % rank for axis in dim} == set(range(2, rank))
    ):
        x = channels_last(program, input)
        reduction = Reduction(program, x, (x.samples, x.rows // input.shape[1], input.shape[1]), 1)
    else:
        x = program.in_lanes(input)
        reduction = Reduction(program, x, input.shape, dim)
    return reduction.sum(x) if program.node.name == "sum" else reduction.mean(x)


@lowers("cumsum")
def _cumsum(program: Lowering, input: Value, dim: int) -> Buffer:
    if not (input.dtype.is_floating_point or program.is_flag(input)):
        raise Unsupported("cumsum has no kernel for integers")
    x = program.in_lanes(input)
    sizes, y = program.along(x, input.shape, dim)[1:], program.result(x.rows, x.samples, x)
    program.emit(_running_sums, x.data, y.data, *sizes, False)
    program.on_backward(y)(lambda dy: program.emit_gradients(_running_sums, dy, x, *sizes, True))
    return y


@Kernel
def _running_sums(x: Vectors, y: Vectors, size: int, inner: int, backwards: int) -> None:
    for block in range(0, len(y), size * inner):
        for start in range(block, block + inner):
            summed = splat(0.0)
            for row in range(size):
                index = start + (size - 1 - row if backwards else row) * inner
                summed += x[index]
                y[index] = summed


@lowers("var", "std")
def _variance(
    program: Lowering,
    input: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float = 1,
) -> Buffer:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    x = program.in_lanes(input)
    reduction = Reduction(program, x, input.shape, dim)
    deviation = minus(program, x, reduction.undo(reduction.mean(x)))
    variance = reduction.mean(square(program, deviation), correction * unbiased)
    return variance if program.node.name == "var" else _safe_root(program, variance)


def _safe_root(program: Lowering, x: Buffer) -> Buffer:
    """A square root whose gradient at zero is zero, as in PyTorch's norms."""
    return root(program, hardtanh(program, x, 0.0, math.inf))


@lowers("norm", "linalg_norm", "linalg_vector_norm")
def _norm(
    program: Lowering, input: Value, p: Any = None, dim: Any = None, keepdim: bool = False, ord: Any = None,
    out: None = None, dtype: None = None,
) -> Buffer:  # fmt: skip
    order = p if ord is None else ord
    axes = 1 if isinstance(dim, int) else len(dim or input.shape)
    is_of_matrices = program.node.name == "linalg_norm" and axes > 1 and order in (1, 2)
    if order not in (None, "fro", 1, 2) or is_of_matrices:
        raise Unsupported("a norm has a kernel only for sums of magnitudes or of squares")
    x = program.in_lanes(input)
    reduction = Reduction(program, x, input.shape, dim)
    return reduction.sum(absolute(program, x)) if order == 1 else _safe_root(program, reduction.sum(square(program, x)))


@lowers("normalize")
def _normalize(
    program: Lowering, input: Value, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Buffer:
    if p != 2:
        raise Unsupported("normalize has a kernel only for p=2")
    x = program.in_lanes(input)
    reduction = Reduction(program, x, input.shape, dim)
    length = _safe_root(program, reduction.sum(square(program, x)))
    return divide(program, x, reduction.undo(clamp(program, length, eps, math.inf)))


@lowers("glu")
def _glu(program: Lowering, input: Value, dim: int = -1) -> Buffer:
    x = program.in_lanes(input)
    halves = np.arange(x.rows).reshape(program.along(x, input.shape, dim)[0], 2, -1)
    return times(
        program,
        program.take(x, halves[:, 0].ravel()),
        sigmoid(program, program.take(x, halves[:, 1].ravel())),
    )


@lowers("softmax", "log_softmax", "safe_softmax")
def _softmax(
    program: Lowering, input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Buffer:
    if dim is None:
        dim = 0 if len(input.shape) in (0, 1, 3) else 1
    x = program.in_lanes(input)
    return softmax(program, x, *program.along(x, input.shape, dim)[1:], program.node.name)


def softmax(program: Lowering, x: Buffer, size: int, inner: int, kind: str, queries: int = 0) -> Buffer:
    """The safe kind gives zeros, not NaN, where every score is masked.

    With `queries`, `x` is a stack of matrices with so many lines, in which all above the diagonal is masked.
    """
    logarithm = kind == "log_softmax"
    y = program.result(x.rows, x.samples, x)
    shares = x.blank() if logarithm else y.data
    sizes = size, inner, queries
    program.emit(_softmax_forward, x.data, shares, y.data if logarithm else None, *sizes, kind == "safe_softmax")
    program.on_backward(y)(lambda dy: program.emit_gradients(_softmax_backward, shares, dy, x, *sizes, logarithm))
    return y


@inline
def _clear_masked(y: Vectors, start: int, size: int, queries: int) -> int:
    """Returns how many of the line's scores are not masked."""
    seen = min(start // size % queries + 1, size) if queries else size
    for row in range(seen, size):
        y[start + row] = splat(0.0)
    return seen


@Kernel
def _softmax_forward(
    x: Vectors, shares: Vectors, logarithms: Vectors, size: int, inner: int, queries: int, is_safe: int
) -> None:
    for block in range(0, len(x), size * inner):
        seen = _clear_masked(shares, block, size, queries)
        for start in range(block, block + inner):
            top, summed = x[start], splat(0.0)
            for row in range(seen):
                top = at_least(x[start + row * inner], top)
            is_masked = top == (-math.inf if is_safe else math.nan)
            top = where(is_masked, 0.0, top)
            for row in range(seen):
                shares[start + row * inner] = exp(x[start + row * inner] - top)
                summed += shares[start + row * inner]
            scale, log_sum = where(is_masked, 0.0, 1.0 / summed), log(summed)
            for row in range(seen):
                shares[start + row * inner] *= scale
                if len(logarithms):
                    logarithms[start + row * inner] = x[start + row * inner] - top - log_sum


@Kernel
def _softmax_backward(
    shares: Vectors, dy: Vectors, dx: Vectors, size: int, inner: int, queries: int, logarithm: int
) -> None:
    for block in range(0, len(dx), size * inner):
        seen = _clear_masked(dx, block, size, queries)
        for start in range(block, block + inner):
            summed = splat(0.0)
            for row in range(seen):
                index = start + row * inner
                dx[index] = dy[index] if logarithm else dy[index] * shares[index]
                summed += dx[index]
            for row in range(seen):
                dx[start + row * inner] -= shares[start + row * inner] * summed
