"""Embedding tables."""

from typing import Any

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lanes import read_transposed, write_transposed
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.spans import Floats, Vectors, load, new_block, store
from lanista.fusion.compiled.vectors import LANES
from lanista.graph.graph import Value


@lowers("embedding")
def _embedding(
    program: Lowering,
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Buffer:
    if max_norm is not None or scale_grad_by_freq or sparse or program.node.function.__module__ == "torch":
        raise Unsupported("embedding has no kernel with max_norm, scale_grad_by_freq or sparse")
    indices, table = program.in_lanes(input), program.flat(weight)
    entries, width = weight.shape
    padding = -1 if padding_idx is None else padding_idx % entries
    y = program.result(indices.rows * width, indices.samples, table)
    sizes = indices.samples, indices.rows, width
    program.emit(_look_up, indices.data, table.data, y.data, *sizes)
    program.on_backward(y)(lambda dy: program.emit_gradients(_scatter, indices.data, dy, table, *sizes, padding))
    return y


@inline
def _entry(indices: Any, panel: int, lane: int, entries: int) -> int:
    index = indices[panel * LANES + lane]
    if not (index >= 0 and index < entries):
        raise IndexError("An index in the data is out of range for its embedding table.")
    return int(index)


@Kernel
def _look_up(indices: Floats, table: Floats, y: Vectors, samples: int, rows: int, width: int) -> None:
    block, entries = new_block(), len(table) // width
    for panel in range(len(y) // width):
        last_lane = samples - 1 - panel // rows * LANES
        for column in range(0, width, LANES):
            for lane in range(LANES):
                line = _entry(indices, panel, min(lane, last_lane), entries) * width
                block[lane] = load(table, line + column, line + width)
            write_transposed(block, y, panel * width + column, width - column)


@Kernel
def _scatter(indices: Floats, dy: Vectors, table: Floats, samples: int, rows: int, width: int, padding: int) -> None:
    block, entries = new_block(), len(table) // width
    for index in range(len(table)):
        table[index] = 0.0
    for panel in range(len(dy) // width):
        for column in range(0, width, LANES):
            read_transposed(block, dy, panel * width + column, width - column)
            for lane in range(min(LANES, samples - panel // rows * LANES)):
                entry = _entry(indices, panel, lane, entries)
                if entry != padding:
                    start, stop = entry * width + column, (entry + 1) * width
                    store(table, start, stop, load(table, start, stop) + block[lane])
