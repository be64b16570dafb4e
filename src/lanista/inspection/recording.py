"""Recording a model's forward pass as fusion does, and making sure that the graph stands for it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lanista.errors import Unsupported, UsageError
from lanista.graph.capture import READS, Recorder
from lanista.graph.custom import custom_functions_as_calls
from lanista.graph.examples import Call, disagreement, plain
from lanista.graph.graph import Node, Value, leaves, substitute
from lanista.graph.memory import MemoryPlan
from lanista.graph.reachable import PythonState
from lanista.graph.shapes import is_sized_by_data
from lanista.graph.shortcuts import as_if_compiling
from lanista.inspection.model_graph import ModelGraph, Origin, run
from lanista.runtime.seeding import private_generators, seed_everything
from lanista.runtime.startup import uncompiled


def record(model: nn.Module, example: Call) -> ModelGraph:
    """The model's forward pass may change it, so it must be a copy."""
    with private_generators(), torch.inference_mode(False), uncompiled():
        # A first pass may differ from the rest, by filling a cache or a lazy layer.
        with contextlib.suppress(Unsupported):
            return _checked_recording(model, example)
        with _explaining_refusal(model):
            return _checked_recording(model, example)


def record_training(model: nn.Module, step: Callable[[], Tensor], inputs: list[Tensor], *reached: Any) -> ModelGraph:
    """The path that one pass takes from `inputs` to the loss that `step` gives, with its branches and buffer updates.

    `reached` is what else may hold tensors that the pass reads. The model must be a copy.
    """
    recorder = TrainingRecorder(inputs, PythonState(model, *reached).tensors)
    with recorder.recording(model):
        loss = step()
    with _explaining_refusal(model):
        return recorder.graph_of(model, loss)


@contextlib.contextmanager
def _explaining_refusal(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        raise UsageError(f"No graph can stand for this {type(model).__name__}: {refusal}.") from None


def _checked_recording(model: nn.Module, example: Call) -> ModelGraph:
    before, call = Settings(model), example.copy()
    recorder = ModelRecorder(call.tensors, before.tensors, _check)
    seed_everything(0)
    with recorder.recording(model):
        try:
            outputs = plain(call.on(model))
        except Unsupported:
            raise
        except Exception as error:
            raise UsageError(f"The model fails on inputs of {example}: {error!r}.") from error
    graph = recorder.graph_of(model, outputs)
    after = Settings(model)
    if changed := before.difference(after):
        raise Unsupported(f"its forward pass changes Python state ({changed})")
    stored = (value for node in graph.nodes for value in node.operands if not value.constant)
    if any(value.tensor is not None and id(value.tensor) not in after.tensors for value in stored):
        raise Unsupported("it carries a tensor from one pass to the next")
    seed_everything(0)
    with torch.no_grad():
        if difference := disagreement(run(graph, MemoryPlan(graph), example.tensors), outputs):
            raise Unsupported(f"its calls, made again, gave other outputs ({difference})")
    return graph


class Settings(PythonState):
    """Python state in which tensors may be replaced, as by a module that keeps its latest attention."""

    def _array(self, array: Tensor | np.ndarray) -> Any:
        description = super()._array(array)
        return "a tensor" if isinstance(array, Tensor) else description


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


class ModelRecorder(Recorder):
    """Also notes which module made each call, and what each module gave."""

    def __init__(self, inputs: list[Tensor], existing: dict[int, Tensor], check: Callable[[Node], None]) -> None:
        self._check = check
        self._paths, self._counts = [""], collections.Counter[str]()
        self._origins: dict[Node, Origin] = {}
        self._given: dict[str, list[Any]] = collections.defaultdict(list)
        super().__init__(inputs, existing, _Everything(), is_versatile=True)

    @contextlib.contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = functools.partial(self._enter, path), functools.partial(self._leave, path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            with torch.enable_grad(), as_if_compiling(), self, custom_functions_as_calls():
                yield

    def graph_of(self, model: nn.Module, outputs: Any) -> ModelGraph:
        if not leaves(outputs, Tensor):
            self._refuse("it gives no tensors")
        graph = self.finish(leaves(outputs, Tensor))
        if self.problem:
            raise Unsupported(self.problem)
        values = iter(graph.outputs)
        result = substitute(outputs, Tensor, lambda _: next(values))
        marks = {path: given[-1] for path, given in self._given.items()}
        for path, given in self._given.items():
            marks |= {f"{path}#{number}": one for number, one in enumerate(given, 1) if len(given) > 1}
        names = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
        met = (*(value for node in graph.nodes for value in node.operands), *leaves((result, marks), Value))
        weights = {value: names[value.tensor] for value in met if value.tensor in names}
        return ModelGraph(
            graph.inputs, graph.nodes, graph.outputs, graph.assumed, result, self._origins, marks, weights
        )

    def _enter(self, path: str, module: nn.Module, inputs: Any) -> None:
        self._paths.append(path)

    def _leave(self, path: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        with torch._C.DisableTorchFunction():
            outputs = plain(outputs)
            tensors = leaves(outputs, Tensor)
            if tensors and all(self._values.get(id(one), (None,))[-1] == one._version for one in tensors):
                self._given[path].append(substitute(outputs, Tensor, self._read))
        self._paths.pop()

    def _record(self, node: Node, result: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
        count = len(self.graph.nodes)
        super()._record(node, result, tensors, written)
        for added in self.graph.nodes[count:]:
            name = f"{self._paths[-1]}/{added.name}"
            self._counts[name] += 1
            number = f"#{self._counts[name]}" if self._counts[name] > 1 else ""
            kind = next((tensor.device.type for tensor in tensors if not tensor.is_meta), "cpu")
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            self._origins[added] = Origin(self._paths[-1], name + number, torch.is_grad_enabled(), autocast)
            try:
                self._check(added)
            except Unsupported as refusal:
                self._refuse(str(refusal))

    def _refuse(self, reason: str) -> None:
        super()._refuse(f"in {self._paths[-1]!r}, {reason}" if self._paths[-1] else reason)


class TrainingRecorder(ModelRecorder):
    """Follows one pass wherever its data takes it. Any whole number that Python reads leaves a guard."""

    def __init__(self, inputs: list[Tensor], existing: dict[int, Tensor]) -> None:
        super().__init__(inputs, existing, lambda node: None)

    def _may_guard(self, node: Node) -> bool:
        is_count = node.name in READS and len(node.args) == 1 and not node.args[0].dtype.is_floating_point
        return super()._may_guard(node) or (is_count and not node.args[0].constant)


def _check(node: Node) -> None:
    if node.name == "guard":
        raise Unsupported("its control flow depends on the data. Compute both branches and use torch.where")
    if node.updates:
        raise Unsupported(f"it changes a weight or buffer in evaluation ({node.name})")
    if is_sized_by_data(node):
        raise Unsupported(f"the shape of a tensor depends on the data ({node.name})")
