"""`solve`: tries allocations and schedules, and keeps the fastest plan that the simulator passes."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any

from lanista.errors import UsageError, one_of, whole_number
from lanista.planning import flushed
from lanista.planning.annealing import search
from lanista.planning.bounds import lower_bound
from lanista.planning.cluster import Cluster, Link
from lanista.planning.contiguous import best_split, leanest, pipedream_split
from lanista.planning.costs import INSTANT
from lanista.planning.kernels import KEEP, MOST_BATCHES, RECOMPUTE, UNFIT
from lanista.planning.layout import Layout, by_score
from lanista.planning.plan import Plan, Usage
from lanista.planning.problem import Problem, check_profile_and_cluster
from lanista.planning.profile import Node, Profile
from lanista.planning.schedules import ORDERS, SCHEDULES, STALE
from lanista.planning.shortfall import NoFit, no_fit
from lanista.planning.simulator import simulate
from lanista.planning.special import special_split
from lanista.planning.units import amount
from lanista.runtime.cores import core_count

METHODS = ("search", "contiguous", "pipedream", "special", "ilp")
TIME_LIMIT = 6.0

_STALE_NOTE = (
    "It uses stale weights: a batch's gradient is applied after later batches have begun, so training differs from "
    "the plain loop."
)


def solve(
    profile: Profile,
    cluster: Cluster,
    *,
    schedule: str = "flush",
    method: str = "search",
    recompute: bool = True,
    replicate: bool = True,
    offload: bool = True,
    microbatches: int | None = None,
    batches: int | None = None,
    time_limit: float = TIME_LIMIT,
    threads: int | None = None,
) -> Plan:
    """The fastest plan found in about `time_limit` seconds, or `NoFit`. See docs/planning.md."""
    began, limit = time.monotonic(), amount("time_limit", time_limit, positive=True)
    _check(profile, cluster, schedule, method, batches)
    _check_scale(profile, cluster)
    devices, is_stale = len(cluster.devices), schedule in STALE
    count = min(4 * devices, max(32, devices)) if microbatches is None else whole_number("microbatches", microbatches)
    threads = min(core_count(), 8) if threads is None else whole_number("threads", threads)
    _compile()
    # The first call on a machine compiles, and must still have time to search.
    limit = max(limit - (time.monotonic() - began), limit / 3)
    is_plain = method == "ilp" or (batches or 1) > 1
    rules: dict[str, Any] = {
        "recompute": recompute,
        "offload": offload and method != "ilp",
        "replicate": replicate and not is_plain,
    }
    problem = Problem(profile, cluster, "flush", count, **rules, deadline=time.monotonic() + limit)
    if not is_stale:
        return _flushed_plan(problem, schedule, method, threads, ())
    stale = dataclasses.replace(problem, updates=STALE[schedule], flush=0, deadline=problem.deadline - limit / 4)
    method = "contiguous" if schedule == "1f1b*" and method == "search" else method
    plan, layouts = _stale_plan(stale, method, batches, threads)
    with contextlib.suppress(NoFit):
        beside = _flushed_plan(problem, "flush", "search" if method in ("ilp", "special") else method, threads, layouts)
        plan = dataclasses.replace(plan, flushed=beside)
    return dataclasses.replace(plan, allows_staleness=True)


def _check(profile: Any, cluster: Any, schedule: str, method: str, batches: int | None) -> None:
    check_profile_and_cluster(profile, cluster)
    one_of("schedule", schedule, SCHEDULES)
    one_of("method", method, METHODS)
    if method in ("ilp", "special") and schedule not in ("periodic", "flush")[: 1 + (method == "special")]:
        raise UsageError(f"The method {method} does not give {schedule} schedules. Use the schedule periodic.")
    if schedule == "interleaved" and (method != "search" or not 2 <= len(cluster.devices) <= len(profile.nodes) / 2):
        raise UsageError("An interleaved schedule needs the default method, several devices, and two nodes for each.")
    if batches is not None:
        if whole_number("batches", batches) > MOST_BATCHES:
            raise UsageError(f"A period has at most {MOST_BATCHES} batches, not {batches}.")
        if schedule != "periodic" or method not in ("search", "ilp"):
            raise UsageError("batches is for periodic schedules, by search or ilp. With a flush, set microbatches.")


def _check_scale(profile: Profile, cluster: Cluster) -> None:
    """The solvers tell times apart only from `INSTANT` to `UNFIT`."""
    speeds = [device.speed for device in cluster.devices]
    work = sum(map(profile.total, ("forward", "backward", "update")))
    largest = max(max(node.output, node.kept, node.weights) for node in profile.nodes)
    links = [
        cluster.link,
        cluster.network,
        *(Link(one.host_bandwidth) for one in cluster.devices if one.host_bandwidth),
    ]
    for what, ms, least in (
        ("a batch on the slowest device", work / min(speeds), 0.0),
        ("a batch on the fastest device", work / max(speeds), INSTANT),
        *((f"moving {largest:g} bytes over the {link}", link.time(largest), 0.0) for link in links if link),
    ):
        if not least <= ms < UNFIT / 100:
            raise UsageError(
                f"These figures cannot be real: {what} would take {ms:.3g} ms. "
                "Times are in ms, sizes in bytes, and bandwidths in bytes a second."
            )
    if (memory := min(device.memory for device in cluster.devices)) < 1:
        raise UsageError(f"A device's memory is in bytes, so it cannot be {memory:g}.")


def _compile() -> None:
    problem = Problem(Profile([Node(name, 1.0, 1.0, 1.0) for name in "ab"]), Cluster.uniform(2, 10, 1000))
    best_split(problem, problem.chains[0])
    lower_bound(problem)


def _splits(problem: Problem, schedule: str = "1f1b*") -> list[Layout]:
    """Straight pipelines in each order, and then ones with replicas."""
    found = []
    for replicate in (False, True)[: 1 + problem.replicate]:
        rules = dataclasses.replace(problem, replicate=replicate)
        found += [best_split(rules, chain, schedule) for chain in problem.in_time(problem.chains)]
    return sorted(filter(None, found), key=by_score)


def _layouts(
    problem: Problem, method: str, bound: float, batches: int | None, threads: int, known: Sequence[Layout]
) -> list[Layout]:
    """There is always one, though it may not fit."""
    if method == "pipedream":
        return [pipedream_split(problem)[0].tightened()]
    seeds = _splits(problem)
    if method == "search" and seeds and not problem.flush:
        brief = dataclasses.replace(problem.hurried(0.05), replicate=False)
        others = (best_split(brief, chain) for chain in brief.in_time(problem.shuffled_chains()))
        seeds += sorted((dataclasses.replace(one, problem=problem) for one in others if one), key=by_score)[:4]
    for layout in known[:2] if method == "search" else ():
        seeds.append(
            dataclasses.replace(layout, problem=problem, chain=problem.chain_in(layout.chain.order)).annealed(0)
        )
    if not seeds or (method == "search" and len(problem.cluster.devices) == 1):
        modes = problem.modes if method == "search" else [KEEP]
        seeds += [leanest(problem, chain, mode) for chain in problem.in_time(problem.chains) for mode in modes]
    seeds.sort(key=by_score)
    if method == "special":
        specials = (
            special_split(problem, chain, seeds[0].serial_time if not seeds[0].fits else seeds[0].period)
            for chain in problem.in_time(problem.chains)
        )
        return sorted([*seeds, *filter(None, specials)], key=by_score)
    if method == "contiguous":
        return seeds
    found = search(problem, seeds, bound, batches, threads)
    # A score counts stages too, so a seed may still have the shorter period.
    return found + seeds[:1] * ((batches or 1) == 1)


class _Judge:
    """Keeps the fastest plan that fits, and the memory of the nearest that does not."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.bound = problem, lower_bound(problem)
        self.best: Plan | None = None
        self._nearest: list[Sequence[Usage]] = []

    def offer(self, plan: Plan | None) -> None:
        # A later plan must be truly faster, since the simpler ones come first.
        if plan and not (self.best and plan.time_per_batch > self.best.time_per_batch * (1 - 1e-9)):
            simulation = simulate(self.problem.profile, plan)
            if simulation.faults:
                self._nearest.append(simulation.usage)
            else:
                self.best = dataclasses.replace(plan, usage=simulation.usage)

    def verdict(self, is_restricted: bool, notes: Sequence[str] = ()) -> Plan:
        problem, profile = self.problem, self.problem.profile
        if self.best is None:
            limits = [device.memory for device in problem.cluster.devices]
            nearest = min(
                self._nearest, key=lambda usage: max(u.memory / m for u, m in zip(usage, limits, strict=True))
            )
            raise no_fit(problem, nearest, is_restricted)
        bound = min(self.bound, self.best.time_per_batch)
        return dataclasses.replace(
            self.best, lower_bound=bound, batch_size=profile.batch_size, notes=(*notes, *profile.notes)
        )


def _stale_plan(problem: Problem, method: str, batches: int | None, threads: int) -> tuple[Plan, list[Layout]]:
    judge, notes = _Judge(problem), [_STALE_NOTE]
    if method == "ilp":
        from lanista.planning import exact  # SciPy is slow to import

        if len(problem.profile.nodes) > exact.MOST_NODES:
            raise UsageError(
                f"The ILP takes at most {exact.MOST_NODES} nodes, and this profile has {len(problem.profile.nodes)}."
            )
        layouts = _layouts(problem.hurried(0.25), "search", judge.bound, batches or 1, threads, ())
    else:
        layouts = _layouts(problem, method, judge.bound, batches, threads, ())
    for layout in layouts[:1] + layouts[-1:]:
        judge.offer(layout.plan())
    if method == "ilp":
        for chain in problem.chains:
            plan, is_proved = exact.best_plan(problem, chain, batches or 1, judge.best)
            judge.offer(plan)
        scope = "" if len(problem.chains) == 1 else ", in the orders of the graph that were tried"
        proof = f"No {batches or 1}-periodic plan without replicas or offloading is faster{scope}."
        notes.append(proof if is_proved else "The ILP ran out of time, so a faster plan may exist.")
    elif method == "pipedream":
        predicted = layouts[0].at(0.0).period
        notes.append(f"PipeDream's own model, which ignores memory, predicts {predicted:.6g} ms per batch.")
    return judge.verdict(method != "search", notes), layouts


def _flushed_plan(problem: Problem, schedule: str, method: str, threads: int, known: Sequence[Layout]) -> Plan:
    judge = _Judge(problem)
    for order in problem.in_time(ORDERS[:3]) if schedule == "flush" else [schedule]:
        for stages in problem.in_time(_allocations_for(problem, order, method)):
            judge.offer(flushed.in_order(problem, stages, order))
    if schedule == "flush" and (judge.best is None or problem.seconds_left > 0):
        # Some time is kept for timing what the search finds.
        for layout in problem.in_time(_layouts(problem.hurried(0.8), method, judge.bound, 1, threads, known)):
            judge.offer(flushed.unrolled(layout))
            if problem.seconds_left > 0:
                judge.offer(flushed.in_order(problem, layout.stages, "zero-bubble"))
    return judge.verdict(method != "search" or schedule != "flush")


def _allocations_for(problem: Problem, order: str, method: str) -> Iterable[Any]:
    if order == "interleaved":
        modes = [mode for mode in problem.modes if mode in (KEEP, RECOMPUTE) and method == "search"]
        return filter(None, (flushed.interleaved_stages(problem, chunks, mode) for chunks in (2, 4) for mode in modes))
    if method == "pipedream":
        return [pipedream_split(problem)[0].stages]
    layouts = _splits(problem, order) or [leanest(problem, problem.chains[0], RECOMPUTE * problem.recompute)]
    return dict.fromkeys(layout.stages for layout in layouts)
