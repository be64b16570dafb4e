"""Spans: the address and length through which a kernel sees each of its operands.

With NUMBA_BOUNDSCHECK=1, every access is checked against the one tensor that it belongs to.
"""

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lanista.fusion.compiled.kernel import inline
from lanista.fusion.compiled.vectors import FLOATS, LANES, call_llvm, lane_numbers, lanes_below, primitive


class SpanType(types.Type):
    def __init__(self, element: Any, element_bytes: int) -> None:
        self.element, self.element_bytes = element, element_bytes
        super().__init__(f"span({element})")


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, [("start", types.CPointer(kind.element)), ("length", types.int64)])


FLOAT_SPAN = SpanType(types.float32, 4)
VECTOR_SPAN = SpanType(FLOATS, 4 * LANES)

Floats = Annotated[Any, FLOAT_SPAN]
Vectors = Annotated[Any, VECTOR_SPAN]
Doubles = Annotated[Any, SpanType(types.float64, 8)]
Longs = Annotated[Any, SpanType(types.int64, 8)]


def _element(context: Any, builder: Any, span: Any, index: Any, index_type: Any) -> Any:
    start, length = cgutils.unpack_tuple(builder, span, 2)
    index = context.cast(builder, index, index_type, types.int64)
    if config.BOUNDSCHECK:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, length)):
            context.call_conv.return_user_exc(builder, SystemError, ("a kernel went outside its operand",))
    return builder.gep(start, [index], inbounds=True)


@type_callable(len)
def _type_length(context: Any) -> Any:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@lower_builtin(len, SpanType)
def _length(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.extract_value(operands[0], 1)


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda span, index: span.element if isinstance(span, SpanType) else None


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.load(_element(context, builder, operands[0], operands[1], signature.args[1]), align=4)


@type_callable(operator.setitem)
def _type_write(context: Any) -> Any:
    return lambda span, index, value: types.void if isinstance(span, SpanType) else None


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    (span, index, value), (span_type, index_type, value_type) = operands, signature.args
    value = context.cast(builder, value, value_type, span_type.element)
    builder.store(value, _element(context, builder, span, index, index_type), align=4)
    return context.get_dummy_value()


@inline
def or_else(optional: Any, index: int, default: float) -> float:
    """An element of an operand that may be absent."""
    return optional[index] if len(optional) else default


def load_some(builder: Any, address: Any, count: Any) -> Any:
    """Up to `count` floats, the other lanes zero. Only a short load is masked, as masks can be slow."""
    address = builder.bitcast(address, FLOATS.machine.as_pointer())
    loaded = cgutils.alloca_once(builder, FLOATS.machine)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, short):
        with whole:
            builder.store(builder.load(address, align=4), loaded)
        with short:
            operands = address, cgutils.int32_t(4), lanes_below(builder, count), FLOATS.machine(None)
            builder.store(call_llvm(builder, "llvm.masked.load.v16f32.p0", FLOATS.machine, *operands), loaded)
    return builder.load(loaded)


def store_some(builder: Any, address: Any, count: Any, vector: Any) -> None:
    address = builder.bitcast(address, FLOATS.machine.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, short):
        with whole:
            builder.store(vector, address, align=4)
        with short:
            operands = vector, address, cgutils.int32_t(4), lanes_below(builder, count)
            call_llvm(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *operands)


def _window(builder: Any, span: Any, start: Any, stop: Any) -> tuple[Any, Any]:
    address, length = cgutils.unpack_tuple(builder, span, 2)
    stop = builder.select(builder.icmp_signed("<", stop, length), stop, length)
    return builder.gep(address, [start]), builder.sub(stop, start)


@primitive(FLOATS, FLOAT_SPAN, types.int64, types.int64)
def load(builder: Any, span: Any, start: Any, stop: Any) -> Any:
    """The first sixteen of `span[start:stop]`, which like a slice ends where the span does."""
    return load_some(builder, *_window(builder, span, start, stop))


@primitive(types.void, FLOAT_SPAN, types.int64, types.int64, FLOATS)
def store(builder: Any, span: Any, start: Any, stop: Any, vector: Any) -> None:
    store_some(builder, *_window(builder, span, start, stop), vector)


@intrinsic
def new_block(typing_context: Any) -> Any:
    """Room for sixteen vectors on the stack, which LLVM turns into registers where it can."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        start = cgutils.alloca_once(builder, FLOATS.machine, size=LANES)
        return cgutils.make_anonymous_struct(builder, [start, cgutils.intp_t(LANES)])

    return VECTOR_SPAN(), lower


@primitive(types.void, VECTOR_SPAN)
def transpose(builder: Any, block: Any) -> None:
    """Transpose a 16 x 16 block in place, by swapping ever smaller off-diagonal squares."""
    places = [builder.gep(builder.extract_value(block, 0), [cgutils.intp_t(row)]) for row in range(LANES)]
    rows = [builder.load(place) for place in places]
    for size in (8, 4, 2, 1):
        upper = lane_numbers(LANES + lane - size if lane & size else lane for lane in range(LANES))
        lower = lane_numbers(LANES + lane if lane & size else lane + size for lane in range(LANES))
        for row in (row for row in range(LANES) if not row & size):
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = (builder.shuffle_vector(*pair, order) for order in (upper, lower))
    for row, place in zip(rows, places, strict=True):
        builder.store(row, place)
