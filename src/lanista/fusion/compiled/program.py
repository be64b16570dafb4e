"""Programs: lists of kernel calls, with their temporaries placed in one arena by liveness."""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lanista.fusion.compiled.interpreter import WORDS, interpreter
from lanista.fusion.compiled.kernel import Kernel
from lanista.graph.liveness import assign_offsets

_LINE = 64
_thread = threading.local()


@dataclass(slots=True, eq=False)
class Slot:
    """A temporary. It lives in the arena of whichever thread runs the program."""

    size: int
    """In bytes."""


@dataclass(frozen=True, slots=True)
class Port:
    """An array that is supplied for each run, such as the data."""

    name: Hashable


STEP = Port("step")
"""One integer: the number of the step within the run."""

Operand = Slot | Port | Tensor | np.ndarray | int | None
Instruction = tuple[Kernel, tuple[Operand, ...]]


def _extent(array: Tensor | np.ndarray) -> tuple[int, int]:
    if isinstance(array, Tensor):
        assert array.is_cpu and array.is_contiguous()
        return array.data_ptr(), array.nbytes
    assert array.flags.c_contiguous
    return array.ctypes.data, array.nbytes


def _padded(slot: Slot) -> int:
    return -(-slot.size // _LINE) * _LINE


class Program:
    """Instructions ready to run. It keeps alive all the memory that they name. `kept` slots can be read after."""

    def __init__(self, instructions: list[Instruction], kept: list[Slot]) -> None:
        slots = [[operand for operand in operands if type(operand) is Slot] for _, operands in instructions]
        self._offsets, self.arena_bytes = assign_offsets([*slots, kept], _padded)
        self._held: list[Any] = []
        self._ports: list[tuple[int, Port, int]] = []
        self._interpret = interpreter()
        words: list[int] = []
        in_arena: list[int] = []
        for kernel, operands in instructions:
            end = len(words) + WORDS
            words.append(kernel.address)
            for operand, element_bytes in zip(operands, kernel.element_bytes, strict=True):
                if isinstance(operand, Slot):
                    in_arena.append(len(words))
                    words += self._offsets[operand], operand.size // element_bytes
                elif not element_bytes:
                    words.append(operand)  # type: ignore[arg-type]
                else:
                    words += self._span(operand, element_bytes, len(words))
            assert len(words) <= end
            words += [0] * (end - len(words))
        self._code, self._in_arena = np.array(words, np.int64), np.array(in_arena, np.int64)
        self.length = len(instructions)

    def _span(self, operand: Any, element_bytes: int, position: int) -> tuple[int, int]:
        if isinstance(operand, Port):
            self._ports.append((position, operand, element_bytes))
        if operand is None or isinstance(operand, Port):
            return 0, 0
        self._held.append(operand.untyped_storage() if isinstance(operand, Tensor) else operand)
        address, size = _extent(operand)
        return address, size // element_bytes

    def run(self, steps: int, arrays: Mapping[Port, Any], stop: np.ndarray, length: int | None = None) -> None:
        """Run the first `length` instructions `steps` times, or until `stop[0]` is set."""
        if getattr(_thread, "size", -1) < self.arena_bytes:
            _thread.arena, _thread.size = (
                torch.zeros(self.arena_bytes + 1, dtype=torch.uint8, device="cpu"),
                self.arena_bytes,
            )
        code, step = self._code.copy(), np.zeros(1, np.int64)
        code[self._in_arena] += _thread.arena.data_ptr()
        extents = {port: _extent(array) for port, array in {**arrays, STEP: step}.items()}
        for position, port, element_bytes in self._ports:
            address, size = extents[port]
            code[position], code[position + 1] = address, size // element_bytes
        self._interpret(code, self.length if length is None else length, steps, step, stop)

    def read(self, slot: Slot) -> np.ndarray:
        """The floats that this thread's last run left in `slot`."""
        start = self._offsets[slot]
        return _thread.arena.numpy()[start : start + slot.size].view(np.float32)
