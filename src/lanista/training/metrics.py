"""The built-in metrics, and the naming of the user's own."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lanista.errors import TrialError, UsageError, suggest
from lanista.training.losses import CLASS_LOSSES, loss_name

Metric = Callable[[Any, Any], Any]
RESERVED = ("loss", "train_loss", "epoch")


def _class_scores(outputs: Tensor, targets: Tensor, loss: Any) -> tuple[Tensor, Tensor]:
    """A row of class scores, or one score for a yes-or-no label, beside each label that is not ignored."""
    name = loss_name(loss)
    is_binary = name is not None and name.startswith("binary")
    if outputs.numel() == targets.numel():
        several = outputs.ndim > 1 and outputs.shape[1] > 1
        if several and not is_binary and (name in CLASS_LOSSES or _sums_to_one(targets)):
            targets = targets.argmax(1)
        elif ((targets > 1) | ((targets < 0) & (targets != -100))).any():
            raise TrialError(
                f"Outputs of shape {tuple(outputs.shape)} hold one score for each target, so the targets must be "
                "0 or 1. Return a score for each class, or use a regression metric such as 'mae'."
            )
        else:
            known = targets.flatten() >= 0
            return outputs.flatten()[known], (targets.flatten()[known] > 0.5).long()
    if outputs.ndim > 2 and outputs.shape[2:] == targets.shape[1:] and (name or outputs.shape[:-1] != targets.shape):
        outputs = outputs.movedim(1, -1)
    if outputs.ndim < 2 or outputs.shape[:-1].numel() != targets.numel():
        raise TrialError(
            f"Outputs of shape {tuple(outputs.shape)} are not class scores for targets of shape {tuple(targets.shape)}."
        )
    scores, labels = outputs.reshape(-1, outputs.shape[-1]), targets.flatten().long()
    ignored = getattr(loss, "ignore_index", getattr(loss, "keywords", {}).get("ignore_index", -100))
    if ignored < 0 and labels.min() >= 0:
        return scores, labels
    known = (labels != ignored) & (labels >= 0)
    return scores[known], labels[known]


def _sums_to_one(targets: Tensor) -> bool:
    return targets.ndim > 1 and bool(((targets.sum(1) - 1).abs() < 1e-3).all())


def _predictions(outputs: Tensor, targets: Tensor, loss: Any) -> tuple[Tensor, Tensor]:
    scores, labels = _class_scores(outputs, targets, loss)
    if scores.ndim > 1:
        # NumPy's argmax over short rows takes a fifth of the time of PyTorch's.
        return torch.from_numpy(scores.numpy().argmax(1)), labels
    are_logits = loss_name(loss) == "binary_cross_entropy_with_logits" or ((scores < 0) | (scores > 1)).any()
    threshold = 0.0 if are_logits and loss_name(loss) != "mse_loss" else 0.5
    return (scores > threshold).long(), labels


def accuracy(outputs: Tensor, targets: Tensor, loss: Any) -> Any:
    predictions, labels = _predictions(outputs, targets, loss)
    return (predictions.numpy() == labels.numpy()).mean()


def f1(outputs: Tensor, targets: Tensor, loss: Any) -> Tensor:
    """Of the positive class if there are two classes, else the mean over the classes that occur."""
    predictions, labels = _predictions(outputs, targets, loss)
    classes = max(2, int(predictions.max()) + 1, int(labels.max()) + 1)
    right, predicted, present = (
        part.bincount(minlength=classes).double() for part in (labels[predictions == labels], predictions, labels)
    )
    by_class = 2 * right / (predicted + present)
    return by_class[1].nan_to_num() if classes == 2 else by_class.nanmean()


def auc(outputs: Tensor, targets: Tensor, loss: Any) -> Tensor:
    """The area under the ROC curve. With several classes or labels, the mean of each against the rest."""
    scores, labels = _class_scores(outputs, targets, loss)
    if scores.ndim > 1:
        scores = scores.double().log_softmax(1)
        pairs = [(scores[:, label], labels == label) for label in range(scores.shape[1])]
    else:
        columns = outputs.shape[1] if outputs.ndim == 2 and outputs.numel() == len(labels) else 1
        pairs = list(zip(scores.view(-1, columns).T, labels.view(-1, columns).T == 1, strict=True))
    areas = []
    for score, positive in pairs:
        if positive.any() and not positive.all():
            negatives, positives = score[~positive].sort().values, score[positive]
            beaten = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
            areas.append(beaten.double().mean() / (2 * len(negatives)))
    if not areas:
        raise UsageError("The metric 'auc' needs both positive and negative examples in the data.")
    return torch.stack(areas).mean()


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.numel() != targets.numel():
        raise TrialError(
            f"A regression metric needs outputs and targets of one shape, not {tuple(outputs.shape)} and "
            f"{tuple(targets.shape)}."
        )
    return outputs.double().reshape(targets.shape) - targets.double()


def mse(outputs: Tensor, targets: Tensor, loss: Any) -> Tensor:
    return _errors(outputs, targets).square().mean()


def rmse(outputs: Tensor, targets: Tensor, loss: Any) -> Tensor:
    return mse(outputs, targets, loss).sqrt()


def mae(outputs: Tensor, targets: Tensor, loss: Any) -> Tensor:
    return _errors(outputs, targets).abs().mean()


def r2(outputs: Tensor, targets: Tensor, loss: Any) -> Tensor:
    """The share of variance explained, averaged over the outputs."""
    unexplained = _errors(outputs, targets).square().mean(0)
    return (1 - unexplained / targets.double().var(0, correction=0)).mean()


BUILT_IN = {metric.__name__: metric for metric in (accuracy, auc, f1, mae, mse, r2, rmse)}


def named_metrics(metrics: Iterable[str | Metric] | Mapping[str, str | Metric]) -> dict[str, str | Metric]:
    """Each metric under the name that it is reported by."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
        pairs = [(_name_of(metric), metric) for metric in listed]
    named: dict[str, str | Metric] = {}
    for name, metric in pairs:
        if name == metric == "loss":
            continue
        if not callable(metric) and metric not in BUILT_IN:
            raise UsageError(
                f"Unknown metric {metric!r}.{suggest(str(metric), BUILT_IN)} Use one of "
                f"{', '.join(BUILT_IN)}, or a function f(outputs, targets)."
            )
        if name in RESERVED or named.get(name, metric) != metric:
            raise UsageError(f"The metric name {name!r} is taken. Name your metrics: metrics={{'name': f}}.")
        named[name] = metric
    return named


def _name_of(metric: Any) -> str:
    function = getattr(metric, "func", metric)
    return metric if isinstance(metric, str) else getattr(function, "__name__", type(function).__name__)
