"""`place` and `place_workload`: run a method on a problem, under a judge, and say what it found."""

import dataclasses
import numbers
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from lanista.errors import UsageError
from lanista.placement.latency import Latency
from lanista.placement.placement import Placement
from lanista.placement.problem import UNFIT, Problem
from lanista.placement.solving import no_fit, options_of, solve
from lanista.placement.steps import Step
from lanista.placement.throughput import Throughput
from lanista.placement.workload import read_workload
from lanista.planning.cluster import Cluster
from lanista.planning.files import PathLike, Source
from lanista.planning.plan import Plan
from lanista.planning.problem import check_profile_and_cluster
from lanista.planning.profile import Profile
from lanista.planning.units import size

_MODELS: dict[str, Callable[[Any], Problem]] = {"throughput": Throughput, "latency": Latency}


def place(
    profile: Profile, cluster: Cluster, *, judge: str | Callable[[Plan], float] | None = None, **options: Any
) -> Plan:
    """The plan with the shortest training step that `method` finds, or `NoFit`. See docs/placement.md.

    `judge` is "step" (the event simulator), "throughput", "latency", or a function that gives a plan's time in ms.
    Options: method, time_limit, seed, workers, samples, evaluations, assignment, network.
    """
    plan = place_profile(profile, cluster, judge=judge, **options).plan
    assert plan is not None
    return plan


def place_profile(profile: Profile, cluster: Cluster, *, judge: Any = None, **options: Any) -> Placement:
    """As `place`, with the assignment beside the plan."""
    began, settings = time.monotonic(), options_of(options)
    check_profile_and_cluster(profile, cluster)
    if not callable(judge) and judge not in (None, "step", *_MODELS):
        raise UsageError(f"A profile is judged by step, throughput, latency or a function, not by {judge!r}.")
    step = Step(profile, cluster)

    def measured(where: np.ndarray) -> float:
        value = judge(step.plan(where))
        if not isinstance(value, numbers.Real) or not float(value) > 0:
            raise UsageError(f"A judge must return a time in ms above 0, or math.inf for a failure, not {value!r}.")
        return float(value)

    # The load and latency models count only what nodes keep, so room is left for what the simulator finds besides.
    capacity, reserve, is_modelled = step.graph.capacity, 0.0, isinstance(judge, str) and judge != "step"
    may_overflow = is_modelled and step.memory(np.zeros(len(step.graph), int)).max() > capacity.min() / 2
    for share in (0.5, 0.25, 0.125, 0.125) if may_overflow else (1.0, 0.125, 0.125, 0.125):
        problem = _MODELS[judge](step.reserving(reserve)) if is_modelled else step
        start = time.monotonic() if reserve else began
        search, bound = solve(problem, settings, start, measured if callable(judge) else None, share)
        if step.score(where := search.best[problem.unit]) < UNFIT:
            break
        reserve += 1.5 * float((step.memory(where) - capacity).max())
    else:
        raise no_fit(step, where, settings.method)
    plan, note = step.plan(where), f"Placed by the method {settings.method}"
    if callable(judge):
        note += f". It was judged at {search.least:.2f} ms, the best of {len(search.judged)}"
    elif problem is not step:
        note += f", for a {judge} of {search.least:.2f} ms"
    lower = min(plan.period, bound) if problem is step else plan.lower_bound
    plan = dataclasses.replace(plan, lower_bound=lower, notes=(f"{note}.", *plan.notes))
    return Placement(problem, search.best, settings.method, bound, time.monotonic() - began, search.history, plan)


def place_workload(
    file: PathLike,
    objective: str = "throughput",
    *,
    accelerators: int | None = None,
    memory: float | str | None = None,
    **options: Any,
) -> Placement:
    """The same for a workload file. `accelerators` and `memory` replace the file's own."""
    began, settings = time.monotonic(), options_of(options)
    problem = workload_problem(file, objective, accelerators, memory)
    search, bound = solve(problem, settings, began, None)
    return Placement(problem, search.best, settings.method, bound, time.monotonic() - began, search.history)


def workload_problem(file: PathLike, objective: str, accelerators: int | None = None, memory: Any = None) -> Problem:
    if objective not in _MODELS:
        raise UsageError(f"The objective of a workload is throughput or latency, not {objective!r}.")
    room = None if memory is None else size("memory", memory)
    return _MODELS[objective](read_workload(Source(file), objective, accelerators, room))


def problem_of(example: Any) -> Problem:
    match example:
        case (Profile() as profile, Cluster() as cluster):
            return Step(profile, cluster)
        case (str() | os.PathLike() as file, str() as objective):
            return workload_problem(file, objective)
    raise UsageError(f"An example is (profile, cluster) or (workload file, objective), not {example!r}.")
