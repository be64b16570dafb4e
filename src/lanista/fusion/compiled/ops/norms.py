"""Layer norm, which averages along a sample's rows, and batch norm, which averages across the lanes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lowering import Buffer, Lowering, lowers, numbers
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Floats, Vectors
from lanista.fusion.compiled.vectors import LANES, first_lanes, lane_sum, splat, sqrt, where
from lanista.graph.capture import Value


@inline
def _or_else(optional: Any, index: int, default: float) -> float:
    return optional[index] if len(optional) else default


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
            y[start + row] = (x[start + row] - mean) * shrink * _or_else(weight, row, 1.0) + _or_else(bias, row, 0.0)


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
            gradient *= _or_else(weight, row, 1.0)
            along_ones += gradient
            along_x += gradient * normal
        along_ones, along_x = along_ones * (centred / size), along_x * shrink / size
        for row in range(size):
            gradient = dy[start + row] * _or_else(weight, row, 1.0)
            dx[start + row] = (gradient - along_ones - (x[start + row] - mean) * along_x) * shrink


@lowers("batch_norm")
def _batch_norm(
    program: Lowering,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Buffer:
    x, scale, shift = program.in_lanes(input), program.flat(weight), program.flat(bias)
    repeats, channels, positions = program.along(x, input.shape, 1)
    running: list[Any] = [value and program.flat(value).data for value in (running_mean, running_var)]
    if training:
        for value, data in zip((running_mean, running_var), running, strict=True):
            if value is not None and (value.constant or data is not value.tensor):
                raise Unsupported("batch_norm has a fast path only for running statistics that are buffers")
            program.updated += [data] if value else []
    y = program.result(x.rows, x.samples, x, scale, shift)
    shared = x.data, Slot(2 * channels * 4), scale and scale.data, x.samples, repeats, positions, training
    program.emit(_batch_forward, *shared, shift and shift.data, *running, numbers(momentum, eps), y.data)
    program.on_backward(y)(lambda dy: program.emit_gradients(_batch_backward, *shared, dy, x, scale, shift))
    return y


@Kernel
def _batch_forward(
    x: Vectors, moments: Floats, weight: Floats, samples: int, repeats: int, positions: int, training: int,
    bias: Floats, running_mean: Floats, running_var: Floats, settings: Floats, y: Vectors,
) -> None:  # fmt: skip
    channels, count = len(moments) // 2, samples * repeats * positions
    panels, momentum = len(x) // (channels * positions), settings[0]
    # A loop for each stage, so that the long chain of one channel's arithmetic overlaps the next one's.
    if training:
        for channel in range(channels):
            moments[channel] = _channel_sum(x, channel, channels, repeats, positions, samples, 0.0, False) / count
        for channel in range(channels):
            mean = moments[channel]
            squares = _channel_sum(x, channel, channels, repeats, positions, samples, mean, True)
            moments[channels + channel] = squares / count
            if len(running_mean):
                running_mean[channel] += momentum * (mean - running_mean[channel])
            if len(running_var):
                running_var[channel] += momentum * (squares / (count - 1) - running_var[channel])
    for channel in range(channels):
        moments[channel] = moments[channel] if training else running_mean[channel]
        variance = moments[channels + channel] if training else running_var[channel]
        moments[channels + channel] = 1 / math.sqrt(variance + settings[1])
    for panel in range(panels):
        for channel in range(channels):
            mean, shift = splat(moments[channel]), splat(_or_else(bias, channel, 0.0))
            scale = splat(moments[channels + channel]) * _or_else(weight, channel, 1.0)
            start = (panel * channels + channel) * positions
            for index in range(start, start + positions):
                y[index] = (x[index] - mean) * scale + shift


@inline
def _channel_sum(
    x: Any,
    channel: int,
    channels: int,
    repeats: int,
    positions: int,
    samples: int,
    mean: float,
    squared: bool,
) -> float:
    summed, start = splat(0.0), channel * positions
    for sample in range(0, samples, LANES):
        part = splat(0.0)
        for _ in range(repeats):
            for index in range(start, start + positions):
                part += (x[index] - mean) * (x[index] - mean) if squared else x[index]
            start += channels * positions
        summed += where(first_lanes(samples - sample), part, 0.0)
    return lane_sum(summed)


@Kernel
def _batch_backward(
    x: Vectors, moments: Floats, weight: Floats, samples: int, repeats: int, positions: int, training: int,
    dy: Vectors, dx: Vectors, dweight: Floats, dbias: Floats,
) -> None:  # fmt: skip
    channels = len(moments) // 2
    share = splat(training / (samples * repeats * positions))
    for channel in range(channels):
        mean, shrink = splat(moments[channel]), moments[channels + channel]
        along_ones, along_x, start = splat(0.0), splat(0.0), channel * positions
        for sample in range(0, samples, LANES):
            ones_part, x_part = splat(0.0), splat(0.0)
            for _ in range(repeats):
                for index in range(start, start + positions):
                    ones_part += dy[index]
                    x_part += dy[index] * (x[index] - mean)
                start += channels * positions
            along_ones += where(first_lanes(samples - sample), ones_part, 0.0)
            along_x += where(first_lanes(samples - sample), x_part, 0.0)
        bias_gradient, weight_gradient = lane_sum(along_ones), lane_sum(along_x) * shrink
        if len(dbias):
            dbias[channel] = bias_gradient
        if len(dweight):
            dweight[channel] = weight_gradient
        along_ones, along_x = share * bias_gradient, share * (weight_gradient * shrink)
        scale = splat(shrink) * _or_else(weight, channel, 1.0)
        for start in range(channel * positions, len(dx), channels * positions):
            for index in range(start, start + positions):
                dx[index] = (dy[index] - along_ones - (x[index] - mean) * along_x) * scale
