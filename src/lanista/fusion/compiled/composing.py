"""Lowering a call as several simpler ones, which are written in plain PyTorch.

The function that stands for the call is recorded on zeros, so it may depend on shapes but not on values.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import FLAT, Buffer, View
from lanista.fusion.compiled.kernel import Function
from lanista.fusion.compiled.layout import lower_in_place
from lanista.fusion.compiled.lowering import ELEMENTWISE, RULES, Lowering, lowers
from lanista.graph.capture import Recorder
from lanista.graph.graph import Graph, Node, Value, leaves, substitute

# These treat all but the last dimensions of their first operand alike.
_BY_LINE = frozenset(["linear", "layer_norm", "rms_norm", "embedding"])
# Kernels give every lane a copy of a weight. Beyond this size, an island is faster for the calls below.
_MOST_SPREAD = 2**15
_NOT_FOR_LARGE_WEIGHTS = {"norm", "linalg_norm", "linalg_vector_norm", "cumsum", "gather", "sign", "erf"}


def lower_call(program: Lowering, node: Node) -> None:
    """Raises Unsupported if it has no kernel."""
    if node.name not in RULES or node.is_seeded:
        raise Unsupported(f"{node.name} has no kernel")
    if node.name in _NOT_FOR_LARGE_WEIGHTS and _is_on_large_weights(program, node):
        raise Unsupported(f"{node.name} has no kernel for a large weight")
    if not (lower_in_place(program, node) or _lower_batch_first(program, node)):
        program.apply(RULES[node.name], node)


def _is_on_large_weights(program: Lowering, node: Node) -> bool:
    if any(map(program.is_batched, node.operands)):
        return False
    large = (value for value in node.operands if math.prod(value.shape) > _MOST_SPREAD)
    return any(program.view(value).base.samples == FLAT for value in large)


def composed(program: Lowering, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Buffer | View]:
    """The results of the call that is being lowered, as `function` computes them."""
    whole, operands = program.node, list(dict.fromkeys(leaves((args, kwargs), Value)))
    try:
        graph = _recorded(whole, function, operands, args, kwargs)
        given = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            args, kwargs = substitute((node.args, node.kwargs), Value, lambda value: given.get(value, value))
            lower_call(program, dataclasses.replace(node, args=args, kwargs=kwargs))
    except Unsupported:
        raise Unsupported(f"{whole.name} has no kernel for these arguments") from None
    finally:
        program.node = whole
    return [program.find(given.get(value, value)) for value in graph.outputs]


def _recorded(whole: Node, function: Callable[..., Any], operands: list[Value], args: Any, kwargs: Any) -> Graph:
    with torch.inference_mode(False), torch.set_grad_enabled(any(value.requires_grad for value in whole.outputs)):
        zeros = {
            value: torch.zeros(value.shape, dtype=value.dtype, device="cpu", requires_grad=value.requires_grad)
            for value in operands
        }
        args, kwargs = substitute((args, kwargs), Value, zeros.__getitem__)
        try:
            with Recorder(list(zeros.values()), {}, RULES) as recorder:
                results = function(*args, **kwargs)
        except (RuntimeError, LookupError, ValueError) as error:  # the call has forms that the function lacks
            raise Unsupported(str(error)) from None
        graph = recorder.finish(leaves(results, Tensor))
    if recorder.problem or [value.shape for value in graph.outputs] != [value.shape for value in whole.outputs]:
        raise Unsupported(recorder.problem)
    return graph


def spells(*names: str) -> Callable[[Function], Function]:
    """Register a function of tensors as the meaning of these calls. It raises Unsupported for options that it lacks."""

    def register(function: Function) -> Function:
        lowers(*names)(lambda program, *args, **kwargs: composed(program, function, *args, **kwargs))
        _NOT_FOR_LARGE_WEIGHTS.update(names)
        return function

    return register


def batch_axis(program: Lowering, value: Value) -> int:
    """Where the batch lies if other dimensions come before it, as time does by default in a transformer. Else 0."""
    found = program.values.get(value)
    if not isinstance(found, View) or found.blocks == 1:
        return 0
    before = 1
    for axis, size in enumerate(value.shape):
        if (before, size) == (found.blocks, program.samples):
            return axis
        before *= size
    return 0


def _lower_batch_first(program: Lowering, node: Node) -> bool:
    """Lower a call with its operands' batch moved to the front, if it lies elsewhere and the call does not care."""
    if not node.outputs or not (node.name in ELEMENTWISE or node.name in _BY_LINE):
        return False
    rank, is_elementwise = len(node.outputs[0].shape), node.name in ELEMENTWISE
    operands = node.operands[: None if is_elementwise else 1]
    if not any(batch_axis(program, value) for value in operands):
        return False
    axis, *others = {
        batch_axis(program, value) + (rank - len(value.shape)) * is_elementwise
        for value in filter(program.is_batched, operands)
    }
    if others or not (is_elementwise or _keeps_lines_apart(node, axis)):
        return False

    def to_front(tensor: Tensor) -> Tensor:
        if tensor.ndim:
            tensor = tensor[(None,) * (rank - tensor.ndim) * is_elementwise].movedim(axis, 0)
        return tensor.clone()  # the call may write to its operand

    def call(*args: Any, **kwargs: Any) -> Tensor:
        if is_elementwise:
            args, kwargs = substitute((args, kwargs), Tensor, to_front)
        else:
            args = to_front(args[0]), *args[1:]
        return node.function(*args, **kwargs).movedim(0, axis)

    program.apply(lambda program, *args, **kwargs: composed(program, call, *args, **kwargs), node)
    return True


def _keeps_lines_apart(node: Node, axis: int) -> bool:
    is_norm = node.name.endswith("norm")
    if len(node.args) < 1 + is_norm or node.args[0] is not node.operands[0]:
        return False
    inner = len(node.args[1]) if is_norm else node.name == "linear"
    return axis < len(node.args[0].shape) - inner
