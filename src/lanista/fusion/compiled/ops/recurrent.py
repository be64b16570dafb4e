"""Recurrent layers: one product for all inputs, then a product and a cell kernel for each time step."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.buffers import Buffer, View, in_order
from lanista.fusion.compiled.composing import spells
from lanista.fusion.compiled.functions import sigmoid, tanh
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.matmul import jobs, matmul
from lanista.fusion.compiled.ops.elementwise import shared_rows
from lanista.fusion.compiled.ops.linear import linear, weight_gradients
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.spans import Vectors
from lanista.fusion.compiled.vectors import LANES, Vector, at_least, splat, where
from lanista.graph.graph import Value


@lowers("gru", "lstm", "rnn_tanh", "rnn_relu")
def _recurrent(
    program: Lowering, input: Value, hx: Any, params: Any, has_biases: Any, num_layers: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> list[Buffer | View]:  # fmt: skip
    directions, each = 1 + bidirectional, 4 if has_biases is True else 2
    if isinstance(params, Value) or len(params) != num_layers * directions * each or not isinstance(has_biases, bool):
        raise Unsupported(f"{program.node.name} has no kernel for packed sequences or projections")
    if input.shape[not batch_first] != program.samples:
        raise program.mixes_samples()
    steps, size = input.shape[batch_first], params[1].shape[1]
    x = _by_sample(program, input, 1 if batch_first else steps)
    starts = [_by_sample(program, state, state.shape[0]) for state in (hx if isinstance(hx, list | tuple) else [hx])]
    finals = []
    for layer in range(num_layers):
        sides = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = [program.flat(weight) for weight in params[index * each : (index + 1) * each]] + [None, None]
            order = np.arange(steps)[:: -1 if direction else 1]
            ordered = program.take(x, in_order(x.rows).reshape(steps, -1)[order].ravel())
            gates = linear(program, ordered, weights[0], weights[2], x.rows // steps)
            first = [
                (start, index * size + in_order(size), part * size + in_order(size))
                for part, start in enumerate(starts)
            ]
            states = _unroll(program, gates, program.place(len(starts) * size, first), weights[1], weights[3], size)
            rows = in_order(states.rows).reshape(steps + 1, len(starts), size)
            targets = in_order(steps * directions * size).reshape(steps, directions, size)[order, direction]
            sides.append((states, rows[1:, 0].ravel(), targets.ravel()))
            finals.append((states, rows[-1], index * size + in_order(size)))
        x = program.place(steps * directions * size, sides)
    ends = [
        program.place(len(finals) * size, [(states, rows[part], targets) for states, rows, targets in finals])
        for part in range(len(starts))
    ]
    blocks = [1 if batch_first else steps] + [len(finals)] * len(ends)
    return [
        View(y, in_order(y.rows), count if y.samples > 1 else 1) for y, count in zip((x, *ends), blocks, strict=True)
    ]


def _one_step(layer: Any, input: Tensor, hx: Any, *weights: Tensor | None) -> list[Tensor]:
    given = [weight for weight in weights if weight is not None]
    if len(given) == 3:
        raise Unsupported("a cell has no kernel with one bias")
    start = hx[None] if isinstance(hx, Tensor) else [state[None] for state in hx]
    return [end[0] for end in layer(input[:, None], start, given, len(given) == 4, 1, 0.0, False, False, True)[1:]]


for _name in ("gru", "lstm", "rnn_tanh", "rnn_relu"):
    spells(f"{_name}_cell")(functools.partial(_one_step, getattr(torch, _name)))


def _by_sample(program: Lowering, value: Value, blocks: int) -> Buffer:
    """A tensor of order [block][sample][row], stored [sample][block][row]."""
    samples = program.samples
    if program.is_batched(value):
        if program.view(value).blocks != blocks and samples > 1:
            raise program.mixes_samples()
        return program.copy_of(program.view(value))
    base, table = shared_rows(program, value)
    lines = table.reshape(blocks, samples, -1)
    if (lines != lines[:, :1]).any():
        raise program.mixes_samples()
    return program.take(program.spread(base, samples), lines[:, 0].ravel())


def _unroll(program: Lowering, gates: Buffer, first: Buffer, weight: Buffer, bias: Buffer | None, size: int) -> Buffer:
    """The state before each step and after the last: for an LSTM, the output and then the cell."""
    width, state = weight.rows // size, first.rows
    steps, columns = gates.rows // width, gates.groups * LANES
    states = program.result((steps + 1) * state, gates.samples, gates, first, weight, bias)
    recurrent = gates.blank()
    cell = {"gru": _gru, "lstm": _lstm, "rnn_tanh": _tanh_cell, "rnn_relu": _relu_cell}[program.node.name]
    ends = in_order(state), in_order(state), gates.groups, False, False
    program.emit(lanes.move_rows, first.data, states.data, *ends)
    for step in range(steps):
        program.emit(
            matmul, weight.data, states.data, recurrent, bias and bias.data,
            jobs((0, step * state * LANES, step * width * LANES, 0, size, False)), width, columns,
            size, 1, states.rows * LANES, LANES, LANES, gates.rows * LANES,
        )  # fmt: skip
        program.emit(cell, gates.data, recurrent, states.data, None, None, None, step, steps, size)

    @program.on_backward(states)
    def backward(given: Slot) -> None:
        dstates, dgates = states.blank(), gates.blank()
        drecurrent = gates.blank() if cell is _gru else dgates
        program.emit(lanes.add, given, None, dstates)
        for step in reversed(range(steps)):
            program.emit(cell, gates.data, recurrent, states.data, dgates, drecurrent, dstates, step, steps, size)
            program.emit(
                matmul, weight.data, drecurrent, dstates, None,
                jobs((0, step * width * LANES, step * state * LANES, 0, width, True)), size, columns,
                1, size, gates.rows * LANES, LANES, LANES, states.rows * LANES,
            )  # fmt: skip
        program.emit_gradients(lanes.move_rows, dstates, first, *ends)
        earlier = program.take(states.detached(), in_order(states.rows).reshape(-1, state)[:-1, :size].ravel())
        weight_gradients(program, earlier, gates, drecurrent, weight, bias, size)
        program.accumulate(gates, dgates)

    return states


def _plain_cell(
    gates: Vectors, recurrent: Vectors, states: Vectors, dgates: Vectors, _: Vectors, dstates: Vectors,
    step: int, steps: int, size: int,
) -> None:  # fmt: skip
    for group in range(len(gates) // (size * steps)):
        for unit in range(size):
            at, new = (group * steps + step) * size + unit, (group * (steps + 1) + step + 1) * size + unit
            output, slope = formula(gates[at] + recurrent[at])
            if len(dstates):
                dgates[at] = dstates[new] * slope
            else:
                states[new] = output


def _squashed(x: Vector) -> tuple[Vector, Vector]:
    y = tanh(x)
    return y, 1.0 - y * y


def _rectified(x: Vector) -> tuple[Vector, Vector]:
    return at_least(x, splat(0.0)), where(x > 0.0, 1.0, 0.0)


formula: Any = None
_tanh_cell, _relu_cell = Kernel(_plain_cell, _squashed), Kernel(_plain_cell, _rectified)


@Kernel
def _gru(
    gates: Vectors, recurrent: Vectors, states: Vectors, dgates: Vectors, drecurrent: Vectors, dstates: Vectors,
    step: int, steps: int, size: int,
) -> None:  # fmt: skip
    """One step forward or, given room for gradients, backward."""
    for group in range(len(gates) // (3 * size * steps)):
        for unit in range(size):
            r, old = (group * steps + step) * 3 * size + unit, (group * (steps + 1) + step) * size + unit
            z, n = r + size, r + 2 * size
            reset, keep = sigmoid(gates[r] + recurrent[r]), sigmoid(gates[z] + recurrent[z])
            fresh = tanh(gates[n] + reset * recurrent[n])
            if not len(dstates):
                states[old + size] = fresh + keep * (states[old] - fresh)
                continue
            gradient = dstates[old + size]
            dgates[n] = gradient * (1.0 - keep) * (1.0 - fresh * fresh)
            drecurrent[n] = dgates[n] * reset
            dgates[r] = drecurrent[r] = drecurrent[n] * recurrent[n] * (1.0 - reset)
            dgates[z] = drecurrent[z] = gradient * (states[old] - fresh) * keep * (1.0 - keep)
            dstates[old] += gradient * keep


@Kernel
def _lstm(
    gates: Vectors, recurrent: Vectors, states: Vectors, dgates: Vectors, _: Vectors, dstates: Vectors,
    step: int, steps: int, size: int,
) -> None:  # fmt: skip
    for group in range(len(gates) // (4 * size * steps)):
        for unit in range(size):
            i, old = (group * steps + step) * 4 * size + unit, (group * (steps + 1) + step) * 2 * size + size + unit
            f, g, o = i + size, i + 2 * size, i + 3 * size
            admit, keep = sigmoid(gates[i] + recurrent[i]), sigmoid(gates[f] + recurrent[f])
            fresh, show = tanh(gates[g] + recurrent[g]), sigmoid(gates[o] + recurrent[o])
            cell = keep * states[old] + admit * fresh
            squashed = tanh(cell)
            if not len(dstates):
                states[old + size], states[old + 2 * size] = show * squashed, cell
                continue
            doutput = dstates[old + size]
            dcell = dstates[old + 2 * size] + doutput * show * (1.0 - squashed * squashed)
            dgates[i], dgates[f] = dcell * fresh * admit * (1.0 - admit), dcell * states[old] * keep * (1.0 - keep)
            dgates[g], dgates[o] = dcell * admit * (1.0 - fresh * fresh), doutput * squashed * show * (1.0 - show)
            dstates[old] += dcell * keep
