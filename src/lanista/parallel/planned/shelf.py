"""Offloading what a forward pass saves for its backward pass, while the device goes on computing."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lanista.runtime.engine import Engine
from lanista.runtime.spilling import spill


class Shelf:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._memories: dict[int, list[Any]] = {}
        """Each storage once, as its bytes and their device."""

    def collecting(self, weights: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
        staying, memories = {weight.untyped_storage()._cdata for weight in weights}, self._memories

        def pack(tensor: Tensor) -> Any:
            is_plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
            if not is_plain or (storage := tensor.untyped_storage())._cdata in staying:
                return tensor.detach()
            flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            memory = memories.setdefault(storage._cdata, [flat, tensor.device])
            return memory, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

        return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)

    def offload(self) -> None:
        self._move(lambda flat, device: spill(flat))

    def prefetch(self) -> None:
        self._move(lambda flat, device: flat.to(device, copy=True))

    def wait(self) -> None:
        self._engine.wait(self)

    def let_go(self) -> None:
        """From here on autograd alone holds each tensor, and frees it after its use."""
        self.wait()
        self._memories.clear()

    def _move(self, moved: Any) -> None:
        def move() -> None:
            for memory in self._memories.values():
                memory[0] = moved(*memory)

        self._engine.push(move, writes=[self])


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    (flat, device), dtype, layout = packed
    return torch.empty(0, dtype=dtype, device=device).set_(flat.to(device).untyped_storage(), *layout)
