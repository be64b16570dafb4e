"""Gradient clipping and updates, on the tensors and settings of the user's own optimizer.

The state stays in the optimizer, so PyTorch can take any step in place of the kernels.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import numbers
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering
from lanista.fusion.compiled.program import STEP, Port, Program, Slot
from lanista.fusion.compiled.spans import Doubles, Floats, load, store
from lanista.fusion.compiled.update_rules import UPDATE_RULES
from lanista.fusion.compiled.vectors import LANES, at_least, at_most, lane_sum, splat
from lanista.fusion.optimizers import GROUP_WIDTH, KINDS, moments_of, obstacle, settings, start_state, structure

SETTINGS = Port("settings")
"""For each step of a run, or once for all of them: the numbers of each parameter group."""


def lower_clipping(
    program: Lowering, gradients: dict[Tensor, Slot], norm: float | None, value: float | None
) -> dict[Tensor, Slot]:
    if norm is None and value is None:
        return gradients
    squares = Slot(8) if norm else None
    if squares:
        for index, gradient in enumerate(gradients.values()):
            program.emit(_sum_squares, gradient, squares, index == 0)
    clipped = {weight: Slot(gradient.size) for weight, gradient in gradients.items()}
    limits = numbers(norm or math.inf, value or math.inf)
    for weight, gradient in gradients.items():
        program.emit(_clip, gradient, clipped[weight], squares, limits)
    return clipped


def lower_update(program: Lowering, optimizer: Any, gradients: Mapping[Tensor, Slot | Port]) -> None:
    start_state(optimizer, gradients)
    width = GROUP_WIDTH * len(optimizer.param_groups)
    rule = UPDATE_RULES[type(optimizer)]
    for number, group in enumerate(optimizer.param_groups):
        options = [bool(group[name]) for name in rule.flags] + [numbers(group[name]) for name in rule.constants]
        for weight in filter(gradients.__contains__, group["params"]):
            state = _state_of(optimizer, group, weight)
            place = SETTINGS, STEP, width, number * GROUP_WIDTH
            program.emit(rule.kernel, weight, gradients[weight], *place, group["maximize"], *state, *options)


class Updater:
    """Takes an optimizer's steps from gradients that PyTorch computed, in a fraction of the optimizer's time."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._structure: list[Any] = []
        self._programs: dict[tuple[int, ...], Program] = {}

    def step(self) -> bool:
        """Returns False, having done nothing, if the optimizer itself must take this step."""
        optimizer = self._optimizer
        if obstacle(optimizer):
            return False
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        gradients = {Port(index): weight.grad for index, weight in enumerate(weights)}
        if not weights or not all(map(_is_plain, (*weights, *gradients.values()))):
            return False
        if structure(optimizer) != self._structure or len(self._programs) > 256:
            self._programs.clear()
        key = tuple(weight.data_ptr() for weight in weights)
        if key not in self._programs:
            lowering = Lowering(1)
            try:
                lower_update(lowering, optimizer, dict(zip(weights, gradients, strict=True)))
            except Unsupported:
                return False
            self._programs[key], self._structure = Program(lowering.instructions, []), structure(optimizer)
        self._programs[key].run(1, gradients | {SETTINGS: np.array(settings(optimizer))})
        optimizer._opt_called = True
        return True


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous()


def _state_of(optimizer: Any, group: dict[str, Any], weight: Tensor) -> list[Tensor | None]:
    """What its `Kind` names. Kernels check no bounds, and would take what is missing to be switched off."""
    kind, state = KINDS[type(optimizer)], optimizer.state[weight]
    sizes = dict.fromkeys(kind.counters, 1) | dict.fromkeys(moments_of(optimizer, group), weight.numel())
    if state.get("momentum_buffer") is not None:  # a schedule may raise a momentum of zero in the middle of a run
        sizes["momentum_buffer"] = weight.numel()
    for name, size in sizes.items():
        if not _is_plain(state.get(name)) or state[name].numel() != size:
            raise Unsupported(f"the optimizer's {name} is missing, or is not contiguous float32 of the right size")
    return [state[name] if name in sizes else None for name in (*kind.counters, *kind.moments)]


@Kernel
def _sum_squares(gradient: Floats, squares: Doubles, is_first: int) -> None:
    summed = splat(0.0)
    for start in range(0, len(gradient), LANES):
        part = load(gradient, start, len(gradient))
        summed += part * part
    squares[0] = lane_sum(summed) + (0.0 if is_first else squares[0])


@Kernel
def _clip(gradient: Floats, clipped: Floats, squares: Doubles, limits: Floats) -> None:
    scale = at_most(limits[0] / (math.sqrt(squares[0]) + 1e-6) if len(squares) else 1.0, 1.0)
    size, high = len(gradient), splat(limits[1])
    for start in range(0, size, LANES):
        store(clipped, start, size, at_most(at_least(load(gradient, start, size) * scale, 0.0 - high), high))
