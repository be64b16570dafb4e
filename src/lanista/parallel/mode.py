"""What every way of training in parallel shares: its settings, and a learner that is one rank among several."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from lanista.errors import UsageError, seconds, whole_number
from lanista.fusion.backends import Backends
from lanista.graph.bytecode import is_library_module
from lanista.runtime import ray_cluster
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.joining import TIMEOUT, is_one_of_several_ranks
from lanista.runtime.collectives.launching import on_ranks
from lanista.runtime.devices import core_count
from lanista.space.choose import Choose
from lanista.training import saving
from lanista.training.batches import Chunk, TableChunk, map_tensors
from lanista.training.learner import Learner, Work
from lanista.training.task import Task

Result = TypeVar("Result")


@dataclass(frozen=True)
class Parallel(ABC):
    workers: int | None = None
    """By default: the ranks of a torchrun job, or else one for each GPU, or else for each core."""
    timeout: float = field(default=TIMEOUT, kw_only=True)
    """The most seconds that a rank waits for another."""

    def __post_init__(self) -> None:
        if self.workers is not None:
            whole_number("workers", self.workers)
        seconds("timeout", self.timeout)

    @property
    def needs_network(self) -> bool:
        """Whether workers on the CPU of one machine need `torch.distributed`, beside their shared memory."""
        return False

    @property
    def method(self) -> Any:
        """The settings that make its result differ from one process's. A run resumes only if they are the same."""
        return None

    def run(self, work: Callable[[Group, Backends], Result], backends: Backends) -> Result:
        """Run `work` on every rank, each with its own device."""
        return on_workers(work, self.workers, backends, self.needs_network, self.timeout)

    @abstractmethod
    def learner(
        self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends
    ) -> "RankLearner": ...


def default_workers(workers: int | None, backends: Backends) -> int:
    uses_gpus = backends.device.type == "cuda"
    if not workers and backends.cluster == "ray":
        return ray_cluster.capacity("GPU" if uses_gpus else "CPU")
    return workers or (torch.cuda.device_count() if uses_gpus else core_count())


def on_workers(
    work: Callable[[Group, Backends], Result],
    workers: int | None,
    backends: Backends,
    needs_network: bool = False,
    timeout: float = TIMEOUT,
    gpus: list[int] | None = None,
) -> Result:
    """`gpus` numbers each rank's, if they do not have one each."""
    uses_gpus = backends.device.type == "cuda"
    uses_own_gpus = uses_gpus and backends.cluster == "local" and not is_one_of_several_ranks()
    workers = workers or (torch.cuda.device_count() if uses_own_gpus else None)
    needed = max(gpus) + 1 if gpus else workers or 1
    if uses_own_gpus and needed > torch.cuda.device_count():
        raise UsageError(
            f"{needed} workers need a GPU each, and there are {torch.cuda.device_count()}. Or pass device='cpu'."
        )
    return on_ranks(
        functools.partial(_on_own_device, work, backends, gpus),
        workers,
        lambda name: not is_library_module(name),
        needs_network=needs_network,
        timeout=timeout,
        backend=backends.cluster,
        uses_gpus=uses_gpus,
    )


def _on_own_device(
    work: Callable[[Group, Backends], Result], backends: Backends, gpus: list[int] | None, group: Group
) -> Result:
    if backends.device.type == "cuda" and (backends.device.index is None or group.is_launched):
        number = gpus[group.rank] if gpus else group.local_rank
        backends = dataclasses.replace(backends, device=torch.device("cuda", number % torch.cuda.device_count()))
    return work(group, backends)


def start_alike(model: nn.Module, group: Group) -> None:
    """Under torchrun, each rank has built a model of its own. All take rank 0's weights."""
    if group.is_launched:
        return
    tensors = [one for one in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(one)]
    shapes = [(one.shape, one.dtype) for one in tensors]
    if any(theirs != shapes for theirs in group.gather_objects(shapes)):
        raise UsageError("The ranks have built models with different weights or buffers.")
    for tensor in tensors:
        group.broadcast(tensor)


class RankLearner(Learner):
    """Every rank has one, which is given the same batches and ends each epoch with the same model and history."""

    def __init__(self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends):
        super().__init__(model, task, choose, seed, backends.device)
        self.group, self.backends = group, backends
        self._places: list[int] = []

    def settle(self) -> None:
        """Finish any updates that are in flight, so that scores and checkpoints are of weights that have them all."""

    def begin_evaluation(self) -> None:
        self.settle()
        super().begin_evaluation()
        self._places = []

    def end_epoch(self) -> None:
        self.settle()
        super().end_epoch()

    def _predict(self, chunk: Chunk, first: int = 0) -> Work:
        """The ranks take whole batches in turn."""
        for step in range(first, chunk.steps):
            if self._batches_predicted % self.group.size != self.group.rank:
                self._batches_predicted += 1
                continue
            self._places.append(self._batches_predicted)
            is_table = isinstance(chunk, TableChunk)
            yield from super()._predict(TableChunk(chunk.table, chunk.rows[step : step + 1]) if is_table else chunk)  # type: ignore[union-attr]

    def scores(self) -> dict[str, float]:
        def moved(move: Callable[[torch.Tensor], torch.Tensor], prediction: Any) -> Any:
            return type(prediction)(**map_tensors(move, vars(prediction)))

        mine = {place: moved(_own_copy, one) for place, one in zip(self._places, self._predictions, strict=True)}
        everyone = {place: one for theirs in self.group.gather_objects(mine) for place, one in theirs.items()}
        self._predictions = [
            moved(lambda part: part.to(self.placement.device), everyone[at]) for at in sorted(everyone)
        ]
        # A metric may be random, and a schedule may follow it.
        return self.group.broadcast_object(super().scores() if self.group.rank == 0 else None)

    def checkpoint(self) -> dict[str, Any]:
        """All ranks are asked at once, between epochs, and rank 0's answer is saved."""
        return saving.learner_state(self)

    def resume(self, state: Any) -> None:
        """All ranks are asked at once, and only rank 0 has the state."""
        self.restore(self.group.broadcast_object(state))

    def restore(self, state: dict[str, Any]) -> None:
        """Every rank is given the same, perhaps from another number of workers."""
        saving.load_learner_state(self, state)

    def conclude(self) -> None:
        """All ranks are asked at once, after the last epoch."""

    def close(self) -> None:
        """Leave nothing of the run on the user's model, also after an error."""


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)  # a view would be pickled with all of its base
