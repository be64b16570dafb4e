"""Alone, a node has warmer caches and an engine to start. So the nodes' times are scaled to those of whole passes."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lanista.graph.graph import Node, Value, substitute
from lanista.inspection.model_graph import ModelGraph, call_node, precision_of
from lanista.planning.measuring.clock import now
from lanista.planning.measuring.nodes import Cost

Item = TypeVar("Item")
_WINDOW_BYTES, _REPEATS = 2**26, 3


def windows(items: list[Item], bytes_of: Callable[[Item], float]) -> Iterator[list[Item]]:
    """Runs of items, each large enough to overflow the caches and small enough for any device."""
    start, total = 0, 0.0
    for end, item in enumerate(items, 1):
        total += bytes_of(item)
        if total >= _WINDOW_BYTES or end == len(items):
            yield items[start:end]
            start, total = end, 0.0


def calibrate(graph: ModelGraph, inputs: list[Tensor], costs: dict[Node, Cost], device: torch.device) -> None:
    nodes = [node for node in graph.nodes if node.name != "guard"]
    last_use = {value: node for node in nodes for value in (*node.outputs, *node.operands)}
    for value in graph.outputs:
        del last_use[value]
    alive = dict(zip(graph.inputs, inputs, strict=True))
    for window in windows(nodes, lambda node: costs[node].saved + 2 * sum(one.nbytes for one in _weights(node))):
        # As in a later micro-batch, gradients are added to earlier ones.
        weights = {value: nn.Parameter(value.tensor.detach().clone()) for node in window for value in _weights(node)}  # type: ignore[union-attr]
        runs = [_run(graph, window, alive | weights, last_use, device) for _ in range(1 + _REPEATS)]
        alive = runs[-1][2]
        for place, names in enumerate([["forward"], ["backward", "weight_backward"]]):
            if alone := sum(getattr(costs[node], names[0]) for node in window):
                scale = statistics.median(run[place] for run in runs[1:]) / alone
                for cost, name in ((costs[node], name) for node in window for name in names):
                    setattr(cost, name, getattr(cost, name) * scale)
    _even_out(nodes, costs)


def _even_out(nodes: list[Node], costs: dict[Node, Cost]) -> None:
    """Like calls get their mean time, or noise would unbalance a model of like layers."""
    alike = collections.defaultdict(list)
    for node in nodes:
        settings = substitute((node.args, node.kwargs), Value, lambda one: (one.shape, one.dtype, one.requires_grad))
        alike[node.name, repr(settings)].append(costs[node])
    for group, name in itertools.product(alike.values(), ("forward", "backward", "weight_backward")):
        mean = statistics.fmean(getattr(cost, name) for cost in group)
        for cost in group:
            setattr(cost, name, mean)


def _weights(node: Node) -> list[Value]:
    return [value for value in node.operands if value.tensor is not None and value.requires_grad]


def _run(
    graph: ModelGraph, window: list[Node], given: dict[Value, Tensor], last_use: dict[Value, Node], device: torch.device
) -> tuple[Any, ...]:
    """The times of its forward and backward passes, and the tensors that later windows read."""
    tensors = {
        value: tensor if value.tensor is not None else tensor.detach().requires_grad_(value.requires_grad)
        for value, tensor in given.items()
    }
    made, start = set[Value](), now(device)
    for node in window:
        origin = graph.origins[node]
        is_own = node.overwrites and node.operands[0] in made
        with torch.set_grad_enabled(origin.takes_gradients and not node.updates), precision_of(origin, device):
            results = call_node(node, lambda value: tensors.get(value, value.tensor), is_own)  # type: ignore[arg-type, return-value]
        tensors.update(zip(node.outputs, results, strict=False))
        made.update(value for place, value in enumerate(node.outputs) if place not in node.views)
        for value in (*node.operands, *node.outputs):
            if last_use.get(value) is node:
                tensors.pop(value, None)
    forward = now(device) - start
    ends = [tensor for tensor in tensors.values() if tensor.grad_fn is not None]
    gradients, start = [torch.ones_like(tensor) for tensor in ends], now(device)
    torch.autograd.backward(ends, gradients)
    return forward, now(device) - start, {value: one.detach() for value, one in tensors.items() if value.tensor is None}
