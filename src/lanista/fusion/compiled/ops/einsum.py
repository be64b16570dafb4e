"""An einsum of two tensors, as a matrix product between rearrangements."""

import math
import re
from typing import Any

import torch

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.lowering import RULES, Lowering, lowers
from lanista.graph.graph import Node, Value, leaves


@lowers("einsum")
def _einsum(program: Lowering, equation: Any, *operands: Any) -> Buffer | View:
    values, found = leaves(operands, Value), re.fullmatch(r"(\w+),(\w+)->(\w+)", str(equation).replace(" ", ""))
    if found is None:
        raise Unsupported("einsum has a kernel only for two operands and a named result")
    sides = sorted(zip(values, found.groups(), strict=False), key=lambda side: not program.is_batched(side[0]))
    (left, own), (right, other), result = *sides, found[3]
    sizes = [pair for value, letters in sides for pair in zip(letters, value.shape, strict=True)]
    size, is_stack = dict(sizes), program.is_batched(right)
    stack = [letter for letter in result if letter in own and letter in other]
    summed = [letter for letter in own if letter not in result]
    lines, columns = ([letter for letter in result if letter not in letters] for letters in (other, own))
    if (
        any(len(set(letters)) < len(letters) for letters in (own, other))
        or len(set(sizes)) > len(size)
        or set(summed) != set(other) - set(result)
        or [*stack, *lines][:1] != [own[0]]
        or not (program.is_batched(left) and left.shape[0] == program.samples)
        or (stack[:1] != [other[0]] if is_stack else stack)
    ):
        raise Unsupported(f"einsum has no kernel for {equation}")

    def arranged(value: Value, letters: str, wanted: list[list[str]]) -> Value:
        order = [letters.index(letter) for group in wanted for letter in group]
        value = _call(program, torch.permute, [value.shape[axis] for axis in order], value, order)
        return _call(program, torch.reshape, [math.prod(map(size.__getitem__, group)) for group in wanted], value)

    front = [[letter] for letter in stack]
    left = arranged(left, own, [*front, *([lines] if is_stack else [[letter] for letter in lines]), summed])
    right = arranged(right, other, [*front, summed, columns])
    product = _call(program, torch.matmul, [*left.shape[:-1], right.shape[-1]], left, right)
    letters = "".join([*stack, *lines, *columns])
    product = _call(program, torch.reshape, [size[letter] for letter in letters], product)
    return program.values[arranged(product, letters, [[letter] for letter in result])]


def _call(program: Lowering, function: Any, shape: list[int], *args: Any) -> Value:
    """Lower a call that is not in the graph."""
    whole = program.node
    is_tracked = whole.outputs[0].requires_grad and any(value.requires_grad for value in leaves(args, Value))
    result = Value(tuple(shape), whole.outputs[0].dtype, is_tracked)
    try:
        program.apply(RULES[function.__name__], Node(function.__name__, function, args, {}, [result]))
    finally:
        program.node = whole
    return result
