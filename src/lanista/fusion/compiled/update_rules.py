"""One step of each optimizer on one weight, as PyTorch defines it.

Every kernel takes the weight, its gradient, where its group's settings lie and whether to maximise. Then come the
state that its `Kind` names, and the options that its `Rule` does. State that the settings do not need is empty.
"""

import math
from typing import NamedTuple

from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop

from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.spans import Doubles, Floats, Longs, load, store
from lanista.fusion.compiled.vectors import LANES, Vector, at_least, magnitude, splat, sqrt


@inline
def _settings(table: Doubles, step: Longs, width: int, group: int) -> tuple[float, float, float, float, float]:
    at = step[0] * width % len(table) + group
    return table[at], table[at + 1], table[at + 2], table[at + 3], table[at + 4]


@inline
def _read(weight: Floats, gradient: Floats, start: int, maximize: int, decay: float) -> tuple[Vector, Vector]:
    """Some weights, and their gradients with the decay added."""
    old = load(weight, start, len(weight))
    return old, load(gradient, start, len(weight)) * (1 - 2 * maximize) + old * decay


@inline
def _follow(average: Floats, start: int, latest: Vector, kept: float) -> Vector:
    moved = load(average, start, len(average))
    moved += (latest - moved) * (1 - kept)
    store(average, start, len(average), moved)
    return moved


@inline
def _follow_square(average: Floats, start: int, latest: Vector, kept: float) -> Vector:
    moved = load(average, start, len(average)) * kept + latest * (1 - kept) * latest
    store(average, start, len(average), moved)
    return moved


@Kernel
def _sgd(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    velocity: Floats, nesterov: int,
) -> None:  # fmt: skip
    rate, decay, momentum, dampening, _ = _settings(table, step, width, group)
    size, kept = len(weight), 1 - dampening
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay)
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
    rate, decay, beta1, beta2, eps = _settings(table, step, width, group)
    count[0] += 1
    stride = splat(rate / (1 - beta1 ** int(count[0])))
    correction = splat(1 / math.sqrt(1 - beta2 ** int(count[0])))
    shrink, pull, size = 1 - rate * decay * decoupled, decay * (1 - decoupled), len(weight)
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, pull)
        first, second = _follow(average, start, change, beta1), _follow_square(square, start, change, beta2)
        if len(largest):
            second = at_least(second, load(largest, start, size))
            store(largest, start, size, second)
        store(weight, start, size, old * shrink - stride * first / (sqrt(second) * correction + eps))


@Kernel
def _nadam(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, product: Floats, average: Floats, square: Floats, decoupled: int, fading: Floats,
) -> None:  # fmt: skip
    rate, decay, beta1, beta2, eps = _settings(table, step, width, group)
    count[0] += 1
    now = beta1 * (1 - 0.5 * 0.96 ** (count[0] * fading[0]))
    then = beta1 * (1 - 0.5 * 0.96 ** ((count[0] + 1) * fading[0]))
    product[0] *= now
    by_change, by_average = rate * (1 - now) / (1 - product[0]), rate * then / (1 - product[0] * then)
    correction, size = 1 / math.sqrt(1 - beta2 ** int(count[0])), len(weight)
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay * (1 - decoupled))
        ahead = change * by_change + _follow(average, start, change, beta1) * by_average
        scale = sqrt(_follow_square(square, start, change, beta2)) * correction + eps
        store(weight, start, size, old * (1 - rate * decay * decoupled) - ahead / scale)


@Kernel
def _radam(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, average: Floats, square: Floats, decoupled: int,
) -> None:  # fmt: skip
    rate, decay, beta1, beta2, eps = _settings(table, step, width, group)
    count[0] += 1
    taken, longest, size = int(count[0]), 2 / (1 - beta2) - 1, len(weight)
    stride, length = rate / (1 - beta1**taken), longest - 2 * taken * beta2**taken / (1 - beta2**taken)
    is_rectified = length > 5
    if is_rectified:
        variance = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        stride *= math.sqrt(variance * (1 - beta2**taken))
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay * (1 - decoupled))
        first, second = _follow(average, start, change, beta1), _follow_square(square, start, change, beta2)
        direction = first / (sqrt(second) + eps) if is_rectified else first
        store(weight, start, size, old * (1 - rate * decay * decoupled) - direction * stride)


@Kernel
def _adamax(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, average: Floats, largest: Floats,
) -> None:  # fmt: skip
    rate, decay, beta1, beta2, eps = _settings(table, step, width, group)
    count[0] += 1
    stride, size = rate / (1 - beta1 ** int(count[0])), len(weight)
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay)
        scale = at_least(magnitude(change) + eps, load(largest, start, size) * beta2)
        store(largest, start, size, scale)
        store(weight, start, size, old - _follow(average, start, change, beta1) * stride / scale)


@Kernel
def _rmsprop(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, square: Floats, average: Floats, velocity: Floats,
) -> None:  # fmt: skip
    rate, decay, alpha, momentum, eps = _settings(table, step, width, group)
    count[0] += 1
    size = len(weight)
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay)
        variance = _follow_square(square, start, change, alpha)
        if len(average):
            mean = _follow(average, start, change, alpha)
            # Our threads flush denormals, so a tiny gradient's square may be lost where its mean's is not.
            variance = at_least(variance - mean * mean, 0.0)
        change = change / (sqrt(variance) + eps)
        if len(velocity) and momentum > 0:
            change += load(velocity, start, size) * momentum
            store(velocity, start, size, change)
        store(weight, start, size, old - change * rate)


@Kernel
def _adagrad(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, squares: Floats,
) -> None:  # fmt: skip
    rate, decay, slowing, _, eps = _settings(table, step, width, group)
    stride, size = rate / (1 + count[0] * slowing), len(weight)
    count[0] += 1
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay)
        summed = load(squares, start, size) + change * change
        store(squares, start, size, summed)
        store(weight, start, size, old - change * stride / (sqrt(summed) + eps))


@Kernel
def _adadelta(
    weight: Floats, gradient: Floats, table: Doubles, step: Longs, width: int, group: int, maximize: int,
    count: Floats, square: Floats, moves: Floats,
) -> None:  # fmt: skip
    rate, decay, rho, _, eps = _settings(table, step, width, group)
    count[0] += 1
    size = len(weight)
    for start in range(0, size, LANES):
        old, change = _read(weight, gradient, start, maximize, decay)
        move = sqrt(load(moves, start, size) + eps) / sqrt(_follow_square(square, start, change, rho) + eps) * change
        _follow_square(moves, start, move, rho)
        store(weight, start, size, old - move * rate)


class Rule(NamedTuple):
    kernel: Kernel
    flags: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()


_DECOUPLED = ("decoupled_weight_decay",)
UPDATE_RULES: dict[type, Rule] = {
    SGD: Rule(_sgd, ("nesterov",)),
    Adam: Rule(_adam, _DECOUPLED),
    AdamW: Rule(_adam, _DECOUPLED),
    NAdam: Rule(_nadam, _DECOUPLED, ("momentum_decay",)),
    RAdam: Rule(_radam, _DECOUPLED),
    Adamax: Rule(_adamax),
    RMSprop: Rule(_rmsprop),
    Adagrad: Rule(_adagrad),
    Adadelta: Rule(_adadelta),
}
