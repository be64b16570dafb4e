"""A graph of torch calls, with shapes."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(slots=True, eq=False)
class Value:
    """A tensor in a graph. `tensor` is set if it exists outside the graph: a weight, buffer or constant."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    tensor: Tensor | None = None
    constant: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class Node:
    """A torch call. `name` is the same for its function, method, operator and in-place forms.

    A "guard" stands where Python read its first argument, mostly as true or false. The second is the answer.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]
    updates: bool = False
    """Whether the call writes to a weight or buffer. It then has no outputs."""
    is_seeded: bool = False
    """Whether it draws random numbers, other than as dropout, or is the user's code and might."""
    strides: list[tuple[int, ...]] = field(default_factory=list)
    """Of the operands of a random call, which fills its result in their order."""
    overwrites: bool = False
    """Whether its result took the place of its first operand."""
    views: dict[int, int] = field(default_factory=dict)
    """For each output that is a view of an operand: its position, and that operand's."""
    operands: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.operands = leaves((self.args, self.kwargs), Value)

    def memory_of(self, output: int) -> Value | None:
        """The operand in whose memory that output lies, if it is a view of one or has overwritten it."""
        source = 0 if self.overwrites and not output else self.views.get(output)
        return None if source is None else self.operands[source]

    @property
    def is_normalising_by_batch(self) -> bool:
        """Whether it is a norm that takes statistics from its input, and so may update its running ones."""
        flag = self.kwargs.get("training", self.kwargs.get("use_input_stats", True))
        return self.name in ("batch_norm", "instance_norm") and flag

    @property
    def has_effect(self) -> bool:
        """Whether it matters apart from its outputs: it updates buffers, uses up random numbers, or is a guard."""
        return self.updates or self.is_seeded or self.is_normalising_by_batch or self.name in ("dropout", "guard")


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    assumed: list[tuple[Tensor, Any]] = field(default_factory=list)
    """Stored tensors that steered Python code, with their stamps. The graph holds while those do."""

    @functools.cached_property
    def changing(self) -> set[Tensor]:
        """The stored tensors that a finished graph may write to."""
        writing = (node for node in self.nodes if node.updates or node.is_normalising_by_batch)
        return {
            value.tensor
            for node in writing
            for value in node.operands
            if value.tensor is not None and not value.constant
        }


def substitute(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`tree` with each leaf of type `kind` replaced, through the containers that torch calls take."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, tuple | list):
        items = [substitute(item, kind, replace) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: substitute(item, kind, replace) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*substitute((tree.start, tree.stop, tree.step), kind, replace))
    return tree


def leaves(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    substitute(tree, kind, found.append)
    return found


def needed_for(values: Iterable[Value], nodes: list[Node], has_effect: Callable[[Node], bool]) -> list[Node]:
    """The nodes, in order, that have an effect or that `values` or such a node depend on."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if has_effect(node) or not wanted.isdisjoint(node.outputs):
            wanted.update(node.operands)
            kept.append(node)
    return kept[::-1]
