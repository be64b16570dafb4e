"""Kernels that move numbers into, out of and across the lanes, and between rows."""

from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.spans import Doubles, Floats, Longs, Vectors, load, new_block, store, transpose
from lanista.fusion.compiled.vectors import LANES, first_lanes, splat, where


@inline
def write_transposed(block: Vectors, y: Vectors, start: int, count: int) -> None:
    """From a vector for each sample, set up to `count` rows of `y`."""
    transpose(block)
    for offset in range(LANES):
        if offset < count:
            y[start + offset] = block[offset]


@inline
def read_transposed(block: Vectors, x: Vectors, start: int, count: int) -> None:
    """From up to `count` rows of `x`, make a vector for each sample."""
    for offset in range(LANES):
        block[offset] = x[start + min(offset, count - 1)]
    transpose(block)


@Kernel
def gather(table: Floats, picks: Longs, step: Longs, y: Vectors, samples: int, rows: int) -> None:
    """Put the table's lines that are picked for this step in the lanes. Spare lanes repeat the last."""
    block = new_block()
    first = step[0] * samples
    for group in range(len(y) // rows):
        for row in range(0, rows, LANES):
            for lane in range(LANES):
                line = picks[first + min(group * LANES + lane, samples - 1)] * rows
                block[lane] = load(table, line + row, line + rows)
            write_transposed(block, y, group * rows + row, rows - row)


@Kernel
def to_lines(x: Vectors, y: Floats, step: Longs, samples: int, width: int, stride: int, first: int, last: int) -> None:
    """The usual layout: a line of `width` floats for each run of so many rows and each sample, `stride` apart.

    It takes the runs from `first` to `last`. With a `step`, each step writes after the one before.
    """
    block = new_block()
    rows, earlier = len(x) // ((samples + LANES - 1) // LANES), step[0] * samples if len(step) else 0
    for sample in range(0, samples, LANES):
        for run in range(first, last):
            start = sample // LANES * rows + run * width
            for column in range(0, width, LANES):
                read_transposed(block, x, start + column, width - column)
                for lane in range(LANES):
                    if sample + lane < samples:
                        line = (earlier + (run - first) * samples + sample + lane) * stride
                        store(y, line + column, line + stride, block[lane])


@Kernel
def spread(x: Floats, y: Vectors) -> None:
    """Give every sample a copy of `x`."""
    for start in range(0, len(y), len(x)):
        for row in range(len(x)):
            y[start + row] = splat(x[row])


@Kernel
def total(x: Vectors, y: Floats, samples: int) -> None:
    """Sum over the samples, and over each one's runs of as many rows as `y` has."""
    sums, rows = new_block(), len(x) // ((samples + LANES - 1) // LANES)
    for first in range(0, len(y), LANES):
        count = min(LANES, len(y) - first)
        for k in range(LANES):
            sums[k] = splat(0.0)
        for sample in range(0, samples, LANES):
            real, start = first_lanes(samples - sample), sample // LANES * rows + first
            for run in range(start, start + rows, len(y)):
                for k in range(LANES):
                    sums[k] += where(real, x[run + min(k, count - 1)], 0.0)
        transpose(sums)
        for k in range(1, LANES):
            sums[0] += sums[k]
        store(y, first, len(y), sums[0])


@Kernel
def move_rows(x: Vectors, y: Vectors, sources: Longs, targets: Longs, groups: int, clear: int, add: int) -> None:
    """Row `targets[i]` of y takes, or adds, row `sources[i]` of x."""
    x_rows, y_rows = len(x) // groups, len(y) // groups
    for group in range(groups):
        if clear:
            for row in range(y_rows):
                y[group * y_rows + row] = splat(0.0)
        for index in range(len(sources)):
            moved, place = x[group * x_rows + sources[index]], group * y_rows + targets[index]
            y[place] = y[place] + moved if add else moved


@Kernel
def pick_floats(x: Floats, y: Floats, sources: Longs) -> None:
    for index in range(len(sources)):
        y[index] = x[sources[index]]


@Kernel
def put_floats(x: Floats, y: Floats, sources: Longs) -> None:
    """The transpose of `pick_floats`: it writes `x`."""
    for index in range(len(x)):
        x[index] = 0.0
    for index in range(len(sources)):
        x[sources[index]] += y[index]


@Kernel
def add(x: Floats, y: Floats, summed: Floats) -> None:
    """`y` may be absent. It is then not read at all, as even a masked load from no address is very slow."""
    for start in range(0, len(summed), LANES):
        other = load(y, start, len(summed)) if len(y) else splat(0.0)
        store(summed, start, len(summed), load(x, start, len(summed)) + other)


@Kernel
def tally(x: Floats, summed: Doubles) -> None:
    summed[0] = summed[0] + x[0]
