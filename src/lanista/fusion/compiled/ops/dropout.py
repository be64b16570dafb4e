"""Dropout, with the masks of the reference trainer."""

import functools

import numpy as np
import torch
from torch import Tensor

from lanista.fusion.compiled.buffers import Buffer, View, in_order, numbers
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.elementwise import affine
from lanista.fusion.compiled.program import STEP, Port, Program
from lanista.fusion.compiled.spans import Floats, Longs, Vectors, store
from lanista.fusion.compiled.vectors import LANES, counting_from, where
from lanista.graph.graph import Value
from lanista.training.dropout import RESOLUTION, CounterDropout, is_active, random_bits, signed, site_offset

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
    view = program.view(input)
    x = program.copy_of(view) if view.blocks > 1 else program.in_lanes(input)
    y = program.result(x.rows, x.samples, x)
    site, threshold = signed(site_offset(program.dropout_sites), 64), round(p * RESOLUTION)
    mask = KEYS, STEP, numbers(1 / (1 - p)), x.rows // view.blocks, view.blocks, x.samples, site, threshold
    program.dropout_sites += 1
    program.emit(_drop, x.data, y.data, *mask)
    program.on_backward(y)(lambda dy: program.emit_gradients(_drop, dy, x, *mask))
    return View(y, in_order(y.rows), view.blocks) if view.blocks > 1 else y


@Kernel
def _drop(
    x: Vectors, y: Vectors, keys: Longs, step: Longs, scale: Floats, rows: int, blocks: int, samples: int, site: int,
    threshold: int,
) -> None:  # fmt: skip
    """Elements are numbered in the tensor's own order, which is [block][sample][row]."""
    key, factor = keys[step[0]] + site, scale[0]
    for run in range(len(y) // rows):
        first_elements = counting_from(run % blocks * samples + run // blocks * LANES) * rows
        for row in range(rows):
            kept = random_bits(first_elements + row, key, key >> 32) >= threshold
            y[run * rows + row] = x[run * rows + row] * where(kept, factor, 0.0)


class KernelDropout(CounterDropout):
    """The same masks for steps that PyTorch runs, made faster than by its own dropout."""

    def _mask(self, like: Tensor, key: int, p: float) -> Tensor:
        if like.dtype != torch.float32 or not like.is_cpu or torch.compiler.is_compiling():
            return super()._mask(like, key, p)
        mask = torch.empty(like.shape, dtype=torch.float32, device="cpu")
        _mask_program(p).run(1, {_MASK: mask, KEYS: np.array([key], np.uint64)})
        return mask


_MASK = Port("mask")


@functools.lru_cache(maxsize=256)
def _mask_program(p: float) -> Program:
    return Program([(_fill_mask, (_MASK, KEYS, numbers(1 / (1 - p)), round(p * RESOLUTION)))], [])


@Kernel
def _fill_mask(mask: Floats, keys: Longs, scale: Floats, threshold: int) -> None:
    key, factor = keys[0], scale[0]
    for start in range(0, len(mask), LANES):
        kept = random_bits(counting_from(start), key, key >> 32) >= threshold
        store(mask, start, len(mask), where(kept, factor, 0.0))
