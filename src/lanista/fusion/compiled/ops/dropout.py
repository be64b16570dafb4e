"""Dropout, with the masks of the reference trainer."""

from lanista.fusion.compiled.buffers import Buffer, View, numbers
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import affine
from lanista.fusion.compiled.program import STEP, Port
from lanista.fusion.compiled.spans import Floats, Longs, Vectors
from lanista.fusion.compiled.vectors import LANES, counting_from, where
from lanista.graph.graph import Value
from lanista.training.dropout import RESOLUTION, is_active, random_bits, signed, site_offset

KEYS = Port("keys")
"""The key of each step of a run."""

inline(random_bits)


@lowers("dropout")
def _dropout(
    program: Lowering,
    input: Value,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Buffer | View:
    if not is_active(p, training and train):
        return affine(program, program.in_lanes(input), 0.0) if p == 1 and training and train else program.find(input)
    x = program.in_lanes(input)
    y = program.result(x.rows, x.samples, x)
    mask = (
        KEYS,
        STEP,
        numbers(1 / (1 - p)),
        x.rows,
        signed(site_offset(program.dropout_sites), 64),
        round(p * RESOLUTION),
    )
    program.dropout_sites += 1
    program.emit(_drop, x.data, y.data, *mask)
    program.on_backward(y)(lambda dy: program.emit_gradients(_drop, dy, x, *mask))
    return y


@Kernel
def _drop(
    x: Vectors, y: Vectors, keys: Longs, step: Longs, scale: Floats, rows: int, site: int, threshold: int
) -> None:
    key, factor = keys[step[0]] + site, scale[0]
    for group in range(len(y) // rows):
        first_elements = counting_from(group * LANES) * rows
        for row in range(rows):
            kept = random_bits(first_elements + row, key, key >> 32) >= threshold
            y[group * rows + row] = x[group * rows + row] * where(kept, factor, 0.0)
