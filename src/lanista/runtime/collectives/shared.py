"""Collectives among the processes of one machine, through shared memory.

Ranks meet at a barrier of counters. Data goes through a slot for each rank, small enough to stay in cache. There are
two sets of slots, used in turn, so that one barrier for each piece is enough.
"""

import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from lanista.errors import WorkerError
from lanista.runtime.collectives.segments import Address, Segment

OPERATIONS: dict[str, Any] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum, "product": torch.mul}
_SLOT_BYTES, _SMALL_BYTES, _MESSAGE_BYTES = 2**19, 2**15, 2**14
# A rank's counters take two cache lines: the barriers it has reached, the tags of the latest two, its process number.
_WORDS, _TAGS, _PROCESS = 16, 1, 3
_SPINS, _SECONDS_OF_YIELDING = 100, 0.02


def _header_bytes(size: int) -> int:
    return _MESSAGE_BYTES + 8 * _WORDS * size


class SharedChannel:
    def __init__(self, segment: Segment, rank: int, size: int, timeout: float) -> None:
        self.segment, self.rank, self.size, self._timeout = segment, rank, size, timeout
        self._words = memoryview(segment.memory)[_MESSAGE_BYTES : _header_bytes(size)].cast("q")
        self._words[rank * _WORDS + _PROCESS] = os.getpid()
        self._peers = [peer for peer in range(size) if peer != rank]
        self._slots = segment.bytes[_header_bytes(size) :].view(2, size, _SLOT_BYTES)
        self._typed: dict[torch.dtype, list[list[Tensor]]] = {}
        self._buffers: list[Tensor] = []
        self._reached = self._turn = 0
        self._fence = threading.Lock()
        self._alarm = segment.memory

    @staticmethod
    def new_segment(size: int) -> Segment:
        return Segment.create(_header_bytes(size) + 2 * size * _SLOT_BYTES)

    def twin(self) -> "SharedChannel":
        twin = SharedChannel(
            self._common(self.new_segment(self.size) if self.rank == 0 else None), self.rank, self.size, self._timeout
        )
        twin._alarm = self._alarm
        return twin

    def buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        """Zeros that the other ranks can reach, so that reducing them needs no copy."""
        row = -(-max(count, 1) * dtype.itemsize // 4096) * 4096
        rows = self._common(Segment.create(self.size * row) if self.rank == 0 else None).bytes.view(self.size, row)
        self._buffers.append(rows)
        return rows[self.rank].view(dtype)[:count]

    def forget_buffers(self) -> None:
        self._buffers.clear()

    def abort(self, message: str) -> None:
        """Make every wait, here and in the other ranks, raise. The first message stands."""
        if not self._alarm[0]:
            text = message.encode()[-_MESSAGE_BYTES + 1 :]
            self._alarm[: len(text)] = text

    def barrier(self, tag: int = 0) -> None:
        words, reached = self._words, self._reached + 1
        self._reached, place = reached, _TAGS + reached % 2
        words[self.rank * _WORDS + place] = tag
        self.order_memory()
        words[self.rank * _WORDS] = reached
        for peer in self._peers:
            if words[peer * _WORDS] < reached:
                self.wait_for(peer, words, peer * _WORDS, reached)
        self.order_memory()
        for peer in self._peers:
            if words[peer * _WORDS + place] != tag:
                raise WorkerError(
                    f"Ranks {self.rank} and {peer} are in different collective operations. All must make the same "
                    "ones in the same order, with tensors of one size and type."
                )

    def all_reduce(self, flat: Tensor, operation: str) -> None:
        """Every rank adds in the same order, so all get the same bits."""
        combine, tag = OPERATIONS[operation], _tag(operation, flat)
        if rows := self.rows_of(flat):
            self.barrier(tag + 1)
            mine = [
                row.tensor_split(self.size)[self.rank].split(_SLOT_BYTES // 2 // flat.element_size()) for row in rows
            ]
            for first, *others in zip(*mine, strict=True):
                for other in others:
                    combine(first, other, out=first)
                for other in others:
                    other.copy_(first)
            return self.barrier(tag)
        for piece, slots in self._pieces(flat):
            slots[self.rank].copy_(piece)
            self.barrier(tag)
            if self.size == 2:
                combine(piece, slots[1 - self.rank], out=piece)
            elif piece.nbytes <= _SMALL_BYTES:
                combine(slots[0], slots[1], out=piece)
                for slot in slots[2:]:
                    combine(piece, slot, out=piece)
            else:
                first, *others = (slot.tensor_split(self.size)[self.rank] for slot in slots)
                for other in others:
                    combine(first, other, out=first)
                self.barrier(tag)
                piece.copy_(slots[0])

    def broadcast(self, flat: Tensor, root: int) -> None:
        tag = _tag(f"broadcast from {root}", flat)
        for piece, slots in self._pieces(flat):
            if self.rank == root:
                slots[root].copy_(piece)
            self.barrier(tag)
            if self.rank != root:
                piece.copy_(slots[root])

    def all_gather(self, flat: Tensor, rows: Tensor) -> None:
        tag, start = _tag("gather", flat), 0
        for piece, slots in self._pieces(flat):
            slots[self.rank].copy_(piece)
            self.barrier(tag)
            for row, slot in zip(rows, slots, strict=True):
                row[start : start + len(piece)] = slot
            start += len(piece)

    def _pieces(self, flat: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        if flat.dtype not in self._typed:
            self._typed[flat.dtype] = [list(turn) for turn in self._slots.view(flat.dtype)]
        most = _SLOT_BYTES // flat.element_size()
        for piece in flat.split(most) if len(flat) > most else (flat,):
            self._turn = 1 - self._turn
            slots, count = self._typed[flat.dtype][self._turn], piece.numel()
            yield piece, slots if count == most else [slot[:count] for slot in slots]

    def rows_of(self, flat: Tensor) -> list[Tensor]:
        """If it lies in a buffer, every rank's tensor in that place."""
        for rows in self._buffers:
            start = flat.data_ptr() - rows.data_ptr() - self.rank * rows.shape[1]
            if 0 <= start < rows.shape[1]:
                return list(rows[:, start : start + flat.nbytes].view(flat.dtype))
        return []

    def _common(self, made: Segment | None) -> Segment:
        text = torch.zeros(128, dtype=torch.uint8)
        if made is not None:
            text[:] = torch.tensor(list(" ".join(made.address).ljust(128).encode()))
        self.broadcast(text, 0)
        segment = made or Segment.open(Address(*bytes(text.tolist()).decode().split()))
        self.barrier()
        return segment

    def order_memory(self) -> None:
        """Arm may reorder loads and stores, but not across the release of a lock and its next acquisition."""
        with self._fence:
            pass
        with self._fence:
            pass

    def wait_for(self, peer: int, words: Any, place: int, reached: int) -> None:
        """Until `peer` has raised `words[place]`, a counter in any shared memory, to `reached`."""
        for _ in range(_SPINS):
            if words[place] >= reached:
                return
        self.wait_until(peer, lambda: words[place] >= reached)

    def wait_until(self, peer: int, is_over: Callable[[], bool]) -> None:
        """For something that `peer` is to do."""
        start = checked = time.monotonic()
        while not is_over():
            now = time.monotonic()
            # Yielding lets more ranks than cores take turns. Sleeping would wake too late for a short wait.
            os.sched_yield() if now - start < _SECONDS_OF_YIELDING else time.sleep(2e-4)
            if now - checked > 0.05:
                checked, has_ended = now, _has_ended(self._words[peer * _WORDS + _PROCESS])
                if self._alarm[0]:
                    raise WorkerError(self._alarm[:_MESSAGE_BYTES].partition(b"\0")[0].decode(errors="replace"))
                if has_ended and not is_over():
                    raise WorkerError(f"Rank {peer} on this machine has ended, while rank {self.rank} waited for it.")
                if now - start > self._timeout:
                    raise WorkerError(
                        f"Rank {self.rank} waited {self._timeout:g} s for rank {peer}. Raise timeout if it needs that."
                    )


def _tag(operation: str, flat: Tensor) -> int:
    return zlib.crc32(f"{operation} {flat.dtype} {flat.numel()}".encode())


def _has_ended(process: int) -> bool:
    try:
        return bool(process) and psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
