"""Sixteen-lane vectors for Numba. LLVM maps each to one AVX-512, two AVX2 or four NEON registers.

Kernels use them with Python's operators, and a number in an expression stands for sixteen of itself.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
Vector = Any
_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
REGISTERS = 32 if "+avx512f" in _FEATURES else 8
"""How many vectors the processor's registers hold."""


class VectorType(types.Type):
    def __init__(self, element: Any, machine_element: Any) -> None:
        self.element, self.machine = element, ir.VectorType(machine_element, LANES)
        super().__init__(f"vector({element})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, kind.machine)


FLOATS = VectorType(types.float32, ir.FloatType())
INTEGERS = VectorType(types.int32, ir.IntType(32))
MASK = VectorType(types.boolean, ir.IntType(1))


def lane_numbers(numbers: Any) -> Any:
    return ir.Constant(INTEGERS.machine, list(numbers))


def repeated(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, lane_numbers([0] * LANES))


def lanes_below(builder: Any, count: Any) -> Any:
    limit = builder.select(builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES))
    limits = repeated(builder, builder.trunc(limit, cgutils.int32_t))
    return builder.icmp_signed("<", lane_numbers(range(LANES)), limits)


def call_llvm(builder: Any, name: str, returns: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _widened(context: Any, builder: Any, value: Any, given: Any, kind: VectorType) -> Any:
    return value if given == kind else repeated(builder, context.cast(builder, value, given, kind.element))


def _define_operator(name: str, by_kind: dict[VectorType, Callable[..., Any]], gives: Any = None) -> None:
    def kind_of(*operands: Any) -> Any:
        kinds = {operand for operand in operands if not isinstance(operand, types.Number)}
        return kinds.pop() if len(kinds) == 1 and kinds <= by_kind.keys() else None

    def typer(left: Any, right: Any) -> Any:
        return kind_of(left, right) and (gives or kind_of(left, right))

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        kind = kind_of(*signature.args)
        pairs = zip(operands, signature.args, strict=True)
        return by_kind[kind](builder, *(_widened(context, builder, *pair, kind) for pair in pairs))

    for function in filter(None, (getattr(operator, name), getattr(operator, f"i{name.strip('_')}", None))):
        type_callable(function)(lambda context: typer)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(function, *pair)(lower)


def _fusable(instruction: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=("contract",))


def _comparison(symbol: str) -> dict[VectorType, Callable[..., Any]]:
    floats = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return {
        FLOATS: lambda builder, left, right: floats(builder, symbol, left, right),
        INTEGERS: lambda builder, left, right: builder.icmp_signed(symbol, left, right),
    }


for _name in ("add", "sub", "mul"):
    _define_operator(_name, {FLOATS: _fusable(f"f{_name}"), INTEGERS: getattr(ir.IRBuilder, _name)})
for _name in ("and_", "or_", "xor"):
    _define_operator(_name, dict.fromkeys((INTEGERS, MASK), getattr(ir.IRBuilder, _name)))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(_name, _comparison(_symbol), gives=MASK)
_define_operator("truediv", {FLOATS: ir.IRBuilder.fdiv})
_define_operator("lshift", {INTEGERS: ir.IRBuilder.shl})
_define_operator("rshift", {INTEGERS: ir.IRBuilder.ashr})


def primitive(returns: Any, *takes: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *operands)` callable from kernels. Numbers are converted to what it takes."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            operands = [
                _widened(context, builder, value, given, kind)
                if isinstance(kind, VectorType)
                else context.cast(builder, value, given, kind)
                for value, given, kind in zip(
                    cgutils.unpack_tuple(builder, packed[0]), signature.args[0], takes, strict=True
                )
            ]
            result = emit(builder, *operands)
            return context.get_dummy_value() if returns is types.void else result

        def typed(typing_context: Any, *operands: Any) -> Any:
            return returns(types.StarArgTuple.from_types(operands)), lower

        typed.__name__, typed.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typed)

    return define


@primitive(FLOATS, FLOATS)
def splat(builder: Any, number: Any) -> Any:
    return number


@primitive(FLOATS, MASK, FLOATS, FLOATS)
def where(builder: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    return builder.select(condition, chosen, otherwise)


@primitive(FLOATS, FLOATS)
def sqrt(builder: Any, x: Any) -> Any:
    return call_llvm(builder, "llvm.sqrt.v16f32", x.type, x)


@primitive(FLOATS, FLOATS)
def magnitude(builder: Any, x: Any) -> Any:
    return call_llvm(builder, "llvm.fabs.v16f32", x.type, x)


@primitive(FLOATS, FLOATS, FLOATS)
def at_least(builder: Any, x: Any, low: Any) -> Any:
    """`x`, raised to `low`. A NaN in `x` stays."""
    return builder.select(builder.fcmp_ordered(">", low, x), low, x)


@primitive(FLOATS, FLOATS, FLOATS)
def at_most(builder: Any, x: Any, high: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", high, x), high, x)


@primitive(INTEGERS, FLOATS)
def bits_of(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, INTEGERS.machine)


@primitive(FLOATS, INTEGERS)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, FLOATS.machine)


@primitive(FLOATS, INTEGERS)
def to_floats(builder: Any, integers: Any) -> Any:
    return builder.sitofp(integers, FLOATS.machine)


@primitive(INTEGERS, INTEGERS)
def counting_from(builder: Any, first: Any) -> Any:
    return builder.add(first, lane_numbers(range(LANES)))


@primitive(MASK, types.int64)
def first_lanes(builder: Any, count: Any) -> Any:
    return lanes_below(builder, count)


@primitive(types.boolean, MASK)
def any_lane(builder: Any, mask: Any) -> Any:
    return call_llvm(builder, "llvm.vector.reduce.or.v16i1", ir.IntType(1), mask)


@primitive(types.float32, FLOATS)
def lane_sum(builder: Any, x: Any) -> Any:
    for width in (8, 4, 2, 1):
        upper = builder.shuffle_vector(x, x, lane_numbers(lane ^ width for lane in range(LANES)))
        x = builder.fadd(x, upper)
    return builder.extract_element(x, cgutils.int32_t(0))
