"""Pooling, and maxima along a dimension."""

import math
from typing import Any

import numpy as np

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View, in_order
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.layout import channels_first, channels_last
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.arithmetic import divide, equals
from lanista.fusion.compiled.ops.elementwise import affine, select, times
from lanista.fusion.compiled.ops.reductions import Reduction
from lanista.fusion.compiled.spans import Longs, Vectors
from lanista.fusion.compiled.vectors import splat, where
from lanista.fusion.compiled.windows import Window
from lanista.graph.graph import Value


def _names(kind: str) -> list[str]:
    return [f"{kind}{dimensions}d" for dimensions in (1, 2, 3)]


def _images(program: Lowering, input: Value) -> Buffer:
    if len(input.shape) != int(program.node.name[-2]) + 2:
        raise Unsupported("pooling without a batch dimension has no kernel")
    return channels_last(program, input)


def _sliding(program: Lowering, input: Value, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> np.ndarray:
    return Window.of(input.shape[2:], program.output.shape[2:], size, stride or size, padding, dilation).sources


def _adaptive(program: Lowering, input: Value) -> np.ndarray:
    """For each output position, the input positions of its bin, padded with -1."""
    table = np.zeros((1, 1), np.int64)
    for inputs, outputs in zip(input.shape[2:], program.output.shape[2:], strict=True):
        starts, stops = np.arange(outputs) * inputs // outputs, -(-np.arange(1, outputs + 1) * inputs // outputs)
        bins = starts[:, None] + np.arange((stops - starts).max())
        inside = (table >= 0)[:, None, :, None] & (bins < stops[:, None])[None, :, None, :]
        table = np.where(inside, table[:, None, :, None] * inputs + bins[None, :, None, :], -1)
        table = table.reshape(table.shape[0] * outputs, -1)
    return table


def _average(program: Lowering, input: Value, sources: np.ndarray, divisors: Any) -> Buffer | View:
    x, channels = _images(program, input), input.shape[1]
    positions, taps = np.nonzero(sources >= 0)
    rows = (
        (places[:, None] * channels + in_order(channels)).ravel() for places in (sources[positions, taps], positions)
    )
    y = program.place(len(sources) * channels, [(x, next(rows), next(rows))], add=True)
    if np.ptp(divisors) == 0:
        return channels_first(affine(program, y, 1 / np.max(divisors)), channels)
    shares = np.repeat(1 / divisors, channels).astype(np.float32)
    return channels_first(times(program, y, program.spread(Buffer(shares, len(shares), 0), y.samples)), channels)


@lowers(*_names("avg_pool"))
def _average_pool(
    program: Lowering, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Buffer | View:  # fmt: skip
    sources = _sliding(program, input, kernel_size, stride, padding)
    if ceil_mode and count_include_pad and np.any(padding) and not divisor_override:
        raise Unsupported("average pooling has no kernel for ceil_mode with counted padding")
    counts = sources.shape[1] if count_include_pad and np.any(padding) else (sources >= 0).sum(1)
    return _average(program, input, sources, divisor_override or counts)


@lowers(*_names("adaptive_avg_pool"))
def _adaptive_average_pool(program: Lowering, input: Value, output_size: Any) -> Buffer | View:
    sources = _adaptive(program, input)
    return _average(program, input, sources, (sources >= 0).sum(1))


@lowers(*_names("max_pool"), *_names("adaptive_max_pool"))
def _max_pool(
    program: Lowering, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Buffer | View:  # fmt: skip
    if len(program.node.outputs) > 1:
        raise Unsupported("max pooling has no kernel that returns indices")
    x, channels = _images(program, input), input.shape[1]
    is_adaptive = program.node.name.startswith("adaptive")
    sources = (
        _adaptive(program, input) if is_adaptive else _sliding(program, input, kernel_size, stride, padding, dilation)
    )
    return channels_first(_largest(program, x, sources, channels)[0], channels)


@lowers("max", "min", "amax", "amin")
def _extreme(program: Lowering, input: Value, dim: Any = None, keepdim: bool = False) -> list[Buffer]:
    if not isinstance(dim, int | tuple | list):
        raise Unsupported(f"{program.node.name} has a kernel only along given dimensions")
    sign = 1.0 if program.node.name.endswith("max") else -1.0
    x = program.in_lanes(input) if sign > 0 else affine(program, program.in_lanes(input), sign)
    reduction = Reduction(program, x, input.shape, dim)
    if reduction.across_samples:
        raise program.mixes_samples()
    y, winners = _largest(program, x, np.argsort(reduction.targets, kind="stable").reshape(reduction.rows, -1), 1)
    if program.node.name.startswith("a") and y.needs_gradient:
        # The same value, but with the gradient shared among ties.
        is_tied = equals(program, x.detached(), reduction.undo(y.detached()))
        y = divide(program, reduction.sum(select(program, is_tied, x)), reduction.sum(is_tied))
    return [y if sign > 0 else affine(program, y, sign), winners]


def _largest(program: Lowering, x: Buffer, sources: np.ndarray, channels: int) -> tuple[Buffer, Buffer]:
    """The largest of each line of `sources` in each channel, and its place in the line. The first wins a tie."""
    y = program.result(len(sources) * channels, x.samples, x)
    winners = program.result(y.rows, x.samples)
    shared = winners.data, np.ascontiguousarray(sources).ravel(), sources.shape[1], channels, x.rows
    program.emit(_choose, x.data, y.data, *shared)
    program.on_backward(y)(lambda dy: program.emit_gradients(_route, x, dy, *shared))
    return y, winners


@Kernel
def _choose(x: Vectors, y: Vectors, winners: Vectors, sources: Longs, taps: int, channels: int, rows: int) -> None:
    index = 0
    for start in range(0, len(x), rows):
        for line in range(0, len(sources), taps):
            for channel in range(channels):
                best, winner = splat(-math.inf), splat(-1.0)
                for tap in range(taps):
                    if sources[line + tap] >= 0:
                        rival = x[start + sources[line + tap] * channels + channel]
                        wins = (rival > best) | (rival != rival) | (winner < 0.0)
                        best, winner = where(wins, rival, best), where(wins, tap, winner)
                y[index], winners[index] = best, winner
                index += 1


@Kernel
def _route(dx: Vectors, dy: Vectors, winners: Vectors, sources: Longs, taps: int, channels: int, rows: int) -> None:
    index = 0
    for start in range(0, len(dx), rows):
        for row in range(rows):
            dx[start + row] = splat(0.0)
        for line in range(0, len(sources), taps):
            for channel in range(channels):
                for tap in range(taps):
                    if sources[line + tap] >= 0:
                        place = start + sources[line + tap] * channels + channel
                        dx[place] += where(winners[index] == tap, dy[index], 0.0)
                index += 1
