"""Gradient clipping, SGD and Adam, on the tensors and settings of the user's own optimizer.

The state stays in the optimizer, so PyTorch can take any step in place of the kernels.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import numbers
from lanista.fusion.compiled.kernel import Kernel
from lanista.fusion.compiled.lowering import Lowering
from lanista.fusion.compiled.program import STEP, Port, Program, Slot
from lanista.fusion.compiled.spans import Doubles, Floats, Longs, load, store
from lanista.fusion.compiled.vectors import LANES, at_least, at_most, lane_sum, splat, sqrt
from lanista.fusion.optimizers import GROUP_WIDTH, obstacle, settings, start_state, structure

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
    for number, group in enumerate(optimizer.param_groups):
        for weight in filter(gradients.__contains__, group["params"]):
            state = optimizer.state[weight]
            common = (
                weight,
                gradients[weight],
                SETTINGS,
                STEP,
                width,
                number * GROUP_WIDTH,
                group["maximize"],
            )
            if type(optimizer) is SGD:
                program.emit(_sgd, *common, _checked(state.get("momentum_buffer")), group["nesterov"])
                continue
            moments = (_checked(state.get(name)) for name in ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
            program.emit(_adam, *common, *moments, group["decoupled_weight_decay"])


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


def _checked(state: Any) -> Tensor | None:
    if state is not None and not _is_plain(state):
        raise Unsupported("the optimizer's state is not contiguous float32")
    return state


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


@Kernel
def _sgd(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    velocity: Floats, nesterov: int,
) -> None:  # fmt: skip
    at = step[0] * width % len(table) + group
    rate, decay, momentum, kept = table[at], table[at + 1], table[at + 2], 1 - table[at + 3]
    size = len(weight)
    for start in range(0, size, LANES):
        old = load(weight, start, size)
        change = load(gradient, start, size) * (1 - 2 * maximize) + old * decay
        if len(velocity) and momentum != 0:
            speed = load(velocity, start, size) * momentum + change * kept
            store(velocity, start, size, speed)
            change = change + speed * momentum if nesterov else speed
        store(weight, start, size, old - change * rate)


@Kernel
def _adam(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, average: Floats, square: Floats, largest: Floats, decoupled: int,
) -> None:  # fmt: skip
    at = step[0] * width % len(table) + group
    rate, decay, beta1, beta2, eps = table[at], table[at + 1], table[at + 2], table[at + 3], table[at + 4]
    count[0] += 1
    stride = splat(rate / (1 - beta1 ** int(count[0])))
    correction = splat(1 / math.sqrt(1 - beta2 ** int(count[0])))
    shrink, pull = splat(1 - rate * decay * decoupled), splat(decay * (1 - decoupled))
    size = len(weight)
    for start in range(0, size, LANES):
        old = load(weight, start, size)
        change = load(gradient, start, size) * (1 - 2 * maximize) + old * pull
        first = load(average, start, size)
        first += (change - first) * (1 - beta1)
        second = load(square, start, size) * beta2 + change * (1 - beta2) * change
        store(average, start, size, first)
        store(square, start, size, second)
        if len(largest):
            second = at_least(second, load(largest, start, size))
            store(largest, start, size, second)
        store(weight, start, size, old * shrink - stride * first / (sqrt(second) * correction + eps))
