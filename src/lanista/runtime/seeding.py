"""Seeds for every global generator that user code may draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

GOLDEN = 0x9E3779B97F4A7C15
MASK = 2**64 - 1


def derive(seed: Any, *counters: Any) -> Any:
    """A 64-bit seed that is unrelated to that of any other arguments (SplitMix64's mixing).

    The last counter may be an array of uint64, which gives an array.
    """
    for counter in counters:
        seed = (seed + (counter + 1) * GOLDEN) & MASK
        seed = ((seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        seed = ((seed ^ (seed >> 27)) * 0x94D049BB133111EB) & MASK
        seed ^= seed >> 31
    return seed


def seed_everything(seed: int) -> None:
    # torch.manual_seed would do, but takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)


def generators_for(device: torch.device) -> list[torch.Generator]:
    """Those that PyTorch's calls draw from, in a model that is on `device`."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


@contextlib.contextmanager
def private_generators() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
