"""Weights and checkpoints as safetensors. What is not a tensor goes in the header, as JSON."""

import json
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lanista.errors import LanistaError, TrialError
from lanista.runtime.devices import device_of
from lanista.runtime.startup import without_loading_dynamo
from lanista.training.learner import Learner

FORMAT_VERSION = 1
CHOICES: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""The choices of each model restored from a trial, for a task that asks for them again."""


class Checkpointer:
    """Spaces checkpoints a second or more apart, and so that they take under 2% of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 1.0

    def take_if_due(self, state: Callable[[], Any], force: bool = False) -> bytes | None:
        start = time.monotonic()
        if start < self._due and not force:
            return None
        packed = pack(state())
        # Writing it will take about as long again.
        self._due = start + max(1.0, 100 * (time.monotonic() - start))
        return packed


def pack(tree: Any) -> bytes:
    """Nested dicts, lists and tuples of tensors and plain values. Tied tensors are stored once."""
    tensors: dict[str, Tensor] = {}
    names: dict[Any, str] = {}

    def encode(item: Any, path: str) -> Any:
        if isinstance(item, Tensor):
            dense = item.detach() if item.layout == torch.strided else item.detach().to_dense()
            identity = dense.data_ptr(), dense.shape, dense.stride(), dense.dtype
            if identity not in names or item.layout != torch.strided:
                names[identity] = path
                tensors[path] = dense.to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor" if item.layout == torch.strided else "sparse": names[identity]}
        if isinstance(item, bytes):
            tensors[path] = torch.frombuffer(bytearray(item), dtype=torch.uint8)
            return {"bytes": path}
        if isinstance(item, dict):
            return {"dict": [[key, encode(value, f"{path}/{key}")] for key, value in item.items()]}
        if isinstance(item, list | tuple):
            items = [encode(value, f"{path}/{index}") for index, value in enumerate(item)]
            return {"list" if isinstance(item, list) else "tuple": items}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if type(item).__module__ == "numpy":
            return encode(item.tolist(), path)
        raise TrialError(f"{path.lstrip('/')} is a {type(item).__name__}, which cannot be saved without pickle.")

    header = {"format_version": str(FORMAT_VERSION), "tree": json.dumps(encode(tree, ""))}
    return safetensors.torch.save(tensors, header)


def unpack(data: bytes) -> Any:
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        if int(header["format_version"]) > FORMAT_VERSION:
            raise LanistaError("These weights were saved by a newer Lanista. Upgrade to read them.")
        tree = json.loads(header["tree"])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise LanistaError(f"The saved weights are damaged, or were not saved by Lanista: {error!r}") from None

    def decode(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind in ("tensor", "sparse"):
            return tensors[content] if kind == "tensor" else tensors[content].to_sparse()
        if kind == "bytes":
            return tensors[content].numpy().tobytes()
        if kind == "dict":
            return {key: decode(value) for key, value in content}
        return (list if kind == "list" else tuple)(map(decode, content))

    return decode(tree)


def model_state(model: nn.Module) -> dict[str, Any]:
    """All that training can change in a model: its state dict, other buffers and numeric attributes."""
    weights = {name: value for name, value in model.state_dict().items() if not nn.parameter.is_lazy(value)}
    modules = {}
    for path, module in model.named_modules():
        numbers = {name: value for name, value in vars(module).items() if type(value) in (bool, int, float)}
        numbers.pop("training", None)
        unlisted = {name: module._buffers[name] for name in module._non_persistent_buffers_set}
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
