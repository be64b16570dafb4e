"""The geometry of a sliding window, as tables of positions."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Sizes = tuple[int, ...]


def each_dimension(setting: Any, count: int) -> Sizes:
    listed = (setting,) if isinstance(setting, int) else tuple(setting)
    return listed * count if len(listed) == 1 else listed


@dataclass(frozen=True)
class Window:
    inputs: Sizes
    outputs: Sizes
    size: Sizes
    stride: Sizes
    padding: Sizes
    """Before the first input. What comes after the last follows from `outputs`."""
    dilation: Sizes
    is_transposed: bool = False
    """Whether it slides over the outputs instead, and each input is spread through it."""

    @staticmethod
    def of(inputs: Sizes, outputs: Sizes, size: Any, stride: Any, padding: Any, dilation: Any) -> "Window":
        size, stride, dilation = (each_dimension(setting, len(inputs)) for setting in (size, stride, dilation))
        if isinstance(padding, str):
            padding = [(taps - 1) * gap // 2 * (padding == "same") for taps, gap in zip(size, dilation, strict=True)]
        return Window(inputs, outputs, size, stride, each_dimension(padding, len(inputs)), dilation)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    def by_dimension(self) -> list["Window"]:
        """Windows that each slide along one dimension, the last first, and together make this one."""

        def only(axis: int, settings: Sizes, neutral: int) -> Sizes:
            return tuple(setting if at == axis else neutral for at, setting in enumerate(settings))

        return [
            Window(
                self.inputs[: axis + 1] + self.outputs[axis + 1 :], self.inputs[:axis] + self.outputs[axis:],
                only(axis, self.size, 1), only(axis, self.stride, 1), only(axis, self.padding, 0), self.dilation,
            )
            for axis in reversed(range(len(self.size)))
        ]  # fmt: skip

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """For each output position and tap, the input position, or -1 in the padding."""
        if self.is_transposed:
            return replace(self, inputs=self.outputs, outputs=self.inputs, is_transposed=False).readers
        places = grid(self.outputs, self.stride)[:, :, None] + grid(self.size, self.dilation)[:, None, :]
        places -= np.reshape(self.padding, (-1, 1, 1))
        inside = ((places >= 0) & (places < np.reshape(self.inputs, (-1, 1, 1)))).all(0)
        return np.where(inside, np.ravel_multi_index(tuple(places), self.inputs, "clip"), -1)

    @functools.cached_property
    def readers(self) -> np.ndarray:
        """For each input position and tap, the output position that reads it there, or -1."""
        table = np.full((math.prod(self.inputs), self.taps), -1)
        positions, taps = np.nonzero(self.sources >= 0)
        table[self.sources[positions, taps], taps] = positions
        return table


def crossed(tables: list[np.ndarray], lengths: Sizes) -> np.ndarray:
    """From each dimension's input positions for each output position, those of the whole. -1 stands for none."""
    whole = np.zeros((1, 1), np.int64)
    for table, length in zip(tables, lengths, strict=True):
        earlier, later = whole[:, None, :, None], table[None, :, None, :]
        whole = np.where((earlier >= 0) & (later >= 0), earlier * length + later, -1).reshape(
            len(whole) * len(table), -1
        )
    return whole


def grid(counts: Sizes, steps: Sizes) -> np.ndarray:
    """The coordinates of a lattice, a line for each dimension."""
    return np.indices(counts).reshape(len(counts), -1) * np.reshape(steps, (-1, 1))
