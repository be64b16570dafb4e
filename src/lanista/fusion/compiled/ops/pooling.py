"""Pooling, and maxima along a dimension."""

import math
from typing import Any

import numpy as np
import torch

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.composing import composed
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.layout import channels_first, channels_last
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.arithmetic import divide, equals
from lanista.fusion.compiled.ops.elementwise import affine, select
from lanista.fusion.compiled.ops.reductions import Reduction
from lanista.fusion.compiled.spans import Floats, Longs, Vectors
from lanista.fusion.compiled.vectors import splat, where
from lanista.fusion.compiled.windows import Window, crossed
from lanista.graph.graph import Value


def _names(kind: str) -> list[str]:
    return [f"{kind}{dimensions}d" for dimensions in (1, 2, 3)]


def _images(program: Lowering, input: Value) -> Buffer:
    if len(input.shape) != int(program.node.name[-2]) + 2:
        raise Unsupported("pooling without a batch dimension has no kernel")
    return channels_last(program, input)


def _sliding(program: Lowering, input: Value, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    return Window.of(input.shape[2:], program.output.shape[2:], size, stride or size, padding, dilation)


def _adaptive(program: Lowering, input: Value) -> np.ndarray:
    """For each output position, the input positions of its bin, padded with -1."""
    tables = []
    for inputs, outputs in zip(input.shape[2:], program.output.shape[2:], strict=True):
        starts, stops = np.arange(outputs) * inputs // outputs, -(-np.arange(1, outputs + 1) * inputs // outputs)
        bins = starts[:, None] + np.arange((stops - starts).max())
        tables.append(np.where(bins < stops[:, None], bins, -1))
    return crossed(tables, input.shape[2:])


def _average(program: Lowering, input: Value, sources: np.ndarray, divisors: Any) -> Buffer | View:
    shares = np.broadcast_to(np.reshape(1 / divisors, (-1, 1)), sources.shape)
    return blended(program, _images(program, input), input.shape[1], sources, shares)


def blended(program: Lowering, x: Buffer, channels: int, sources: np.ndarray, shares: np.ndarray) -> Buffer | View:
    """For each line of `sources`, the sum of those positions of a channels-last `x`, each times its share."""
    y = program.result(len(sources) * channels, x.samples, x)
    shared = sources.flatten(), shares.astype(np.float32).flatten(), sources.shape[1], channels, x.rows
    program.emit(_blend, x.data, y.data, *shared)
    program.on_backward(y)(lambda dy: program.emit_gradients(_share_out, x, dy, *shared))
    return channels_first(y, channels)


@lowers(*_names("avg_pool"))
def _average_pool(
    program: Lowering, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Buffer | View:  # fmt: skip
    sources = _sliding(program, input, kernel_size, stride, padding).sources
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
    if program.node.name.startswith("adaptive"):
        return channels_first(_largest(program, x, _adaptive(program, input), channels)[0], channels)
    window = _sliding(program, input, kernel_size, stride, padding, dilation)
    # Rows and then columns give the same winner, with fewer comparisons.
    for part in window.by_dimension() if window.taps > 2 * sum(window.size) else [window]:
        x = _largest(program, x, part.sources, channels)[0]
    return channels_first(x, channels)


@lowers("max", "min", "amax", "amin")
def _extreme(program: Lowering, input: Value, dim: Any = None, keepdim: bool = False) -> list[Any]:
    if isinstance(dim, Value):
        return composed(program, torch.maximum if program.node.name == "max" else torch.minimum, input, dim)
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
    """The largest of each line of `sources` in each channel, and its place. The first wins a tie, even of NaNs."""
    y = program.result(len(sources) * channels, x.samples, x)
    winners = program.result(y.rows, x.samples)
    shared = winners.data, np.ascontiguousarray(sources).ravel(), sources.shape[1], channels, x.rows
    program.emit(_choose, x.data, y.data, *shared)
    program.on_backward(y)(lambda dy: program.emit_gradients(_route, x, dy, *shared))
    return y, winners


@Kernel
def _choose(x: Vectors, y: Vectors, winners: Vectors, sources: Longs, taps: int, channels: int, rows: int) -> None:
    """Channels are innermost, as each one's comparisons wait for each other."""
    index = 0
    for start in range(0, len(x), rows):
        for line in range(0, len(sources), taps):
            is_first = True
            for tap in range(taps):
                if sources[line + tap] < 0:
                    continue
                source, place = start + sources[line + tap] * channels, splat(tap)
                for channel in range(channels):
                    rival, at = x[source + channel], index + channel
                    if is_first:
                        y[at], winners[at] = rival, place
                    else:
                        wins = ((rival > y[at]) | (rival != rival)) & (y[at] == y[at])
                        y[at], winners[at] = where(wins, rival, y[at]), where(wins, place, winners[at])
                is_first = False
            for at in range(index, index + channels * is_first):
                y[at], winners[at] = splat(-math.inf), splat(-1.0)
            index += channels


@Kernel
def _route(dx: Vectors, dy: Vectors, winners: Vectors, sources: Longs, taps: int, channels: int, rows: int) -> None:
    index = 0
    for start in range(0, len(dx), rows):
        for row in range(rows):
            dx[start + row] = splat(0.0)
        for line in range(0, len(sources), taps):
            for tap in range(taps):
                if sources[line + tap] >= 0:
                    source, place = start + sources[line + tap] * channels, splat(tap)
                    for channel in range(channels):
                        dx[source + channel] += where(winners[index + channel] == place, dy[index + channel], 0.0)
            index += channels


@Kernel
def _blend(x: Vectors, y: Vectors, sources: Longs, shares: Floats, taps: int, channels: int, rows: int) -> None:
    index = 0
    for start in range(0, len(x), rows):
        for line in range(0, len(sources), taps):
            for channel in range(channels):
                summed = splat(0.0)
                for entry in range(line, line + taps):
                    if sources[entry] >= 0:
                        summed += x[start + sources[entry] * channels + channel] * shares[entry]
                y[index] = summed
                index += 1


@Kernel
def _share_out(dx: Vectors, dy: Vectors, sources: Longs, shares: Floats, taps: int, channels: int, rows: int) -> None:
    index = 0
    for start in range(0, len(dx), rows):
        for row in range(rows):
            dx[start + row] = splat(0.0)
        for line in range(0, len(sources), taps):
            for entry in range(line, line + taps):
                if sources[entry] >= 0:
                    source, share = start + sources[entry] * channels, splat(shares[entry])
                    for channel in range(channels):
                        dx[source + channel] += dy[index + channel] * share
            index += channels
