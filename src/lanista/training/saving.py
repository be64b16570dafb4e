"""Weights and checkpoints as safetensors. What is not a tensor goes in the header, as JSON."""

import contextlib
import functools
import io
import json
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from lanista.errors import LanistaError, TrialError
from lanista.graph.contents import original_of
from lanista.runtime.devices import device_of
from lanista.runtime.startup import without_loading_dynamo
from lanista.training.learner import Learner

Taken = TypeVar("Taken")
FORMAT_VERSION = 1
CHOICES: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""The choices of each model restored from a trial, for a task that asks for them again."""


class Checkpointer:
    """Spaces checkpoints a second or more apart, and so that they take under 2% of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 1.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def take_if_due(self, packing: Callable[[], "Packed"]) -> "Packed | None":
        return self.take(packing) if self.is_due else None

    def take(self, packing: Callable[[], Taken]) -> Taken:
        start = time.monotonic()
        packed = packing()
        # Writing it will take about as long again.
        self._due = start + max(1.0, 100 * (time.monotonic() - start))
        return packed


@dataclass
class Packed:
    """A safetensors file, and by file name the frozen weights that it refers to and others may share."""

    data: bytes
    frozen: dict[str, Tensor | bytes] = field(default_factory=dict)

    def frozen_file(self, name: str) -> bytes:
        content = self.frozen[name]
        return content if isinstance(content, bytes) else pack(content).data

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.data, {name: self.frozen_file(name) for name in self.frozen})


class Deferred(Packed):
    """Packed only if somebody wants it, so `state` must give the same later."""

    def __init__(self, state: Callable[[], Any]) -> None:
        self._state, self.frozen = state, {}

    @functools.cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return pack(self._state()).data


def pack(tree: Any, frozen_apart: bool = False) -> Packed:
    """Nested dicts, lists and tuples of tensors and plain values. Tied tensors are stored once."""
    tensors, header, frozen = _flattened(tree, frozen_apart)
    return Packed(safetensors.torch.save(tensors, header), frozen)


def write(tree: Any, file: Path) -> None:
    """As `pack`, straight from the tensors' own memory."""
    tensors, header, _ = _flattened(tree, frozen_apart=False)
    try:
        safetensors.torch.save_file(tensors, file, header)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


def _flattened(tree: Any, frozen_apart: bool) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Tensor | bytes]]:
    frozen: dict[str, Tensor | bytes] = {}
    needed: set[str] = set()
    tensors: dict[str, Tensor] = {}
    names: dict[Any, str] = {}
    memories: set[int] = set()

    def encode(item: Any, path: str) -> Any:
        if isinstance(item, Tensor) and frozen_apart and (original := original_of(item)):
            frozen[name := f"frozen-{original.digest}.safetensors"] = original.tensor
            return {"file": name}
        if isinstance(item, Tensor):
            dense = item.detach() if item.layout == torch.strided else item.detach().to_dense()
            identity = dense.untyped_storage()._cdata, dense.storage_offset(), dense.shape, dense.stride(), dense.dtype
            if identity not in names or item.layout != torch.strided:
                names[identity] = path
                # safetensors refuses tensors that share memory, or that are a part of theirs.
                is_own = identity[0] not in memories and dense.nbytes == dense.untyped_storage().nbytes()
                # It also asks for an address, which would end the sharing of a copy-on-write tensor.
                is_shared = torch._C._is_cow_tensor(dense)  # type: ignore[attr-defined]
                is_ready = is_own and dense.is_contiguous() and not is_shared
                tensors[path] = dense.to("cpu", memory_format=torch.contiguous_format, copy=not is_ready)
                memories.add(identity[0])
            return {"tensor" if item.layout == torch.strided else "sparse": names[identity]}
        if isinstance(item, Packed):
            tensors[path] = torch.frombuffer(bytearray(item.data), dtype=torch.uint8)
            frozen.update(item.frozen)
            needed.update(files_needed(io.BytesIO(item.data)))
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
    return tensors, header | {"needs": " ".join(sorted(needed | set(frozen)))}, frozen


def unpack(data: bytes | Path, folder: Path | None = None, read: Callable[[Path], bytes] = Path.read_bytes) -> Any:
    """`folder` is where any frozen weights are, and `read` fetches them. A file's tensors are read when used."""
    with reporting_damage():
        tensors = safetensors.torch.load_file(data) if isinstance(data, Path) else safetensors.torch.load(data)
        with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as file:
            header = _header(file)
        if int(header["format_version"]) > FORMAT_VERSION:
            raise LanistaError("These weights were saved by a newer Lanista. Upgrade to read them.")
        tree = json.loads(header["tree"])

    def decode(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind in ("tensor", "sparse"):
            return tensors[content] if kind == "tensor" else tensors[content].to_sparse()
        if kind == "bytes":
            return Packed(tensors[content].numpy().tobytes())
        if kind == "file":
            with contextlib.suppress(OSError):
                if folder is not None:
                    return unpack(read(folder / Path(content).name))
            raise LanistaError(f"The saved weights need {content}, which is missing from the study's folder.")
        if kind == "dict":
            return {key: decode(value) for key, value in content}
        return (list if kind == "list" else tuple)(map(decode, content))

    with reporting_damage():
        return decode(tree)


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise LanistaError(f"The saved weights are damaged, or were not saved by Lanista: {error!r:.300}") from None


def _header(file: BinaryIO) -> dict[str, str]:
    return json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**27)))["__metadata__"]


def files_needed(file: BinaryIO) -> list[str]:
    """The frozen weights that a file refers to. None if it is damaged."""
    try:
        return _header(file)["needs"].split()
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return []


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
