"""Workers on the Ray cluster that the user has connected to. Ray places them, and knows which nodes are alive.

Each is an ordinary local worker of a small actor, which relays its calls. So user code runs as it does at home, a
hung worker can be killed, and a crash has an exit code that tells it from the loss of a node.
"""

import collections
import contextlib
import importlib.util
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lanista.errors import UsageError, WorkerError, from_extra
from lanista.runtime.processes import KILLED, LocalWorker, Worker

Backend = Literal["local", "ray"]


def checked_backend(backend: Any) -> Backend:
    if backend not in ("local", "ray"):
        raise UsageError(f"backend must be 'local' or 'ray', not {backend!r}.")
    if backend == "ray":
        _ray()
    return backend


def _ray() -> Any:
    """The way to every use of Ray, most of whose functions would start a cluster if none were connected."""
    ray = sys.modules.get("ray")
    # Importing it is left to the user, because Ray reads its settings from the environment as it loads.
    if ray is None and importlib.util.find_spec("ray") is None:
        from_extra("ray", "ray", "backend='ray'")
    if ray is None or not ray.is_initialized():
        raise UsageError(
            "backend='ray' needs a connection to a Ray cluster, and Lanista never starts one. Call "
            "ray.init(address='auto') first."
        )
    return ray


def capacity(resource: Literal["CPU", "GPU"]) -> int:
    """How many the living nodes have."""
    return int(_ray().cluster_resources().get(resource, 0))


class Node(NamedTuple):
    name: str
    address: str


def own_node() -> Node:
    ray = _ray()
    name = ray.get_runtime_context().get_node_id()
    return Node(name, next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == name))


def needs(uses_gpu: bool) -> dict[str, int]:
    """What one worker takes: a core, or a GPU with its even share of the cores of the node that has least."""
    if not uses_gpu:
        return {"CPU": 1, "GPU": 0}
    nodes = [node["Resources"] for node in _ray().nodes() if node["Alive"] and node["Resources"].get("GPU")]
    return {"CPU": min((int(node.get("CPU", 0) // node["GPU"]) for node in nodes), default=1), "GPU": 1}


@contextlib.contextmanager
def reserved(count: int, uses_gpu: bool, timeout: float) -> Iterator[list[dict[str, Any]]]:
    """Room for `count` workers, all or none, on as few nodes as possible. Gives each one's `place`."""
    ray, each = _ray(), needs(uses_gpu)
    each["CPU"] = min(each["CPU"], 1)  # the caller is a rank too, and may hold cores of its own
    bundle = {name: amount for name, amount in each.items() if amount}
    group = ray.util.placement_group([bundle] * count, strategy="PACK")
    try:
        deadline = time.monotonic() + timeout
        while not group.wait(1):  # in short waits, which Ctrl-C can end
            if time.monotonic() > deadline:
                free = {name: ray.available_resources().get(name, 0) for name in bundle}
                raise WorkerError(
                    f"Ray found no room within {timeout:g} s for {count} more ranks of {bundle}: {free} is free. "
                    "Use fewer workers, add nodes, or raise the mode's timeout."
                )
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        yield [_place(each) | {"scheduling_strategy": strategy(group, index)} for index in range(count)]
    finally:
        if ray.is_initialized():
            ray.util.remove_placement_group(group)


def _place(resources: dict[str, int]) -> dict[str, Any]:
    return {"num_cpus": resources["CPU"], "num_gpus": resources["GPU"]}


def anywhere(uses_gpu: bool) -> dict[str, Any]:
    return _place(needs(uses_gpu))


class _Copy(NamedTuple):
    """A payload on one node."""

    path: str
    inode: int


class Shipment:
    """A payload in Ray's object store. Each node fetches it once, and all its workers map that one copy."""

    def __init__(self, payload: Path) -> None:
        self._reference = _ray().put(np.memmap(payload, np.uint8, "r").view(np.ndarray))
        self._copies: dict[str, list[_Copy]] = collections.defaultdict(list)
        self._locks: dict[str, threading.Lock] = {}

    def deliver(self, node: Node, hold: Callable[..., _Copy]) -> None:
        with self._locks.setdefault(node.name, threading.Lock()):
            # In a list, or Ray would fetch it whether or not it is needed.
            self._copies[node.name].append(hold(self._copies[node.name], [self._reference]))


class RayWorker(Worker):
    """It starts when Ray has room for it. Until then, Ray's autoscaler counts it as demand."""

    node: Node

    def __init__(self, job: bytes, shipment: Shipment, place: dict[str, Any]) -> None:
        self._job: bytes | None = job
        self._shipment, self._is_killed, self._loss = shipment, False, ""
        self._host = _ray().remote(_Host).options(**place).remote()

    @property
    def ending(self) -> str:
        return f"was lost ({self._loss})" if self._loss else super().ending

    def relay(self, reply: bytes) -> bytes | None:
        errors = sys.modules["ray"].exceptions
        try:
            if self._job is not None:
                self.node = self._call("node")
                self._shipment.deliver(self.node, lambda *args: self._call("hold", *args))
                self._job = self._call("start", self._job)
            answer = self._call("relay", reply)
            if isinstance(answer, bytes):
                return answer
            self.code = answer
        except (errors.RayError, WorkerError) as error:
            self._loss = " ".join(str(error).split())[-600:]
            self.code = KILLED if isinstance(error, errors.OutOfMemoryError) else None
        self.kill()
        return None

    def kill(self) -> None:
        self._is_killed = True
        with contextlib.suppress(UsageError):
            _ray().kill(self._host)

    def _call(self, method: str, *args: Any) -> Any:
        ray = _ray()
        result = getattr(self._host, method).remote(*args)
        while not self._is_killed:
            with contextlib.suppress(ray.exceptions.GetTimeoutError):
                return _ray().get(result, timeout=0.5)
        raise WorkerError("it was dismissed")


class _Host:
    """The actor."""

    def node(self) -> Node:
        return own_node()

    def hold(self, neighbours: list[_Copy], payload: list[Any]) -> _Copy:
        """Open the node's copy, or make it. On Linux the file has no name, so no kill can leave it behind."""
        is_nameless = os.path.isdir("/proc/self/fd")
        self._file: Any = next(filter(None, map(_opened, reversed(neighbours) if is_nameless else ())), None)
        if self._file is None:
            self._file = (tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile)(prefix="lanista-")
            self._file.write(_ray().get(payload[0]))
            self._file.flush()
        self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}" if is_nameless else self._file.name
        return _Copy(self._path, os.fstat(self._file.fileno()).st_ino)

    def start(self, job: bytes) -> None:
        self._worker = LocalWorker(job, Path(self._path))

    def relay(self, reply: bytes) -> bytes | int | None:
        return self._worker.relay(reply) or self._worker.code


def _opened(copy: _Copy) -> Any:
    """None if its holder has ended, whose process number may be another's by now."""
    try:
        return open(copy.path, "rb") if os.stat(copy.path).st_ino == copy.inode else None
    except OSError:
        return None
