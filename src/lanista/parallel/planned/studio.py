"""Recording a pass of a model that this rank does not hold.

The pass is real, so that any call may be in it. But its weights are stand-ins that share one buffer, and it keeps no
activations. The stand-ins are the same on every rank, and so all record the same graph.
"""

import contextlib
import copy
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
from lanista.graph.graph import Graph, Node, Value
from lanista.graph.reachable import PythonState
from lanista.graph.undoing import undoing
from lanista.inspection.recording import Settings, TrainingRecorder
from lanista.parallel.places import layout_of
from lanista.parallel.planned.recording import Recording
from lanista.runtime.seeding import generators_for, private_generators, seed_everything
from lanista.runtime.startup import uncompiled
from lanista.training.batches import map_tensors, target_of
from lanista.training.dropout import CounterDropout
from lanista.training.learner import Predictor
from lanista.training.losses import check_loss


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
                _check_repeats(recording, again, start, before, after)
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
        graph = recorder.graph_of(model, plain(result))
        recording = Recording(graph, self.device, recorder.draws, recorder.on_host, recorder.draws_in_python)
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


def _check_repeats(
    first: Recording, second: Recording, start: PythonState, between: PythonState, end: PythonState
) -> None:
    """Raises unless the first of two passes can stand for all. The states are those around the passes."""
    stored = (value for node in second.nodes for value in node.operands if not value.constant)
    if any(value.tensor is not None and id(value.tensor) not in end.tensors for value in stored):
        raise Unsupported("it carries a tensor from one pass to the next")
    if len(end.tensors) > len(between.tensors):
        raise Unsupported(f"each pass stores a new tensor ({between.difference(end)})")
    if between.difference(end):
        raise Stateful("each pass changes Python state")
    if end.tensors.keys() <= start.tensors.keys():
        if (first.signature, first.numbers) != (second.signature, second.numbers):
            raise Stateful("its first pass differs from the rest")
    elif first.varying_calls > second.varying_calls:
        raise Unsupported("its first pass makes a tensor for the rest to use. Run that pass beforehand")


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
