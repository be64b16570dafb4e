"""Moving a tensor out of a device's memory."""

import tempfile

import torch
from torch import Tensor

_FEWEST_BYTES = 2**16


def spill(tensor: Tensor) -> Tensor:
    """An equal tensor in the host's memory, or if it is there already, in a nameless file that is read when used."""
    tensor = tensor.detach()
    if not tensor.is_cpu:
        return tensor.cpu()
    if tensor.layout != torch.strided or tensor.nbytes < _FEWEST_BYTES:
        return tensor
    tensor = dense(tensor)
    with tempfile.NamedTemporaryFile(prefix="lanista-") as file:
        file.write(bytes_of(tensor).numpy().data)
        file.flush()
        flat = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


def dense(tensor: Tensor) -> Tensor:
    """Its elements with no gaps or overlaps between them, and its axes in their order in memory."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.clone()


def bytes_of(tensor: Tensor) -> Tensor:
    """The memory of a dense tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
