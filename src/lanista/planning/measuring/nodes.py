"""What each node of a recorded training step costs, found by running it alone, forward and backward."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lanista.graph.graph import Node, Value
from lanista.graph.memory import MemoryPlan
from lanista.graph.watching import counting_flops, storages, stored_bytes, watching_memory
from lanista.inspection.model_graph import ModelGraph, Origin, call_node, precision_of
from lanista.planning.measuring.clock import now

_REPEATS = 3


class Rates(NamedTuple):
    """Of a device, per ms."""

    flops: float
    bytes: float


@dataclass
class Cost:
    forward: float = 0.0
    backward: float = 0.0
    weight_backward: float = 0.0
    saved: float = 0.0
    scratch: float = 0.0


def node_costs(graph: ModelGraph, inputs: list[Tensor], device: torch.device, rates: Rates | None) -> dict[Node, Cost]:
    """With `rates`, times are estimates from FLOPs and bytes."""
    tensors, releases = dict(zip(graph.inputs, inputs, strict=True)), MemoryPlan(graph).reuse.releases
    costs = {node: Cost() for node in graph.nodes}
    buffers = _Buffers()
    with counting_flops() if rates else contextlib.nullcontext() as counter:
        for node, released in zip(graph.nodes, releases, strict=False):
            if node.name == "guard":
                continue
            operands: dict[Value, Any] = {value: tensors.get(value, value.tensor) for value in node.operands}
            alone, cost = _Alone(node, operands, graph.origins[node], device), costs[node]
            outputs, kept, inner, cost.scratch = alone.watched()
            cost.saved += inner
            for payer, size in buffers.charges(node, kept):
                costs[payer].saved += size
            times = alone.estimated(rates, counter) if rates else alone.timed()
            cost.forward, cost.backward, cost.weight_backward = times[0], times[1], min(max(times[2], 0.0), times[1])
            tensors.update(zip(node.outputs, outputs, strict=False))
            for value in released:
                tensors.pop(value, None)
    for cost in costs.values():
        cost.scratch = max(0.0, cost.scratch - cost.saved)
    return costs


class _Buffers:
    """Views and in-place results have the buffer of their source. It is charged once, to the last node to write it."""

    def __init__(self) -> None:
        self._of: dict[Value, Value] = {}
        self._writers: dict[Value, Node] = {}
        self._charged: set[Value] = set()

    def charges(self, node: Node, kept: list[Value]) -> list[tuple[Node, int]]:
        """Asked of each node in turn: who pays how many bytes for the values that it keeps for its backward pass."""
        for index, value in enumerate(node.outputs):
            source = node.memory_of(index)
            self._of[value] = value if source is None else self._of.get(source, source)
            if index not in node.views:
                self._writers[self._of[value]] = node
        new = {self._of.get(value, value) for value in kept} - self._charged
        self._charged |= new
        return [(self._writers.get(buffer, node), buffer.nbytes) for buffer in new if buffer.tensor is None]


class _Alone:
    """A node, cut off from the autograd graph of the others."""

    def __init__(self, node: Node, operands: dict[Value, Tensor], origin: Origin, device: torch.device) -> None:
        self._node, self._operands, self._origin, self._device = node, operands, origin, device
        self._wanted = [value for value in operands if value.requires_grad and origin.takes_gradients]
        self._has_backward = bool(self._wanted) and any(value.requires_grad for value in node.outputs)

    def watched(self) -> tuple[list[Tensor], list[Value], int, int]:
        """Its outputs, the values that it saves, the other bytes that it saves, and its peak."""
        saved: list[Tensor] = []
        operands = self._fresh(self._wanted)

        def note(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with watching_memory() as watcher:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                outputs = self._forward(operands)
            known = {**operands, **dict(zip(self._node.outputs, outputs, strict=False))}
            held = storages(saved)
            kept = [value for value, tensor in known.items() if not held.isdisjoint(storages(tensor))]
            inner = stored_bytes([saved, list(known.values())]) - stored_bytes(list(known.values()))
            self._backward(outputs, self._wanted)()
        return [tensor.detach() for tensor in outputs], kept, inner, watcher.peak

    def timed(self) -> tuple[float, ...]:
        runs = [self._measured(lambda: now(self._device)) for _ in range(_REPEATS)]
        return tuple(map(statistics.median, zip(*runs, strict=True)))

    def estimated(self, rates: Rates, counter: Any) -> tuple[float, ...]:
        """From the FLOPs that `counter` sees, and the bytes that it reads and writes."""
        node = self._node
        moved = sum(value.nbytes for value in (*node.operands, *node.outputs)) * (not node.views)
        moved = min(moved, 2 * node.outputs[0].nbytes) if node.name == "embedding" else moved
        forward, backward, weights = self._measured(lambda: counter.get_total_flops() / rates.flops)
        extra = moved / rates.bytes
        return forward + extra, backward + 2 * extra * self._has_backward, weights

    def _measured(self, clock: Callable[[], float]) -> tuple[float, float, float]:
        """How far `clock` advances in the forward, the backward, and the weights' part of the backward."""
        activations, times = [value for value in self._wanted if value.tensor is None], []
        # A custom function computes every gradient that its operands could take, so each try has a pass of its own.
        for wanted in [self._wanted, activations][: 1 + (activations != self._wanted)]:
            operands, start = self._fresh(wanted), clock()
            outputs = self._forward(operands)
            times.append(clock() - start)
            backward, start = self._backward(outputs, wanted), clock()
            backward()
            times.append((clock() - start) * bool(wanted and self._has_backward))
        return times[0], times[1], times[1] - times[-1]

    def _fresh(self, wanted: list[Value]) -> dict[Value, Tensor]:
        with torch.enable_grad():
            self._leaves = {
                value: tensor.detach().requires_grad_(value in wanted) for value, tensor in self._operands.items()
            }
            operands = dict(self._leaves)
            if self._node.overwrites:
                # It must neither spoil the operand for the next run, nor write to a leaf.
                operands[self._node.operands[0]] = operands[self._node.operands[0]].clone()
        return operands

    def _forward(self, operands: dict[Value, Tensor]) -> list[Tensor]:
        takes_gradients = self._origin.takes_gradients and not self._node.updates
        with torch.set_grad_enabled(takes_gradients), precision_of(self._origin, self._device):
            return call_node(self._node, operands.__getitem__, self._node.overwrites)

    def _backward(self, outputs: list[Tensor], wanted: list[Value]) -> Callable[[], Any]:
        ends = [tensor for tensor in outputs if tensor.requires_grad]
        if not (ends and wanted):
            return lambda: None
        gradients = [torch.ones_like(tensor) for tensor in ends]
        sources = [self._leaves[value] for value in wanted]
        return lambda: torch.autograd.grad(ends, sources, gradients, retain_graph=True, allow_unused=True)
