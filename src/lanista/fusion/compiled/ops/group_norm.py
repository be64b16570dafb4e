"""Group norm and instance norm, on channels-last values."""

from typing import Any

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.buffers import Buffer, View, numbers
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.layout import channels_first, channels_last
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Floats, Vectors, or_else
from lanista.fusion.compiled.vectors import LANES, first_lanes, splat, sqrt, where
from lanista.graph.graph import Value


@lowers("group_norm")
def _group_norm(
    program: Lowering,
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Buffer | View:
    x, scale, shift = channels_last(program, input), program.flat(weight), program.flat(bias)
    channels, y = input.shape[1], program.result(x.rows, x.samples, x, scale, shift)
    moments = Slot(2 * x.groups * num_groups * LANES * 4)
    shared = x.data, moments, scale and scale.data, x.rows // channels, channels, channels // num_groups
    program.emit(_group_forward, *shared, shift and shift.data, numbers(eps), y.data)

    @program.on_backward(y)
    def backward(dy: Slot) -> None:
        dx, scale_sums, shift_sums = x.blank(), Slot(channels * LANES * 4), Slot(channels * LANES * 4)
        program.emit(_group_backward, *shared, x.samples, dy, dx, scale_sums, shift_sums)
        program.accumulate(x, dx)
        program.emit_gradients(lanes.total, scale_sums, scale, LANES)
        program.emit_gradients(lanes.total, shift_sums, shift, LANES)

    return channels_first(y, channels)


@lowers("instance_norm")
def _instance_norm(
    program: Lowering,
    input: Value,
    running_mean: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    **_: Any,
) -> Buffer | View:
    if running_mean is not None:
        raise Unsupported("instance_norm has no kernel for running statistics")
    return _group_norm(program, input, input.shape[1], weight, bias, eps)


@Kernel
def _group_forward(
    x: Vectors, moments: Vectors, weight: Floats, positions: int, channels: int, width: int,
    bias: Floats, eps: Floats, y: Vectors,
) -> None:  # fmt: skip
    for panel in range(len(moments) // 2):
        first = panel * width % channels
        start = panel * width // channels * positions * channels + first
        mean, variance = splat(0.0), splat(0.0)
        for position in range(positions):
            for row in range(width):
                mean += x[start + position * channels + row]
        mean /= positions * width
        for position in range(positions):
            for row in range(width):
                deviation = x[start + position * channels + row] - mean
                variance += deviation * deviation
        shrink = 1.0 / sqrt(variance / (positions * width) + eps[0])
        moments[2 * panel], moments[2 * panel + 1] = mean, shrink
        for position in range(positions):
            for row in range(width):
                at = start + position * channels + row
                y[at] = (x[at] - mean) * shrink * or_else(weight, first + row, 1.0) + or_else(bias, first + row, 0.0)


@Kernel
def _group_backward(
    x: Vectors, moments: Vectors, weight: Floats, positions: int, channels: int, width: int, samples: int,
    dy: Vectors, dx: Vectors, weight_sums: Vectors, bias_sums: Vectors,
) -> None:  # fmt: skip
    for channel in range(channels):
        weight_sums[channel] = bias_sums[channel] = splat(0.0)
    for panel in range(len(moments) // 2):
        first, group = panel * width % channels, panel * width // channels
        start, real = group * positions * channels + first, first_lanes(samples - group * LANES)
        mean, shrink = moments[2 * panel], moments[2 * panel + 1]
        along_ones, along_x = splat(0.0), splat(0.0)
        for row in range(width):
            plain, scaled = splat(0.0), splat(0.0)
            for position in range(positions):
                at = start + position * channels + row
                plain += dy[at]
                scaled += dy[at] * (x[at] - mean)
            weight_sums[first + row] += where(real, scaled * shrink, 0.0)
            bias_sums[first + row] += where(real, plain, 0.0)
            along_ones += plain * or_else(weight, first + row, 1.0)
            along_x += scaled * or_else(weight, first + row, 1.0)
        along_ones, along_x = along_ones / (positions * width), along_x * shrink * shrink / (positions * width)
        for position in range(positions):
            for row in range(width):
                at = start + position * channels + row
                dx[at] = (dy[at] * or_else(weight, first + row, 1.0) - along_ones - (x[at] - mean) * along_x) * shrink
