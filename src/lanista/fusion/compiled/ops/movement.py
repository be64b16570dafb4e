"""Operations that only move elements: reshapes, slices, transposes and concatenation.

None needs a rule of its own. The torch call is replayed on tensors of element numbers, and the numbers
that come out say which row goes where.
"""

from typing import Any

import numpy as np
import torch

from lanista.errors import Unsupported
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import FLAT, Buffer, Lowering, View, lowers, numbers
from lanista.fusion.compiled.ops.elementwise import broadcast, common_line, shared_rows
from lanista.fusion.compiled.spans import Floats
from lanista.graph.capture import Value, leaves, substitute

_JOINING = ("cat", "concat", "concatenate", "stack", "hstack", "column_stack")


@lowers("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze")
@lowers("contiguous", "clone", "detach")
def _same_order(program: Lowering, input: Value, *args: Any, **kwargs: Any) -> Buffer | View:
    if program.output.dtype != input.dtype:
        raise Unsupported("view has no fast path between types")
    return program.find(input)


@Kernel
def _truncate(x: Floats, y: Floats) -> None:
    for index in range(len(y)):
        y[index] = np.trunc(x[index])


@lowers("to", "float", "long", "type", "type_as")
def _convert(program: Lowering, input: Value, *args: Any, **kwargs: Any) -> Buffer | View:
    wanted = program.output.dtype
    if wanted not in (torch.float32, torch.int64, input.dtype):
        raise Unsupported(f"{program.node.name} has no fast path from {input.dtype} to {wanted}")
    if wanted.is_floating_point or not input.dtype.is_floating_point:
        return program.find(input)
    x = program.in_lanes(input)
    y = program.result(x.rows, x.samples)
    program.emit(_truncate, x.data, y.data)
    return y


@lowers("expand", "expand_as", "broadcast_to")
def _expand(program: Lowering, input: Value, *args: Any, **kwargs: Any) -> Buffer | View:
    if program.is_batched(input):
        return broadcast(program, input)[0]
    base, rows = shared_rows(program, input)
    return View(base, np.broadcast_to(rows, program.output.shape).ravel())


@lowers("getitem", "setitem", "select", "narrow", "index_select", "chunk", "split", "tensor_split", "unbind")
@lowers("permute", "transpose", "swapaxes", "movedim", "t", "T", "mT", "flip", "roll", "unfold")
@lowers("repeat", "repeat_interleave", "tile", "pad", *_JOINING)
def _move(program: Lowering, *args: Any, **kwargs: Any) -> list[Buffer | View]:
    node = program.node
    if node.name == "getitem" and isinstance(args[1], Value) and program.is_batched(args[1]):
        raise Unsupported("it indexes with values that depend on the batch")
    numbering = _Numbering(program)
    if node.name == "pad":
        args, kwargs = _padding(numbering, *args, **kwargs)
    if not args:
        args = (kwargs.get("tensors", kwargs.get("input")),)
        kwargs = {name: item for name, item in kwargs.items() if name not in ("tensors", "input")}
    moved = substitute(args[0], Value, numbering.number)
    if node.name == "setitem":
        moved[substitute(args[1], Value, program.contents)] = numbering.number(args[2])
        results = [moved]
    else:
        settings, named = substitute((args[1:], kwargs), Value, program.contents)
        results = leaves(node.function(moved, *settings, **named), torch.Tensor)
    return [numbering.rearranged(result.numpy()) for result in results]


def _padding(
    numbering: "_Numbering", input: Value, pad: Any, mode: str = "constant", value: float | None = None
) -> tuple[Any, Any]:
    filler = int(numbering.number(value or 0.0)) if mode == "constant" else None
    return (input, pad, mode, filler), {}


class _Numbering:
    """Numbers elements by row, counting on through all the sources. The bits above say which sample."""

    ROW_BITS = 32

    def __init__(self, program: Lowering) -> None:
        self.program = program
        self.starts: dict[Buffer, int] = {}
        self.end = 0

    def number(self, value: Any) -> torch.Tensor:
        program = self.program
        if not isinstance(value, Value):
            base, rows = Buffer(numbers(value), 1, FLAT), np.zeros((), np.int64)
        elif program.is_batched(value):
            found = program.find(value)
            base, line = (found.base, found.rows) if isinstance(found, View) else (found, np.arange(found.rows))
            samples = np.arange(1, program.samples + 1)[:, None] << self.ROW_BITS
            rows = (samples + line).reshape(value.shape)
        else:
            base, rows = shared_rows(program, value)
        if base not in self.starts:
            self.starts[base], self.end = self.end, self.end + base.rows
        return torch.from_numpy(np.asarray(rows + self.starts[base]))

    def rearranged(self, numbered: np.ndarray) -> Buffer | View:
        program = self.program
        samples = program.samples if any(base.samples == program.samples for base in self.starts) else 1
        if numbered.size % samples:
            raise program.mixes_samples()
        lines = numbered.reshape(samples, -1)
        owners = lines >> self.ROW_BITS
        if ((owners != 0) & (owners != np.arange(1, samples + 1)[:, None])).any():
            raise program.mixes_samples()
        line = common_line(program, lines & (2**self.ROW_BITS - 1))
        if len(self.starts) == 1:
            return View(next(iter(self.starts)), line)
        parts = []
        for base, start in self.starts.items():
            (targets,) = np.nonzero((line >= start) & (line < start + base.rows))
            parts.append((program.spread(base, samples), line[targets] - start, targets))
        return program.place(len(line), parts)
