"""Tensors by content: noticing changes, naming equal ones, and holding equal frozen weights once."""

import ctypes
import functools
import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

SHARED_BYTES = 2**16
"""Smaller weights are not worth sharing."""
_WORDS = {1: torch.uint8, 2: torch.int16}


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, while it lives. Asking for an address would count as a write."""
    return tensor.untyped_storage()._cdata


def stamp(tensor: Tensor) -> tuple[int, int]:
    """Changes when a tensor's contents do. The version alone misses batch norm's writes and those to `.data`."""
    if original := original_of(tensor):
        return tensor._version, original.checksum
    flat = tensor.detach().reshape(-1).contiguous()
    bits = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    return tensor._version, int(bits.sum(dtype=torch.int32))


def digest(tensor: Tensor) -> str:
    """A name for a tensor's shape, type and contents."""
    if original := original_of(tensor):
        return original.digest
    return hashed(tensor, f"{tuple(tensor.shape)} {tensor.dtype}".encode())[:32]


def hashed(tensor: Tensor, prefix: bytes = b"") -> str:
    """The SHA-256 of its elements in order. They are read by address, as NumPy's view would end any sharing."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if type(dense) is not Tensor or dense.is_quantized:
        dense = dense.dequantize() if dense.is_quantized else torch.empty(dense.shape, dtype=dense.dtype).copy_(dense)
    start = _address(dense) + dense.storage_offset() * dense.element_size()
    result = hashlib.sha256(prefix)
    result.update((ctypes.c_char * dense.nbytes).from_address(start))
    return result.hexdigest()


class Original:
    """The one copy of some frozen weights, which nothing ever writes to."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.checksum = tensor.clone(), stamp(tensor)[1]
        self.derived: dict[Any, Tensor] = {}
        """Other forms of it, which fast paths keep here so that candidates share them."""

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.tensor)


_originals: "weakref.WeakValueDictionary[Any, Original]" = weakref.WeakValueDictionary()
# Unlike data_ptr, this does not count as a write.
_address = torch._C._data_address  # type: ignore[attr-defined]
_copies = WeakIdKeyDictionary()


def original_of(tensor: Tensor) -> Original | None:
    """The original that a tensor shares its memory with, as long as nothing has written to the tensor."""
    original = _copies.get(tensor)
    return original if original is not None and _address(tensor) == _address(original.tensor) else None


def is_shareable(tensor: Tensor) -> bool:
    is_frozen = type(tensor) is nn.Parameter and not tensor.requires_grad and tensor.layout == torch.strided
    return is_frozen and tensor.nbytes >= SHARED_BYTES and not tensor.is_meta


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """Whole words are compared where they can be, because `equal` takes an element at a time."""
    if first.is_contiguous() and not (first.nbytes % 8 or second.storage_offset()):
        first, second = (tensor.detach().view(-1).view(torch.int64) for tensor in (first, second))
    return first.equal(second)


def share(source: Tensor, twin: nn.Parameter) -> nn.Parameter:
    """Give `twin` the contents of `source`, in memory that equal weights share until one is written to."""
    original = original_of(source)
    if original is None:
        key = source.shape, source.stride(), source.dtype, source.device, stamp(source)[1]
        original = _originals.get(key)
        if original is None or not _same_bits(original.tensor, source):
            original = _originals[key] = Original(source.detach())
    twin.data = original.tensor._lazy_clone()
    _copies[twin] = original
    return twin
