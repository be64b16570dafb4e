"""`Recording`: one pass of a model as a graph, with what the executor needs to know of it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from lanista.graph.graph import Node, Value, leaves, needed_for
from lanista.graph.shapes import is_sized_by_data
from lanista.inspection.model_graph import ModelGraph
from lanista.planning.measuring.profiler import name_in_profile

Name = tuple[str, int]
"""Of a value, in the graph of any batch: its node's name and its place among the outputs."""

_DRAWN_LIKE = ("rand_like", "randn_like", "randint_like")


class Recording:
    """A graph without the nodes that nothing needs, and what is known of its values."""

    def __init__(
        self, graph: ModelGraph, device: torch.device, draws: set[Node], on_host: set[Value], draws_in_python: bool
    ) -> None:
        """`draws` are the calls that use up random numbers, other than as dropout."""
        self.graph, self.device, self.draws, self.on_host = graph, device, draws, on_host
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
        self.volatility = "it draws from Python's or NumPy's generator" if draws_in_python else None
        """Why it stands for one step only, if so."""
        if any(node.name != "guard" or type(node.args[1]) is not bool for node in self.steering):
            self.volatility = "the sizes of its tensors depend on the data"

    @property
    def answers(self) -> list[Any]:
        """Of its guards, with which another recording takes the same branches."""
        return [guard.args[1] for guard in self.guards]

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
        return name_in_profile(self.graph, node)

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
            if (source := node.memory_of(place)) is not None:
                self.roots[value] = self.roots.get(source, source)
