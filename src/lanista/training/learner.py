"""The reference trainer: one candidate, stepped by plain PyTorch. Every faster path must equal it."""

import contextlib
import copy
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lanista.errors import TrialError, UsageError, whole_number
from lanista.graph.contents import original_of
from lanista.runtime.devices import device_of
from lanista.runtime.seeding import derive, seed_everything
from lanista.runtime.startup import without_loading_dynamo
from lanista.runtime.timing import Timings
from lanista.space.choose import Choose
from lanista.training.batches import Chunk, Placement, map_tensors, target_of
from lanista.training.dropout import CounterDropout, Dropouts
from lanista.training.loss_guard import LossGuard
from lanista.training.losses import check_loss, fit_targets, loss_name
from lanista.training.scoring import Prediction, score
from lanista.training.task import Parameters, Task, clipping_limit

Work = Iterator["Future[Any] | None"]
"""Work that yields None to let others run, or a future to be resumed when that is done."""

_STEPPING, _EVALUATING = 3, 4
_SECONDS_BETWEEN_PAUSES = 0.02


class Predictor:
    """Runs a model over data without training it, and scores the outputs."""

    dropout_mode = CounterDropout

    def __init__(self, model: nn.Module, task: Task, choose: Choose, seed: int, device: torch.device | None) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"A Task needs an nn.Module, but got {type(model).__name__}.")
        self.model, self.task, self.choose, self.seed = model, task, choose, seed
        if device is None:
            device = device_of(model)
        elif any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
            model.to(device)
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
        self.placement = Placement(device, dtype if dtype in (torch.float32, torch.float64) else None)
        self.loss_function: Any = task.loss
        if isinstance(task.loss, nn.Module) and list(task.loss.buffers()):
            self.loss_function = copy.deepcopy(task.loss).to(device, self.placement.dtype)
        self.guard, self.timings = LossGuard(), Timings()
        self._loss_name = loss_name(task.loss)
        self._predictions: list[Prediction] = []
        self._batches_predicted = 0
        self._restart_dropouts()

    @property
    def other_roots(self) -> tuple[Any, ...]:
        """Beside the model, where the state that a forward pass can read is reached from."""
        hooks = torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks
        return self.loss_function, self.task.step, hooks

    def forward(self, batch: Any, with_loss: bool = True) -> tuple[Any, Any, Any]:
        """The loss, outputs and targets of a batch. A step function always gives its loss."""
        with self.precision():
            if self.task.step is not None:
                result = self.task.step(self.model, batch, self.choose)
                if not (isinstance(result, tuple | list) and len(result) == 2):
                    raise UsageError("step(model, batch, choose) must return the pair (loss, outputs).")
                return result[0], _logits(result[1]), target_of(batch)
            if isinstance(batch, dict) and "labels" in batch:
                outputs = self.model(**{key: value for key, value in batch.items() if key != "labels"})
            elif isinstance(batch, tuple | list) and len(batch) > 1:
                outputs = self.model(*batch[:-1])
            else:
                raise UsageError(
                    "A batch must be (inputs..., target) or a dict with 'labels'. For any other, give the "
                    "Task a step(model, batch, choose)."
                )
            outputs = _logits(outputs)
            targets = fit_targets(self._loss_name, outputs, target_of(batch))
            return self.loss_function(outputs, targets) if with_loss else None, outputs, targets

    def begin_evaluation(self) -> None:
        self.model.eval()
        self._predictions, self._batches_predicted = [], 0
        self._restart_dropouts()

    def predict(self, chunk: Chunk) -> Work:
        self.guard.check_labels(chunk)
        yield from self._predict(chunk)

    def add_outputs(self, outputs: Any, targets: Any, count: int) -> None:
        """Of `count` examples that were predicted elsewhere, for a task with no step function."""
        self._add_prediction(None, outputs, fit_targets(self._loss_name, outputs, targets), count)

    def scores(self) -> dict[str, float]:
        predictions, self._predictions = self._predictions, []
        with self.timings.of("metrics"), torch.no_grad():
            return score(self.task, self.loss_function, predictions)

    def evaluation_key(self, ahead: Any = 0) -> Any:
        return derive(self.seed, _EVALUATING, self._batches_predicted + ahead)

    def _predict(self, chunk: Chunk, first: int = 0) -> Work:
        for step in range(first, chunk.steps):
            seed_everything(self.evaluation_key())
            with self.timings.of("PyTorch"), torch.no_grad(), self._dropouts:
                result = self.forward(chunk.batch(step, self.placement), with_loss=False)
            loss, outputs, targets = map_tensors(Tensor.detach, result)
            self._add_prediction(loss, outputs, targets, chunk.size(step))
            yield None

    def _add_prediction(self, loss: Any, outputs: Any, targets: Any, count: int, batches: int = 1) -> None:
        if self.task.step is not None and not self.task.metrics:
            outputs = targets = None
        self._predictions.append(Prediction(outputs, targets, count, loss))
        self._batches_predicted += batches

    def _restart_dropouts(self) -> None:
        self._dropouts = Dropouts(self.dropout_mode(), self.model, self.task.step)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.task.precision == "bfloat16":
            return torch.autocast(self.placement.device.type, torch.bfloat16)
        return contextlib.nullcontext()


class Learner(Predictor):
    """A model with its optimizer, schedule and history."""

    maximized: Sequence[str] = ()
    """The metrics that a search is to maximize."""

    def __init__(self, model: nn.Module, task: Task, choose: Choose, seed: int, device: torch.device | None) -> None:
        super().__init__(model, task, choose, seed, device)
        parameters = Parameters(model)
        if not parameters:
            raise TrialError("The model has no trainable parameters.")
        with without_loading_dynamo():
            self.optimizer = task.optimizer(parameters, choose)
        if not (hasattr(self.optimizer, "step") and hasattr(self.optimizer, "param_groups")):
            raise UsageError(f"optimizer(parameters, choose) must return an optimizer, not {self.optimizer!r}.")
        self.scheduler = task.scheduler(self.optimizer, choose) if task.scheduler else None
        if isinstance(self.scheduler, ReduceLROnPlateau) and (task.scheduler_interval == "step" or task.valid is None):
            raise UsageError("ReduceLROnPlateau needs validation data and scheduler_interval='epoch'.")
        self.batch_size = whole_number("batch_size", self._setting(task.batch_size))
        self.clip_norm = clipping_limit("clip_norm", self._setting(task.clip_norm))
        self.clip_value = clipping_limit("clip_value", self._setting(task.clip_value))
        self.history: list[dict[str, float]] = []
        self.steps = 0
        self.fused = False
        """Whether a fast path has trained it."""
        self.shared: str | None = None
        """The frozen modules whose outputs it takes from a cache."""
        self.reasons: dict[Hashable, str] = {}
        """Why parts of it ran in plain PyTorch."""
        self._loss_sum: Any = 0.0
        self._examples = 0
        self._pause_at = 0.0
        self._guarded = False
        self._parameters = list(model.parameters())
        own = set(self._parameters)
        self._outsiders = [one for group in self.optimizer.param_groups for one in group["params"] if one not in own]
        """What the optimizer trains beside the model, such as the weights of a loss."""

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.task.epochs

    @property
    def reason(self) -> str | None:
        return next(iter(self.reasons.values()), None)

    @property
    def weight_bytes(self) -> int:
        """What its weights add to the memory in use."""
        own = (weight for weight in self._parameters if not (nn.parameter.is_lazy(weight) or original_of(weight)))
        return sum(weight.nbytes for weight in own)

    @property
    def steps_scheduler(self) -> bool:
        return self.scheduler is not None and self.task.scheduler_interval == "step"

    def rehearse(self, chunk: Chunk) -> None:
        """One forward pass, so that a step function asks for its decisions."""
        self.model.train()
        batch = chunk.batch(0, self.placement)
        with self._stepping(batch, chunk):
            self.forward(batch)

    def begin_epoch(self) -> None:
        self.model.train()
        self._loss_sum, self._examples = 0.0, 0
        self._restart_dropouts()

    def train(self, chunk: Chunk) -> Work:
        self.guard.check_labels(chunk)
        try:
            yield from self._train(chunk)
        except ValueError as error:
            if "more than 1 value per channel" in str(error):
                error.add_note("Batch norm cannot train on one example. If that is a short last batch: drop_last=True.")
            raise
        self._loss_sum = float(self._loss_sum)
        if not math.isfinite(self._loss_sum) and not self._weights_are_finite():
            raise TrialError(
                f"The training loss became {self._loss_sum} in epoch {len(self.history) + 1}. The candidate "
                "diverged (try lower learning rates or clip_norm), or the data holds NaN or infinity."
            )

    def end_epoch(self) -> None:
        scores = self.scores() if self.task.valid is not None else {}
        self.history.append({"epoch": len(self.history) + 1, "train_loss": self._loss_sum / self._examples, **scores})
        if math.isnan(scores.get("loss", 0.0)):
            raise TrialError(
                f"The validation loss is nan after epoch {len(self.history)}. The candidate diverged, or the "
                "validation data holds NaN."
            )
        self.schedule_epoch(self.history[-1])

    def schedule_step(self) -> None:
        self.steps += 1
        if self.steps_scheduler:
            self.scheduler.step()  # type: ignore[union-attr]

    def schedule_epoch(self, scores: dict[str, float]) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(scores[self._rising_metric() if self.scheduler.mode == "max" else "loss"])
        elif self.scheduler is not None and self.task.scheduler_interval == "epoch":
            self.scheduler.step()

    def _rising_metric(self) -> str:
        names = self.maximized[:1] or self.task.metric_names[1:]
        if len(names) != 1:
            raise UsageError("ReduceLROnPlateau(mode='max') needs a metric to maximize, or a Task with exactly one.")
        return names[0]

    def step_key(self, ahead: Any = 0) -> Any:
        return derive(self.seed, _STEPPING, self.steps + ahead)

    def _train(self, chunk: Chunk, first: int = 0) -> Work:
        for step in range(first, chunk.steps):
            with self.timings.of("PyTorch"):
                if isinstance(self.optimizer, torch.optim.LBFGS):
                    loss = self.optimizer.step(lambda step=step: self._gradients(chunk, step))
                else:
                    loss = self._gradients(chunk, step)
                    self._update()
                self._count_step(loss, chunk.size(step))
            if step == first or time.monotonic() > self._pause_at:
                yield None
                self._pause_at = time.monotonic() + _SECONDS_BETWEEN_PAUSES

    def _update(self) -> None:
        self.optimizer.step()

    def _gradients(self, chunk: Chunk, step: int) -> Tensor:
        batch = chunk.batch(step, self.placement)
        with self._stepping(batch, chunk):
            loss = self._backward(self.forward(batch)[0])
        self._clip()
        return loss

    @contextlib.contextmanager
    def _stepping(self, batch: Any, chunk: Chunk) -> Iterator[None]:
        """The surroundings of a forward and backward pass."""
        seed_everything(self.step_key())
        for parameter in (*self._parameters, *self._outsiders):
            parameter.grad = None
        with self._dropouts:
            if self._guarded:
                yield
            else:
                with self.guard.watch(target_of(batch)):
                    yield
                self._guarded = True
                self.guard.watch(None).check_labels(chunk)

    def _backward(self, loss: Any) -> Tensor:
        check_loss(loss)
        # Given a tensor, backward would leave the dropout mode before recomputing checkpointed blocks.
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)])
        return loss.detach()

    def _clip(self) -> None:
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self.clip_norm)
        if self.clip_value is not None:
            nn.utils.clip_grad_value_(self._parameters, self.clip_value)

    def _count_step(self, loss: Tensor, size: int) -> None:
        # On a GPU, reading the loss would wait for the step.
        self._loss_sum += (loss.item() if loss.is_cpu else loss.detach().double().sum()) * size
        self._examples += size
        self.schedule_step()

    def _weights_are_finite(self) -> bool:
        """A batch whose labels are all ignored has a loss of NaN, yet does no harm."""
        return all(bool(parameter.isfinite().all()) for parameter in self._parameters)

    def _setting(self, setting: Any) -> Any:
        return setting(self.choose) if callable(setting) else setting


def _logits(outputs: Any) -> Any:
    return outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", outputs)
