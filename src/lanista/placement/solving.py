"""The methods by name, their options, and running one on a problem within its budget."""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from lanista.errors import UsageError, seconds, suggest, whole_number
from lanista.placement import baselines, default, exact, multilevel
from lanista.placement.hand import Assignment, by_hand
from lanista.placement.problem import UNFIT, Problem
from lanista.placement.search import Judge, Search
from lanista.placement.throughput import Throughput
from lanista.planning.shortfall import NoFit
from lanista.runtime.cores import core_count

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
        if self.time_limit is not None:
            seconds("time_limit", self.time_limit)
        for name in ("workers", "samples", "evaluations"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if (self.method == "hand") != (self.assignment is not None):
            raise UsageError("The method hand needs an assignment, and no other method takes one.")
        if self.network is not None and self.method != "graph":
            raise UsageError("Only the method graph takes a network.")
        if self.samples is not None and self.method not in LEARNED:
            raise UsageError(f"samples is a budget for the methods {', '.join(LEARNED)}. Give a time limit instead.")


def options_of(given: dict[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in given.keys() - set(known):
        raise UsageError(f"There is no option {name!r}.{suggest(name, known)}")
    return Options(**{"method": "search" if given.get("assignment") is None else "hand", **given})


def solve(
    problem: Problem, options: Options, began: float, judge: Judge | None, share: float = 1.0
) -> tuple[Search, float]:
    """The search and a lower bound, in that `share` of the time. A slow judge has the second half of any limit."""
    method, is_learned = options.method, options.method in LEARNED
    limit = LEARNING_TIME_LIMIT if is_learned else TIME_LIMIT
    limit = share * (limit if options.time_limit is None else options.time_limit / (2 if judge else 1))
    bound = problem.lower_bound()
    problem.score(problem.graph.allowed.argmax(1))  # compiles its kernel, or loads it
    workers = options.workers or (min(4, core_count()) if method == "search" else 1)
    if is_learned:
        learners = import_module("lanista.placement.learned.methods")
        learner = learners.learner_for(method, problem, options.seed, options.network)
    if method == "search" and isinstance(problem, Throughput):
        multilevel.warm_up(problem.graph)
    # The first call on a machine compiles, and must still have time to search.
    left = max(limit - (time.monotonic() - began), limit / 3)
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
        raise no_fit(problem, search.best, method)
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


def no_fit(problem: Problem, nearest: np.ndarray, method: str) -> NoFit:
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
