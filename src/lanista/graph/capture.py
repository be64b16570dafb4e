"""Recording the torch calls of one real forward pass.

A recording sees what eager PyTorch does: functional calls, hooks, ties, modes. It is only true of other
batches if nothing else steered the pass, so the recorder also watches for values read into Python,
writes through aliases, and tensors that came from somewhere it cannot see. It never disturbs the pass.
"""

import random
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lanista.graph.composites import SPELT_OUT, drops_out
from lanista.graph.contents import memory_of, stamp
from lanista.graph.custom import CustomCall
from lanista.graph.graph import Graph, Node, Value, leaves, needed_for, substitute

# Calls that tell only what a capture is keyed by.
_METADATA = frozenset(
    """shape size dim ndim ndimension numel nelement len dtype device layout requires_grad is_cuda is_cpu is_meta
    is_nested is_sparse is_floating_point is_complex is_contiguous stride element_size hash set_grad_enabled
    get_device""".split()
)
# Calls whose result is the same on every batch: those given no data, and those that use only its shape.
_FACTORIES = frozenset("arange linspace zeros ones full empty eye tensor as_tensor scalar_tensor".split())
_SHAPED_FACTORIES = frozenset("zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty".split())
_UNINITIALISED = ("empty", "empty_like", "new_empty")
_PURE = frozenset(["tril", "triu", "cumsum", "sin", "cos", "repeat_interleave", "outer"])
READS = frozenset(["bool", "int", "float", "index", "item", "tolist", "equal"])
_OPERATORS = {"truediv": "div", "itruediv": "div", "iadd": "add", "isub": "sub", "imul": "mul", "ipow": "pow"}


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        name = getattr(function.__self__, "__name__", name)
    name = name.strip("_")
    return _OPERATORS.get(name, name)


def python_generators() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), words[0], position


def _generator_state() -> bytes:
    with torch._C.DisableTorchFunction():
        return torch.default_generator.get_state().numpy().tobytes()


def _views(results: list[Tensor], operands: list[Tensor]) -> dict[int, int]:
    places = {memory_of(tensor): index for index, tensor in enumerate(operands)}
    memories = (memory_of(tensor) for tensor in results)
    return {index: places[memory] for index, memory in enumerate(memories) if memory in places}


class Recorder(TorchFunctionMode):
    """Records the calls made under it. `problem` says why the graph cannot stand for the pass, if so.

    `existing` holds, by id, the tensors that outlive a pass. Recording stops at a call that is not `wanted`,
    unless that can be spelt out in simpler ones. `is_versatile` says that the graph may also hold guards, random calls
    and custom autograd functions.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        existing: Mapping[int, Tensor],
        wanted: Container[str],
        is_versatile: bool = False,
    ):
        super().__init__()
        self.problem: str | None = None
        self._existing, self._wanted, self._is_versatile = existing, wanted, is_versatile
        self._values: dict[int, tuple[Value, Tensor, int]] = {}
        self._stored_memory: set[int] = set()
        self._generators: Any = None
        self._custom_steps: set[Any] = set()
        self.graph = Graph([self._define(tensor) for tensor in inputs])

    def __enter__(self) -> "Recorder":
        if self._generators is None:
            self._generators, self._torch_generator = python_generators(), _generator_state()
        return super().__enter__()

    def finish(self, outputs: Sequence[Any]) -> Graph:
        """End the recording, with `outputs` as the graph's results."""
        if not all(isinstance(output, Tensor) for output in outputs):
            self._refuse("its outputs are not all tensors")
        if self.problem is None:
            self.graph.outputs = [self._read(tensor) for tensor in outputs]
        self._check_generator()
        if python_generators() != self._generators:
            self._refuse("it draws random numbers from Python or NumPy")
        if any(tensor in self.graph.changing for tensor, _ in self.graph.assumed):
            self._refuse("Python code depends on a tensor's value, which it also changes")
        for step in backward_steps([] if self.problem else outputs):
            if isinstance(step, BackwardCFunction) and step not in self._custom_steps:
                self._refuse(f"it has a backward hook or a custom autograd function ({step.name()})")  # type: ignore[attr-defined]
        self._values.clear()
        self._custom_steps.clear()
        return self.graph

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name_of(func)
        if self.problem or name in _METADATA:
            return func(*args, **kwargs)
        if func in SPELT_OUT and (name not in self._wanted or drops_out(func, args, kwargs)):
            with self:
                result = SPELT_OUT[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        tensors: list[Tensor] = []
        read = substitute((args, kwargs), Tensor, lambda tensor: tensors.append(tensor) or self._read(tensor))  # type: ignore[func-returns-value]
        self._check_generator()
        generator = torch.default_generator
        state, seed = self._torch_generator, generator.initial_seed()
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._refuse(f"it catches an exception from {name}")
            raise
        self._torch_generator = _generator_state()
        draws = name != "dropout" and state != self._torch_generator
        if kwargs.get("generator") or (draws and not (self._is_versatile and seed == generator.initial_seed())):
            self._refuse(f"it draws random numbers ({name})")
        if not self.problem:
            written = [tensor for tensor in tensors if tensor._version != self._values[id(tensor)][2]]
            if isinstance(func, CustomCall):
                self._note_custom_call(name, result, written)
            node = Node(name, func, read[0], read[1], [], is_seeded=draws or isinstance(func, CustomCall))
            node.strides = [tensor.stride() for tensor in tensors if draws]
            self._record(node, result, tensors, written)
            for tensor in filter(self._is_stored, written):
                if id(tensor) in self._values:
                    self._values[id(tensor)] = self._values[id(tensor)][0], tensor, tensor._version
        return result

    def _check_generator(self) -> None:
        if _generator_state() != self._torch_generator:
            self._refuse("it seeds or restores PyTorch's generator, or draws from it out of sight")

    def _note_custom_call(self, name: str, result: Any, written: list[Tensor]) -> None:
        outputs = result if isinstance(result, tuple) else (result,)
        if written or not all(isinstance(output, Tensor) for output in outputs):
            self._refuse(f"{name} changes its operands, or returns more than tensors")
        self._custom_steps.update(getattr(output, "grad_fn", None) for output in outputs)

    def _record(self, node: Node, result: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
        produced = written if node.name == "setitem" else leaves(result, Tensor)
        operands = node.operands
        is_pure = node.name in self._wanted or node.name in _FACTORIES or node.name in _PURE
        all_constant = all(operand.constant for operand in operands)
        is_blank = node.name in _SHAPED_FACTORIES and all(operand.constant for operand in operands[1:])
        if node.kwargs.get("out") is not None:
            self._refuse(f"it calls {node.name} with out=")
        elif is_blank or (all_constant and is_pure and node.name != "dropout" and not node.is_seeded):
            for tensor in produced:
                self._define(tensor.zero_() if node.name in _UNINITIALISED else tensor, constant=True)
        elif not produced:
            self._note_python_read(node, result)
        elif node.name not in self._wanted:
            self._refuse(f"{node.name} has no fast path")
        elif (
            not written and any(result is tensor for tensor in tensors) and node.name != "detach" and not node.is_seeded
        ):
            pass  # A call with nothing to do, such as dropout in evaluation, returns its operand.
        else:
            node.updates = any(self._is_stored(tensor) for tensor in written if id(tensor) in map(id, produced))
            node.outputs = [] if node.updates else [self._define(tensor) for tensor in produced]
            node.overwrites = bool(written and node.outputs) and produced[0] is written[0] is tensors[0]
            if node.overwrites and produced[0].requires_grad and not torch.is_grad_enabled():
                self._refuse(f"it hides a change from the gradient ({node.name} in place, under no_grad)")
            if not (node.updates or node.overwrites or self.problem):
                node.views = _views(produced, tensors)
            self.graph.nodes.append(node)

    def _note_python_read(self, node: Node, answer: Any) -> None:
        """Python may look at what follows from buffers alone, as a transformer does at its mask."""
        is_computed = any(value.tensor is None for value in node.operands)
        nodes = needed_for(node.operands, self.graph.nodes, lambda node: False) if is_computed else []
        made = {value for earlier in nodes for value in earlier.outputs}
        sources = [value for step in (*nodes, node) for value in step.operands if value not in made]
        is_fixed = all(value.tensor is not None and not value.requires_grad for value in sources)
        if (
            not is_fixed
            or node.name not in READS
            or any(earlier.is_seeded or "dropout" in earlier.name for earlier in nodes)
        ):
            if self._may_guard(node):
                self.graph.nodes.append(Node("guard", node.function, (node.args[0], answer), {}, []))
            elif not all(value.constant for value in node.operands):
                self._refuse(f"Python code depends on a tensor's value, or adds a hook ({node.name})")
            return
        for value in sources:
            if value.tensor is not None and not value.constant:
                self.graph.assumed.append((value.tensor, stamp(value.tensor)))

    def _may_guard(self, node: Node) -> bool:
        return self._is_versatile and node.name == "bool"

    def _is_stored(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._stored_memory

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
        self._stored_memory.add(memory_of(tensor))
        return value

    def _refuse(self, reason: str) -> None:
        self.problem = self.problem or reason
        self._values.clear()


def backward_steps(outputs: Sequence[Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
    seen = {None}
    while waiting:
        step = waiting.pop()
        if step not in seen:
            seen.add(step)
            waiting += (earlier for earlier, _ in step.next_functions)
            yield step
