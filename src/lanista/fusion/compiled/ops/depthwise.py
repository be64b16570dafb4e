"""Depthwise convolution.

Each channel is copied to a padded plane, which stays in the first-level cache while every tap reads it.
The input's gradient is the same sweep, over a plane that holds the output's gradient.
"""

import functools
import math
from typing import Any

import numpy as np

from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lowering import Lowering
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Floats, Longs, Vectors, new_block
from lanista.fusion.compiled.vectors import LANES, REGISTERS, first_lanes, lane_sum, splat, where
from lanista.fusion.compiled.windows import Window, grid

# Independent sums, as many as hide the latency of an addition and fit in registers.
_POSITIONS = 8 if REGISTERS > 16 else 4
_TAPS = 5


@functools.lru_cache(maxsize=256)
def _plane(window: Window) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The size of a plane, and the offsets in it of the inputs, of the outputs' first taps, and of the taps."""
    reach = (np.array(window.size) - 1) * window.dilation
    inputs = grid(window.inputs, (1,) * len(reach)) + np.reshape(window.padding, (-1, 1))
    outputs, taps = grid(window.outputs, window.stride), grid(window.size, window.dilation)
    # The margin before everything is for the backward sweep, whose taps reach the other way.
    shape = tuple(np.maximum(inputs.max(1), outputs.max(1) + reach) + reach + 1)
    places = (inputs + reach[:, None], outputs + reach[:, None], taps)
    return math.prod(shape), *(np.ravel_multi_index(tuple(place), shape) for place in places)  # type: ignore[return-value]


def depthwise(program: Lowering, x: Buffer, weight: Buffer, bias: Buffer | None, window: Window) -> Buffer:
    size, inputs, outputs, taps = _plane(window)
    channels = weight.rows // len(taps)
    y = program.result(len(outputs) * channels, x.samples, x, weight, bias)

    def plane() -> Slot:
        return Slot(4 * LANES * size)

    program.emit(_sweep, x.data, weight.data, bias and bias.data, y.data, plane(), inputs, outputs, taps)

    @program.on_backward(y)
    def backward(dy: Slot) -> None:
        program.emit_gradients(_sweep, dy, weight.data, None, x, plane(), outputs, inputs, -taps)
        scratch = plane(), Slot(4 * LANES * (len(outputs) + len(taps)))
        program.emit_gradients(_weigh, x.data, dy, weight, bias, *scratch, inputs, outputs, taps, channels, x.samples)

    return y


@inline
def _clear(plane: Any) -> None:
    for index in range(len(plane)):
        plane[index] = splat(0.0)


@Kernel
def _sweep(
    x: Vectors, weight: Floats, bias: Floats, y: Vectors, plane: Vectors, inputs: Longs, outputs: Longs, taps: Longs
) -> None:
    channels, last = len(weight) // len(taps), len(outputs) - 1
    sums = new_block()
    _clear(plane)
    for group in range(len(x) // (len(inputs) * channels)):
        for channel in range(channels):
            for position in range(len(inputs)):
                plane[inputs[position]] = x[(group * len(inputs) + position) * channels + channel]
            for first in range(0, len(outputs), _POSITIONS):
                for k in range(_POSITIONS):
                    sums[k] = splat(bias[channel] if len(bias) else 0.0)
                for tap in range(len(taps)):
                    factor, offset = splat(weight[channel * len(taps) + tap]), taps[tap]
                    for k in range(_POSITIONS):
                        sums[k] += plane[outputs[min(first + k, last)] + offset] * factor
                for k in range(_POSITIONS):
                    y[(group * len(outputs) + min(first + k, last)) * channels + channel] = sums[k]


@Kernel
def _weigh(
    x: Vectors, dy: Vectors, dweight: Floats, dbias: Floats, plane: Vectors, scratch: Vectors,
    inputs: Longs, outputs: Longs, taps: Longs, channels: int, samples: int,
) -> None:  # fmt: skip
    """`scratch` holds a channel of `dy`, and after it a sum for each tap."""
    count, last = len(outputs), len(taps) - 1
    sums = new_block()
    _clear(plane)
    for channel in range(channels):
        _clear(scratch)
        bias_sum = splat(0.0)
        for group in range(len(dy) // (count * channels)):
            real = first_lanes(samples - group * LANES)
            for position in range(len(inputs)):
                plane[inputs[position]] = where(real, x[(group * len(inputs) + position) * channels + channel], 0.0)
            for position in range(count):
                scratch[position] = where(real, dy[(group * count + position) * channels + channel], 0.0)
                bias_sum += scratch[position]
            for first in range(0, len(taps), _TAPS):
                for k in range(_TAPS):
                    sums[k] = scratch[count + min(first + k, last)]
                for position in range(count):
                    gradient, offset = scratch[position], outputs[position]
                    for k in range(_TAPS):
                        sums[k] += plane[offset + taps[min(first + k, last)]] * gradient
                for k in range(_TAPS):
                    scratch[count + min(first + k, last)] = sums[k]
        for tap in range(len(taps) if len(dweight) else 0):
            dweight[channel * len(taps) + tap] = lane_sum(scratch[count + tap])
        if len(dbias):
            dbias[channel] = lane_sum(bias_sum)
