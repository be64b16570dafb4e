"""Layer norm and RMS norm, which average along a sample's rows."""

from collections.abc import Sequence
from typing import Any

import torch

from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.buffers import Buffer, numbers
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Floats, Vectors, or_else
from lanista.fusion.compiled.vectors import LANES, first_lanes, splat, sqrt, where
from lanista.graph.graph import Value


@lowers("layer_norm")
def _layer_norm(
    program: Lowering,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    centred: bool = True,
) -> Buffer:
    x, scale, shift = program.in_lanes(input), program.flat(weight), program.flat(bias)
    repeats, size, _ = program.along(x, input.shape, -len(normalized_shape), -1)
    y = program.result(x.rows, x.samples, x, scale, shift)
    moments = Slot(2 * x.groups * repeats * LANES * 4)
    shared = x.data, moments, scale and scale.data, size, centred
    program.emit(_layer_forward, *shared, shift and shift.data, numbers(eps), y.data)

    @program.on_backward(y)
    def backward(dy: Slot) -> None:
        dx, scale_sums, shift_sums = x.blank(), Slot(size * LANES * 4), Slot(size * LANES * 4)
        program.emit(_layer_backward, *shared, x.samples, repeats, dy, dx, scale_sums, shift_sums)
        program.accumulate(x, dx)
        program.emit_gradients(lanes.total, scale_sums, scale, LANES)
        program.emit_gradients(lanes.total, shift_sums, shift, LANES)

    return y


@lowers("rms_norm")
def _rms_norm(
    program: Lowering,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Any = None,
    eps: float | None = None,
) -> Buffer:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _layer_norm(program, input, normalized_shape, weight, None, eps, centred=False)


@Kernel
def _layer_forward(
    x: Vectors,
    moments: Vectors,
    weight: Floats,
    size: int,
    centred: int,
    bias: Floats,
    eps: Floats,
    y: Vectors,
) -> None:
    for panel in range(len(x) // size):
        start = panel * size
        mean, variance = splat(0.0), splat(0.0)
        if centred:
            for row in range(size):
                mean += x[start + row]
            mean /= size
        for row in range(size):
            variance += (x[start + row] - mean) * (x[start + row] - mean)
        shrink = 1.0 / sqrt(variance / size + eps[0])
        moments[2 * panel], moments[2 * panel + 1] = mean, shrink
        for row in range(size):
            y[start + row] = (x[start + row] - mean) * shrink * or_else(weight, row, 1.0) + or_else(bias, row, 0.0)


@Kernel
def _layer_backward(
    x: Vectors, moments: Vectors, weight: Floats, size: int, centred: int, samples: int, repeats: int,
    dy: Vectors, dx: Vectors, weight_sums: Vectors, bias_sums: Vectors,
) -> None:  # fmt: skip
    for row in range(size):
        weight_sums[row] = bias_sums[row] = splat(0.0)
    for panel in range(len(x) // size):
        start, real = panel * size, first_lanes(samples - panel // repeats * LANES)
        mean, shrink = moments[2 * panel], moments[2 * panel + 1]
        along_ones, along_x = splat(0.0), splat(0.0)
        for row in range(size):
            normal, gradient = (x[start + row] - mean) * shrink, dy[start + row]
            weight_sums[row] += where(real, gradient * normal, 0.0)
            bias_sums[row] += where(real, gradient, 0.0)
            gradient *= or_else(weight, row, 1.0)
            along_ones += gradient
            along_x += gradient * normal
        along_ones, along_x = along_ones * (centred / size), along_x * shrink / size
        for row in range(size):
            gradient = dy[start + row] * or_else(weight, row, 1.0)
            dx[start + row] = (gradient - along_ones - (x[start + row] - mean) * along_x) * shrink
