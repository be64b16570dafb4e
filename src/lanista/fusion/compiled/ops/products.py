"""Matrix products in which both sides differ from sample to sample, as in attention."""

import numpy as np

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import expanded
from lanista.fusion.compiled.ops.linear import linear
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Vectors, new_block
from lanista.fusion.compiled.vectors import REGISTERS, splat
from lanista.graph.graph import Value

_TILE = 4 if REGISTERS > 16 else 2


@lowers("matmul", "mm", "bmm")
def _matmul(program: Lowering, input: Value, other: Value) -> Buffer:
    if len(other.shape) <= 2:
        return linear(program, program.in_lanes(input), program.flat(other), None, input.shape[-1], transposed=True)
    if len(input.shape) < 2 or program.output.shape[0] % program.samples:
        raise Unsupported("matmul has no kernel for these shapes")
    (rows, depth), columns, stack = input.shape[-2:], other.shape[-1], program.output.shape[:-2]
    a, b = (expanded(program, side, (*stack, *side.shape[-2:]), program.samples) for side in (input, other))
    c = program.result(int(np.prod(stack)) // program.samples * rows * columns, program.samples, a, b)
    program.emit(_multiply, a.data, b.data, c.data, rows, columns, depth, depth, 1, columns, 1)

    @program.on_backward(c)
    def backward(dc: Slot) -> None:
        program.emit_gradients(_multiply, dc, b.data, a, rows, depth, columns, columns, 1, 1, columns)
        program.emit_gradients(_multiply, a.data, dc, b, depth, columns, rows, 1, depth, columns, 1)

    return c


@lowers("addmm")
def _addmm(program: Lowering, input: Value, mat1: Value, mat2: Value) -> Buffer:
    if input.shape != mat2.shape[1:]:
        raise Unsupported("addmm has a kernel only for a bias")
    return linear(program, program.in_lanes(mat1), program.flat(mat2), program.flat(input), mat2.shape[0], True)


@Kernel
def _multiply(
    a: Vectors, b: Vectors, c: Vectors, rows: int, columns: int, depth: int,
    a_row: int, a_depth: int, b_depth: int, b_column: int,
) -> None:  # fmt: skip
    """A stack of products. Tiles at the edges repeat the last row or column."""
    sums = new_block()
    for matrix in range(len(c) // (rows * columns)):
        a_start, b_start = matrix * rows * depth, matrix * depth * columns
        for row in range(0, rows, _TILE):
            for column in range(0, columns, _TILE):
                for cell in range(_TILE * _TILE):
                    sums[cell] = splat(0.0)
                for k in range(depth):
                    for i in range(_TILE):
                        left = a[a_start + min(row + i, rows - 1) * a_row + k * a_depth]
                        for j in range(_TILE):
                            right = b[b_start + min(column + j, columns - 1) * b_column + k * b_depth]
                            sums[i * _TILE + j] += left * right
                for i in range(_TILE):
                    for j in range(_TILE):
                        line = (matrix * rows + min(row + i, rows - 1)) * columns
                        c[line + min(column + j, columns - 1)] = sums[i * _TILE + j]
