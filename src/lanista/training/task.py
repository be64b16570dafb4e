"""`Task`: all of training that is not the model."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from lanista.errors import UsageError, one_of, whole_number
from lanista.space.choose import Choose
from lanista.training.metrics import Metric, named_metrics
from lanista.training.sources import as_source

PRECISIONS = ("float32", "bfloat16")


class Parameters(list[nn.Parameter]):
    """A model's trainable parameters: a list to hand to an optimizer, which also knows their names."""

    def __init__(self, model: nn.Module) -> None:
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        super().__init__(trainable.values())
        self.names = list(trainable)

    def named(self) -> list[tuple[str, nn.Parameter]]:
        return list(zip(self.names, self, strict=True))


def default_optimizer(parameters: Parameters, choose: Choose) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters)


@dataclass(kw_only=True, eq=False, repr=False, frozen=True)
class Task:
    """The data, loss, optimizer and schedule with which every candidate trains. See docs/tasks.md."""

    train: Any
    valid: Any = None
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    step: Callable[[nn.Module, Any, Choose], tuple[torch.Tensor, Any]] | None = None
    optimizer: Callable[[Parameters, Choose], torch.optim.Optimizer] = default_optimizer
    scheduler: Callable[[torch.optim.Optimizer, Choose], Any] | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None
    metrics: Iterable[str | Metric] | Mapping[str, str | Metric] = ()
    epochs: int = 1
    steps_per_epoch: int | None = None
    batch_size: int | Callable[[Choose], int] = 64
    valid_batch_size: int | None = None
    drop_last: bool = False
    clip_norm: float | Callable[[Choose], float | None] | None = None
    clip_value: float | Callable[[Choose], float | None] | None = None
    precision: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        self._check_functions()
        self._check_settings()
        object.__setattr__(self, "metrics", named_metrics(self.metrics))
        as_source(self.train, "train")
        if self.valid is not None:
            as_source(self.valid, "valid")

    @property
    def metric_names(self) -> list[str]:
        return ["loss", *named_metrics(self.metrics)]

    @property
    def evaluation_batch_size(self) -> int:
        """The same for every candidate, so that no metric can depend on a candidate's batch size."""
        if self.valid_batch_size is not None:
            return self.valid_batch_size
        return 64 if callable(self.batch_size) else max(self.batch_size, min(64, 8 * self.batch_size))

    def _check_functions(self) -> None:
        if self.loss is None and self.step is None:
            raise UsageError("A Task needs loss=f(outputs, targets), or step=f(model, batch, choose).")
        if isinstance(self.loss, type):
            raise UsageError(f"loss is the class {self.loss.__name__}. Pass {self.loss.__name__}() instead.")
        if isinstance(self.loss, nn.Module) and any(weight.requires_grad for weight in self.loss.parameters()):
            raise UsageError(
                "The loss has trainable parameters, which candidates cannot share. Make it part of the "
                "model, and call it from step=f(model, batch, choose)."
            )
        forms = {
            "loss": "loss(outputs, targets)",
            "step": "step(model, batch, choose)",
            "optimizer": "optimizer(parameters, choose)",
            "scheduler": "scheduler(optimizer, choose)",
        }
        for name, form in forms.items():
            given = getattr(self, name)
            is_torch_class = isinstance(given, type) and given.__module__.startswith("torch.")
            if is_torch_class or not (callable(given) or (given is None and name != "optimizer")):
                raise UsageError(f"{name} must be a function {form}, not {given!r}.")

    def _check_settings(self) -> None:
        if self.scheduler is not None and self.scheduler_interval not in ("step", "epoch"):
            raise UsageError(
                "A scheduler needs scheduler_interval='step' or 'epoch', to say when it advances "
                f"(got {self.scheduler_interval!r})."
            )
        one_of("precision", self.precision, PRECISIONS)
        whole_number("epochs", self.epochs)
        for name in ("steps_per_epoch", "valid_batch_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if not callable(self.batch_size):
            whole_number("batch_size", self.batch_size)
        for name in ("clip_norm", "clip_value"):
            if not callable(getattr(self, name)):
                clipping_limit(name, getattr(self, name))

    def __repr__(self) -> str:
        return f"Task(epochs={self.epochs}, batch_size={self.batch_size}, metrics={self.metric_names})"


def clipping_limit(name: str, limit: Any) -> float | None:
    if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
        raise UsageError(f"{name} must be a number above 0 or None, not {limit!r}.")
    return None if limit is None else float(limit)
