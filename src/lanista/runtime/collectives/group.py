"""`Group`: the ranks of one job, and the collective operations among them."""

import contextlib
import math
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, is_tensor
from torch.utils import _pytree as pytree

from lanista.errors import UsageError
from lanista.runtime.collectives.network import NetworkChannel, is_small
from lanista.runtime.collectives.shared import SharedChannel

ALGORITHMS = ("shared", "two-level", "backend", "ring")


class Group:
    """Every rank must make the same calls in the same order, from one thread. Another thread needs a `twin`."""

    def __init__(
        self,
        rank: int,
        machines: list[int],
        local: SharedChannel | None = None,
        network: NetworkChannel | None = None,
        leaders: NetworkChannel | None = None,
    ) -> None:
        """`machines` numbers each rank's. `local` joins this one's ranks, and `leaders` the first rank of each."""
        self.rank, self.size, self.machines = rank, len(machines), machines
        self.local_rank, self.local_size = machines[:rank].count(machines[rank]), machines.count(machines[rank])
        self.local, self.network, self._leaders = local, network, leaders
        self._shared = local if self.local_size == self.size else None
        is_there = (self._shared, leaders, network, network)
        self.algorithms = [name for name, channel in zip(ALGORITHMS, is_there, strict=True) if channel]
        self.algorithm = next(iter(self.algorithms), "shared")
        """For reductions on a CPU."""
        self.is_launched = False
        """Whether Lanista started the ranks, so that the user's code cannot tell them apart."""
        self._twins: list[Group] = []
        self._thread = ThreadPoolExecutor(1, "lanista-collectives")

    @property
    def is_users_process(self) -> bool:
        """Whether this rank has the user's own model, and not a copy that Lanista sent to it."""
        return self.rank == 0 or not self.is_launched

    def twin(self) -> "Group":
        """The same ranks, with an order of calls of its own."""
        local, network, leaders = (one and one.twin() for one in (self.local, self.network, self._leaders))
        twin = Group(self.rank, self.machines, local, network, leaders)  # type: ignore[arg-type]
        twin.algorithm, twin.is_launched = self.algorithm, self.is_launched
        self._twins.append(twin)
        return twin

    def use(self, algorithm: str) -> None:
        if algorithm not in self.algorithms and self.size > 1:
            raise UsageError(
                f"algorithm={algorithm!r} is not possible among these ranks. These are: {self.algorithms}."
            )
        self.algorithm = algorithm
        if algorithm != "shared":
            self._shared = None

    def use_fastest(self, flat: Tensor) -> None:
        """Time each algorithm on this tensor, which is left as zeros."""
        if len(self.algorithms) < 2 or not flat.is_cpu:
            return
        seconds = torch.full((len(self.algorithms),), math.inf)
        for index, algorithm in enumerate(self.algorithms):
            self.algorithm = algorithm
            for _ in range(3):
                start = time.perf_counter()
                self.all_reduce(flat.zero_())
                seconds[index] = min(time.perf_counter() - start, float(seconds[index]))
        self.algorithm = self.algorithms[int(self.all_reduce(seconds).argmin())]

    def buffer(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Zeros, in the memory where reducing them is fastest. They last as long as the group."""
        if self.local is not None and device.type == "cpu":
            return self.local.buffer(count, dtype)
        return torch.zeros(count, dtype=dtype, device=device)

    def forget_buffers(self) -> None:
        """Let them be freed. They must not be reduced again."""
        if self.local is not None:
            self.local.forget_buffers()

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        """In place, by "sum", "min", "max" or "product". Every rank gets the same bits."""
        if self.size == 1:
            return tensor
        with _flat(tensor) as flat:
            algorithm = self.algorithm if flat.is_cpu else "backend"
            local: Any = self.local
            network: Any = self.network
            if algorithm == "shared":
                local.all_reduce(flat, operation)
            elif algorithm == "two-level":
                if local:
                    local.all_reduce(flat, operation)
                if self._leaders and self.local_rank == 0:
                    self._leaders.all_reduce(flat, operation)
                if local:
                    local.broadcast(flat, 0)
            else:
                (network.ring_all_reduce if algorithm == "ring" else network.all_reduce)(flat, operation)
        return tensor

    def start_sum(self, flat: Tensor) -> Callable[[], Any]:
        """Begin to all-reduce a contiguous tensor. Returns what finishes that; call those in order, before all else."""
        if self.network is not None and (self.algorithm == "backend" or not flat.is_cpu) and not is_small(flat):
            return self.network.start_sum(flat).wait
        if self.algorithm == "shared":
            # The work is all arithmetic, and a thread would take its time from the caller's core.
            return lambda: self.all_reduce(flat)
        return self._thread.submit(self.all_reduce, flat).result

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        if self.size > 1:
            with _flat(tensor) as flat:
                self._channel(flat).broadcast(flat.view(torch.uint8), root)
        return tensor

    def all_gather(self, tensor: Tensor, lengths: list[int] | None = None) -> list[Tensor]:
        """Each rank's tensor. They may differ in their first dimension, whose `lengths` save a round if known."""
        if self.size == 1:
            return [tensor.detach().clone()]
        lengths = lengths or self._gathered(torch.tensor([len(tensor)])).flatten().tolist()
        padded = tensor.new_empty(max(lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor.detach()
        return [row[:length] for row, length in zip(self._gathered(padded), lengths, strict=True)]

    def gather_objects(self, value: Any) -> list[Any]:
        """Each rank's. Objects are pickled, so ranks must trust one another."""
        if self.size == 1:
            return [value]
        parts = enumerate(self.all_gather(_pickled(value)))
        return [value if rank == self.rank else pickle.loads(part.numpy().data) for rank, part in parts]

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        if self.size == 1:
            return value
        data = _pickled(value if self.rank == root else None)
        length = int(self.broadcast(torch.tensor(len(data)), root))
        data = self.broadcast(data if self.rank == root else torch.empty(length, dtype=torch.uint8), root)
        return value if self.rank == root else pickle.loads(data.numpy().data)

    def broadcast_tensors(self, tree: Any, root: int = 0) -> Any:
        """Lists, tuples and dicts of dense tensors, which keep their strides. Pickling each would take far longer."""
        leaves, structure = pytree.tree_flatten(tree)
        blanks = [_Blank(one.shape, one.stride(), one.dtype, one.is_cpu) if is_tensor(one) else one for one in leaves]
        blanks, structure = self.broadcast_object((blanks, structure), root)
        if self.rank != root:
            leaves = [one.filled() if isinstance(one, _Blank) else one for one in blanks]
        for tensor in filter(is_tensor, leaves):
            self.broadcast(tensor.as_strided([tensor.numel()], [1]), root)
        return pytree.tree_unflatten(leaves, structure)

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def abort(self, message: str) -> None:
        """Tell the ranks of this machine why to stop waiting. The others notice when the group is closed."""
        if self.local is not None:
            self.local.abort(message)

    def close(self) -> None:
        for twin in self._twins:
            twin.close()
        self._thread.shutdown(wait=False, cancel_futures=True)
        for channel in filter(None, (self.network, self._leaders)):
            channel.close()

    def _channel(self, flat: Tensor) -> Any:
        return self._shared if self._shared and flat.is_cpu else self.network

    def _gathered(self, tensor: Tensor) -> Tensor:
        rows = tensor.new_empty(self.size, *tensor.shape)
        if tensor.numel():
            self._channel(tensor).all_gather(
                tensor.view(-1).view(torch.uint8), rows.view(self.size, -1).view(torch.uint8)
            )
        return rows


class _Blank(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool

    def filled(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="cpu" if self.is_cpu else "cuda")


@contextlib.contextmanager
def _flat(tensor: Tensor) -> Iterator[Tensor]:
    tensor = tensor.detach()
    dense = tensor.contiguous()
    yield dense.as_strided([dense.numel()], [1])
    if dense is not tensor:
        tensor.copy_(dense)


def _pickled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)
