"""Recording a pass of a model that this rank does not hold.

The pass is real, so that any call may be in it. But its weights are stand-ins that share one buffer, and it keeps no
activations. The stand-ins are the same on every rank, and so all record the same graph.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import LanistaError, Unsupported
from lanista.graph.capture import python_generators
from lanista.graph.composites import SPELT_OUT
from lanista.graph.copying import copy_model
from lanista.graph.examples import plain
from lanista.graph.graph import Graph, Node, Value, leaves, needed_for
from lanista.graph.reachable import PythonState
from lanista.graph.shapes import is_sized_by_data
from lanista.graph.undoing import undoing
from lanista.inspection.model_graph import ModelGraph
from lanista.inspection.recording import Settings, TrainingRecorder
from lanista.parallel.places import layout_of
from lanista.runtime.seeding import generators_for, private_generators, seed_everything
from lanista.runtime.startup import uncompiled
from lanista.training.batches import map_tensors, target_of
from lanista.training.dropout import CounterDropout
from lanista.training.learner import Predictor
from lanista.training.losses import check_loss

Name = tuple[str, int]
"""Of a value, in the graph of any batch: its node's name and its place among the outputs."""

_DRAWN_LIKE = ("rand_like", "randn_like", "randint_like")


class Recording:
    """A graph without the nodes that nothing needs, and what is known of its values."""

    def __init__(self, graph: ModelGraph, recorder: "_LeanRecorder", device: torch.device) -> None:
        self.graph, self.device, self.draws, self.on_host = graph, device, recorder.draws, recorder.on_host
        self.sites: dict[Node, int] = {}
        """For each call that is random, how many dropouts came before it."""
        self.names: dict[Value, Name] = {value: ("", place) for place, value in enumerate(graph.inputs)}
        self.roots: dict[Value, Value] = {}
        """For a view or an in-place result, the value that owns its memory."""
        site = 0
        for node in graph.nodes:
            self._note(node)
            if node in self.draws or node.name == "dropout":
                self.sites[node], site = site, site + (node.name == "dropout")
        self.changing = {
            tensor
            for node in graph.nodes
            if node.updates or node.is_normalising_by_batch
            for value in (node.operands[:1] if node.updates else node.operands[1:])
            if (tensor := self.stored(value)) is not None and (node.updates or not isinstance(tensor, nn.Parameter))
        }
        self.steering = {node for node in graph.nodes if node.name == "guard" or is_sized_by_data(node)}
        """Python has read their answers, or may have read the sizes of their results."""
        self.nodes = needed_for(graph.outputs, graph.nodes, lambda node: self.writes(node) or node in self.steering)
        self.weighted: set[Value] = set()
        """What cannot be computed from the batch alone."""
        for node in graph.nodes:
            self.weighted.update(value for value in node.operands if self._is_weight(value))
            if self.needs_weights(node):
                self.weighted.update(node.outputs)
        self.weighted.update(filter(self._is_weight, graph.outputs))
        self.guards = [node for node in self.nodes if node.name == "guard"]
        self.signature = tuple(
            (self.name_of(node), *(len(value.shape) for value in node.outputs))
            for node in self.nodes
            if node.name != "contiguous"
        )
        self.volatility = "it draws from Python's or NumPy's generator" if recorder.draws_in_python else None
        """Why it stands for one step only, if so."""
        if any(node.name != "guard" or type(node.args[1]) is not bool for node in self.steering):
            self.volatility = "the sizes of its tensors depend on the data"

    @property
    def numbers(self) -> str:
        """Those that Python gave its calls. A norm's momentum may follow a count that only one rank keeps up."""
        return repr([leaves((node.args, node.kwargs), float) for node in self.nodes if node.name != "batch_norm"])

    @property
    def varying_calls(self) -> int:
        """How many depend on the batch, the weights or chance."""
        varying, count = {*self.graph.inputs, *self.weighted}, 0
        for node in self.graph.nodes:
            if node in self.draws or not varying.isdisjoint(node.operands):
                varying.update(node.outputs)
                count += 1
        return count

    def name_of(self, node: Node) -> str:
        """As profiles and plans have it."""
        return self.graph.origins[node].name.removeprefix("/")

    def needs_weights(self, node: Node) -> bool:
        return node.name not in _DRAWN_LIKE and not self.weighted.isdisjoint(node.operands)

    def stored(self, value: Value) -> Tensor | None:
        """The weight or buffer whose memory it is."""
        root = self.roots.get(value, value)
        return None if root.constant else root.tensor

    def writes(self, node: Node) -> bool:
        return node.updates or (node.is_normalising_by_batch and self.touches_changing(node))

    def touches_changing(self, node: Node) -> bool:
        return any(self.stored(value) in self.changing for value in node.operands)

    @functools.cached_property
    def values(self) -> dict[Name, Value]:
        return {name: value for value, name in reversed(self.names.items())}

    def _is_weight(self, value: Value) -> bool:
        return isinstance(value.tensor, nn.Parameter) or value.tensor in self.changing

    def _note(self, node: Node) -> None:
        for place, value in enumerate(node.outputs):
            # Whether `contiguous` has anything to do depends on the sizes, so its result goes by its operand's name.
            is_same = node.name == "contiguous" and node.operands[0] in self.names
            self.names[value] = self.names[node.operands[0]] if is_same else (self.name_of(node), place)
            source = 0 if node.overwrites and not place else node.views.get(place)
            if source is not None:
                self.roots[value] = self.roots.get(node.operands[source], node.operands[source])


class Studio:
    """Records the passes of a predictor's model, and leaves that as it was."""

    def __init__(self, predictor: Predictor, device: torch.device) -> None:
        self._predictor, self.device = predictor, device
        weights = list(predictor.model.parameters())
        if any(nn.parameter.is_lazy(one) or one.is_meta for one in (*weights, *predictor.model.buffers())):
            raise Unsupported("it has lazy or meta weights. Give it real ones first, by one forward pass if it is lazy")
        # Gains and biases keep their first values, since Python code sometimes looks at those.
        self._small: dict[Tensor, Tensor] = {
            weight: weight.detach().to(device, copy=True) for weight in weights if weight.ndim < 2
        }

    def record(self, batch: Any, key: int, answers: Sequence[Any] = ()) -> Recording:
        """The pass that the generators' `key` gives, or that takes the branches in `answers`.

        A model whose pass changes Python state needs `advance` too.
        """
        model = self._predictor.model
        with self.standing_in(), undoing(model, self._predictor.loss_function, self._predictor.task.step):
            spare = copy_model(model, {id(tensor): tensor for tensor in (*model.parameters(), *kept_by(model))})
            start = self._state(spare)
            recording = self._pass(spare, batch, key, answers)
            # A first pass may fill a cache, so it is the second that tells.
            if start.difference(self._state(spare)):
                before = self._state(spare, Settings)
                again, after = self._pass(spare, batch, key, answers), self._state(spare, Settings)
                stored = (value for node in again.nodes for value in node.operands if not value.constant)
                if any(value.tensor is not None and id(value.tensor) not in after.tensors for value in stored):
                    raise Unsupported("it carries a tensor from one pass to the next")
                if len(after.tensors) > len(before.tensors):
                    raise Unsupported(f"each pass stores a new tensor ({before.difference(after)})")
                if before.difference(after):
                    raise Stateful("each pass changes Python state")
                if after.tensors.keys() <= start.tensors.keys():
                    if (recording.signature, recording.numbers) != (again.signature, again.numbers):
                        raise Stateful("its first pass differs from the rest")
                elif recording.varying_calls > again.varying_calls:
                    raise Unsupported("its first pass makes a tensor for the rest to use. Run that pass beforehand")
        return recording

    def advance(self, batch: Any, key: int) -> Recording:
        """Record on the model itself, whose Python state moves on as it would in the plain loop."""
        with self.standing_in():
            return self._pass(self._predictor.model, batch, key, ())

    def state(self) -> PythonState:
        """What the recordings take for granted."""
        return self._state(self._predictor.model, _Flags)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """The model's tensors stay the same objects, with other memory."""
        model = self._predictor.model
        large = [weight for weight in model.parameters() if weight not in self._small]
        noise, generator = dict[torch.dtype, Tensor](), torch.Generator().manual_seed(0)
        for weight in sorted(large, key=Tensor.numel, reverse=True):
            if weight.dtype not in noise:
                pattern = torch.randn(2**16 + 1, generator=generator).mul_(0.02).to(self.device, weight.dtype)
                noise[weight.dtype] = pattern.repeat(weight.numel() // len(pattern) + 1)
        others: dict[Tensor, Tensor] = {weight: noise[weight.dtype].as_strided(*layout_of(weight)) for weight in large}
        others |= self._small
        others |= {tensor: tensor.detach().to(self.device, copy=True) for tensor in kept_by(model)}
        own = {tensor: tensor.data for tensor in others}
        try:
            for tensor, other in others.items():
                tensor.data = other
            with private_generators(), uncompiled():
                yield
        finally:
            for tensor, data in own.items():
                tensor.data = data

    def _state(self, model: nn.Module, kind: type[PythonState] = PythonState) -> PythonState:
        return kind(model, self._predictor.loss_function, self._predictor.task.step)

    def _pass(self, model: nn.Module, batch: Any, key: int, answers: Sequence[Any]) -> Recording:
        predictor = copy.copy(self._predictor)
        predictor.model, is_training = model, torch.is_grad_enabled()
        batch = map_tensors(lambda tensor: tensor.to(self.device, copy=True), batch)
        seed_everything(key)
        recorder = _LeanRecorder(inputs_of(batch), self._state(model).tensors, self.device, answers)
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_backward),
            predictor.guard.watch(target_of(batch)) if is_training else contextlib.nullcontext(),
            CounterDropout(),
            recorder.recording(model),
            torch.set_grad_enabled(is_training),
        ):
            result = predictor.forward(batch, with_loss=is_training)
        predictor.guard.watch(None)
        if is_training:
            check_loss(result := result[0])
        elif predictor.task.step is not None and not predictor.task.metrics:
            result = result[0], None, None
        recording = Recording(recorder.graph_of(model, plain(result)), recorder, self.device)
        own = set(kept_by(self._predictor.model))
        if not own.issuperset(recording.changing):
            raise Unsupported("its pass changes a parameter, or a tensor outside the model")
        if any(isinstance(tensor, nn.Parameter) for tensor, _ in recording.graph.assumed):
            raise Unsupported("Python code depends on a weight's value")
        return recording


class Stateful(LanistaError):
    """Each pass of the model changes Python state, so each needs a recording of its own."""


class _Flags(PythonState):
    """Tensors count by identity and by whether they train. Their memory moves about."""

    def _array(self, array: Any) -> Any:
        description = super()._array(array)
        return (id(array), array.requires_grad) if isinstance(array, Tensor) else description


class _LeanRecorder(TrainingRecorder):
    def __init__(self, inputs: list[Tensor], existing: dict[int, Tensor], device: torch.device, answers: Sequence[Any]):
        self._device, self._answers = device, list(answers)
        self.draws: set[Node] = set()
        """The calls that use up random numbers, other than as dropout."""
        self.draws_in_python = False
        self.on_host: set[Value] = set()
        self._drawn = self._drawn_so_far()
        super().__init__(inputs, existing)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if isinstance(out := (kwargs or {}).get("out"), Tensor) and out.numel():  # as spectral norm has
            with self:
                return out.copy_(func(*args, **kwargs | {"out": None}))
        count = len(self.graph.nodes)
        result = super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.__bool__ and self._answers and len(self.graph.nodes) > count:
            guard, result = self.graph.nodes[-1], self._answers.pop(0)
            guard.args = guard.args[0], result
        return result

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """Each step seeds Python's generators too, so a recording for that step alone has the right numbers."""
        before, self._generators = self._generators, python_generators()
        self.draws_in_python = before != self._generators
        return super().finish(outputs)

    def _define(self, tensor: Tensor, constant: bool = False) -> Value:
        value, key, values = super()._define(tensor, constant), id(tensor), self._values
        if key in values:
            values[key] = value, weakref.ref(tensor, lambda _: values.pop(key, None)), tensor._version  # type: ignore[assignment]
        if tensor.device != self._device:
            self.on_host.add(value)
        return value

    def _record(self, node: Node, result: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
        before, self._drawn = self._drawn, self._drawn_so_far()
        # A GPU's fused kernels keep their own dropout masks, as they do in the plain loop.
        if before != self._drawn and node.name != "dropout" and node.function not in SPELT_OUT:
            node.is_seeded, node.strides = True, [tensor.stride() for tensor in tensors]
            self.draws.add(node)
        if any(isinstance(tensor, nn.Parameter) for tensor in written):
            self._refuse(f"its pass changes a parameter ({node.name})")
        super()._record(node, result, tensors, written)

    def _drawn_so_far(self) -> list[bytes]:
        with torch._C.DisableTorchFunction():
            return [generator.get_state().numpy().tobytes() for generator in generators_for(self._device)]


def _refuse_backward(_: None) -> Tensor:
    raise Unsupported("it takes gradients inside its forward pass")


def kept_by(model: nn.Module) -> list[Tensor]:
    """Its buffers, and tensors that are plain attributes."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    return [*model.buffers(), *(value for value in attributes if type(value) is Tensor and value.grad_fn is None)]


def inputs_of(batch: Any) -> list[Tensor]:
    """In the order of a graph's inputs."""
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found
