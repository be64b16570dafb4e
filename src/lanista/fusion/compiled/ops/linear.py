"""Linear layers."""

import numpy as np

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.matmul import matmul, one_job
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.vectors import LANES
from lanista.graph.graph import Value

_ONE = np.ones(1, np.float32)


@lowers("linear")
def _linear(program: Lowering, input: Value, weight: Value, bias: Value | None = None) -> Buffer:
    if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise Unsupported("linear has no kernel for a weight or bias of this shape")
    return linear(program, program.in_lanes(input), program.flat(weight), program.flat(bias), input.shape[-1])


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
        matmul, weight.data, x.data, y.data, bias and bias.data, one_job(inputs), outputs, columns,
        by_output, by_input, inputs * LANES, LANES, LANES, outputs * LANES,
    )  # fmt: skip

    @program.on_backward(y)
    def backward(dy: Slot) -> None:
        program.emit_gradients(
            matmul, weight.data, dy, x, None, one_job(outputs), inputs, columns,
            by_input, by_output, outputs * LANES, LANES, LANES, inputs * LANES,
        )  # fmt: skip
        weight_gradients(program, x, y, dy, weight, bias, inputs, transposed)

    return y


def weight_gradients(
    program: Lowering, x: Buffer, y: Buffer, dy: Slot, weight: Buffer, bias: Buffer | None, inputs: int,
    transposed: bool = False,
) -> None:  # fmt: skip
    """These sum over samples, so they take the lanes across features instead."""
    if not (weight.needs_gradient or (bias and bias.needs_gradient)):
        return
    outputs, depth = weight.rows // inputs, x.samples * x.rows // inputs
    dy_lines, dy_stride = to_lines(program, dy, y, outputs)
    bias_gradient(program, bias, dy_lines, dy_stride, depth)
    if weight.needs_gradient:
        sides = (dy_lines, dy_stride, outputs), (*to_lines(program, x.data, x, inputs), inputs)
        (left, left_stride, height), (right, right_stride, width) = sides[::-1] if transposed else sides
        program.emit_gradients(
            matmul, left, right, weight, None, one_job(depth), height, width,
            1, left_stride, LANES, right_stride, width, LANES,
        )  # fmt: skip


def to_lines(program: Lowering, data: Slot, like: Buffer, width: int, spare: int = 0) -> tuple[Slot, int]:
    """`data` as [run of `width` rows][sample][row], and the distance between those lines."""
    # An odd number of cache lines apart, so that a column does not crowd into a few cache sets.
    stride, repeats = (-(-width // LANES) | 1) * LANES, like.rows // width
    slot = Slot(4 * (like.samples * repeats * stride + spare))
    program.emit(lanes.to_lines, data, slot, None, like.samples, repeats, width, stride)
    return slot, stride


def bias_gradient(program: Lowering, bias: Buffer | None, lines: Slot, stride: int, count: int) -> None:
    if bias is not None:
        sizes = one_job(count), 1, bias.rows, 0, 0, LANES, stride, 0, LANES
        program.emit_gradients(matmul, _ONE, lines, bias, None, *sizes)
