"""Arithmetic, comparison and selection between tensors, with broadcasting."""

import math
from typing import Any

import torch

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import LARGEST_INTEGER, Buffer
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import Binary, affine, broadcast, plus, select, times
from lanista.fusion.compiled.spans import Longs
from lanista.fusion.compiled.vectors import Vector, where
from lanista.graph.graph import Value

Triple = tuple[Vector, Vector, Vector]


@Binary
def divide(x: Vector, y: Vector) -> Triple:
    z = x / y
    return z, 1.0 / y, 0.0 - z / y


@Binary
def larger(x: Vector, y: Vector) -> Triple:
    share = where(x > y, 1.0, where(x == y, 0.5, 0.0))
    return where(x > y, x, where(x == x, y, math.nan)), share, 1.0 - share


@Binary
def exceeds(x: Vector, y: Vector) -> Triple:
    return where(x > y, 1.0, 0.0), x, y


@Binary
def reaches(x: Vector, y: Vector) -> Triple:
    return where(x >= y, 1.0, 0.0), x, y


@Binary
def equals(x: Vector, y: Vector) -> Triple:
    return where(x == y, 1.0, 0.0), x, y


@Kernel
def _increment(counter: Longs, amount: int) -> None:
    counter[0] = counter[0] + amount


def _linear_sum(program: Lowering, first: Any, first_scale: float, second: Any, second_scale: float) -> Buffer:
    if not isinstance(first, Value):
        first, first_scale, second, second_scale = second, second_scale, first, first_scale
    if not program.output.dtype.is_floating_point:
        shift = 0 if isinstance(second, Value) else abs(second)
        if (
            program.output.dtype not in (torch.int64, torch.int32)
            or shift > LARGEST_INTEGER
            or abs(first_scale * second_scale) > 1
        ):
            raise Unsupported(f"{program.node.name} has no kernel for these integers")
    if not isinstance(second, Value):
        return affine(program, program.in_lanes(first), first_scale, second * second_scale)
    terms = zip(broadcast(program, first, second), (first_scale, second_scale), strict=True)
    return plus(program, *(term if scale == 1 else affine(program, term, scale) for term, scale in terms))


@lowers("add", "radd", elementwise=True)
def _add(program: Lowering, input: Any, other: Any, alpha: float = 1) -> Buffer | None:
    if not program.node.updates:
        return _linear_sum(program, input, 1, other, alpha)
    # Batch norm counts its batches like this.
    if input.tensor is None or input.dtype != torch.int64 or input.shape or not isinstance(other, int):
        raise Unsupported("it changes a weight or buffer in place (add)")
    program.emit(_increment, input.tensor, other * int(alpha))
    return None


@lowers("sub", "subtract", elementwise=True)
def _sub(program: Lowering, input: Any, other: Any, alpha: float = 1) -> Buffer:
    return _linear_sum(program, input, 1, other, -alpha)


@lowers("rsub", elementwise=True)
def _rsub(program: Lowering, input: Any, other: Any) -> Buffer:
    return _linear_sum(program, other, 1, input, -1)


@lowers("mul", "rmul", "multiply", "and", "logical_and", elementwise=True)
def _mul(program: Lowering, input: Any, other: Any) -> Buffer:
    operands = sorted((input, other), key=lambda operand: not isinstance(operand, Value))
    enough = all if "and" in program.node.name else any  # a bitwise `and` is a product only between flags
    is_small = isinstance(operands[1], Value) and enough(map(program.is_flag, operands))
    if not (program.output.dtype.is_floating_point or is_small):
        raise Unsupported(f"{program.node.name} has no kernel for integers")
    if not isinstance(operands[1], Value):
        return affine(program, program.in_lanes(operands[0]), operands[1])
    return times(program, *broadcast(program, input, other))


@lowers("div", "divide", "true_divide", elementwise=True)
def _div(program: Lowering, input: Any, other: Any, rounding_mode: str | None = None) -> Buffer:
    if rounding_mode is not None:
        raise Unsupported("div has no kernel with rounding")
    if not isinstance(other, Value) and other != 0:
        return affine(program, program.in_lanes(input), 1 / other)
    return divide(program, *broadcast(program, input, other))


@lowers("rdiv", "rtruediv", elementwise=True)
def _rdiv(program: Lowering, input: Any, other: Any) -> Buffer:
    return _div(program, other, input)


@lowers("maximum", elementwise=True)
def _maximum(program: Lowering, input: Value, other: Value) -> Buffer:
    return larger(program, *broadcast(program, input, other))


@lowers("minimum", elementwise=True)
def _minimum(program: Lowering, input: Value, other: Value) -> Buffer:
    negated = [affine(program, operand, -1.0) for operand in broadcast(program, input, other)]
    return affine(program, larger(program, *negated), -1.0)


@lowers("gt", "ge", "lt", "le", "eq", "ne", elementwise=True)
def _compare(program: Lowering, input: Value, other: Any) -> Buffer:
    x, y = broadcast(program, input, other)
    name = program.node.name
    if name in ("eq", "ne"):
        same = equals(program, x, y)
        return same if name == "eq" else affine(program, same, -1.0, 1.0)
    return (exceeds if name[1] == "t" else reaches)(program, *((x, y) if name[0] == "g" else (y, x)))


@lowers("invert", "logical_not", elementwise=True)
def _not(program: Lowering, input: Value) -> Buffer:
    if input.dtype != torch.bool:
        raise Unsupported(f"{program.node.name} has a kernel only for booleans")
    return affine(program, program.in_lanes(input), -1.0, 1.0)


@lowers("where", elementwise=True)
def _where(program: Lowering, condition: Value, input: Any, other: Any) -> Buffer:
    if program.node.function is not torch.where:  # as a method, it is called on what is chosen
        condition, input = input, condition
    return select(program, *broadcast(program, condition, input, other))


@lowers("masked_fill", elementwise=True)
def _masked_fill(program: Lowering, input: Value, mask: Value, value: Any) -> Buffer:
    return select(program, *broadcast(program, mask, value, input))
