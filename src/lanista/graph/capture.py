"""Recording the torch calls of one real forward pass.

A recording sees what eager PyTorch does: functional calls, hooks, ties, modes. It is only true of other
batches if nothing else steered the pass, so the recorder also watches for values read into Python,
writes through aliases, and tensors that came from somewhere it cannot see. It never disturbs the pass.
"""

import random
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

# Calls that tell only what a capture is keyed by.
_METADATA = frozenset(
    [
        "shape",
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "nelement",
        "len",
        "dtype",
        "device",
        "layout",
        "requires_grad",
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_nested",
        "is_sparse",
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "stride",
        "element_size",
        "hash",
        "set_grad_enabled",
        "get_device",
    ]
)
# Calls whose result is the same on every batch: those given no data, and those that use only its shape.
_FACTORIES = frozenset(["arange", "linspace", "zeros", "ones", "full", "eye", "tensor", "as_tensor", "scalar_tensor"])
_SHAPED_FACTORIES = frozenset(["zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"])
_PURE = frozenset(["tril", "triu", "cumsum", "sin", "cos", "repeat_interleave", "outer"])
_OPERATORS = {"truediv": "div", "itruediv": "div", "iadd": "add", "isub": "sub", "imul": "mul", "ipow": "pow"}


@dataclass(slots=True, eq=False)
class Value:
    """A tensor in a graph. `tensor` is set if it exists outside the graph: a weight, buffer or constant."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    tensor: Tensor | None = None
    constant: bool = False


@dataclass(slots=True)
class Node:
    """A torch call. `name` is the same for its function, method, operator and in-place forms."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]
    updates: bool = False
    """Whether the call writes to a weight or buffer. It then has no outputs."""


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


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


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    name = name.strip("_")
    return _OPERATORS.get(name, name)


def _python_generators() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), words[0], position


class Recorder(TorchFunctionMode):
    """Records the calls made under it. `problem` says why the graph cannot stand for the pass, if so.

    `existing` holds, by id, the tensors that outlive a pass. Recording stops at a call that is not `wanted`.
    """

    def __init__(self, inputs: Sequence[Tensor], existing: Mapping[int, Tensor], wanted: Container[str]):
        super().__init__()
        self.problem: str | None = None
        self._existing, self._wanted = existing, wanted
        self._values: dict[int, tuple[Value, Tensor, int]] = {}
        self.graph = Graph([self._define(tensor) for tensor in inputs])

    def __enter__(self) -> "Recorder":
        self._generators = _python_generators()
        return super().__enter__()

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """End the recording, with `outputs` as the graph's results."""
        if not all(isinstance(output, Tensor) for output in outputs):
            self._refuse("its outputs are not all tensors")
        if self.problem is None:
            self.graph.outputs = [self._read(tensor) for tensor in outputs]
        if _python_generators() != self._generators:
            self._refuse("it draws random numbers from Python or NumPy")
        for step in _backward_steps([] if self.problem else outputs):
            if isinstance(step, BackwardCFunction):
                self._refuse(f"it has a backward hook or a custom autograd function ({step.name()})")  # type: ignore[attr-defined]
        self._values.clear()
        return self.graph

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if self.problem or name in _METADATA:
            return func(*args, **kwargs)
        tensors: list[Tensor] = leaves((args, kwargs), Tensor)
        read_args, read_kwargs = substitute((args, kwargs), Tensor, self._read)
        result = func(*args, **kwargs)
        if not self.problem:
            written = [tensor for tensor in tensors if tensor._version != self._values[id(tensor)][2]]
            self._record(Node(name, func, read_args, read_kwargs, []), result, tensors, written)
            for tensor in filter(self._is_stored, written):
                if id(tensor) in self._values:
                    self._values[id(tensor)] = self._values[id(tensor)][0], tensor, tensor._version
        return result

    def _record(self, node: Node, result: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
        produced = written if node.name == "setitem" else leaves(result, Tensor)
        operands: list[Value] = leaves((node.args, node.kwargs), Value)
        is_pure = node.name in self._wanted or node.name in _FACTORIES or node.name in _PURE
        all_constant = all(operand.constant for operand in operands)
        if "out" in node.kwargs and node.kwargs["out"] is not None:
            self._refuse(f"it calls {node.name} with out=")
        elif node.name in _SHAPED_FACTORIES or (all_constant and is_pure and "dropout" not in node.name):
            for tensor in produced:
                self._define(tensor, constant=True)
        elif not produced:
            if not all_constant:
                self._refuse(f"Python code depends on a tensor's value, or adds a hook ({node.name})")
        elif node.name not in self._wanted:
            self._refuse(f"{node.name} has no fast path")
        elif not written and any(result is tensor for tensor in tensors):
            pass  # A call with nothing to do, such as dropout in evaluation, returns its operand.
        elif any(self._is_stored(tensor) for tensor in written if id(tensor) in map(id, produced)):
            node.updates = True
            self.graph.nodes.append(node)
        else:
            for tensor in produced:
                node.outputs.append(self._define(tensor))
            self.graph.nodes.append(node)

    def _is_stored(self, tensor: Tensor) -> bool:
        return id(tensor) in self._existing or id(tensor._base) in self._existing

    def _define(self, tensor: Tensor, constant: bool = False) -> Value:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
            self._refuse("it uses sparse, nested or inference-mode tensors")
            return Value((), tensor.dtype, False)
        if constant and tensor.requires_grad:
            self._refuse("it makes a new tensor that requires a gradient")
        held = tensor.clone() if constant else None
        value = Value(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, held, constant)
        self._values[id(tensor)] = value, tensor, tensor._version
        return value

    def _read(self, tensor: Tensor) -> Value:
        if id(tensor) in self._values:
            value, _, version = self._values[id(tensor)]
            if tensor._version != version:
                self._refuse("it changes a tensor in place through a view of it")
            return value
        if id(tensor) not in self._existing or tensor.grad_fn is not None:
            self._refuse("it uses a tensor made outside PyTorch's Python calls (NumPy, TorchScript)")
        elif type(tensor) not in (Tensor, nn.Parameter):
            self._refuse(f"it uses a tensor of type {type(tensor).__name__}")
        elif tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            self._refuse("a parameter has a gradient hook")
        if self.problem:
            return Value((), torch.float32, False)
        value = self._define(tensor)
        value.tensor = tensor
        return value

    def _refuse(self, reason: str) -> None:
        self.problem = self.problem or reason
        self._values.clear()


def _backward_steps(outputs: Sequence[Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
    seen = {None}
    while waiting:
        step = waiting.pop()
        if step not in seen:
            seen.add(step)
            waiting += (earlier for earlier, _ in step.next_functions)
            yield step
