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
# Lines are made a block at a time and used while in cache, unless that would leave the products too shallow.
_CACHED_FLOATS = 48 * 1024
_LEAST_DEPTH = 128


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
    outputs, runs = weight.rows // inputs, x.rows // inputs
    dweight, dbias = program.gradient_for(weight), program.gradient_for(bias)
    at_once = max(_CACHED_FLOATS // (inputs + outputs + 2 * LANES), _LEAST_DEPTH) // x.samples or 1
    for first in range(0, runs, at_once):
        block = range(first, min(first + at_once, runs))
        job = one_job(x.samples * len(block), resume=first > 0)
        dy_side = *to_lines(program, dy, x.samples, outputs, block), outputs
        if dbias:
            sum_lines(program, dy_side[0], dy_side[1], job, dbias)
        if dweight:
            x_side = *to_lines(program, x.data, x.samples, inputs, block), inputs
            (a, a_stride, height), (b, b_stride, width) = (x_side, dy_side) if transposed else (dy_side, x_side)
            program.emit(matmul, a, b, dweight, None, job, height, width, 1, a_stride, LANES, b_stride, width, LANES)
    for buffer, gradient in ((weight, dweight), (bias, dbias)):
        if buffer and gradient:
            program.accumulate(buffer, gradient)


def to_lines(program: Lowering, data: Slot, samples: int, width: int, runs: range, spare: int = 0) -> tuple[Slot, int]:
    """Some runs of `width` rows as [run][sample][row], and the distance between those lines."""
    # An odd number of cache lines apart, so that a column does not crowd into a few cache sets.
    stride = (-(-width // LANES) | 1) * LANES
    slot = Slot(4 * (samples * len(runs) * stride + spare))
    program.emit(lanes.to_lines, data, slot, None, samples, width, stride, runs.start, runs.stop)
    return slot, stride


def sum_lines(program: Lowering, lines: Slot, stride: int, job: np.ndarray, summed: Slot) -> None:
    program.emit(matmul, _ONE, lines, summed, None, job, 1, summed.size // 4, 0, 0, LANES, stride, 0, LANES)
