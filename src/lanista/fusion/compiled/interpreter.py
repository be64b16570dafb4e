"""The loop that runs a program: many steps in one call, without the GIL."""

import functools
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from lanista.fusion.compiled.kernel import compile_cached

WORDS = 28
"""The length of an instruction: a kernel's address, then its operands. A span takes two words."""


@intrinsic
def _execute(typing_context: Any, code: Any, index: Any) -> Any:
    """Call a kernel with all the words of its instruction. Every C calling convention ignores the surplus."""

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        table = context.make_array(code)(context, builder, operands[0])
        start = builder.gep(table.data, [builder.mul(operands[1], cgutils.intp_t(WORDS))])
        address, *words = (builder.load(builder.gep(start, [cgutils.intp_t(word)])) for word in range(WORDS))
        kinds = [types.int64] * len(words)
        function = builder.inttoptr(address, context.call_conv.get_function_type(types.void, kinds).as_pointer())
        status, _ = context.call_conv.call_function(builder, function, types.void, kinds, words)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.void(code, types.int64), lower


def _interpret(code: Any, instructions: int, first: int, last: int, step: Any, stop: Any) -> None:
    for number in range(first, last):
        if stop[0]:
            return
        step[0] = number
        for index in range(instructions):
            _execute(code, index)


@functools.cache
def interpreter() -> Any:
    words = types.int64[::1]
    return compile_cached(_interpret, "interpret", types.void(words, *[types.int64] * 3, words, words), nogil=True)
