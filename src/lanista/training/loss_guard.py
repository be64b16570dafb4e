"""Catching the mistakes that PyTorch's losses let through: targets that broadcast, and labels out of range."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lanista.errors import TrialError
from lanista.training.batches import Chunk, Table
from lanista.training.losses import CLASS_LOSSES, LOSS_NAMES, without_ones

_ARITHMETIC = ("sub", "rsub", "mul", "rmul")


class LossGuard(TorchFunctionMode):
    """Watches one step for targets that would broadcast, and learns which labels its loss accepts."""

    def __init__(self) -> None:
        super().__init__()
        self._from_targets: dict[int, Tensor] = {}
        self._label_ids: set[int] = set()
        self._classes: int | None = None
        self._ignored = -100

    def watch(self, targets: Any) -> "LossGuard":
        self._from_targets = {id(targets): targets} if isinstance(targets, Tensor) else {}
        self._label_ids = set(self._from_targets)
        return self

    def check_labels(self, data: Chunk | Table) -> None:
        """Refuse labels that the loss has no class for. On a GPU they would end the whole process."""
        if self._classes is not None:
            _check_labels(data.labels, self._classes, self._ignored)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        name = getattr(func, "__name__", "").strip("_")
        if len(tensors) >= 2:
            self._inspect(name, tensors[0], tensors[1], kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and tensors and id(tensors[0]) in self._from_targets:
            self._from_targets[id(result)] = result
            if id(tensors[0]) in self._label_ids and name in ("long", "squeeze", "reshape", "view", "flatten"):
                self._label_ids.add(id(result))
        return result

    def _inspect(self, name: str, first: Tensor, second: Tensor, kwargs: dict[str, Any]) -> None:
        if name in CLASS_LOSSES:
            if not second.is_floating_point() and first.ndim:
                classes, ignored = first.shape[min(1, first.ndim - 1)], kwargs.get("ignore_index", -100)
                _check_labels(second.unique().tolist(), classes, ignored)
                if id(second) in self._label_ids:
                    self._classes, self._ignored = classes, ignored
        elif name in LOSS_NAMES:
            if first.shape != second.shape and second.ndim:
                raise _broadcast_error(first, second)
            # With weights or no reduction, other labels may be masked out.
            if name.startswith("binary") and kwargs.get("weight") is None and kwargs.get("reduction") != "none":
                _check_binary_labels(second)
        elif name in _ARITHMETIC:
            outputs, targets = (second, first) if id(first) in self._from_targets else (first, second)
            involved = outputs.grad_fn is not None and id(targets) in self._from_targets
            if involved and without_ones(outputs) == without_ones(targets) and _is_crossed(outputs, targets):
                raise _broadcast_error(outputs, targets)


def _is_crossed(first: Tensor, second: Tensor) -> bool:
    """Whether they pair every element with every other, as shapes (n, 1) and (n,) do."""
    return first.ndim != second.ndim and first.numel() > 1 and first.shape[-1] != second.shape[-1]


def _check_labels(labels: list[int], classes: int, ignored: int) -> None:
    wrong = [label for label in labels if label != ignored and not (0 <= label < classes and label % 1 == 0)]
    if wrong:
        raise TrialError(
            f"Label {wrong[-1]} is out of range: the model has {classes} outputs, so labels must be whole "
            f"numbers from 0 to {classes - 1}. Renumber the labels from 0, or give the last layer an output "
            "for each class."
        )


def _check_binary_labels(labels: Tensor) -> None:
    wrong = labels[(labels < -1e-3) | (labels > 1.001)]
    if len(wrong):
        raise TrialError(
            f"Label {float(wrong[0]):g} is out of range: binary cross-entropy needs labels from 0 to 1. Renumber "
            "the two classes as 0 and 1, or use cross_entropy for more."
        )


def _broadcast_error(outputs: Tensor, targets: Tensor) -> TrialError:
    return TrialError(
        f"Outputs of shape {tuple(outputs.shape)} and targets of shape {tuple(targets.shape)} would broadcast "
        "in the loss, comparing the wrong pairs. Give them one shape, with outputs.squeeze(-1) for instance."
    )
