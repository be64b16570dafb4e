"""`place` and `place_workload`: run a method on a problem, under a judge, and say what it found."""

import dataclasses
import math
import numbers
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from lanista.errors import UsageError, seconds, suggest, whole_number
from lanista.placement import baselines, default, exact, multilevel
from lanista.placement.hand import Assignment, by_hand
from lanista.placement.latency import Latency
from lanista.placement.placement import Placement
from lanista.placement.problem import UNFIT, Problem
from lanista.placement.search import Judge, Search
from lanista.placement.steps import Step
from lanista.placement.throughput import Throughput
from lanista.placement.workload import read_workload
from lanista.planning.cluster import Cluster
from lanista.planning.files import PathLike, Source
from lanista.planning.plan import Plan
from lanista.planning.profile import Profile
from lanista.planning.shortfall import NoFit
from lanista.planning.units import size

_DIRECT: dict[str, Callable[[Search], None]] = {
    "search": default.default,
    "single": baselines.single,
    "scotch": baselines.scotch,
    "mincut": baselines.mincut,
    "list": baselines.list_scheduling,
    "chain": lambda search: baselines.cut_in_runs(search, np.arange(len(search.problem.graph))),
    "exact": exact.exact,
}
LEARNED = ("rl", "hierarchical", "graph")
METHODS = (*_DIRECT, "hand", *LEARNED)
_MODELS: dict[str, Callable[[Any], Problem]] = {"throughput": Throughput, "latency": Latency}
TIME_LIMIT, LEARNING_TIME_LIMIT = 6.0, 60.0


@dataclass(frozen=True)
class Options:
    """See docs/placement.md."""

    method: str = "search"
    time_limit: float | None = None
    seed: int = 0
    workers: int | None = None
    samples: int | None = None
    evaluations: int | None = None
    assignment: Assignment | None = None
    network: Any = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            hint = suggest(str(self.method), METHODS) or f" Use {', '.join(METHODS)}."
            raise UsageError(f"There is no method {self.method!r}.{hint}")
        whole_number("seed", self.seed, 0)
        for name, check in (
            ("time_limit", seconds),
            *((one, whole_number) for one in ("workers", "samples", "evaluations")),
        ):
            if getattr(self, name) is not None:
                check(name, getattr(self, name))
        if (self.method == "hand") != (self.assignment is not None):
            raise UsageError("The method hand needs an assignment, and no other method takes one.")
        if self.network is not None and self.method != "graph":
            raise UsageError("Only the method graph takes a network.")
        if self.samples is not None and self.method not in LEARNED:
            raise UsageError(f"samples is a budget for the methods {', '.join(LEARNED)}. Give a time limit instead.")


def _options(given: dict[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in given.keys() - set(known):
        raise UsageError(f"There is no option {name!r}.{suggest(name, known)}")
    return Options(**{"method": "search" if given.get("assignment") is None else "hand", **given})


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
    began, settings = time.monotonic(), _options(options)
    if not isinstance(profile, Profile) or not isinstance(cluster, Cluster):
        raise UsageError(
            f"Expected a Profile and a Cluster, not {type(profile).__name__} and {type(cluster).__name__}."
        )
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
        search, bound = _solve(problem, settings, start, measured if callable(judge) else None, share)
        if step.score(where := search.best[problem.unit]) < UNFIT:
            break
        reserve += 1.5 * float((step.memory(where) - capacity).max())
    else:
        raise _no_fit(step, where, settings.method)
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
    began, settings = time.monotonic(), _options(options)
    problem = workload_problem(file, objective, accelerators, memory)
    search, bound = _solve(problem, settings, began, None)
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


def _solve(
    problem: Problem, options: Options, began: float, judge: Judge | None, share: float = 1.0
) -> tuple[Search, float]:
    """In that `share` of the time. With a slow judge, a method first has half of any limit on the problem's own."""
    method, is_learned = options.method, options.method in LEARNED
    limit = LEARNING_TIME_LIMIT if is_learned else TIME_LIMIT
    limit = share * (limit if options.time_limit is None else options.time_limit / (2 if judge else 1))
    bound = problem.lower_bound()
    problem.score(problem.graph.allowed.argmax(1))
    if is_learned:
        learners = import_module("lanista.placement.learned.methods")
        learner = learners.learner_for(method, problem, options.seed, options.network)
    if method == "search" and isinstance(problem, Throughput):
        multilevel.warm_up(problem.graph)
    # The first call on a machine compiles, and must still have time to search.
    left = max(limit - (time.monotonic() - began), limit / 3)
    workers = options.workers or (_cores() if method == "search" else 1)
    is_counted = options.samples is not None and options.time_limit is None
    search = Search(problem, math.inf if is_counted else left, options.samples or math.inf, options.seed, workers)
    search.bound = bound if bound < math.inf else 0.0
    if is_learned:
        learner.train(search)
    elif options.assignment is not None:
        search.submit(by_hand(problem, options.assignment))
    else:
        _DIRECT[method](search)
    if search.least >= UNFIT:
        raise _no_fit(problem, search.best, method)
    if judge is None:
        return search, min(search.bound, search.least)
    left = math.inf if options.time_limit is None else max(1e-9, began + options.time_limit - time.monotonic())
    count = options.evaluations or (32 if is_learned else 6)
    trial = Search(problem, left, count, options.seed, options.workers or 1, judge)
    trial.scores(_shortlist(search, method, count))
    if is_learned:
        learner.train(trial)
    if trial.least >= UNFIT:
        raise NoFit(f"The judge failed each of the {len(trial.judged)} placements that were predicted to fit.")
    return trial, min(search.bound, search.least)


def _shortlist(search: Search, method: str, count: int) -> list[np.ndarray]:
    """The best, then those that are best if transfers cost more than was thought, then the runners-up."""
    if method not in ("search", "exact"):
        return [search.best]
    baselines.single(search)
    baselines.cut_in_runs(search, np.arange(len(search.best)))
    graph, fitting = search.problem.graph, [entry for entry in search.finalists if entry[0] < UNFIT]
    moved = [graph.loads(where).sum() - graph.time[np.arange(len(where)), where].sum() for _, where in fitting]
    cuts = [np.count_nonzero(where[graph.edges[0]] != where[graph.edges[1]]) for _, where in fitting]
    times = np.array([score for score, _ in fitting])
    doubts = (0, times[0] * np.array(cuts), np.array(moved), times[0] * np.array(cuts) / 100, np.array(moved) / 4)
    picks = [int(np.argmin(times + doubt)) for doubt in doubts]
    chosen = list(dict.fromkeys([*picks, *range(len(fitting))]))[: 2 * count]
    tidy = [default.tidied(search, fitting[index][1], len(chosen)) for index in chosen]
    return list({where.tobytes(): where for where in tidy}.values())


def _cores() -> int:
    import psutil

    return min(4, len(process.cpu_affinity()) if hasattr(process := psutil.Process(), "cpu_affinity") else 2)


def _no_fit(problem: Problem, nearest: np.ndarray, method: str) -> NoFit:
    advice = ["the default method"] * (method not in ("search", "hand"))
    memory, capacity = problem.memory(nearest), problem.graph.capacity
    device = int((memory / capacity).argmax())
    needed, available = float(memory[device]), float(capacity[device])
    if needed <= available:
        return NoFit(
            f"In the placement by the method {method}, the accelerators' calls wait for each other in a cycle."
        )
    # More devices cannot help a node, or a colour class, that is too large for one.
    advice += ["more memory"] + ["more devices"] * bool(problem.graph.size.max() <= capacity.max())
    advice += ["a smaller batch"] * (problem.objective == "step")
    return NoFit.short("placement", problem.operations.devices[device], needed, available, advice, "Try one of these:")
