"""Losses for classification and regression."""

import math
from typing import Any

import numpy as np

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer
from lanista.fusion.compiled.functions import log, log1p
from lanista.fusion.compiled.kernel import Kernel, inline
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.activations import absolute, softplus, square
from lanista.fusion.compiled.ops.arithmetic import divide
from lanista.fusion.compiled.ops.elementwise import (
    Binary,
    Unary,
    affine,
    broadcast,
    expanded,
    minus,
    plus,
    select,
    times,
)
from lanista.fusion.compiled.ops.reductions import softmax
from lanista.fusion.compiled.spans import Floats, Vectors
from lanista.fusion.compiled.vectors import (
    LANES,
    Vector,
    any_lane,
    at_least,
    at_most,
    first_lanes,
    splat,
    where,
)
from lanista.graph.graph import Value


def _reduction(size_average: Any, reduce: Any, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        raise Unsupported("the size_average and reduce arguments have no kernel")
    return reduction


def _sum_all(program: Lowering, x: Buffer) -> Buffer:
    if x.rows > 1:
        x = program.place(1, [(x, np.arange(x.rows), np.zeros(x.rows))], add=True)
    return program.spread(program.total(x), 1)


def _reduce(program: Lowering, losses: Buffer, reduction: str) -> Buffer:
    if reduction == "none":
        return losses
    summed = _sum_all(program, losses)
    return summed if reduction == "sum" else affine(program, summed, 1 / (losses.rows * losses.samples))


def _pair(program: Lowering, input: Value, target: Value, *others: Value | None) -> list[Any]:
    given = [value for value in (input, target, *others) if value is not None]
    buffers = iter(broadcast(program, *given, shape=np.broadcast_shapes(input.shape, target.shape)))
    return [value and next(buffers) for value in (input, target, *others)]


@Unary
def huber(x: Vector, delta: Vector, scale: Vector) -> tuple[Vector, Vector]:
    slope = at_most(at_least(x, 0.0 - delta), delta)
    return slope * (x - 0.5 * slope) * scale, slope * scale


@lowers("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
def _regression(
    program: Lowering, input: Value, target: Value, *, size_average: Any = None, reduce: Any = None,
    reduction: str = "mean", weight: None = None, beta: float = 0.0, delta: float = 0.0,
) -> Buffer:  # fmt: skip
    if weight is not None:
        raise Unsupported(f"{program.node.name} has no kernel with weights")
    errors = minus(program, *_pair(program, input, target))
    if beta or delta:
        losses = huber(program, errors, beta or delta, 1 / beta if beta else 1.0)
    else:
        losses = (square if program.node.name == "mse_loss" else absolute)(program, errors)
    return _reduce(program, losses, _reduction(size_average, reduce, reduction))


@Binary
def binary_entropy(p: Vector, target: Vector) -> tuple[Vector, Vector, Vector]:
    yes, no = at_least(log(p), -100.0), at_least(log1p(0.0 - p), -100.0)
    return (target - 1.0) * no - target * yes, (p - target) / at_least(p * (1.0 - p), 1e-12), no - yes


@lowers("binary_cross_entropy", "binary_cross_entropy_with_logits")
def _binary(
    program: Lowering, input: Value, target: Value, weight: Value | None = None, size_average: Any = None,
    reduce: Any = None, reduction: str = "mean", pos_weight: Value | None = None,
) -> Buffer:  # fmt: skip
    x, yes, scale, yes_scale = _pair(program, input, target, weight, pos_weight)
    if program.node.name == "binary_cross_entropy":
        losses = binary_entropy(program, x, yes)
    else:
        if_no = times(program, affine(program, yes, -1.0, 1.0), softplus(program, x, 1.0, math.inf))
        if_yes = times(program, yes, softplus(program, x, -1.0, math.inf))
        losses = minus(program, if_no, times(program, if_yes, yes_scale) if yes_scale else if_yes)
    return _reduce(
        program,
        times(program, losses, scale) if scale else losses,
        _reduction(size_average, reduce, reduction),
    )


@lowers("cross_entropy", "nll_loss")
def _classification(
    program: Lowering, input: Value, target: Value, weight: Value | None = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Buffer:  # fmt: skip
    reduction = _reduction(size_average, reduce, reduction)
    x = program.in_lanes(input)
    outer, classes, inner = program.along(x, input.shape, min(1, len(input.shape) - 1))
    if program.node.name == "cross_entropy":
        x = softmax(program, x, classes, inner, "log_softmax")
    class_weights, targets = program.flat(weight), expanded(program, target, target.shape, x.samples)
    if targets.samples != x.samples or (class_weights and class_weights.needs_gradient):
        raise Unsupported(f"{program.node.name} has no kernel for these targets or weights")

    def weighted_sum(terms: Buffer, scale: float) -> Buffer:
        rows = np.arange(x.rows)
        if class_weights:
            terms = times(
                program,
                terms,
                program.take(program.spread(class_weights, x.samples), rows // inner % classes),
            )
        summed = program.place(
            outer * inner, [(terms, rows, rows // (classes * inner) * inner + rows % inner)], add=True
        )
        return affine(program, summed, scale)

    if target.dtype.is_floating_point:
        smoothed = affine(program, targets, 1 - label_smoothing, label_smoothing / classes)
        return _reduce(program, weighted_sum(times(program, x, smoothed), -1.0), reduction)
    losses, counts = program.result(outer * inner, x.samples, x), program.result(outer * inner, x.samples)
    counted = program.result(outer * inner, x.samples)
    labels = targets.data, counts.data, classes, inner
    program.emit(
        _pick,
        *labels,
        x.data,
        class_weights and class_weights.data,
        counted.data,
        losses.data,
        x.samples,
        outer,
        ignore_index,
    )
    program.on_backward(losses)(lambda dy: program.emit_gradients(_unpick, *labels, counted.data, dy, x))
    if label_smoothing:
        uniform = select(program, counted, weighted_sum(x, -label_smoothing / classes))
        losses = plus(program, affine(program, losses, 1 - label_smoothing), uniform)
    if reduction == "mean":
        return divide(program, _sum_all(program, losses), _sum_all(program, counts))
    return _reduce(program, losses, reduction)


@inline
def _first_class(index: int, classes: int, inner: int) -> int:
    return index // inner * classes * inner + index % inner


@Kernel
def _pick(
    labels: Vectors, weights: Vectors, classes: int, inner: int, x: Vectors, class_weights: Floats,
    counted: Vectors, losses: Vectors, samples: int, outer: int, ignored: int,
) -> None:  # fmt: skip
    """Each sample's weighted loss and weight. Labels are compared, never used as addresses."""
    for index in range(len(labels)):
        label, start = labels[index], _first_class(index, classes, inner)
        is_counted = (label != ignored) & first_lanes(samples - index // (outer * inner) * LANES)
        if any_lane(is_counted & ((label < 0.0) | (label >= classes) | (label != label))):
            raise IndexError("A label in the data is out of range for the model's outputs.")
        picked, weight = splat(0.0), splat(1.0)
        for number in range(classes):
            picked = where(label == number, x[start + number * inner], picked)
        for number in range(len(class_weights)):
            weight = where(label == number, class_weights[number], weight)
        counted[index], weights[index] = where(is_counted, 1.0, 0.0), where(is_counted, weight, 0.0)
        losses[index] = where(is_counted, 0.0 - picked * weight, 0.0)


@Kernel
def _unpick(
    labels: Vectors, weights: Vectors, classes: int, inner: int, counted: Vectors, dy: Vectors, dx: Vectors
) -> None:
    for index in range(len(labels)):
        label, start = labels[index], _first_class(index, classes, inner)
        gradient = where(counted[index] != 0.0, 0.0 - dy[index] * weights[index], 0.0)
        for number in range(classes):
            dx[start + number * inner] = where(label == number, gradient, 0.0)
