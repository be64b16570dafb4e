"""What is saved of a model and of a learner, and how often. `tensor_files` gives it a form on disk."""

import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from lanista.errors import LanistaError
from lanista.runtime.devices import device_of
from lanista.runtime.startup import without_loading_dynamo
from lanista.training.learner import Learner

Taken = TypeVar("Taken")


class Checkpointer:
    """Spaces checkpoints a second or more apart, and so that they take under 2% of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 1.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def take_if_due(self, packing: Callable[[], Taken]) -> Taken | None:
        return self.take(packing) if self.is_due else None

    def take(self, packing: Callable[[], Taken]) -> Taken:
        start = time.monotonic()
        packed = packing()
        # Writing it will take about as long again.
        self._due = start + max(1.0, 100 * (time.monotonic() - start))
        return packed


def model_state(model: nn.Module) -> dict[str, Any]:
    """All that training can change in a model: its state dict, other tensors and numeric attributes."""
    weights = {
        name: value for name, value in model.state_dict(keep_vars=True).items() if not nn.parameter.is_lazy(value)
    }
    modules = {}
    for path, module in model.named_modules():
        numbers = {name: value for name, value in vars(module).items() if type(value) in (bool, int, float)}
        numbers.pop("training", None)
        unlisted = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
        unlisted |= {name: value for name, value in vars(module).items() if type(value) is Tensor and value.is_leaf}
        modules[path] = {"class": type(module).__name__, "attributes": numbers | unlisted}
    return {"weights": weights, "modules": modules}


def load_model_state(model: nn.Module, state: dict[str, Any]) -> None:
    built = dict(model.named_modules())
    for path in {**built, **state["modules"]}:
        saved = state["modules"][path]["class"] if path in state["modules"] else "nothing"
        found = type(built[path]).__name__ if path in built else "nothing"
        if found.removeprefix("Lazy") != saved.removeprefix("Lazy"):
            raise LanistaError(f"The space now builds {found} at {path!r}, where the saved model had {saved}.")
    unused_lazy = {name: value for name, value in model.state_dict().items() if nn.parameter.is_lazy(value)}
    try:
        model.load_state_dict(unused_lazy | state["weights"])
    except RuntimeError as error:
        raise LanistaError(f"The saved weights do not fit the model that is built now. {error}") from error
    device = device_of(model)
    for path, saved in state["modules"].items():
        for name, value in saved["attributes"].items():
            if isinstance(value, Tensor) or getattr(built[path], name, None) != value:
                setattr(built[path], name, value.to(device) if isinstance(value, Tensor) else value)


def learner_state(learner: Learner) -> dict[str, Any]:
    """A checkpoint, taken between epochs."""
    with without_loading_dynamo():
        optimizer = learner.optimizer.state_dict()
    return {
        "model": model_state(learner.model),
        "optimizer": optimizer,
        "history": learner.history,
        "steps": learner.steps,
        "fused": learner.fused,
    }


def load_learner_state(learner: Learner, state: dict[str, Any]) -> None:
    # The schedule is replayed, because a scheduler may hold functions or reach into the model.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")
        for scores in state["history"]:
            learner.begin_epoch()
            while learner.steps < state["steps"] * scores["epoch"] // len(state["history"]):
                learner.schedule_step()
            learner.model.eval()
            learner.schedule_epoch(scores)
    learner.history, learner.fused = state["history"], state["fused"]
    load_model_state(learner.model, state["model"])
    learner.optimizer.load_state_dict(state["optimizer"])
