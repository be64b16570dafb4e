"""An einsum of two tensors, as a matrix product between rearrangements."""

import math
import re
import string
from typing import Any

import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.composing import composed
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.graph.graph import Value, leaves


@lowers("einsum")
def _einsum(program: Lowering, equation: Any, *operands: Any) -> list[Buffer | View]:
    values = leaves(operands, Value)
    if not isinstance(equation, str):
        raise Unsupported("einsum has a kernel only for an equation in letters")
    found = re.fullmatch(r"(\w+),(\w+)->(\w+)", _without_dots(equation.replace(" ", ""), values))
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
        or ([*stack, *lines] if is_stack else lines)[:1] != [own[0]]
        or not (program.is_batched(left) and left.shape[0] == program.samples)
        or (is_stack and stack[:1] != [other[0]])
    ):
        raise Unsupported(f"einsum has no kernel for {equation}")

    def arranged(tensor: Tensor, letters: str, wanted: list[list[str]]) -> Tensor:
        tensor = tensor.permute([letters.index(letter) for group in wanted for letter in group])
        return tensor.reshape([math.prod(map(size.__getitem__, group)) for group in wanted])

    def as_product(left: Tensor, right: Tensor) -> Tensor:
        front, letters = [[letter] for letter in stack], "".join([*stack, *lines, *columns])
        left = arranged(left, own, [*front, *([lines] if is_stack else [[letter] for letter in lines]), summed])
        product = left @ arranged(right, other, [*front, summed, columns])
        return arranged(product.reshape([size[letter] for letter in letters]), letters, [[letter] for letter in result])

    def as_groups(left: Tensor, right: Tensor) -> Tensor:
        """A weight for each of the stack, as in an ensemble, is a grouped convolution."""
        letters, groups = "".join([own[0], *stack, *columns, *lines[1:]]), math.prod(map(size.__getitem__, stack))
        left = arranged(left, own, [lines[:1], stack + summed, lines[1:]])
        product = torch.conv1d(left, arranged(right, other, [stack + columns, summed, []]), groups=groups)
        return arranged(product.reshape([size[letter] for letter in letters]), letters, [[letter] for letter in result])

    return composed(program, as_groups if stack and not is_stack else as_product, left, right)


def _without_dots(equation: str, operands: list[Value]) -> str:
    """Each ellipsis as letters that the equation does not use, the last of them for the last dimension."""
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    given, arrow, result = equation.partition("->")
    terms = given.split(",")
    counts = [(len(value.shape) - len(term) + 3) * ("..." in term) for term, value in zip(terms, operands, strict=True)]
    *terms, result = (
        term.replace("...", spare[:count][::-1])
        for term, count in zip([*terms, result], [*counts, max(counts)], strict=True)
    )
    return ",".join(terms) + arrow + result
