"""How ranks that Lanista started find each other. Each has its own copy of the meeting."""

import contextlib
import datetime
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from lanista.errors import WorkerError
from lanista.runtime.collectives import joining, segments
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.network import NetworkChannel
from lanista.runtime.collectives.shared import SharedChannel
from lanista.runtime.cores import core_count
from lanista.runtime.ray_cluster import Node

_INTERFACE_SETTINGS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Meeting(ABC):
    seconds_to_learn_a_cause = 0.5

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self.timeout = size, timeout
        self._channel: SharedChannel | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_channel": None}

    def arrive(self, rank: int) -> None:  # noqa: B027
        """What a worker does before it says that it has started."""

    def abort(self) -> None:
        if self._channel is not None:
            self._channel.abort("Another rank failed.")

    @contextlib.contextmanager
    def group(self, rank: int, board: Any, node: Node | None) -> Iterator[Group]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            group = stack.enter_context(contextlib.closing(self._join(stack, rank, board, node)))
            group.is_launched = True
            yield group

    @abstractmethod
    def _join(self, stack: contextlib.ExitStack, rank: int, board: Any, node: Any) -> Group: ...

    def _connect(self, stack: contextlib.ExitStack, rank: int, store: dist.Store) -> None:
        joining.initialise(self.timeout, store=store, rank=rank, world_size=self.size)
        stack.callback(dist.destroy_process_group)


class LocalMeeting(Meeting):
    """On a CPU its ranks open no socket, and otherwise only on the loopback interface."""

    def __init__(self, size: int, timeout: float, store: Path, needs_network: bool) -> None:
        super().__init__(size, timeout)
        segment = SharedChannel.new_segment(size) if segments.IS_AVAILABLE else None
        self._channel = SharedChannel(segment, 0, size, timeout) if segment else None
        self._address, self._store = segment and segment.address, store
        self._needs_network, self._threads = needs_network or segment is None, max(1, core_count() // size)

    def arrive(self, rank: int) -> None:
        if self._address:
            self._channel = SharedChannel(segments.Segment.open(self._address), rank, self.size, self.timeout)

    def _join(self, stack: contextlib.ExitStack, rank: int, board: Any, node: Any) -> Group:
        torch.set_num_threads(self._threads)
        network = None
        if self._needs_network:
            stack.enter_context(_on_interface("127.0.0.1", _INTERFACE_SETTINGS))
            self._connect(stack, rank, dist.FileStore(str(self._store), self.size))
            network = NetworkChannel(list(range(self.size)), self.timeout)
        return Group(rank, [0] * self.size, self._channel, network)


class ClusterMeeting(Meeting):
    """Its ranks use the interface by which Ray knows their node, unless the user has named another."""

    seconds_to_learn_a_cause = 5.0

    def _join(self, stack: contextlib.ExitStack, rank: int, board: Any, node: Node) -> Group:
        torch.set_num_threads(1)
        stack.enter_context(_on_interface(node.address, [one for one in _INTERFACE_SETTINGS if one not in os.environ]))
        store = _BoardStore(board, self.timeout)
        stack.callback(lambda: store)  # PyTorch does not keep the Python half of a store alive
        self._connect(stack, rank, store)
        group = joining.join(self.timeout, node.name)
        self._channel = group.local
        return group


@contextlib.contextmanager
def _on_interface(address: str, settings: Any) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    for interface, found in psutil.net_if_addrs().items():
        if any(one.address == address for one in found):
            os.environ.update(dict.fromkeys(before, interface))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Board:
    """Where ranks post their addresses. Rank 0 keeps it, and the others call it as their parent.

    PyTorch's TCPStore would do, but it listens on every interface, and anybody may write to it.
    """

    def __init__(self) -> None:
        self._notes: dict[str, bytes] = {}
        self._changed, self._is_closed = threading.Condition(), False

    def post(self, key: str, value: bytes) -> None:
        with self._changed:
            self._notes[key] = value
            self._changed.notify_all()

    def count(self, key: str, amount: int) -> int:
        with self._changed:
            total = int(self._notes.get(key, 0)) + amount
            self.post(key, str(total).encode())
            return total

    def read(self, key: str, timeout: float) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._notes or self._is_closed, timeout)
            return self._notes.get(key)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


class _BoardStore(dist.Store):
    def __init__(self, board: Any, timeout: float) -> None:
        super().__init__()
        self._board, self._seconds = board, timeout

    def set(self, key: str, value: Any) -> None:
        self._board.post(key, value.encode() if isinstance(value, str) else bytes(value))

    def add(self, key: str, value: int) -> int:
        return self._board.count(key, value)

    def get(self, key: str) -> bytes:
        if (value := self._board.read(key, self._seconds)) is None:
            raise WorkerError(f"Another rank failed, or did not connect within {self._seconds:g} s.")
        return value

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._board.read(key, 0) is not None for key in keys)
