"""Making a recorded call again, as a function of its operands and the step alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from lanista.fusion.compiled.ops.dropout import KernelDropout
from lanista.graph.graph import Node, Value
from lanista.inspection.model_graph import ModelGraph, call_node, precision_of
from lanista.parallel.linear import fastest_linear
from lanista.parallel.planned.recording import Recording
from lanista.runtime.seeding import MASK, generators_for
from lanista.training.dropout import site_offset, skipping

Read = Callable[[Value], Tensor]


class Axis(NamedTuple):
    """Where a tensor has the rows of the batch. They may share the axis with positions, in either order."""

    dim: int
    is_inner: bool = False

    def part(self, whole: Tensor, first: int, count: int, rows: int) -> Tensor:
        return self._opened(whole, rows).narrow(self.dim + self.is_inner, first, count).flatten(self.dim, self.dim + 1)

    def joined(self, parts: list[Tensor], counts: list[int]) -> Tensor:
        opened = list(map(self._opened, parts, counts))
        return torch.cat(opened, self.dim + self.is_inner).flatten(self.dim, self.dim + 1)

    def _opened(self, tensor: Tensor, rows: int) -> Tensor:
        each = tensor.shape[self.dim] // rows
        return tensor.unflatten(self.dim, (each, rows) if self.is_inner else (rows, each))


@dataclass
class Scene:
    """The surroundings of a pass over `count` of a batch's `rows`, from row `first` on."""

    key: int
    first: int = 0
    count: int = 1
    rows: int = 1
    axes: dict[Any, Axis] = field(default_factory=dict)
    states: dict[Node, list[Tensor]] = field(default_factory=dict)
    """Of the generators, before each call that draws from them."""
    scales: dict[Node, float] = field(default_factory=dict)
    """For this part's share of each total."""


def call(recording: Recording, node: Node, read: Read, scene: Scene, in_place: bool = False) -> list[Tensor]:
    origin = recording.graph.origins[node]
    if origin.takes_gradients < torch.is_grad_enabled() or (node.updates and torch.is_grad_enabled()):
        with torch.no_grad():  # under which a view of a weight still claims to need a gradient
            return [result.detach() for result in call(recording, node, read, scene, in_place)]
    if node.name == "dropout":
        return [_dropout(recording, node, read(node.operands[0]), scene)]
    if node in scene.states:
        for generator, state in zip(generators_for(recording.device), scene.states[node], strict=True):
            generator.set_state(state)
    if origin.autocast is None:
        return call_node(node, read, in_place)
    with precision_of(origin, recording.device):
        return call_node(node, read, in_place)


def holds(guard: Node, read: Read) -> bool:
    return bool(guard.function(read(guard.args[0])) == guard.args[1])


def _dropout(recording: Recording, node: Node, x: Tensor, scene: Scene) -> Tensor:
    p = node.args[1] if len(node.args) > 1 else node.kwargs.get("p", 0.5)
    if p == 1:
        return x * 0
    key, mask = (scene.key + site_offset(recording.sites[node])) & MASK, KernelDropout()._mask
    axis = scene.axes.get(recording.names[node.outputs[0]])
    if axis is None or axis == Axis(0):
        return x * mask(x, skipping(key, 0 if axis is None else scene.first * x.numel() // scene.count), p)
    shape = [size * scene.rows // scene.count if dim == axis.dim else size for dim, size in enumerate(x.shape)]
    return x * axis.part(mask(x.new_empty(()).expand(shape), key, p), scene.first, scene.count, scene.rows)


def use_fastest_kernels(graph: ModelGraph) -> None:
    for node in graph.nodes:
        if node.name == "dropout":
            node.function = _timed_dropout
        elif graph.origins[node].autocast is None and not node.kwargs:
            if node.function is functional.linear:
                node.function = fastest_linear
            elif node.function is torch.addmm and node.args[0].shape == node.outputs[0].shape[1:]:
                node.function = _fastest_addmm


def _timed_dropout(x: Tensor, p: float = 0.5, *_: Any, **__: Any) -> Tensor:
    """For the profiler, which has no step to take a mask from."""
    return x * KernelDropout()._mask(x, 0, min(p, 0.99))


def _fastest_addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return fastest_linear(x, weight.t(), bias)


def weight_pass_of(node: Node) -> tuple[Value, Value, Callable[[Tensor, Tensor], Tensor]] | None:
    """For a call whose weight's gradient can be put off: its input, its weight, and that gradient from x and dy."""
    if node.kwargs:
        return None
    if node.function in (fastest_linear, functional.linear):
        x, weight, gradient = *node.args[:2], lambda x, dy: _product(dy, x)
    elif node.function in (_fastest_addmm, torch.addmm):
        x, weight, gradient = *node.args[1:], _product
    elif node.function is torch.conv2d and len(node.args) == 7 and len(node.args[0].shape) == 4:
        x, weight, _, *settings = node.args
        if isinstance(settings[1], str):
            return None

        def gradient(x: Tensor, dy: Tensor) -> Tensor:
            return conv2d_weight(x, weight.shape, dy, *settings)
    else:
        return None
    is_plain = isinstance(weight.tensor, nn.Parameter) and len(weight.shape) > 1 and weight.dtype.is_floating_point
    return (x, weight, gradient) if is_plain and weight.requires_grad and x.requires_grad and x is not weight else None


def _product(left: Tensor, right: Tensor) -> Tensor:
    return fastest_linear(left.reshape(-1, left.shape[-1]).t(), right.reshape(-1, right.shape[-1]).t())
