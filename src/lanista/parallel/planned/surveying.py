"""The ranks of a job as a `Cluster`."""

import contextlib
import functools

import torch
from torch import nn

from lanista.graph.watching import stored_bytes
from lanista.planning import Cluster, Device, Link
from lanista.planning.measuring.clock import fastest
from lanista.planning.measuring.links import link_from
from lanista.planning.units import size
from lanista.runtime.collectives.group import Group
from lanista.runtime.collectives.mail import Mail
from lanista.runtime.devices import CPU, room_for_one_of

_USABLE = 0.85
"""An allocator wastes some, and so do libraries."""


def survey(group: Group, model: nn.Module, device: torch.device, memory: float | str | None, timeout: float) -> Cluster:
    """All ranks call it, and rank 0's answer has the links."""
    # A worker that Lanista started has only mapped the weights.
    own = room_for(model if group.is_users_process else None, group.local_size, device, memory)
    rooms, links = group.gather_objects(own), dict[bool, Link]()
    with contextlib.closing(Mail(group, 2**22, timeout)) as mail:
        for peer in range(1, group.size):
            # Rank 0 measures what it has, and the network stands in for a link that only other machines have.
            if (is_near := group.machines[peer] == group.machines[0]) not in links:
                links[is_near] = link_from(functools.partial(_one_way, mail, peer, device))
        mail.exchange()
    devices = [Device(room, machine=str(machine)) for room, machine in zip(rooms, group.machines, strict=True)]
    return Cluster(devices, links.get(True, links.get(False)), links.get(False))


def room_for(model: nn.Module | None, workers: int, device: torch.device, memory: float | str | None) -> float:
    """For the tensors of one of this machine's workers, counting those of a `model` that it holds already."""
    if memory is not None:
        return size("memory", memory)
    held = stored_bytes([weight for weight in (() if model is None else model.parameters()) if weight.device == device])
    return _USABLE * (room_for_one_of(workers, device) + held)


def _one_way(mail: Mail, peer: int, device: torch.device, count: int) -> float:
    def round_trip() -> None:
        if mail.rank == 0:
            mail.send(peer, "probe", data)
            mail.receive(peer, "probe").to(device)
        else:
            mail.send(0, "probe", mail.receive(0, "probe").to(device))

    if mail.rank not in (0, peer):
        return 1.0
    data = torch.zeros(count, dtype=torch.uint8, device=device)
    return fastest(round_trip, CPU) / 2
