"""Making a `Group` of the ranks that `torch.distributed` knows, as under torchrun."""

import contextlib
import datetime
import os
import socket
from typing import Any

import torch
import torch.distributed as dist

from lanista.runtime.collectives import segments
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.network import NetworkChannel
from lanista.runtime.collectives.shared import SharedChannel

TIMEOUT = 600.0


def is_one_of_several_ranks() -> bool:
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def initialise(timeout: float, **rendezvous: Any) -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout), **rendezvous)


def join(timeout: float = TIMEOUT, node: str | None = None) -> Group:
    """The ranks of this job, or this process alone if there is none. Close the group when done.

    `node` names this rank's machine, if its launcher knows it.
    """
    if not is_one_of_several_ranks():
        return Group(0, [0])
    if not dist.is_initialized():
        initialise(timeout)
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:
        return Group(0, [0])
    network = NetworkChannel(list(range(size)), timeout)
    # torchrun numbers its agents, each of which stands for a machine.
    homes = Group(rank, list(range(size)), None, network).gather_objects(
        (socket.gethostname(), node or os.environ.get("GROUP_RANK"))
    )
    machines = [list(dict.fromkeys(homes)).index(home) for home in homes]
    plain = Group(rank, machines, None, network)
    if len(set(machines)) == size:
        return plain
    is_maker = segments.IS_AVAILABLE and plain.local_rank == 0
    segment = SharedChannel.new_segment(plain.local_size) if is_maker else None
    address = plain.gather_objects(segment and segment.address)[machines.index(machines[rank])]
    with contextlib.suppress(OSError):  # each rank may have a container of its own
        segment = segment or (address and segments.Segment.open(address))
    if not all(plain.gather_objects(segment is not None)) or segment is None:
        return plain
    local = SharedChannel(segment, plain.local_rank, plain.local_size, timeout) if plain.local_size > 1 else None
    firsts = [machines.index(machine) for machine in sorted(set(machines))]
    return Group(rank, machines, local, network, NetworkChannel(firsts, timeout) if len(firsts) > 1 else None)
