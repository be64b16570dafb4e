"""Where a search's workers run: on this machine, or on a Ray cluster."""

import functools
import math
import time
from pathlib import Path
from typing import Any

import torch

from lanista.errors import UsageError
from lanista.runtime import ray_cluster
from lanista.runtime.cores import core_count
from lanista.runtime.devices import ANY_GPU, CPU, resolve_device, spare_gpus
from lanista.runtime.processes import LocalWorker, Worker, job_of
from lanista.study.worker import work

_SECONDS_BEFORE_WORKERS = 1.0


class Machine:
    """This one. Workers share it with the search's own process."""

    is_remote = False

    def __init__(self, device: torch.device, workers: int | None) -> None:
        self._device, self.cores = device, workers or core_count()
        self.is_one_process = workers == 1
        """Whether the user has asked for that, and so may count on the side effects of their code."""
        self._gpus: list[str | None] = [*spare_gpus(device), None]
        """None stands for this process's own device."""
        self.has_gpus = len(self._gpus) > 1
        self.shares = len(self._gpus)
        """Among how many the search's trials are divided."""
        # Processes would only take turns on one accelerator.
        self.places = self.cores if workers or device.type == "cpu" else len(self._gpus)
        """How many processes may train at once."""
        self.patience = 0.0 if workers else _SECONDS_BEFORE_WORKERS if device.type == "cpu" else math.inf
        """How long Python may be the bottleneck before workers are started."""

    def survey(self) -> None:
        """Notice any change in size."""

    def start(self, payload: Path, taken: list[str | None]) -> tuple[Worker, str | None]:
        """A new worker, and its GPU. `taken` lists the GPU of each process that trains already."""
        gpu = min(self._gpus, key=taken.count)
        return LocalWorker(job_of(work, self.cores, None, self._device), payload, gpu), gpu


class Cluster:
    """A worker for each GPU, if the cluster has any, and otherwise for each core."""

    is_remote, is_one_process, patience = True, False, 0.0

    def __init__(self, device: Any, workers: int | None) -> None:
        self._device, self._workers, self._surveyed_at = _cluster_device(device), workers, -math.inf
        self.has_gpus = self._device.type == "cuda"
        self._shipment = functools.cache(ray_cluster.Shipment)
        self.survey()

    def survey(self) -> None:
        if time.monotonic() - self._surveyed_at > 1.0:
            self._surveyed_at = time.monotonic()
            # At least one, so that an autoscaler sees the need.
            places = self._workers or max(1, ray_cluster.capacity("GPU" if self.has_gpus else "CPU"))
            self.places = self.shares = self.cores = places

    def start(self, payload: Path, taken: list[str | None]) -> tuple[Worker, str | None]:
        place = ray_cluster.anywhere(self.has_gpus)
        job = job_of(work, None, max(1, place["num_cpus"]), self._device)
        return ray_cluster.RayWorker(job, self._shipment(payload), place), None


Site = Machine | Cluster


def site_of(backend: Any, device: Any, workers: int | None) -> tuple[Site, torch.device]:
    """Also gives the device of this process, which on a cluster need not have a GPU."""
    if ray_cluster.checked_backend(backend) == "local":
        return Machine(resolve_device(device), workers), resolve_device(device)
    cluster = Cluster(device, workers)
    return cluster, resolve_device(None) if cluster.has_gpus else CPU


def _cluster_device(device: Any) -> torch.device:
    if device is None:
        return ANY_GPU if ray_cluster.capacity("GPU") else CPU
    if str(device) not in ("cpu", "cuda"):
        raise UsageError(f"On a cluster, device is 'cpu' or 'cuda', not {device!r}: Ray gives each worker its GPU.")
    return CPU if str(device) == "cpu" else torch.device("cuda", 0)
