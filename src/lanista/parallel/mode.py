"""What every way of training in parallel shares: its settings, and running on its workers."""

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
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime import ray_cluster
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.joining import TIMEOUT, is_one_of_several_ranks
from lanista.runtime.collectives.launching import on_ranks
from lanista.runtime.cores import core_count
from lanista.space.choose import Choose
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
    ) -> RankLearner: ...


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
