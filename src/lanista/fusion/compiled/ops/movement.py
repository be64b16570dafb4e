"""Operations that only move elements: reshapes, slices, transposes and concatenation.

None needs a rule of its own. The torch call is replayed on tensors of element numbers, and the numbers
that come out say which row goes where.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import FLAT, Buffer, View, in_order, numbers
from lanista.fusion.compiled.composing import composed
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.layout import is_channels_last, joined_channels
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.compounds import patches
from lanista.fusion.compiled.ops.elementwise import broadcast, common_line, shared_rows
from lanista.fusion.compiled.ops.indexing import indexed
from lanista.fusion.compiled.spans import Floats
from lanista.graph.graph import Value, leaves, substitute

_VIEWING = (
    *("getitem", "select", "narrow", "chunk", "split", "tensor_split", "unbind", "unfold"),
    *("permute", "transpose", "swapaxes", "movedim", "t", "T", "mT"),
)
_JOINING = ("cat", "concat", "concatenate", "stack", "hstack", "column_stack")


@lowers("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze")
@lowers("contiguous", "clone", "detach")
def _same_order(program: Lowering, input: Value, *args: Any, **kwargs: Any) -> Buffer | View:
    if program.output.dtype != input.dtype:
        raise Unsupported("view has no kernel between types")
    return program.find(input)


@Kernel
def _truncate(x: Floats, y: Floats) -> None:
    for index in range(len(y)):
        y[index] = np.trunc(x[index])


@lowers("to", "float", "long", "int", "bool", "type", "type_as")
def _convert(program: Lowering, input: Value, *args: Any, **kwargs: Any) -> Buffer | View:
    wanted = program.output.dtype
    if wanted == torch.uint8 != input.dtype:
        raise Unsupported(f"{program.node.name} has no kernel from {input.dtype} to {wanted}")
    if wanted == torch.bool != input.dtype:
        return composed(program, lambda x: x != 0, input)[0]
    if program.is_flag(input):
        program.flags.add(program.output)
    if wanted.is_floating_point or not input.dtype.is_floating_point:
        return program.find(input)
    x = program.in_lanes(input)
    y = program.result(x.rows, x.samples)
    program.emit(_truncate, x.data, y.data)
    return y


@lowers("expand", "expand_as", "broadcast_to")
def _expand(program: Lowering, input: Value, *args: Any, **kwargs: Any) -> Buffer | View:
    if program.is_batched(input):
        views = _by_strides(program, input, lambda tensor: tensor.expand(program.output.shape))
        return views[0] if views else broadcast(program, input)[0]
    base, rows = shared_rows(program, input)
    return View(base, np.broadcast_to(rows, program.output.shape).ravel())


@lowers("setitem", "index_select", "flip", "roll", "repeat", "repeat_interleave", "tile", "pad")
@lowers("channel_shuffle", "pixel_shuffle", "pixel_unshuffle", *_JOINING, *_VIEWING)
def _move(program: Lowering, *args: Any, **kwargs: Any) -> list[Buffer | View]:
    node = program.node
    if node.name == "getitem" and any(map(program.is_batched, leaves(args[1], Value))):
        return indexed(program, *args)
    if node.function is torch.nn.functional.unfold:
        return composed(program, patches, *args, **kwargs)
    if node.name in _VIEWING and args and program.is_batched(args[0]) and len(node.operands) == 1:
        views = _by_strides(program, args[0], lambda tensor: node.function(tensor, *args[1:], **kwargs))
        if views is not None:
            return views
    is_along_channels = node.name == "cat" and [*args[1:], *kwargs.values()] == [1] and args
    if is_along_channels and all(is_channels_last(program, part) and program.is_batched(part) for part in args[0]):
        return [joined_channels(program, args[0])]
    numbering = _Numbering(program)
    if node.name == "pad":
        args, kwargs = _padding(numbering, *args, **kwargs)
    if not args:
        args = (kwargs.get("tensors", kwargs.get("input")),)
        kwargs = {name: item for name, item in kwargs.items() if name not in ("tensors", "input")}
    if node.name in _JOINING:  # an empty cache, say, adds nothing
        args = ([part for part in args[0] if 0 not in part.shape], *args[1:])
    moved = substitute(args[0], Value, numbering.number)
    if node.name == "setitem":
        moved[substitute(args[1], Value, program.contents)] = numbering.number(args[2])
        results = [moved]
    else:
        settings, named = substitute((args[1:], kwargs), Value, program.contents)
        results = leaves(node.function(moved, *settings, **named), torch.Tensor)
    return [numbering.rearranged(result.numpy()) for result in results]


def _by_strides(program: Lowering, input: Value, call: Callable[[Any], Any]) -> list[Buffer | View] | None:
    """The same for calls that give views, from their strides, without numbering every sample's elements."""
    source, samples = program.view(input), program.samples
    inner = len(source.rows) // source.blocks
    untouched = torch.empty(input.shape, dtype=torch.uint8, device="cpu")
    views: list[Buffer | View] = []
    for result in leaves(call(untouched), torch.Tensor):
        axes = list(zip(result.shape, result.stride(), strict=True))
        if result._base is not untouched or (samples, inner) not in axes:
            return None
        batch_axis, places = axes.index((samples, inner)), np.array(result.storage_offset())
        for size, stride in axes[:batch_axis] + axes[batch_axis + 1 :]:
            places = places[..., None] + np.arange(size) * stride
        block, row = np.divmod(places.ravel(), samples * inner)
        if row.max() >= inner:
            return None
        blocks = result.shape[:batch_axis].numel() if samples > 1 else 1
        views.append(View(source.base, source.rows[block * inner + row], blocks))
    return views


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
            view = program.view(value)
            samples = np.arange(1, program.samples + 1)[:, None] << self.ROW_BITS
            base, rows = view.base, (samples + view.rows.reshape(view.blocks, 1, -1)).reshape(value.shape)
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
        # Where the second sample begins says how many blocks come before the batch dimension.
        owners = numbered.ravel() >> self.ROW_BITS
        inner = int(np.argmax(owners == 2) - np.argmax(owners == 1)) if samples > 1 else numbered.size
        if inner <= 0 or numbered.size % (samples * inner):
            raise program.mixes_samples()
        blocks = numbered.size // (samples * inner)
        lines = numbered.reshape(blocks, samples, inner).swapaxes(0, 1).reshape(samples, -1)
        owners = lines >> self.ROW_BITS
        if ((owners != 0) & (owners != np.arange(1, samples + 1)[:, None])).any():
            raise program.mixes_samples()
        line = common_line(program, lines & (2**self.ROW_BITS - 1))
        if len(self.starts) == 1:
            return View(next(iter(self.starts)), line, blocks)
        parts = []
        for base, start in self.starts.items():
            (targets,) = np.nonzero((line >= start) & (line < start + base.rows))
            parts.append((program.spread(base, samples), line[targets] - start, targets))
        return View(program.place(len(line), parts), in_order(len(line)), blocks)
