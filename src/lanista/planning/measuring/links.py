"""Measuring this machine as a cluster: its GPUs, or else its cores as workers that talk through gloo on loopback."""

import datetime
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import distributed

from lanista.errors import UsageError, whole_number
from lanista.planning.cluster import Cluster, Device, Link
from lanista.planning.measuring.clock import fastest
from lanista.runtime.cores import core_count
from lanista.runtime.devices import CPU, free_bytes

_SMALL, _LARGE, _REPEATS = 4, 2**24, 7


def measure_cluster(devices: int | None = None) -> Cluster:
    """Of so many `devices`, by default all. They share out the memory that is free now."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    count = (gpus or core_count()) if devices is None else whole_number("devices", devices)
    if not gpus:
        return Cluster([Device(free_bytes(CPU) // count, kind="cpu")] * count, _gloo_link())
    if count > gpus:
        raise UsageError(f"There are {gpus} GPUs here, not {count}. Describe other clusters in a TOML file.")
    places = [torch.device("cuda", index) for index in range(count)]
    found = [Device(torch.cuda.mem_get_info(gpu)[0], host_bandwidth=_copy_link(CPU, gpu).bandwidth) for gpu in places]
    links = [_copy_link(places[0], gpu) for gpu in places[1:]]
    return Cluster(found, min(links, key=lambda link: link.bandwidth, default=None))


def link_from(time_of: Callable[[int], float]) -> Link:
    """`time_of` gives the ms in which so many bytes cross it."""
    latency, large = time_of(_SMALL), time_of(_LARGE)
    return Link(1e3 * _LARGE / max(large - latency, large / 2), latency)


def _copy_link(source: torch.device, target: torch.device) -> Link:
    def time_of(count: int) -> float:
        data = torch.zeros(count, dtype=torch.uint8, device=source, pin_memory=source == CPU)
        return fastest(functools.partial(torch.empty_like(data, device=target).copy_, data), target, _REPEATS)

    return link_from(time_of)


def _gloo_link() -> Link:
    """Two threads stand for two workers: gloo's sockets are the same, and it does not hold the GIL."""
    store = distributed.HashStore()

    def as_rank(rank: int) -> Link:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], datetime.timedelta(seconds=30)
        group = gloo(store, rank, 2, options)

        def round_trip(data: torch.Tensor) -> None:
            for transfer in (group.recv, group.send) if rank else (group.send, group.recv):
                transfer([data], 1 - rank, 0).wait()

        return link_from(
            lambda count: fastest(functools.partial(round_trip, torch.zeros(count // 4)), CPU, _REPEATS) / 2
        )

    with ThreadPoolExecutor(2) as pool:
        link, _ = pool.map(as_rank, range(2))
    return link
