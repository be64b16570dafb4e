"""The matrix product behind every linear layer and its gradients.

C[row, panel] = bias[row] + sum over k of A[row, k] * B[k, panel], where A holds numbers and a panel is one
vector. A tile of C stays in registers while k runs. Strides are operands, so one kernel serves the forward
pass (panels of samples) and the weight gradient (panels of input features).
"""

import itertools
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config, types

from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.spans import FLOAT_SPAN, Floats, load_some, store_some
from lanista.fusion.compiled.vectors import FLOATS, LANES, primitive, repeated

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES

# The largest tile that leaves registers for its operands: 24 of 32 with AVX-512 or NEON, 12 of 16 with AVX2.
TILE_PANELS = 4 if "+avx512f" in _FEATURES else 1
TILE_ROWS = 6
_ROW_COUNTS = (TILE_ROWS, 4, 2, 1)
# Blocks of B that stay in the second-level cache while all rows of A pass.
DEPTH_BLOCK = 512
BLOCK_FLOATS = 64 * 1024


@primitive(types.void, *[FLOAT_SPAN] * 4, *[types.int64] * 14)
def _tile(builder: Any, a: Any, b: Any, c: Any, bias: Any, *integers: Any) -> None:
    """One tile of C, with a version for each number of rows and panels."""
    rows, columns, depth, row, a_start, b_start, c_start, resume = integers[:8]
    a_row, a_depth, b_panel, b_depth, c_row, c_panel = integers[8:]
    number = cgutils.intp_t

    def address(span: Any, start: Any, *terms: tuple[Any, Any]) -> Any:
        for index, stride in terms:
            start = builder.add(start, builder.mul(number(index) if isinstance(index, int) else index, stride))
        return builder.gep(builder.extract_value(span, 0), [start])

    def emit(row_count: int, panel_count: int) -> None:
        cells = list(itertools.product(range(row_count), range(panel_count)))
        sums = {cell: cgutils.alloca_once(builder, FLOATS.machine) for cell in cells}
        widths = [number(LANES)] * (panel_count - 1) + [builder.sub(columns, number((panel_count - 1) * LANES))]
        places = {(i, j): (address(c, c_start, (i, c_row), (j, c_panel)), widths[j]) for i, j in cells}
        for cell in cells:
            builder.store(FLOATS.machine(None), sums[cell])
        with builder.if_then(cgutils.is_not_null(builder, builder.extract_value(bias, 1))):
            for i, j in cells:
                builder.store(repeated(builder, builder.load(address(bias, row, (i, number(1))))), sums[i, j])
        with builder.if_then(cgutils.is_not_null(builder, resume)):
            for cell in cells:
                builder.store(load_some(builder, *places[cell]), sums[cell])
        with cgutils.for_range(builder, depth) as loop:
            starts = [address(b, b_start, (j, b_panel), (loop.index, b_depth)) for j in range(panel_count)]
            vectors = [builder.load(builder.bitcast(start, FLOATS.machine.as_pointer()), align=4) for start in starts]
            for i in range(row_count):
                factor = repeated(builder, builder.load(address(a, a_start, (i, a_row), (loop.index, a_depth))))
                for j, vector in enumerate(vectors):
                    product = builder.fmul(factor, vector, flags=("contract",))
                    builder.store(builder.fadd(builder.load(sums[i, j]), product, flags=("contract",)), sums[i, j])
        for cell in cells:
            store_some(builder, *places[cell], builder.load(sums[cell]))

    panels = builder.udiv(builder.add(columns, number(LANES - 1)), number(LANES))
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, number(8)), panels), done)
    for row_count, panel_count in itertools.product(_ROW_COUNTS, range(1, TILE_PANELS + 1)):
        block = builder.append_basic_block()
        switch.add_case(ir.Constant(number, row_count * 8 + panel_count), block)
        builder.position_at_end(block)
        emit(row_count, panel_count)
        builder.branch(done)
    builder.position_at_end(done)


@Kernel
def matmul(
    a: Floats, b: Floats, c: Floats, bias: Floats, rows: int, columns: int, depth: int,
    a_row: int, a_depth: int, b_panel: int, b_depth: int, c_row: int, c_panel: int,
) -> None:  # fmt: skip
    """`columns` counts floats, so the last panel of C may be short. B is padded to whole panels."""
    last_panel = (columns - 1) // LANES
    if (
        (rows - 1) * a_row + (depth - 1) * a_depth >= len(a)
        or last_panel * b_panel + (depth - 1) * b_depth + LANES > len(b)
        or (rows - 1) * c_row + last_panel * (c_panel - LANES) + columns > len(c)
        or 0 < len(bias) < rows
    ):
        raise SystemError("a kernel went outside its operand")
    tile_columns = TILE_PANELS * LANES
    for k in range(0, depth, DEPTH_BLOCK):
        steps = min(DEPTH_BLOCK, depth - k)
        block_columns = max(BLOCK_FLOATS // (steps * tile_columns), 1) * tile_columns
        for block in range(0, columns, block_columns):
            row = 0
            while row < rows:
                left = rows - row
                count = 4 if left == 8 or 4 <= left < TILE_ROWS else TILE_ROWS if left > 4 else min(left, 2)
                for column in range(block, min(block + block_columns, columns), tile_columns):
                    panel = column // LANES
                    _tile(
                        a, b, c, bias, count, min(tile_columns, columns - column), steps, row,
                        row * a_row + k * a_depth, panel * b_panel + k * b_depth, row * c_row + panel * c_panel, k,
                        a_row, a_depth, b_panel, b_depth, c_row, c_panel,
                    )  # fmt: skip
                row += count
