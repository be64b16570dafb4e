"""Trees of tensors as safetensors files. What is not a tensor goes in the header, as JSON."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from lanista.errors import LanistaError, TrialError
from lanista.graph.contents import memory_of, original_of

FORMAT_VERSION = 1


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
    flat = _Flattened(tree, frozen_apart)
    return Packed(safetensors.torch.save(flat.tensors, flat.header), flat.frozen)


def write(tree: Any, file: Path) -> None:
    """As `pack`, straight from the tensors' own memory."""
    flat = _Flattened(tree, frozen_apart=False)
    try:
        safetensors.torch.save_file(flat.tensors, file, flat.header)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


class _Flattened:
    """A tree as its tensors by name, a header that says where each belongs, and the frozen weights left out."""

    def __init__(self, tree: Any, frozen_apart: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.frozen: dict[str, Tensor | bytes] = {}
        self._frozen_apart = frozen_apart
        self._needed: set[str] = set()
        self._names: dict[Any, str] = {}
        self._memories: set[int] = set()
        self.header = {"format_version": str(FORMAT_VERSION), "tree": json.dumps(self._encode(tree, ""))}
        self.header["needs"] = " ".join(sorted(self._needed | set(self.frozen)))

    def _encode(self, item: Any, path: str) -> Any:
        if isinstance(item, Tensor) and self._frozen_apart and (original := original_of(item)):
            self.frozen[name := f"frozen-{original.digest}.safetensors"] = original.tensor
            return {"file": name}
        if isinstance(item, Tensor):
            return {"tensor" if item.layout == torch.strided else "sparse": self._store(item, path)}
        if isinstance(item, Packed):
            self.tensors[path] = torch.frombuffer(bytearray(item.data), dtype=torch.uint8)
            self.frozen.update(item.frozen)
            self._needed.update(files_needed(io.BytesIO(item.data)))
            return {"bytes": path}
        if isinstance(item, dict):
            return {"dict": [[key, self._encode(value, f"{path}/{key}")] for key, value in item.items()]}
        if isinstance(item, list | tuple):
            items = [self._encode(value, f"{path}/{index}") for index, value in enumerate(item)]
            return {"list" if isinstance(item, list) else "tuple": items}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if type(item).__module__ == "numpy":
            return self._encode(item.tolist(), path)
        raise TrialError(f"{path.lstrip('/')} is a {type(item).__name__}, which cannot be saved without pickle.")

    def _store(self, tensor: Tensor, path: str) -> str:
        """Returns its name in the file: `path`, unless it is tied to an earlier one."""
        dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
        memory = memory_of(dense)
        identity = memory, dense.storage_offset(), dense.shape, dense.stride(), dense.dtype
        if identity not in self._names or tensor.layout != torch.strided:
            self._names[identity] = path
            # safetensors refuses tensors that share memory, or that are a part of theirs.
            is_own = memory not in self._memories and dense.nbytes == dense.untyped_storage().nbytes()
            # It also asks for an address, which would end the sharing of a copy-on-write tensor.
            is_shared = torch._C._is_cow_tensor(dense)  # type: ignore[attr-defined]
            is_ready = is_own and dense.is_contiguous() and not is_shared
            self.tensors[path] = dense.to("cpu", memory_format=torch.contiguous_format, copy=not is_ready)
            self._memories.add(memory)
        return self._names[identity]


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
    """The frozen weights that a file refers to, or none if it is damaged."""
    try:
        return _header(file)["needs"].split()
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return []
