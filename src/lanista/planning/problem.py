"""`Problem`: a profile, a cluster, and the rules and deadline under which the solvers work."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lanista.errors import UsageError
from lanista.planning.chain import Chain, chains_of, shuffled
from lanista.planning.cluster import Cluster
from lanista.planning.costs import Costs, Group, versions_of
from lanista.planning.kernels import KEEP, OFFLOAD, RECOMPUTE
from lanista.planning.plan import Stage
from lanista.planning.profile import Profile

Item = TypeVar("Item")
Groups = tuple[tuple[int, ...], ...]


def check_profile_and_cluster(profile: Any, cluster: Any) -> None:
    if not isinstance(profile, Profile) or not isinstance(cluster, Cluster):
        raise UsageError(
            f"Expected a Profile and a Cluster, not {type(profile).__name__} and {type(cluster).__name__}."
        )


@dataclass(frozen=True, eq=False)
class Problem:
    profile: Profile
    cluster: Cluster
    updates: str = "two-version"
    flush: int = 0
    """The micro-batches in a step, if there is a flush."""
    recompute: bool = False
    offload: bool = False
    replicate: bool = False
    deadline: float = math.inf
    known_chains: dict[int, list[Chain]] = dataclasses.field(default_factory=dict)
    """By the number of versions. Variants of a problem share them."""

    @property
    def chains(self) -> list[Chain]:
        if (versions := versions_of(self.updates)) not in self.known_chains:
            self.known_chains[versions] = chains_of(self.profile, versions)
        return self.known_chains[versions]

    def shuffled_chains(self) -> Iterator[Chain]:
        seen = set()
        for seed in range(24 if len(self.chains) > 1 else 0):
            if (order := tuple(shuffled(self.profile, seed))) not in seen:
                seen.add(order)
                yield self.chain_in(list(order))

    def chain_in(self, order: list[str]) -> Chain:
        return Chain(self.profile, order, versions_of(self.updates))

    @functools.cached_property
    def singles(self) -> Groups:
        return tuple((device,) for device in range(len(self.cluster.devices)))

    @functools.cached_property
    def links(self) -> np.ndarray:
        """[device, device] is (ms per byte, latency)."""
        machines = np.array([device.machine for device in self.cluster.devices])
        levels = (self.cluster.network, self.cluster.link)
        table = np.array([(1e3 / link.bandwidth, link.latency) if link else (0.0, 0.0) for link in levels])
        return table[(machines[:, None] == machines).astype(np.int64)]

    @property
    def offloads(self) -> bool:
        return self.offload and any(device.host_bandwidth for device in self.cluster.devices)

    @property
    def modes(self) -> list[int]:
        return [KEEP] + [RECOMPUTE] * self.recompute + [OFFLOAD] * self.offloads

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def hurried(self, share: float) -> "Problem":
        """With only that share of the time that is left."""
        return dataclasses.replace(self, deadline=time.monotonic() + share * self.seconds_left)

    def in_time(self, items: Iterable[Item]) -> Iterator[Item]:
        """The first in any case, and the others until the deadline."""
        return (item for number, item in enumerate(items) if not number or self.seconds_left > 0)

    def costs(self, stages: Sequence[Stage]) -> Costs:
        return Costs(self.profile, self.cluster, stages, versions_of(self.updates))

    @functools.cached_property
    def tables_of(self) -> Callable[[Groups], tuple[np.ndarray, np.ndarray]]:
        return functools.cache(self._tables_of)

    def _tables_of(self, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
        """A group is a run of devices, so the link between two groups is that between their far ends."""
        firsts, lasts = (np.array([group[end] for group in groups]) for end in (0, -1))
        links = self.links[np.minimum.outer(firsts, firsts), np.maximum.outer(lasts, lasts)]
        return np.array([Group.of(self.cluster, group) for group in groups], float), np.ascontiguousarray(links)
