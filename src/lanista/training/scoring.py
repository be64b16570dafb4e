"""Turning the predictions for a whole data set into its loss and metrics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.errors import TrialError, UsageError
from lanista.training.batches import map_tensors
from lanista.training.metrics import BUILT_IN, named_metrics
from lanista.training.task import Task


@dataclass
class Prediction:
    """The outputs and targets of one or more batches. `loss` is their mean if a step function gave one."""

    outputs: Any
    targets: Any
    count: int
    loss: float | None = None


def score(task: Task, loss_function: Any, predictions: list[Prediction]) -> dict[str, float]:
    metrics = named_metrics(task.metrics)
    if task.step is not None:
        scores = {"loss": _weighted_mean([(part.loss, part.count) for part in predictions])}
        if not metrics:
            return scores
    outputs, outputs_ragged = _join([part.outputs for part in predictions])
    targets, targets_ragged = _join([part.targets for part in predictions])
    if task.step is None:
        if outputs_ragged or targets_ragged:
            losses = [(loss_function(part.outputs, part.targets), _labelled(part)) for part in predictions]
            scores = {"loss": _weighted_mean(losses)}
        else:
            scores = {"loss": float(loss_function(outputs, targets))}
    # On the CPU, so that a metric may hand its arguments to NumPy or scikit-learn.
    outputs, targets = map_tensors(Tensor.cpu, outputs), map_tensors(Tensor.cpu, targets)
    for name, metric in metrics.items():
        if callable(metric):
            scores[name] = _number(name, metric(outputs, targets))
        elif isinstance(outputs, Tensor) and isinstance(targets, Tensor):
            scores[name] = float(BUILT_IN[metric](outputs, targets, task.loss))
        else:
            raise UsageError(
                f"The metric {metric!r} needs one tensor of outputs and one of targets, but got "
                f"{type(outputs).__name__} and {type(targets).__name__}. Use a function f(outputs, targets)."
            )
    return scores


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"The metric {name!r} must return one number, not {value!r:.80}.") from None


def _weighted_mean(pairs: list[tuple[Any, int]]) -> float:
    total = sum(count for _, count in pairs)
    return sum(float(value) * count for value, count in pairs if count) / total if total else float("nan")


def _labelled(prediction: Prediction) -> int:
    targets = prediction.targets
    return int((targets != -100).sum()) if isinstance(targets, Tensor) else prediction.count


def _join(parts: list[Any]) -> tuple[Any, bool]:
    """The parts end to end, and whether a dimension such as sequence length varies among them.

    Such a dimension is folded into the first and left with size one, so that every position is kept.
    """
    ragged = False

    def join(*pieces: Any) -> Any:
        nonlocal ragged
        if not isinstance(pieces[0], Tensor):
            return None if pieces[0] is None else list(pieces)
        # A model that ends in squeeze() drops a dimension on a batch of one.
        rank = max(1, *(piece.ndim for piece in pieces))
        pieces = tuple(piece if piece.ndim == rank else piece.unsqueeze(0) for piece in pieces)
        if any(piece.ndim != rank for piece in pieces):
            raise TrialError("The outputs of different batches have different numbers of dimensions.")
        for dim in range(1, rank):
            if len({piece.shape[dim] for piece in pieces}) > 1:
                ragged = True
                pieces = tuple(piece.movedim(dim, 1).flatten(0, 1).unsqueeze(dim) for piece in pieces)
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return joined.float() if joined.dtype in (torch.bfloat16, torch.float16) else joined

    if isinstance(parts[0], list | tuple) and parts[0] and isinstance(parts[0][0], str):
        return [text for part in parts for text in part], False
    joined = join(*parts) if isinstance(parts[0], Tensor) else pytree.tree_map(join, *parts)
    return joined, ragged
