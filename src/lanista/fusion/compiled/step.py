"""A compiled step: from the rows of a table to updated weights, or to predictions."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes, ops, optimizers
from lanista.fusion.compiled.lowering import Buffer, Lowering, as_floats
from lanista.fusion.compiled.program import STEP, Port, Program, Slot
from lanista.graph.capture import Graph, Value, leaves
from lanista.training.batches import Table, TableChunk
from lanista.training.learner import Learner

_ROWS, _LOSS = Port("rows"), Port("loss")
_NEVER = np.zeros(1, np.int64)
# Loose enough for a unit that rounding puts on the other side of a ReLU, and far below any real mistake.
_TOLERANCE = 0.02


class Run:
    """Some steps of a compiled program, ready to be run by any thread."""

    def __init__(self, step: "CompiledStep", chunk: TableChunk, first: int, keys: np.ndarray, settings: Any) -> None:
        self.steps, self._step = len(keys), step
        self.loss_sum = np.zeros(1)
        self.outputs = [
            torch.empty(self.steps * value.shape[0], *value.shape[1:], dtype=torch.float32) for value in step.outputs
        ]
        self._arrays: dict[Port, Any] = {
            _ROWS: chunk.rows.numpy()[first : first + self.steps],
            _LOSS: self.loss_sum,
            ops.dropout.KEYS: keys,
            optimizers.SETTINGS: np.array(settings, np.float64),
            **{Port(("column", index)): _column(chunk.table, index) for index in step.columns},
            **{Port(("output", index)): output for index, output in enumerate(self.outputs)},
        }

    def __call__(self, stop: np.ndarray = _NEVER, length: int | None = None) -> None:
        start = time.thread_time()
        self._step.program.run(self.steps, self._arrays, stop, length)
        self._step.seconds = (time.thread_time() - start) / self.steps


class CompiledStep:
    """The program for one mode and one shape of batch.

    The graph's first output is the loss, if `has_loss`. With a `learner`, the step trains it.
    """

    def __init__(self, graph: Graph, samples: int, has_loss: bool, learner: Learner | None) -> None:
        lowering = Lowering(samples)
        self.columns = _lower_inputs(lowering, graph)
        for node in graph.nodes:
            lowering.lower(node)
        self.outputs = graph.outputs[has_loss:]
        for index, value in enumerate(self.outputs):
            _lower_output(lowering, value, Port(("output", index)))
        self.gradients: dict[Tensor, Slot] = {}
        if has_loss:
            loss = lowering.flat(graph.outputs[0])
            lowering.emit(lanes.tally, loss.data, _LOSS)
        if learner is not None:
            lowering.backward(loss)
            self._lower_clipping(lowering, learner)
        self._before_update = len(lowering.instructions)
        if learner is not None:
            optimizers.lower_update(lowering, learner.optimizer, self.gradients)
        if {id(tensor) for tensor in lowering.updated} & {id(tensor) for tensor, _ in lowering.copied}:
            raise Unsupported("it computes with a counter that it also changes")
        self.copied, self.updated = lowering.copied, lowering.updated
        self.program = Program(lowering.instructions, kept=list(self.gradients.values()))
        self.seconds = math.inf
        """The processor time of one step, when last run."""

    def _lower_clipping(self, lowering: Lowering, learner: Learner) -> None:
        gradients = {weight: buffer.gradient for weight, buffer in lowering.weights.items() if buffer.gradient}
        if not gradients.keys() <= set(learner.model.parameters()):
            raise Unsupported("it trains a tensor that is not one of the model's parameters")
        self.gradients = optimizers.lower_clipping(lowering, gradients, learner.clip_norm, learner.clip_value)

    @property
    def is_current(self) -> bool:
        return all(tensor._version == version for tensor, version in self.copied)

    def check(self, run: Run, expected: list[Tensor], before: dict[Tensor, Tensor], seconds: float) -> None:
        """Raise Unsupported unless `run`, short of its update, does what PyTorch just did within `seconds`.

        `expected` are the graph's outputs, and `before` the buffers as they were. On success the buffers are
        put back to that, so that the step can be taken for real.
        """
        after = {buffer: buffer.clone() for buffer in before}
        _restore(before)
        try:
            if not set(self.updated) <= before.keys():
                raise Unsupported("it changes a tensor that is not one of the model's buffers")
            run(length=self._before_update)
            found = [run.loss_sum][: len(expected) - len(run.outputs)] + [output.numpy() for output in run.outputs]
            for ours, theirs in zip(found, expected, strict=True):
                _compare("outputs", [(ours, theirs)])
            _compare("buffers", [(buffer.numpy(), after[buffer]) for buffer in before])
            _compare(
                "gradients",
                [(self.program.read(slot), weight.grad) for weight, slot in self.gradients.items()],
            )
            if self.seconds > seconds:
                run(length=self._before_update)  # the first run also paid for fresh memory
            if self.seconds > seconds:
                raise Unsupported("PyTorch was faster than the kernels")
        except Exception:
            _restore(after)
            raise
        _restore(before)


def _restore(contents: dict[Tensor, Tensor]) -> None:
    for buffer, content in contents.items():
        buffer.data.copy_(content)


def _compare(what: str, pairs: list[tuple[np.ndarray, Tensor | None]]) -> None:
    errors, sizes = [], []
    for ours, theirs in pairs:
        if theirs is None or theirs.layout != torch.strided:
            raise Unsupported(f"its compiled {what} differed from PyTorch's")
        expected = theirs.detach().numpy().ravel().astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            difference = np.where(ours.ravel() == expected, 0, ours.ravel() - expected)
            errors.append(math.sqrt(np.square(difference).sum()))
            sizes.append(math.sqrt(np.square(expected).sum()))
    # A gradient that should be zero, like that of a bias before a norm, is all rounding.
    floor = 1e-4 * max(sizes, default=0.0) + 1e-7
    if not all(error <= _TOLERANCE * size + floor for error, size in zip(errors, sizes, strict=True)):
        raise Unsupported(f"its compiled {what} differed from PyTorch's")


def _column(table: Table, index: int) -> Tensor:
    name = f"float32 column {index}"
    if name not in table.derived:
        table.derived[name] = as_floats(table.columns[index])
    return table.derived[name]


def _lower_inputs(lowering: Lowering, graph: Graph) -> list[int]:
    used = {*leaves([(node.args, node.kwargs) for node in graph.nodes], Value), *graph.outputs}
    columns = [index for index, value in enumerate(graph.inputs) if value in used]
    for index in columns:
        value = graph.inputs[index]
        if value.dtype in (torch.float64, torch.float16, torch.bfloat16) or value.dtype.is_complex or 0 in value.shape:
            raise Unsupported(f"it uses {value.dtype} of shape {value.shape}, and kernels need float32")
        lowering.values[value] = x = lowering.result(math.prod(value.shape[1:]), lowering.samples)
        lowering.emit(lanes.gather, Port(("column", index)), _ROWS, STEP, x.data, x.samples, x.rows)
    return columns


def _lower_output(lowering: Lowering, value: Value, port: Port) -> None:
    if not value.shape:
        raise Unsupported("an output has no batch dimension")
    x: Buffer = lowering.in_lanes(value)
    lowering.emit(lanes.to_lines, x.data, port, STEP, x.samples, 1, x.rows, x.rows)
