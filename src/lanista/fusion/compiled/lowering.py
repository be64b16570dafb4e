"""Lowering: from a captured graph to kernel calls, forward and backward.

Each family of operations registers its rules with `lowers`. A rule has the signature of the torch call,
emits the forward kernels, and leaves on the tape a function that emits the backward ones.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes
from lanista.fusion.compiled.buffers import DTYPES, FLAT, Buffer, View, as_floats, in_order
from lanista.fusion.compiled.kernel import Function, Kernel
from lanista.fusion.compiled.program import Instruction, Slot
from lanista.graph.contents import stamp
from lanista.graph.graph import Node, Value

RULES: dict[str, Callable[..., Any]] = {}
ELEMENTWISE: set[str] = set()
"""The calls that work on each element alone, and so on any layout."""


def lowers(*names: str, elementwise: bool = False) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        RULES.update(dict.fromkeys(names, rule))
        ELEMENTWISE.update(names if elementwise else ())
        return rule

    return register


class Lowering:
    """The instructions of one step, for batches of `samples`."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.instructions: list[Instruction] = []
        self.values: dict[Value, Buffer | View] = {}
        self.weights: dict[Tensor, Buffer] = {}
        self.copied: list[tuple[Tensor, Any]] = []
        """Stored tensors whose contents are part of the program, with the stamps that they had."""
        self.dropout_sites = 0
        self.seeded_site: int | None = None
        """How many dropout calls came before the program last seeded PyTorch's generator, if it has."""
        self.node: Node
        self.only_reader: dict[Value, Node] = {}
        """For the values that a single node reads, that node."""
        self.absorbed: set[Value] = set()
        """Results that the rule for their only operand has already computed."""
        self.rectified: dict[tuple[Buffer, bool], Buffer] = {}
        """The ReLU of each buffer that has one, by whether it needs a gradient."""
        self.flags: set[Value] = set()
        """Numbers that were made from booleans, so that products and sums of them stay small."""
        self._tracking = True
        self._tape: list[tuple[Buffer, Callable[[Slot], None]]] = []

    @property
    def output(self) -> Value:
        """The first result of the call that is being lowered."""
        return self.node.outputs[0]

    def begin(self, node: Node) -> None:
        """Told of each node before it is lowered."""

    def apply(self, rule: Callable[..., Any], node: Node) -> None:
        for value in node.outputs:
            if value.dtype not in DTYPES or 0 in value.shape:
                raise Unsupported(f"{node.name} gives {value.dtype} of shape {value.shape}, and kernels need float32")
        self.node, self._tracking = node, any(value.requires_grad for value in node.outputs)
        try:
            results = rule(self, *node.args, **node.kwargs)
        except TypeError:
            raise Unsupported(f"{node.name} has no kernel for these arguments") from None
        finally:
            self._tracking = True
        for value, result in zip(node.outputs, results if isinstance(results, list) else [results], strict=False):
            self.values[value] = result if value.requires_grad else result.detached()

    def emit(self, kernel: Any, *operands: Any) -> None:
        if isinstance(kernel, Kernel) and (missing := len(kernel.operand_types) - len(operands)):
            operands += kernel.defaults[-missing:]
        self.instructions.append((kernel, operands))

    def result(self, rows: int, samples: int, *inputs: Buffer | None) -> Buffer:
        """A new buffer that is computed from `inputs`."""
        tracked = self._tracking and any(source is not None and source.needs_gradient for source in inputs)
        buffer = Buffer(None, rows, samples, tracked)
        buffer.data = buffer.blank()
        return buffer

    def on_backward(self, result: Buffer) -> Callable[[Callable[[Slot], None]], None]:
        """Decorates the function that, given the gradient of `result`, emits those of its inputs."""
        return lambda backward: self._tape.append((result, backward))

    def accumulate(self, buffer: Buffer, gradient: Slot, shared: bool = False) -> None:
        """Add to a buffer's gradient. One that is `shared` with other buffers is never written again."""
        if buffer.gradient is not None:
            earlier, later = buffer.gradient, gradient
            gradient = earlier if buffer.owns_gradient else buffer.blank() if shared else later
            self.emit(lanes.add, earlier, later, gradient)
        if buffer.needs_gradient:
            buffer.gradient, buffer.owns_gradient = gradient, buffer.gradient is not None or not shared

    def gradient_for(self, buffer: Buffer | None) -> Slot | None:
        """Room for a contribution to a buffer's gradient, or None if it needs none."""
        return buffer.blank() if buffer is not None and buffer.needs_gradient else None

    def emit_gradients(self, kernel: Any, *operands: Any, over: Buffer | None = None) -> None:
        """Emit a kernel in which each Buffer among the operands stands for its gradient, to be written.

        The first of them may take the place of the gradient of `over`, which is in cache.
        """
        slots: list[Any] = [self.gradient_for(item) if isinstance(item, Buffer) else item for item in operands]
        if over is not None and over.owns_gradient:
            first = next(index for index, item in enumerate(operands) if isinstance(item, Buffer))
            slots[first] = slots[first] and over.gradient
        written = [pair for pair in zip(operands, slots, strict=True) if isinstance(pair[0], Buffer) and pair[1]]
        if written:
            self.emit(kernel, *slots)
        for buffer, slot in written:
            self.accumulate(buffer, slot)

    def backward(self, loss: Buffer) -> None:
        loss.gradient = loss.blank()
        self.emit(lanes.add, np.ones(1, np.float32), None, loss.gradient)
        for result, backward in reversed(self._tape):
            if result.gradient is not None:
                backward(result.gradient)

    def close(self) -> None:
        """The tape refers back to this object, which would keep the weights alive until a full collection."""
        self._tape.clear()

    def find(self, value: Value) -> Buffer | View:
        if value not in self.values:
            tensor = value.tensor
            assert tensor is not None
            if tensor.dtype not in DTYPES or not tensor.is_cpu or not tensor.numel():
                raise Unsupported(f"kernels cannot use {tensor.dtype} of shape {value.shape} on {tensor.device}")
            if value.requires_grad and not tensor.is_contiguous():
                raise Unsupported("a parameter is not contiguous")
            is_live = tensor.dtype == torch.float32 and tensor.is_contiguous()
            data = tensor if is_live else as_floats(self.contents(value))
            self.values[value] = buffer = Buffer(data, tensor.numel(), FLAT, value.requires_grad)
            if value.requires_grad:
                self.weights[tensor] = buffer
        return self.values[value]

    def view(self, value: Value) -> View:
        found = self.find(value)
        return found if isinstance(found, View) else View(found, in_order(found.rows))

    def contents(self, value: Value) -> Tensor:
        """A tensor that is known now, and that the program may take to be constant."""
        if value.tensor is None or value.requires_grad:
            raise Unsupported(f"{self.node.name} has no kernel for a computed index or setting")
        if not value.constant:
            self.copied.append((value.tensor, stamp(value.tensor)))
        return value.tensor

    def is_batched(self, value: Any) -> bool:
        if not isinstance(value, Value):
            return False
        found = self.find(value)
        return (found.base if isinstance(found, View) else found).samples == self.samples

    def is_flag(self, value: Value) -> bool:
        return value.dtype == torch.bool or value in self.flags

    def in_lanes(self, value: Value) -> Buffer:
        """The value with its samples in the lanes."""
        found = self.find(value)
        if isinstance(found, Buffer):
            return found if found.samples else self.spread(found, 1)
        if found.blocks > 1:
            raise Unsupported(f"{self.node.name} has no kernel for a batch that is not the first dimension")
        return self.copy_of(found)

    def copy_of(self, view: View) -> Buffer:
        if view.copy is None or (self._tracking and view.base.needs_gradient and not view.copy.needs_gradient):
            view.copy = self.take(view.base if view.base.samples else self.spread(view.base, 1), view.rows)
        return view.copy

    def flat(self, value: Value | None) -> Any:
        """The value as plain floats, for use as a weight."""
        if value is None:
            return None
        found = self.find(value)
        if isinstance(found, Buffer) and found.samples == FLAT:
            return found
        if isinstance(found, View) and found.base.samples == FLAT:
            return self.flat_copy(found)
        buffer = self.in_lanes(value)
        if buffer.samples > 1:
            raise Unsupported(f"{self.node.name} has no kernel for weights that depend on the batch")
        return self.total(buffer)

    def flat_copy(self, view: View) -> Buffer:
        """A rearranged weight, without the copy in each lane that `take` would need."""
        x, sources = view.base, np.ascontiguousarray(view.rows, np.int64)
        y = self.result(len(sources), FLAT, x)
        self.emit(lanes.pick_floats, x.data, y.data, sources)
        self.on_backward(y)(lambda dy: self.emit_gradients(lanes.put_floats, x, dy, sources))
        return y

    def spread(self, x: Buffer, samples: int) -> Buffer:
        """Give each of `samples` a copy of `x`, which is flat or one sample."""
        if x.samples == samples:
            return x
        flat = self.total(x) if x.samples else x
        y = self.result(x.rows, samples, flat)
        self.emit(lanes.spread, flat.data, y.data)
        self.on_backward(y)(lambda dy: self.emit_gradients(lanes.total, dy, flat, samples))
        return y

    def total(self, x: Buffer) -> Buffer:
        """The sum over samples, flat."""
        y = self.result(x.rows, FLAT, x)
        self.emit(lanes.total, x.data, y.data, x.samples)
        self.on_backward(y)(lambda dy: self.emit_gradients(lanes.spread, dy, x))
        return y

    def take(self, x: Buffer, rows: np.ndarray) -> Buffer:
        if len(rows) == x.rows and np.array_equal(rows, in_order(x.rows)):
            return x
        return self.place(len(rows), [(x, rows, in_order(len(rows)))])

    def place(
        self, rows: int, parts: list[tuple[Buffer, np.ndarray, np.ndarray]], add: bool = False, into: Slot | None = None
    ) -> Buffer:
        """A buffer in which each part `(x, sources, targets)` sets, or adds to, some rows."""
        y = self.result(rows, parts[0][0].samples, *(part[0] for part in parts))
        y.data = into or y.data
        moves: list[Any] = [(x, *(np.ascontiguousarray(table, np.int64) for table in tables)) for x, *tables in parts]
        for index, (x, sources, targets) in enumerate(moves):
            self.emit(lanes.move_rows, x.data, y.data, sources, targets, y.groups, add and not index, add)

        @self.on_backward(y)
        def backward(dy: Slot) -> None:
            for x, sources, targets in moves:
                if x.owns_gradient:
                    self.emit(lanes.move_rows, dy, x.gradient, targets, sources, y.groups, False, True)
                else:
                    is_each_once = len(sources) == x.rows and bool(np.bincount(sources, minlength=x.rows).all())
                    self.emit_gradients(lanes.move_rows, dy, x, targets, sources, y.groups, *[not is_each_once] * 2)

        return y

    def along(self, x: Buffer, shape: tuple[int, ...], first: int, last: int | None = None) -> tuple[int, int, int]:
        """The rows of `x` as (outer, size, inner) around dimensions `first` to `last` of `shape`."""
        shape = shape or (1,)
        first = first % len(shape)
        last = first if last is None else last % len(shape)
        size, inner = math.prod(shape[first : last + 1]), math.prod(shape[last + 1 :])
        if x.rows % (size * inner):
            raise self.mixes_samples()
        return x.rows // (size * inner), size, inner

    def mixes_samples(self) -> Unsupported:
        return Unsupported(f"{self.node.name} mixes or reorders the samples of a batch")
