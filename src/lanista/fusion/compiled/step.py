"""A compiled step: from the rows of a table to updated weights, or to predictions."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled import lanes, ops, optimizers  # noqa: F401  (importing ops registers its rules)
from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.composing import lower_call
from lanista.fusion.compiled.guards import lower_backup
from lanista.fusion.compiled.islands import island
from lanista.fusion.compiled.lowering import Lowering
from lanista.fusion.compiled.program import STEP, Port, Program, Slot
from lanista.fusion.tracing import Capture
from lanista.graph.graph import Node, Value, needed_for
from lanista.training.learner import Learner

ROWS, LOSS = Port("rows"), Port("loss")


class CompiledStep:
    """The program for one mode and one shape of batch."""

    def __init__(self, capture: Capture, learner: Learner) -> None:
        with contextlib.closing(Lowering(capture.chunk.batch_size)) as lowering:
            self._lower(capture, learner, lowering)

    def _lower(self, capture: Capture, learner: Learner, lowering: Lowering) -> None:
        graph = capture.graph
        self.undo = Program(lower_backup(lowering, graph), [])
        """Puts back the buffers after a guard has failed."""
        self.columns, self.islands, self.has_guards, self.outputs, gradients = lower_passes(capture, lowering)
        self.gradients = gradients and optimizers.lower_clipping(
            lowering, gradients, learner.clip_norm, learner.clip_value
        )
        self.before_update = len(lowering.instructions)
        if capture.training:
            optimizers.lower_update(lowering, learner.optimizer, self.gradients)
        graph.assumed += lowering.copied
        if any(tensor in graph.changing for tensor, _ in lowering.copied):
            raise Unsupported("it computes with a counter that it also changes")
        self.program = Program(lowering.instructions, kept=list(self.gradients.values()))
        self.needs_main_thread = lowering.seeded_site is not None
        """Whether it runs the user's code, or draws from the global generators."""
        self.seconds = math.inf
        """The processor time of one step, when last run."""


class Passes(NamedTuple):
    columns: list[int]
    """Of the batch, those that are read."""
    islands: list[str]
    """Why each call that PyTorch runs has no kernel."""
    has_guards: bool
    outputs: list[Value]
    gradients: dict[Tensor, Slot]


def lower_passes(capture: Capture, lowering: Lowering) -> Passes:
    """The forward pass, and in training the backward one."""
    graph = capture.graph
    nodes = needed_for(graph.outputs, graph.nodes, lambda node: node.has_effect)
    readers: dict[Value, list[Node | None]] = {value: [None] for value in graph.outputs}
    for node in nodes:
        for value in node.operands:
            readers.setdefault(value, []).append(node)
    lowering.only_reader = {value: node for value, (node, *others) in readers.items() if node and not others}
    columns = [index for index, value in enumerate(graph.inputs) if value in readers]
    for index in columns:
        _lower_input(lowering, graph.inputs[index], Port(("column", index)))
    islands = [reason for node in nodes if (reason := _lower_node(lowering, node))]
    outputs = graph.outputs[capture.has_loss :]
    for index, value in enumerate(outputs):
        _lower_output(lowering, value, Port(("output", index)))
    if capture.has_loss:
        loss = lowering.flat(graph.outputs[0])
        lowering.emit(lanes.tally, loss.data, LOSS)
    if capture.training:
        lowering.backward(loss)
    gradients = {weight: buffer.gradient for weight, buffer in lowering.weights.items() if buffer.gradient}
    return Passes(columns, islands, any(node.name == "guard" for node in nodes), outputs, gradients)


def _lower_input(lowering: Lowering, value: Value, port: Port) -> None:
    if value.dtype in (torch.float64, torch.float16, torch.bfloat16) or value.dtype.is_complex or 0 in value.shape:
        raise Unsupported(f"it uses {value.dtype} of shape {value.shape}, and kernels need float32")
    lowering.values[value] = x = lowering.result(math.prod(value.shape[1:]), lowering.samples)
    lowering.emit(lanes.gather, port, ROWS, STEP, x.data, x.samples, x.rows)


def _lower_node(lowering: Lowering, node: Node) -> str | None:
    """Lower a call to kernels, or else to an island, and then say why."""
    lowering.begin(node)
    if node.updates and node.name != "add":
        raise Unsupported(f"it changes a weight or buffer in place ({node.name})")
    if node.outputs and node.outputs[0] in lowering.absorbed:
        lowering.values[node.outputs[0]] = lowering.values[node.operands[0]]
        return None
    try:
        lower_call(lowering, node)
    except Unsupported as refusal:
        if node.updates or node.name in ("dropout", "guard"):
            raise
        lowering.apply(island, node)
        return str(refusal)
    return None


def _lower_output(lowering: Lowering, value: Value, port: Port) -> None:
    if not value.shape:
        raise Unsupported("an output has no batch dimension")
    x: Buffer = lowering.in_lanes(value)
    lowering.emit(lanes.to_lines, x.data, port, STEP, x.samples, x.rows, x.rows, 0, 1)
