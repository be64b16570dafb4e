"""Compiling the model that holds all the options, for the kernels to run any path of it."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.fusion.compiled.islands import Wanted
from lanista.fusion.compiled.ops.dropout import KEYS
from lanista.fusion.compiled.program import Port
from lanista.fusion.compiled.run import column_of
from lanista.fusion.compiled.step import LOSS, ROWS
from lanista.fusion.compiled.switched import ALWAYS, Condition, SwitchedStep, chosen_option, option_input
from lanista.fusion.tracing import Capture, check_recording
from lanista.graph.capture import Recorder
from lanista.graph.graph import Node
from lanista.graph.premises import Premises
from lanista.graph.reachable import PythonState
from lanista.runtime.startup import uncompiled, without_collection
from lanista.supernet.mixtures import Mixture
from lanista.supernet.net import Candidate, Supernet
from lanista.training.batches import Placement, Table, TableChunk
from lanista.training.dropout import CounterDropout


class ModelState(PythonState):
    """A weight is a port, so it may move."""

    def _array(self, array: Any) -> Any:
        described = super()._array(array)
        return (id(array), array.requires_grad) if type(array) is torch.nn.Parameter else described


def options_of(path: Candidate) -> set[Hashable]:
    return {(name, blend.options[0]) for name, blend in path.blends.items()}


def covering_paths(net: Supernet) -> list[Candidate]:
    """A few that take every option of the outermost decisions."""
    count = max((len(switch.decision.values) for switch in net.switches.values()), default=1)
    return [net.path(lambda one, at=at: one.values[at % len(one.values)]) for at in range(count)]  # type: ignore[misc]


@without_collection()
def compile_paths(
    net: Supernet,
    chunk: TableChunk,
    forward: Callable[[Any], list[Tensor]],
    describe: Callable[[], ModelState],
    movable: Collection[Tensor],
) -> tuple[SwitchedStep, Premises]:
    """`forward` takes a batch. With gradients on, it gives the loss alone. Raises Unsupported."""
    assert net.whole is not None
    premises, training = Premises(describe()), torch.is_grad_enabled()
    batch = chunk.batch(0, Placement(net.bank.device, torch.float32))
    recording = _Recording(Recorder(pytree.tree_leaves(batch), premises.state.tensors, Wanted()))
    with recording.every_option(net.whole.model), CounterDropout(), uncompiled(), recording.recorder:
        results = forward(batch)
    capture = Capture(chunk, 0, training, training, {})
    capture.graph = recording.recorder.finish(results)
    check_recording(recording.recorder.problem, premises.state, describe)
    step = SwitchedStep(capture, recording.conditions, movable, [] if training else recording.firsts)
    premises.stamps.update(capture.graph.assumed)
    return step, premises


class _Recording:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.conditions: dict[Node, Condition] = {}
        self.firsts: list[Node] = []
        """Of each outermost decision."""
        self._condition = ALWAYS

    @contextlib.contextmanager
    def every_option(self, model: torch.nn.Module) -> Iterator[None]:
        mixtures = [module for module in model.modules() if isinstance(module, Mixture)]
        for mixture in mixtures:
            vars(mixture)["forward"] = functools.partial(self._forward, mixture)
        try:
            yield
        finally:
            for mixture in mixtures:
                del vars(mixture)["forward"]

    def _forward(self, mixture: Mixture, *args: Any, **kwargs: Any) -> Tensor:
        nodes, outer, outputs = self.recorder.graph.nodes, self._condition, []
        options = [(mixture.switch.decision.name, at) for at in range(len(mixture.switch.decision.values))]
        first = len(nodes)
        for option in options:
            start, self._condition = len(nodes), outer | {option}
            given, named = pytree.tree_map_only(Tensor, option_input, (args, kwargs))
            outputs.append(mixture.alone(option[1], *given, **named))
            if not isinstance(outputs[-1], Tensor):
                raise Unsupported("an option gives more than one tensor")
            with torch._C.DisableTorchFunction():
                if any(one._version for one in pytree.tree_leaves((given, named)) if isinstance(one, Tensor)):
                    raise Unsupported("an option writes to its input")
            for node in nodes[start:]:
                self.conditions.setdefault(node, self._condition)
        self._condition = outer
        self.firsts += nodes[first : first + (not outer)]
        return chosen_option(options, *outputs)


class Station:
    """Memory for one batch at a time, and a step's code bound to it."""

    def __init__(self, step: SwitchedStep, chunk: TableChunk) -> None:
        self.step, self.size, self.layout = step, chunk.batch_size, chunk.table.layout
        self.loss, self.key = np.zeros(1), np.zeros(1, np.uint64)
        shapes = {index: chunk.table.columns[index].shape[1:] for index in step.columns}
        self._columns = {index: torch.zeros(self.size, *shape, dtype=torch.float32) for index, shape in shapes.items()}
        self.outputs = [torch.empty(value.shape, dtype=torch.float32) for value in step.outputs]
        self._arena = step.program.new_arena()
        self._arrays: dict[Port, Any] = {ROWS: np.arange(self.size), LOSS: self.loss, KEYS: self.key}
        self._arrays |= {Port(("column", index)): column for index, column in self._columns.items()}
        self._arrays |= {Port(("output", index)): output for index, output in enumerate(self.outputs)}

    def bind(self, tensors: dict[Port, Tensor]) -> None:
        self._held = [tensor.untyped_storage() for tensor in tensors.values()]
        self.code = self.step.bound(self._arrays | tensors, self._arena)

    def load(self, table: Table, rows: Tensor) -> None:
        """After fewer rows than its size, the others stay as they were."""
        for index, column in self._columns.items():
            torch.index_select(column_of(table, index), 0, rows, out=column[: len(rows)])
