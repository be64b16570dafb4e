"""The graph of a model's forward pass, with the names that a user knows its parts by."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lanista.graph.graph import Graph, Node, Value, leaves, substitute
from lanista.graph.in_place import in_place_form
from lanista.graph.memory import MemoryPlan


class Origin(NamedTuple):
    """Where a call was made."""

    module: str
    name: str
    """Unique in its graph, such as `layer1.0/add`."""
    takes_gradients: bool
    autocast: torch.dtype | None = None


def precision_of(origin: Origin, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_cast = origin.autocast is not None and device.type != "meta"
    return torch.autocast(device.type, origin.autocast) if is_cast else contextlib.nullcontext()


@dataclass
class ModelGraph(Graph):
    """No value in it ever changes: a call that was recorded in place only runs so where the plan allows."""

    result: Any = None
    """The outputs, in the model's containers."""
    origins: dict[Node, Origin] = field(default_factory=dict)
    marks: dict[str, Any] = field(default_factory=dict)
    """What each module gave, by path."""
    weights: dict[Value, str] = field(default_factory=dict)
    """The names of the parameters and buffers."""

    def changed(self, **parts: Any) -> "ModelGraph":
        graph = dataclasses.replace(self, **parts)
        graph.outputs = leaves(graph.result, Value)
        return graph

    def named(self) -> dict[str, Any]:
        """The values of each node by name, and of each module by path unless a pass has removed them."""
        made = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        named = {
            path: mark
            for path, mark in self.marks.items()
            if all(value in made or value.tensor is not None for value in leaves(mark, Value))
        }
        for node in self.nodes:
            named[self.origins[node].name] = node.outputs[0] if len(node.outputs) == 1 else tuple(node.outputs)
        return named

    def used_weights(self) -> dict[Value, str]:
        used = (*(value for node in self.nodes for value in node.operands), *self.outputs)
        return {value: self.weights[value] for value in used if value in self.weights}


def run(
    graph: ModelGraph,
    plan: MemoryPlan,
    inputs: list[Tensor],
    weights: Mapping[Value, Tensor] | None = None,
    after_each: Callable[[Node], None] | None = None,
) -> Any:
    """A forward pass that frees each tensor after its last use. `weights` stand in for the recorded ones.

    `after_each` is told of each node before its operands are freed.
    """
    tensors = {**(weights or {}), **dict(zip(graph.inputs, inputs, strict=True))}

    def read(value: Value) -> Any:
        return tensors.get(value, value.tensor)

    for index, node in enumerate(graph.nodes):
        in_place = index in plan.reuse.in_place and (node.overwrites or not torch.is_grad_enabled())
        is_cut_off = torch.is_grad_enabled() and not graph.origins[node].takes_gradients
        with torch.no_grad() if is_cut_off else contextlib.nullcontext():
            tensors.update(zip(node.outputs, call_node(node, read, in_place), strict=True))
        if after_each:
            after_each(node)
        for value in plan.reuse.releases[index]:
            tensors.pop(value, None)
    return substitute(graph.result, Value, lambda value: read(value).clone() if value.constant else read(value))


def call_node(node: Node, read: Callable[[Value], Tensor], in_place: bool) -> list[Tensor]:
    operands = [read(value) for value in node.operands]
    if node.overwrites and not in_place:
        operands[0] = operands[0].clone()
    given = iter(operands)
    args, kwargs = substitute((node.args, node.kwargs), Value, lambda _: next(given))
    function = (in_place and in_place_form(node)) or node.function
    # A `contiguous` that had nothing to do was not recorded, and other inputs may be laid out otherwise.
    if function is Tensor.view and node.outputs[0].dtype == node.operands[0].dtype:
        function = Tensor.reshape if not kwargs else function
    elif function is Tensor.view_as:
        function = Tensor.reshape_as
    result = function(*args, **kwargs)
    return leaves(operands[0] if result is None else result, Tensor)
