"""`Mail`: messages between two ranks. Each describes itself, and is fetched by its label in any order.

Within a machine a message streams through a ring in shared memory, and between machines through `torch.distributed`
on the engine's threads. Either way the sender goes on computing. Tensors on a GPU travel by way of the host.
"""

import functools
import io
import pickle
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.shared import SharedChannel
from lanista.runtime.engine import Engine, Operation
from lanista.runtime.spilling import bytes_of, dense

_COUNTER_BYTES, _PIECE_BYTES = 128, 2**20
_WRITTEN, _READ = 0, 8


class Mail:
    def __init__(self, group: Group, ring_bytes: int, timeout: float) -> None:
        """All ranks make it at once. A sender waits only if it is more than `ring_bytes` ahead of the receiver."""
        self.rank, self.size, self._group = group.rank, group.size, group.twin()
        self._arrived: dict[tuple[int, Hashable], Any] = {}
        self._exchanges = 0
        near = [rank for rank, machine in enumerate(group.machines) if machine == group.machines[group.rank]]
        local, self._rings = self._group.local, dict[int, tuple[int, _Ring]]()
        self._readers: list[Iterator[None]] = []
        if local is not None:
            room = _COUNTER_BYTES + -(-ring_bytes // 4096) * 4096
            rows = [row.view(local.size, room) for row in local.rows_of(local.buffer(local.size * room, torch.uint8))]
            for place, peer in enumerate(near):
                if peer != self.rank:
                    self._rings[peer] = place, _Ring(rows[local.rank][place], local)
                    self._readers.append(self._reading(peer, _Ring(rows[place][local.rank], local)))
        self.ring_bytes = ring_bytes * min(2, len(self._rings))
        """About as much of the rings as a stage between two others fills."""
        # Transfers block, so each direction of each link has a thread.
        self._engine = Engine(2 * (self.size - 1 - len(self._rings)), timeout=timeout)
        self._receiving: dict[int, Operation[Any]] = {}

    def send(self, peer: int, label: Hashable, content: Any) -> None:
        """Tensors in `content` must not change until it is received."""
        if peer == self.rank:
            self._arrived[peer, label] = content
            return
        pieces = _pieces((label, content))
        if peer not in self._rings:
            self._engine.push(functools.partial(self._send_far, peer, pieces), writes=[("to", peer)])
            return
        place, ring = self._rings[peer]
        for piece in pieces:
            while len(piece := piece[ring.write(piece) :]):
                self._wait(place, lambda: ring.room > 0)

    def expect(self, peer: int, label: Hashable) -> None:
        """Let a message that is sure to come cross the network while this rank computes."""
        is_far = peer != self.rank and peer not in self._rings
        if is_far and (peer, label) not in self._arrived and peer not in self._receiving:
            self._receiving[peer] = self._engine.push(functools.partial(self._receive_far, peer))

    def receive(self, peer: int, label: Hashable) -> Any:
        """Its tensors are on the host, unless this rank sent it."""
        while (peer, label) not in self._arrived:
            if peer in self._rings:
                self._wait(self._rings[peer][0], lambda: (peer, label) in self._arrived)
                continue
            operation = self._receiving.pop(peer, None) or self._engine.push(functools.partial(self._receive_far, peer))
            if self._rings:  # a neighbour may be waiting for room
                self._wait(self._group.local_rank, operation.done)
            found, content = operation.result()
            self._arrived[peer, found] = content
        return self._arrived.pop((peer, label))

    def exchange(self, value: Any = None) -> list[Any]:
        """Each rank's value. Once it returns, no rank is held up in sending, so collectives are safe."""
        self._exchanges += 1
        for peer in range(self.size):
            self.send(peer, self._exchanges, value)
        return [self.receive(peer, self._exchanges) for peer in range(self.size)]

    def close(self, cancel: bool = False) -> None:
        self._engine.close(cancel)
        self._readers.clear()
        self._rings.clear()
        self._group.forget_buffers()

    def _wait(self, place: int, is_over: Callable[[], bool]) -> None:
        """A waiting rank empties its rings, so two that send to each other never block."""

        def has_ended() -> bool:
            for reader in self._readers:
                next(reader)
            return is_over()

        assert self._group.local is not None
        self._group.local.wait_until(place, has_ended)

    def _reading(self, peer: int, ring: "_Ring") -> Iterator[None]:
        """Yields whenever the ring is empty."""
        while True:
            for piece in _blanks(self._arrived, peer):
                while len(piece := piece[ring.read(piece) :]):
                    while not ring.unread:
                        yield

    def _send_far(self, peer: int, pieces: list[Tensor]) -> None:
        network: Any = self._group.network
        for transfer in [network.handle.send([piece], peer, 0) for piece in pieces]:
            transfer.wait()

    def _receive_far(self, peer: int) -> tuple[Hashable, Any]:
        network: Any = self._group.network
        found: dict[Any, Any] = {}
        for piece in _blanks(found, peer):
            network.handle.recv([piece], peer, 0).wait()
        (_, label), content = found.popitem()
        return label, content


class _Ring:
    """Bytes from one rank to another. Its counters only grow."""

    def __init__(self, memory: Tensor, channel: SharedChannel) -> None:
        self._counters = memory[:_COUNTER_BYTES].numpy().data.cast("q")
        self._bytes, self._channel = memory[_COUNTER_BYTES:], channel

    @property
    def unread(self) -> int:
        return self._counters[_WRITTEN] - self._counters[_READ]

    @property
    def room(self) -> int:
        return len(self._bytes) - self.unread

    def write(self, data: Tensor) -> int:
        return self._move(_WRITTEN, min(len(data), self.room), lambda place: place.copy_(data[: len(place)]))

    def read(self, data: Tensor) -> int:
        return self._move(_READ, min(len(data), self.unread), lambda place: data[: len(place)].copy_(place))

    def _move(self, counter: int, count: int, copy: Callable[[Tensor], Any]) -> int:
        """In pieces, so that the two sides of a long message work at once."""
        start = self._counters[counter] % len(self._bytes)
        place = self._bytes[start : start + min(count, _PIECE_BYTES)]
        self._channel.order_memory()
        copy(place)
        self._channel.order_memory()
        self._counters[counter] += len(place)
        return len(place)


class _Packer(cloudpickle.Pickler):
    """Leaves out the contents of dense tensors, which follow as they are."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.pieces: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if value.layout != torch.strided:
            return pickle.dumps(value.detach().cpu())
        value = dense(value).cpu()
        self.pieces += [bytes_of(value)] if value.numel() else []
        return tuple(value.shape), value.stride(), value.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.pieces: list[Tensor] = []

    def persistent_load(self, description: Any) -> Any:
        if isinstance(description, bytes):
            return pickle.loads(description)
        blank = torch.empty_strided(*description[:2], dtype=description[2], device="cpu")
        self.pieces += [bytes_of(blank)] if blank.numel() else []
        return blank


def _pieces(message: Any) -> list[Tensor]:
    packer = _Packer(file := io.BytesIO())
    packer.dump(message)
    header = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    return [bytes_of(torch.tensor([len(header)], device="cpu")), header, *packer.pieces]


def _blanks(arrived: dict[Any, Any], peer: int) -> Iterator[Tensor]:
    """The pieces of the next message, to be filled one by one. It then appears in `arrived`."""
    yield bytes_of(length := torch.empty(1, dtype=torch.int64, device="cpu"))
    yield (header := torch.empty(int(length), dtype=torch.uint8, device="cpu"))
    unpacker = _Unpacker(io.BytesIO(header.numpy().data))
    label, content = unpacker.load()
    yield from unpacker.pieces
    arrived[peer, label] = content
