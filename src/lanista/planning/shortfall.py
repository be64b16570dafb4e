"""What to say when nothing fits."""

import dataclasses
from collections.abc import Iterator, Sequence

from lanista.errors import UsageError
from lanista.planning.cluster import MOST_DEVICES, Cluster, Link
from lanista.planning.contiguous import leanest
from lanista.planning.plan import Usage
from lanista.planning.problem import Problem
from lanista.planning.profile import Node, Profile
from lanista.planning.units import in_bytes


class NoFit(UsageError):
    """No plan that was found fits. The nearest needs `needed` bytes on a device that has `available`."""

    needed = available = 0.0
    remedies: Sequence[str] = ()

    @classmethod
    def short(
        cls, what: str, device: str, needed: float, available: float, remedies: Sequence[str], advice: str
    ) -> "NoFit":
        """`what` was sought, and `advice` leads into the remedies."""
        error = cls(
            f"No {what} was found that fits. The nearest needs {in_bytes(needed)} on {device}, which has "
            f"{in_bytes(available)}: it is {in_bytes(needed - available)} short. {advice} {'; '.join(remedies)}."
        )
        error.needed, error.available, error.remedies = needed, available, remedies
        return error


def no_fit(problem: Problem, nearest: Sequence[Usage], is_restricted: bool) -> NoFit:
    """`is_restricted` says that the caller named a method or a schedule."""
    devices = problem.cluster.devices
    number = max(range(len(devices)), key=lambda index: nearest[index].memory / devices[index].memory)
    needed, available = nearest[number].memory, devices[number].memory
    remedies = ["the default method and schedule"] if is_restricted and _fits(problem) else list(_remedies(problem))
    remedies.append(f"{in_bytes(needed * 1.005)} on device {number}, and as much more on the others")
    return NoFit.short("plan", f"device {number}", needed, available, remedies, "Any of these would do:")


def _fits(problem: Problem) -> bool:
    return any(leanest(problem, problem.chains[0], mode, 150).fits for mode in problem.modes)


def _remedies(problem: Problem) -> Iterator[str]:
    """Each is tried before it is offered."""
    cluster, replace = problem.cluster, dataclasses.replace
    if not problem.recompute and _fits(replace(problem, recompute=True)):
        yield "allowing recomputation"
    hosted = replace(cluster, devices=[replace(device, host_bandwidth=1e10) for device in cluster.devices])
    if not problem.offloads and _fits(replace(problem, cluster=hosted, offload=True)):
        yield "allowing offloading, with a host bandwidth"
    if not problem.flush and _fits(replace(problem, updates="flush", flush=1)):
        yield "a flushed schedule, which keeps one version of the weights"
    link = cluster.link or cluster.network or Link(1e10)
    for times in (2, 4, 8):
        count = times * len(cluster.devices)
        if count <= MOST_DEVICES // 4 and _fits(
            replace(problem, cluster=Cluster([*cluster.devices] * times, link, cluster.network))
        ):
            yield f"{count} devices"
            break
    for parts in (2, 4, 8, 16, 32, 64):
        profile = problem.profile
        if parts > (profile.batch_size or parts):
            break
        smaller = Profile([_smaller(node, parts) for node in profile.nodes], profile.ties)
        if _fits(replace(problem, profile=smaller, known_chains={})):
            yield f"{'micro-' * bool(problem.flush)}batches of 1/{parts} the size"
            break


def _smaller(node: Node, parts: int) -> Node:
    scratch = min(node.scratch, node.trained + node.scratch / parts)
    return dataclasses.replace(node, output=node.output / parts, saved=node.kept / parts, scratch=scratch)
