"""Convolutions in any number of dimensions, with channels last.

All samples share a position's taps, so each position is a few small matrix products, and taps that fall in
the padding are simply left out. Depthwise convolutions have a module of their own.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.gradients import bias_gradient, to_lines
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lanewise import lanewise
from lanista.fusion.compiled.layout import channels_first, channels_last
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.matmul import jobs, matmul
from lanista.fusion.compiled.ops.depthwise import CHANNELS, depthwise
from lanista.fusion.compiled.ops.linear import linear
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Floats
from lanista.fusion.compiled.vectors import LANES
from lanista.fusion.compiled.windows import Window
from lanista.graph.contents import original_of
from lanista.graph.graph import Value

_MOST_IN_LANES = 4096
# A transposed convolution takes a product for each input position, tap and group. PyTorch is faster with more.
_MOST_PRODUCTS = 2**17


@lowers("conv1d", "conv2d", "conv3d")
def _convolution(
    program: Lowering, input: Value, weight: Value, bias: Value | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Buffer | View:  # fmt: skip
    window = _window(program, input, weight, stride, padding, dilation)
    x, kernel, shift = channels_last(program, input), program.flat(weight), program.flat(bias)
    inputs, outputs = input.shape[1], weight.shape[0]
    if groups == inputs == outputs >= CHANNELS:
        y = depthwise(program, x, kernel, shift, window)
    elif groups == 1 and (window.taps == 1 or inputs < LANES // 2):
        y = linear(program, _patches(program, x, inputs, window), kernel, shift, inputs * window.taps)
    else:
        y = _by_position(program, x, weight, shift, window, groups)
    return channels_first(y, outputs)


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _transposed_convolution(
    program: Lowering, input: Value, weight: Value, bias: Value | None = None,
    stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Buffer | View:  # fmt: skip
    window = _window(program, input, weight, stride, padding, dilation)
    if math.prod(window.inputs) * window.taps * groups > _MOST_PRODUCTS:
        raise Unsupported("a transposed convolution has no kernel for so many positions and groups")
    x, window = channels_last(program, input), dataclasses.replace(window, is_transposed=True)
    y = _by_position(program, x, _outputs_first(program, weight, groups), program.flat(bias), window, groups)
    return channels_first(y, program.output.shape[1])


def _window(program: Lowering, input: Value, weight: Value, stride: Any, padding: Any, dilation: Any) -> Window:
    if len(input.shape) != len(weight.shape):
        raise Unsupported("a convolution without a batch dimension has no kernel")
    return Window.of(input.shape[2:], program.output.shape[2:], weight.shape[2:], stride, padding, dilation)


def _outputs_first(program: Lowering, weight: Value, groups: int) -> Value:
    """A transposed convolution's weight, in the order of a plain one's."""
    given, inputs, outputs = program.flat(weight), weight.shape[0] // groups, weight.shape[1]
    rows = np.arange(given.rows).reshape(groups, inputs, outputs, -1).swapaxes(1, 2).ravel()
    turned = Value((groups * outputs, inputs, *weight.shape[2:]), weight.dtype, weight.requires_grad)
    program.values[turned] = program.flat_copy(View(given, rows))
    return turned


def _patches(program: Lowering, x: Buffer, channels: int, window: Window) -> Buffer:
    """Each position's inputs side by side, in the order of a weight's row."""
    sources = window.sources[:, None, :]
    rows = (sources * channels + np.arange(channels)[:, None]).ravel()
    (inside,) = np.nonzero(rows >= 0)
    if len(inside) == len(rows):
        return program.take(x, rows)
    return program.place(len(rows), [(x, rows[inside], inside)], add=True)


def _by_position(
    program: Lowering, x: Buffer, weight: Value, bias: Buffer | None, window: Window, groups: int
) -> Buffer:
    outputs, inputs, taps = weight.shape[0] // groups, weight.shape[1], window.taps
    sizes = groups, outputs, inputs, taps
    kernel = program.flat(weight)
    y = program.result(len(window.sources) * outputs * groups, x.samples, x, kernel, bias)
    columns = x.groups * LANES
    program.emit(
        matmul, _packed(program, weight, *sizes, for_backward=False), x.data, y.data, bias and bias.data,
        _position_jobs(window, groups, outputs, inputs, False), outputs, columns,
        taps * inputs, 1, x.rows * LANES, LANES, LANES, y.rows * LANES,
    )  # fmt: skip

    @program.on_backward(y)
    def backward(dy: Slot) -> None:
        if x.needs_gradient:
            program.emit_gradients(
                matmul, _packed(program, weight, *sizes, for_backward=True), dy, x, None,
                _position_jobs(window, groups, inputs, outputs, True), inputs, columns,
                taps * outputs, 1, y.rows * LANES, LANES, LANES, x.rows * LANES,
            )  # fmt: skip
        bias_gradient(program, dy, y, bias)
        if not kernel.needs_gradient:
            return
        by_tap = Slot(4 * kernel.rows)
        is_small = groups == 1 and inputs <= LANES and kernel.rows <= _MOST_IN_LANES
        if is_small and x.samples % LANES == 0 and not window.is_transposed:
            # So few channels would not repay their transposing.
            sums, listed = Slot(4 * LANES * kernel.rows), _lane_jobs(window, outputs, inputs, x.groups)
            program.emit(lanewise, dy, x.data, sums, listed, 1, outputs, window.stride[-1] * inputs, 1, taps * inputs)
            program.emit(lanes.total, sums, by_tap, LANES)
        else:
            dy_lines, dy_stride = to_lines(program, dy, x.samples, outputs * groups, range(len(window.sources)))
            # The last group's panels may reach past the end of a line.
            x_lines, x_stride = to_lines(program, x.data, x.samples, inputs * groups, range(len(window.readers)), LANES)
            program.emit(
                matmul, dy_lines, x_lines, by_tap, None,
                _weight_jobs(window, groups, outputs, inputs, x.samples, dy_stride, x_stride), outputs, inputs,
                1, dy_stride, LANES, x_stride, taps * inputs, LANES,
            )  # fmt: skip
        program.emit_gradients(
            _reorder, by_tap, kernel, groups * outputs, inputs, 1, taps, taps * inputs, 1, 0, inputs, 0
        )

    return y


@Kernel
def _reorder(
    x: Floats, y: Floats, first: int, second: int, third: int, fourth: int,
    first_step: int, second_step: int, third_step: int, fourth_step: int, start: int,
) -> None:  # fmt: skip
    """Copy a strided four-dimensional array to a contiguous one."""
    index = 0
    for i in range(first):
        for j in range(second):
            for k in range(third):
                source = start + i * first_step + j * second_step + k * third_step
                for m in range(fourth):
                    y[index + m] = x[source + m * fourth_step]
                index += fourth


def _packed(
    program: Lowering, weight: Value, groups: int, outputs: int, inputs: int, taps: int, for_backward: bool
) -> Slot | Tensor:
    """The weight as [output][tap][input], or for the backward pass as [input][reversed tap][output]."""
    if weight.tensor is None or weight.constant or weight.requires_grad:
        slot, row = Slot(4 * math.prod(weight.shape)), inputs * taps
        forward = groups * outputs, 1, taps, inputs, row, 0, 1, taps, 0
        backward = groups, inputs, taps, outputs, outputs * row, taps, -1, row, taps - 1
        program.emit(_reorder, program.flat(weight).data, slot, *(backward if for_backward else forward))
        return slot
    # Candidates on one frozen backbone share the packed copy, which then stays in cache.
    frozen = program.contents(weight)
    original, key = original_of(frozen), ("packed", groups, for_backward)
    forms = original.derived if original else {}
    if key not in forms:
        split = frozen.detach().reshape(groups, outputs, inputs, taps)
        forms[key] = (split.flip(3).permute(0, 2, 3, 1) if for_backward else split.transpose(2, 3)).clone(
            memory_format=torch.contiguous_format
        )
    return forms[key]


@functools.lru_cache(maxsize=256)
def _position_jobs(window: Window, groups: int, rows: int, depth: int, for_backward: bool) -> np.ndarray:
    """For each position and group, a product for each run of taps whose inputs lie side by side."""
    sources = window.readers[:, ::-1] if for_backward else window.sources
    table = []
    for position, line in enumerate(sources.tolist()):
        runs: list[list[int]] = []
        for tap, source in enumerate(line):
            if groups == 1 and tap and source > 0 and source == line[tap - 1] + 1:
                runs[-1][2] += 1
            elif source >= 0:
                runs.append([tap, source, 1])
        for group in range(groups):
            for index, (tap, source, length) in enumerate(runs or [[0, 0, 0]]):
                starts = (group * rows * window.taps + tap) * depth, (source * groups + group) * depth * LANES
                target = (position * groups + group) * rows * LANES
                table.append((*starts, target, group * rows, length * depth, index > 0))
    return jobs(*table)


@functools.lru_cache(maxsize=256)
def _lane_jobs(window: Window, outputs: int, inputs: int, groups: int) -> np.ndarray:
    """For each group of samples, line of positions and tap, a product over the positions that the tap reaches."""
    length, table = window.outputs[-1], [(0, 0, 0, outputs, window.taps * inputs, 0, False)]  # it clears the sums
    lines = window.sources.reshape(-1, length, window.taps)
    firsts, counts = (lines >= 0).argmax(1), (lines >= 0).sum(1)
    for group, (line, tap) in itertools.product(range(groups), np.argwhere(counts).tolist()):
        position = group * len(window.sources) + line * length + firsts[line, tap]
        source = group * len(window.readers) + lines[line, firsts[line, tap], tap]
        table.append((position * outputs, source * inputs, tap * inputs, outputs, inputs, counts[line, tap], True))
    return jobs(*table)


@functools.lru_cache(maxsize=256)
def _weight_jobs(
    window: Window, groups: int, outputs: int, inputs: int, samples: int, dy_stride: int, x_stride: int
) -> np.ndarray:
    """For each tap and group, a product for each run of positions whose inputs lie side by side."""
    runs: list[list[int]] = []
    for tap, line in enumerate(window.sources.T.tolist()):
        for position, source in enumerate(line):
            if position and source > 0 and source == line[position - 1] + 1:
                runs[-1][3] += 1
            elif source >= 0:
                runs.append([position, tap, source, 1])
        if max(line) < 0:
            runs.append([0, tap, 0, 0])
    table, begun = [], set()
    # In order of position, so that all taps read a line while it is in cache.
    for position, tap, source, length in sorted(runs):
        for group in range(groups):
            starts = position * samples * dy_stride + group * outputs, source * samples * x_stride + group * inputs
            table.append((*starts, (group * outputs * window.taps + tap) * inputs, 0, length * samples, tap in begun))
        begun.add(tap)
    return jobs(*table)
