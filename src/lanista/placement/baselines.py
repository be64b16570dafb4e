"""The methods that others are measured against: one device, graph partitioning and list scheduling."""

import dataclasses
from collections.abc import Callable

import numpy as np

from lanista.errors import from_extra
from lanista.placement import chain
from lanista.placement.graph import Graph
from lanista.placement.problem import UNFIT, Problem
from lanista.placement.search import Search


def single(search: Search) -> None:
    """The best one device. What it cannot run goes to one that can."""
    problem = search.problem
    for device in np.unique(problem.likeness, return_index=True)[1]:
        search.submit(problem.legal(np.full(len(problem.graph), device)))


def scotch(search: Search) -> None:
    """Scotch's static mapping: the least price of edges cut, with work in proportion to each device's speed."""
    _partition(search, np.arange(search.problem.graph.devices))


def mincut(search: Search) -> None:
    """The same without the CPUs."""
    is_accelerator = search.problem.graph.is_accelerator
    _partition(search, np.flatnonzero(is_accelerator | ~is_accelerator.any()))


def _partition(search: Search, devices: np.ndarray) -> None:
    """It is tried with several tolerances of imbalance, and with memory in place of work, as it balances only one."""
    scotchpy = from_extra("scotchpy", "scotch", "Placing by scotch or mincut")

    def whole(values: np.ndarray) -> np.ndarray:
        return 1 + np.round(values * (1e6 / (values.sum() or 1.0))).astype(np.int64)

    graph = search.problem.graph
    starts, neighbours, bonds = graph.neighbours
    speeds = 1 / np.maximum(graph.time.sum(0)[devices], 1e-300)
    room = np.minimum(graph.capacity[devices], graph.size.sum())
    for weights, shares in ((graph.work, speeds), (graph.size, room)):
        for imbalance in (0.01, 0.03, 0.1, 0.2, 0.35, 0.5):
            source, target, strategy = scotchpy.Graph(), scotchpy.Arch(), scotchpy.Strat()
            source.build(verttab=starts, edgetab=neighbours, velotab=whole(weights), edlotab=whole(bonds))
            target.cmpltw(whole(shares))
            strategy.graph_map_build(scotchpy.STRATQUALITY, len(devices), imbalance)
            parts = np.zeros(len(graph), np.int64)
            scotchpy.common.random_reset()
            source.map(target, strategy, parts)
            search.submit(search.problem.legal(devices[parts]))
        if search.least < UNFIT:
            break


def list_scheduling(search: Search) -> None:
    """Critical path first, each node to the device with room for it where it ends soonest (HEFT, with memory)."""
    problem = search.problem
    with_margins(search, lambda share: _scheduled(problem, share))
    if problem.objective == "latency":  # calls cannot interleave, so filling one after another is often better
        search.submit(problem.legal(_filled(problem.graph)))


def with_margins(search: Search, method: Callable[[float], np.ndarray]) -> None:
    """Methods count what a node keeps, not what passes through, so they may have to plan for a share of the memory."""
    for share in (1.0, 0.97, 0.9, 0.8, 0.7, 0.55, 0.4) if search.problem.objective == "step" else (1.0,):
        if search.submit(search.problem.legal(method(share))) < UNFIT:
            break


def cut_in_runs(search: Search, order: np.ndarray) -> None:
    """The best contiguous split of one order."""
    graph, is_serial = search.problem.graph, search.problem.objective != "throughput"
    devices = chain.turns(graph, search.problem.objective == "latency")

    def method(share: float) -> np.ndarray:
        smaller = dataclasses.replace(graph, capacity=graph.capacity * share)
        cost, where = chain.split(smaller, order, devices, np.add if is_serial else np.maximum)
        return where if cost < np.inf else _filled(graph)

    with_margins(search, method)


def _filled(graph: Graph) -> np.ndarray:
    """Each device in turn until it is full, or until it has its share of what is too much for them all."""
    devices, where = chain.turns(graph, False), np.zeros(len(graph), int)
    room = graph.capacity * max(1.0, graph.size.sum() / graph.capacity.sum())
    for node, size in enumerate(graph.size.tolist()):
        while size > room[devices[0]] and len(devices) > 1:
            devices.pop(0)
        where[node] = devices[0]
        room[devices[0]] -= size
    return where


def _scheduled(problem: Problem, share: float) -> np.ndarray:
    graph, count = problem.flow, problem.graph.devices
    where, ends, free, room = np.zeros(len(graph), int), np.zeros(len(graph)), np.zeros(count), graph.capacity * share
    ties: list[list[int]] = [[] for _ in where]
    for number, tie in enumerate(problem.ties):
        for user in tie.users:
            ties[user].append(number)
    holds, has = np.zeros((len(problem.ties), count), bool), np.zeros((len(graph), count), bool)
    for node in graph.by_urgency().tolist():
        ready, size, time = free.copy(), np.full(count, graph.size[node]), graph.time[node].copy()
        for source, price in graph.inputs[node].items():
            moving = price * ~has[source] * has[source].any()
            if problem.objective == "throughput":
                time += moving * graph.is_accelerator
            else:
                ready = np.maximum(ready, ends[source] + moving)
        for number in ties[node]:
            size += problem.ties[number].size * ~holds[number]
            time += problem.ties[number].price * ~holds[number] * holds[number].any()
        lacking = np.where(graph.allowed[node], np.maximum(0.0, size - room), np.inf)
        device = where[node] = np.lexsort([ready + time, lacking])[0]
        if problem.objective == "throughput":
            for source, price in graph.inputs[node].items():
                is_first_to_leave = has[source].sum() == 1 and not has[source, device]
                free[where[source]] += price * is_first_to_leave * graph.is_accelerator[where[source]]
        free[device] = ends[node] = ready[device] + time[device]
        room[device] -= size[device]
        holds[ties[node], device] = True
        has[[node, *(source for source in graph.inputs[node] if has[source].any())], device] = True
    return where
