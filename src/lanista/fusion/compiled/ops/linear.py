"""Linear layers."""

import numpy as np

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.lowering import Buffer, Lowering, lowers
from lanista.fusion.compiled.matmul import matmul
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.vectors import LANES
from lanista.graph.capture import Value

_ONE = np.ones(1, np.float32)


@lowers("linear")
def _linear(program: Lowering, input: Value, weight: Value, bias: Value | None = None) -> Buffer:
    if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Unsupported("linear has no fast path for a weight or bias of this shape")
    return linear(program, program.in_lanes(input), program.flat(weight), program.flat(bias), input.shape[-1])


@lowers("matmul", "mm")
def _matmul(program: Lowering, input: Value, other: Value) -> Buffer:
    if len(other.shape) > 2:
        raise Unsupported("matmul has a fast path only for a matrix of weights on the right")
    return linear(program, program.in_lanes(input), program.flat(other), None, input.shape[-1], transposed=True)


def linear(
    program: Lowering, x: Buffer, weight: Buffer, bias: Buffer | None, inputs: int, transposed: bool = False
) -> Buffer:
    """Multiply each run of `inputs` rows by a weight stored [output][input], or `transposed`."""
    if x.rows % inputs:
        raise program.mixes_samples()
    outputs, repeats = weight.rows // inputs, x.rows // inputs
    by_output, by_input = (1, outputs) if transposed else (inputs, 1)
    columns = x.groups * repeats * LANES
    y = program.result(repeats * outputs, x.samples, x, weight, bias)
    program.emit(
        matmul, weight.data, x.data, y.data, bias and bias.data, outputs, columns, inputs,
        by_output, by_input, inputs * LANES, LANES, LANES, outputs * LANES,
    )  # fmt: skip

    def lines(data: Slot, width: int) -> tuple[Slot, int]:
        # An odd number of cache lines apart, so that a column does not crowd into a few cache sets.
        stride = (-(-width // LANES) | 1) * LANES
        slot = Slot(4 * x.samples * repeats * stride)
        program.emit(lanes.to_lines, data, slot, None, x.samples, repeats, width, stride)
        return slot, stride

    @program.on_backward(y)
    def backward(dy: Slot) -> None:
        program.emit_gradients(
            matmul, weight.data, dy, x, None, inputs, columns, outputs,
            by_input, by_output, outputs * LANES, LANES, LANES, inputs * LANES,
        )  # fmt: skip
        if not (weight.needs_gradient or (bias and bias.needs_gradient)):
            return
        # These sum over samples, so they take the lanes across features instead.
        depth = x.samples * repeats
        dy_lines, dy_stride = lines(dy, outputs)
        program.emit_gradients(matmul, _ONE, dy_lines, bias, None, 1, outputs, depth, 0, 0, LANES, dy_stride, 0, LANES)
        if weight.needs_gradient:
            sides = (dy_lines, dy_stride, outputs), (*lines(x.data, inputs), inputs)
            (left, left_stride, height), (right, right_stride, width) = sides[::-1] if transposed else sides
            program.emit_gradients(
                matmul, left, right, weight, None, height, width, depth,
                1, left_stride, LANES, right_stride, width, LANES,
            )  # fmt: skip

    return y
