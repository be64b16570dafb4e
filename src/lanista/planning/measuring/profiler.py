"""Profiling a training step. It works on a copy, so the model, its buffers and the random state stay as they were."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lanista.errors import LanistaError, UsageError
from lanista.graph.copying import copy_model
from lanista.graph.graph import Node as Call
from lanista.graph.undoing import undoing
from lanista.graph.watching import stored_bytes
from lanista.inspection.model_graph import ModelGraph
from lanista.inspection.recording import record_training
from lanista.planning.measuring.calibration import calibrate, windows
from lanista.planning.measuring.clock import fastest
from lanista.planning.measuring.nodes import Cost, Rates, node_costs
from lanista.planning.profile import Node, Profile, Tie
from lanista.runtime.devices import device_of, free_bytes, resolve_device
from lanista.runtime.seeding import private_generators
from lanista.runtime.startup import uncompiled, without_loading_dynamo
from lanista.space.choose import Choose
from lanista.training.batches import map_tensors
from lanista.training.learner import Predictor
from lanista.training.task import Parameters, Task

META = torch.device("meta")
BATCH_NORM_NOTE = "It has batch norm, whose statistics change if a batch is split."


class Engines(NamedTuple):
    """The faster kernels with which a step will be run."""

    use_in: Callable[[ModelGraph], None]
    updater: Callable[[Any], Any]
    """Given an optimizer, an object whose `step` says whether it took that optimizer's step."""


@dataclasses.dataclass(frozen=True)
class Step:
    """A training step of a model."""

    model: nn.Module
    task: Task
    choose: Choose
    batch: Any
    size: int
    engines: Engines | None = None

    def leaving_no_trace(self) -> contextlib.AbstractContextManager[None]:
        """For passes that are no part of training: what they do to Python state, such as a counter, is undone."""
        return undoing(self.model, self.task.loss, self.task.step)


def profile_step(step: Step, meta: bool | None, flops: float | None) -> Profile:
    """By default it is estimated on the meta device only if the model is there, or would not fit in memory."""
    home = device_of(step.model)
    if home == META and meta is False:
        raise UsageError("The model is on the meta device, so it has no weights to run with. Leave out meta=False.")
    with private_generators(), torch.inference_mode(False), torch.enable_grad(), uncompiled():
        if meta is None:
            meta = home == META or flops is not None or _is_too_large(step, home)
        rates = _rates(resolve_device(None) if home == META else home, flops) if meta else None
        try:
            return _Run(step, META if meta else home).profile(rates)
        except LanistaError:
            raise
        except Exception as error:
            where = " on the meta device, where tensors have no values" if meta else ""
            raise UsageError(f"A training step of the model fails{where}: {error!r}") from error


def profile_graph(step: Step, graph: ModelGraph, inputs: list[Tensor], rates: Rates | None = None) -> Profile:
    """Of a recording of the step's model. Beside the weights, it holds only a few nodes' tensors at a time."""
    device = device_of(step.model)
    if step.engines and not rates:
        step.engines.use_in(graph)
    costs = node_costs(graph, [tensor.clone() for tensor in inputs], device, rates)
    if rates:
        note = f"Times are estimates, at {rates.flops * 1e3:.3g} FLOPs and {rates.bytes * 1e3:.3g} bytes a second."
    else:
        calibrate(graph, inputs, costs, device)
        note = (
            f"Times were measured on {device}{f', with {torch.get_num_threads()} thread(s)' * (device.type == 'cpu')}."
        )
    has_norm = any(call.name == "batch_norm" and call.is_normalising_by_batch for call in graph.nodes)
    return Profile(*_parts(graph, costs, *_optimizer(step, rates)), step.size, [note] + [BATCH_NORM_NOTE] * has_norm)


def name_in_profile(graph: ModelGraph, call: Call) -> str:
    """Plans have it too, and the executor finds a call's stage by it."""
    return graph.origins[call].name.removeprefix("/")


def _is_too_large(step: Step, device: torch.device) -> bool:
    """A recording holds every result, beside a copy of the weights, their gradients and the optimizer's state."""
    needed = 5 * stored_bytes(list(step.model.parameters()))
    with contextlib.suppress(Exception):  # many models cannot run without values, and are then tried for real
        calls = _Run(step, META).recorded()[0].nodes
        needed += 2 * sum(value.nbytes for call in calls if not call.views for value in call.outputs)
    return needed > free_bytes(device)


def _rates(device: torch.device, flops: float | None) -> Rates:
    side = 512 if device.type == "cpu" else 4096
    square, line = torch.ones(side, side, device=device), torch.ones(2**24, device=device)
    measured = Rates(
        2 * side**3 / fastest(lambda: square @ square, device), 2 * line.nbytes / fastest(line.neg_, device)
    )
    # A device that is named by its FLOPs alone is taken to be as balanced as today's GPUs are.
    return measured if flops is None else Rates(flops / 1e3, flops / 1e3 / 50)


class _Run:
    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        stored = (*step.model.parameters(), *step.model.buffers()) if device == META else ()
        self._model = copy_model(step.model, {id(tensor): _on_meta(tensor) for tensor in stored}).train()
        self._predictor = Predictor(self._model, step.task, step.choose, 0, None)

    def recorded(self) -> tuple[ModelGraph, list[Tensor]]:
        """The graph, and a fresh copy of its inputs."""
        with self._surroundings():
            self._predictor.forward(self._batch()[0])  # fills lazy layers and caches
            batch, inputs = self._batch()
            reached = self._predictor.loss_function, self._step.task.step
            return record_training(self._model, lambda: self._loss(batch), inputs, *reached), self._batch()[1]

    def profile(self, rates: Rates | None) -> Profile:
        graph, inputs = self.recorded()
        with self._surroundings():
            return profile_graph(dataclasses.replace(self._step, model=self._model), graph, inputs, rates)

    def _surroundings(self) -> contextlib.AbstractContextManager[Any]:
        return META if self._device == META else contextlib.nullcontext()

    def _batch(self) -> tuple[Any, list[Tensor]]:
        tensors: list[Tensor] = []

        def placed(tensor: Tensor) -> Tensor:
            tensors.append(self._predictor.placement.convert(tensor.detach(), copy=True))
            return tensors[-1]

        return map_tensors(placed, self._step.batch), tensors

    def _loss(self, batch: Any) -> Tensor:
        loss = self._predictor.forward(batch)[0]
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UsageError("The loss must be a tensor with one element that depends on a trainable parameter.")
        return loss


def _optimizer(step: Step, rates: Rates | None) -> tuple[Callable[[Tensor], int], float]:
    """The bytes of its state for a weight, and the time of its step for each byte of weights. It steps on copies."""
    parameters, states, time = Parameters(step.model), dict[Tensor, int](), 0.0
    with without_loading_dynamo():
        optimizer = step.task.optimizer(parameters, step.choose)
    own = {weight: (weight.data, weight.grad) for weight in parameters}
    try:
        for weight in parameters:
            weight.grad = None
        for some in windows(list(parameters), lambda weight: 4 * weight.nbytes):
            for weight in some:
                weight.data = weight.data.clone()
                weight.grad = torch.full_like(weight, 1e-3)
            updater = step.engines.updater(optimizer) if step.engines and not rates else None
            take = updater.step if updater and updater.step() else optimizer.step
            time += fastest(take, some[0].device, 1 if rates else 3)
            for weight in some:
                states[weight] = stored_bytes(optimizer.state.pop(weight, {}))
                weight.grad, weight.data = None, own[weight][0]
    finally:
        for weight, (data, gradient) in own.items():
            weight.data, weight.grad = data, gradient
    trained = sum(weight.nbytes for weight in parameters)
    time = 4 * (trained + sum(states.values())) / rates.bytes if rates else time
    return lambda weight: states.get(weight, 0), time / trained


def _on_meta(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        kind: Any = type(tensor)
        return kind(tensor.requires_grad, META, tensor.dtype)
    blank = torch.empty_like(tensor, device=META)
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _parts(
    graph: ModelGraph, costs: dict[Call, Cost], state_of: Callable[[Tensor], int], pace: float
) -> tuple[list[Node], list[Tie]]:
    name_of = {call: name_in_profile(graph, call) for call in graph.nodes}
    users: dict[Tensor, dict[str, None]] = collections.defaultdict(dict)
    for call in graph.nodes:
        for value in call.operands:
            if value.tensor is not None:
                users[value.tensor][name_of[call]] = None
    stored: dict[tuple[str, ...], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    updates = collections.defaultdict[str, float](float)
    for tensor, names in users.items():
        stored[tuple(names)].update(
            weights=tensor.nbytes, frozen=tensor.nbytes * (not tensor.requires_grad), state=state_of(tensor)
        )
        updates[next(iter(names))] += pace * tensor.nbytes * tensor.requires_grad
    nodes, makers, effects = [], dict[Any, str](), list[str]()
    for call in graph.nodes:
        name = name_of[call]
        # A call that only updates a buffer has no output to be read, so the next call is made to wait for it.
        inputs = [makers[value] for value in call.operands if value in makers] + effects
        effects = [] if call.outputs else [name]
        makers |= dict.fromkeys(call.outputs, name)
        output, fields = sum(value.nbytes for value in call.outputs), vars(costs[call]) | stored.get((name,), {})
        nodes.append(
            Node(name, output=output, inputs=tuple(inputs), update=updates[name], operation=call.name, **fields)
        )
    return nodes, [Tie(names, **fields) for names, fields in stored.items() if len(names) > 1]
