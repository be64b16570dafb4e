"""How a program holds its tensors."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.compiled.program import Slot
from lanista.fusion.compiled.vectors import LANES

FLAT = 0
# Integers and booleans travel as float32, which holds them exactly, with room to add them.
LARGEST_INTEGER = 2**22
_LARGEST = torch.finfo(torch.float32).max
DTYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)


@dataclass(slots=True, eq=False)
class Buffer:
    """A tensor in a program, whose elements in order are `rows` for each of `samples`.

    What does not depend on the batch is either one sample, or FLAT: plain floats, as a weight is.
    """

    data: Any
    rows: int
    samples: int
    needs_gradient: bool = False
    gradient: Slot | None = None
    owns_gradient: bool = False

    @property
    def groups(self) -> int:
        return -(-self.samples // LANES)

    def blank(self) -> Slot:
        """A new temporary of the same size."""
        return Slot(4 * self.rows * (self.groups * LANES or 1))

    def detached(self) -> "Buffer":
        return Buffer(self.data, self.rows, self.samples) if self.needs_gradient else self


@dataclass(slots=True, eq=False)
class View:
    """Some rows of a buffer, in some order. They are only copied if a kernel needs them."""

    base: Buffer
    rows: np.ndarray
    blocks: int = 1
    """Above one, the tensor's order is [block][sample][row], as when time comes before the batch."""
    copy: Buffer | None = None

    def detached(self) -> "View":
        return View(self.base.detached(), self.rows, self.blocks) if self.base.needs_gradient else self


@functools.lru_cache(maxsize=64)
def in_order(count: int) -> np.ndarray:
    return np.arange(count)


def as_floats(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() and tensor.numel() and tensor.long().abs().max() > LARGEST_INTEGER:
        raise Unsupported(f"it uses integers above {LARGEST_INTEGER:,}")
    return tensor.detach().to(torch.float32).contiguous()


def numbers(*values: float) -> np.ndarray:
    """Settings for a kernel. Those beyond the range of float32 become infinite."""
    return np.array([value if abs(value) <= _LARGEST else value * math.inf for value in values], np.float32)
