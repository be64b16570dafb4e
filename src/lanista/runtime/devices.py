"""Which processors to use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from lanista.errors import UsageError
from lanista.runtime.seeding import private_generators
from lanista.runtime.startup import sparing_old_objects

CPU = torch.device("cpu")
ANY_GPU = torch.device("cuda")
"""Stands for a GPU that nobody asked for, so a candidate that is faster on the CPU may stay there."""


def resolve_device(device: Any) -> torch.device:
    """The device that the user named, or else CUDA if there is one."""
    if device is None:
        return ANY_GPU if torch.cuda.is_available() else CPU
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UsageError(f"device={device!r} cannot be used here. Try device='cpu'. ({error})") from None


def spare_gpus(device: torch.device) -> list[str]:
    """The other GPUs that a search may use, as CUDA_VISIBLE_DEVICES names them. None if the user named a device."""
    if device != ANY_GPU or torch.cuda.device_count() < 2 or torch.cuda.current_device():
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else list(map(str, range(count))))[1:count]


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return psutil.virtual_memory().available
    return _free_on_gpu(None)


def _free_on_gpu(device: torch.device | None) -> int:
    """With what PyTorch has cached there. None is the current GPU."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def room_for_one_of(count: int, device: torch.device) -> int:
    """The bytes that each of `count` workers on this machine may still take, within any limits that it has."""
    if device.type == "cuda":
        return _free_on_gpu(device)
    rooms, process = [free_bytes(CPU) // count], psutil.Process()
    with contextlib.suppress(OSError, ValueError):  # not in a container, or it has no limit
        limit, statistics = (Path("/sys/fs/cgroup", name).read_text() for name in ("memory.max", "memory.stat"))
        rooms.append((int(limit) - int(statistics.split()[1])) // count)
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        limits = [
            (process.rlimit(kind)[0], size)
            for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data))
        ]
        rooms += [limit - size for limit, size in limits if limit != psutil.RLIM_INFINITY]
    return max(1, min(rooms))


def device_for(model: nn.Module, device: Any) -> torch.device:
    """The device that the user named, or else the one that the model is on, or else CUDA if there is one."""
    home = device_of(model)
    return resolve_device(home if device is None and home != CPU else device)


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), CPU)


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[None]:
    """Train on `device`, and leave the caller's random state, thread count and grad mode as they were."""
    threads = torch.get_num_threads()
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    try:
        with current, private_generators(), torch.inference_mode(False), torch.enable_grad(), sparing_old_objects():
            yield
    finally:
        torch.set_num_threads(threads)
