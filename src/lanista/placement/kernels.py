"""The placer's inner loops, which Numba compiles once and caches.

They are in one file because the cache notices changes only to a function's own file. They allocate nothing, and each
objective compiles only its own, which keeps a first run to a few seconds. `where` holds the device of each node.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lanista.planning import jit

# The rows of `Simulation.node`, of `.device`, of `.clock` and of `.state`.
FORWARD, BACKWARD, UPDATE, OUTPUT, KEPT, SCRATCH, RESIDENT, RETURNS = range(8)
SPEED, FREE, HELD, PEAK, DUE, ARRIVAL = range(6)
READY, FORWARD_END, BACKWARD_END = range(3)
NEXT, PREVIOUS, WAITING, IS_SENT, HAS_GRADIENT = range(5)
# The columns of `Simulation.tie`.
TIE_RESIDENT, TIE_TRAINED, TIE_UPDATE = range(3)


class Simulation(NamedTuple):
    """A training step. Edges are sorted by their source, and then by their reader's turn."""

    order: np.ndarray
    out_start: np.ndarray
    reader: np.ndarray
    in_start: np.ndarray
    in_edge: np.ndarray
    source: np.ndarray
    node: np.ndarray
    tie_start: np.ndarray
    tie_user: np.ndarray
    tie: np.ndarray
    capacity: np.ndarray
    latency: np.ndarray
    pace: np.ndarray
    # What a run writes.
    device: np.ndarray
    clock: np.ndarray
    state: np.ndarray
    head: np.ndarray
    link: np.ndarray
    carries: np.ndarray
    """Whether an edge is the first to need its tensor on another device."""


class Calls(NamedTuple):
    """The latency model. Its nodes are the operations, and `unit` says which entry of `where` holds for each."""

    unit: np.ndarray
    out_start: np.ndarray
    reader: np.ndarray
    price: np.ndarray
    time: np.ndarray
    size: np.ndarray
    capacity: np.ndarray
    is_accelerator: np.ndarray
    # What a run writes. Tasks are numbered: first the nodes, for those on a CPU, and then the accelerators.
    task: np.ndarray
    state: np.ndarray
    clock: np.ndarray
    held: np.ndarray


class Moves(NamedTuple):
    """What `anneal` may move together, beside runs of consecutive nodes."""

    group_start: np.ndarray
    member: np.ndarray
    near_start: np.ndarray
    near: np.ndarray
    allowed: np.ndarray


class Nets(NamedTuple):
    """The load model, and the state of a search in it."""

    start: np.ndarray
    net: np.ndarray
    pins: np.ndarray
    price: np.ndarray
    near_start: np.ndarray
    near: np.ndarray
    time: np.ndarray
    allowed: np.ndarray
    size: np.ndarray
    capacity: np.ndarray
    pays: np.ndarray
    present: np.ndarray
    """How many pins of each net are on each device."""
    load: np.ndarray
    held: np.ndarray


@jit.part
def _random(seed: np.ndarray) -> float:
    seed[0] = seed[0] * 6364136223846793005 + 1442695040888963407
    return ((seed[0] >> 24) & 0xFFFFFFFFFF) * 2.0**-40


@jit.part
def _below(seed: np.ndarray, count: int) -> int:
    return int(_random(seed) * count)


@jit.part
def _destination(start: np.ndarray, near: np.ndarray, where: np.ndarray, node: int, count: int, seed: Any) -> int:
    """Mostly a neighbour's device, if that is not the node's own."""
    degree = start[node + 1] - start[node]
    device = where[near[start[node] + _below(seed, degree)]] if degree else where[node]
    if device == where[node] or _random(seed) < 0.1:
        device = (where[node] + 1 + _below(seed, count - 1)) % count
    return device


@jit.part
def _send(model: Simulation, here: int, there: int, size: float, ready: float) -> float:
    """Returns when it arrives. A link carries one transfer at a time, whichever way."""
    link, duration = model.link, model.latency[here, there] + size * model.pace[here, there]
    link[here, there] = link[there, here] = max(link[here, there], ready) + duration
    link[0, 0] += duration  # no link is there, so it keeps the total
    return link[here, there]


@jit.part
def _after_forward(model: Simulation, where: np.ndarray, node: int, end: float) -> None:
    costs, device, state, here = model.node, model.device, model.state, where[node]
    output = costs[OUTPUT, node]
    device[HELD, here] += max(costs[KEPT, node], output)
    for there in range(len(model.head)):
        device[ARRIVAL, there] = end if there == here else -1.0
    for edge in range(model.out_start[node], model.out_start[node + 1]):
        reader = model.reader[edge]
        there = where[reader]
        model.carries[edge] = device[ARRIVAL, there] < 0
        if model.carries[edge]:
            device[ARRIVAL, there] = _send(model, here, there, output, end)
            device[HELD, there] += output
            state[IS_SENT, node] += 1
        model.clock[READY, reader] = max(model.clock[READY, reader], device[ARRIVAL, there])
        state[WAITING, reader] -= 1
    state[WAITING, node] = state[IS_SENT, node] if costs[RETURNS, node] else 0
    for index in range(model.in_start[node], model.in_start[node + 1]):
        edge = model.in_edge[index]
        source = model.source[edge]
        if edge + 1 == model.out_start[source + 1] and not state[IS_SENT, source]:
            device[HELD, here] -= max(0.0, costs[OUTPUT, source] - costs[KEPT, source])


@jit.part
def _after_backward(model: Simulation, where: np.ndarray, node: int, end: float) -> None:
    costs, device, state, here = model.node, model.device, model.state, where[node]
    kept = max(costs[KEPT, node], costs[OUTPUT, node] if state[IS_SENT, node] else 0.0)
    device[HELD, here] -= kept + costs[OUTPUT, node] * state[HAS_GRADIENT, node]
    for index in range(model.in_start[node], model.in_start[node + 1]):
        edge = model.in_edge[index]
        source = model.source[edge]
        there, output = where[source], costs[OUTPUT, source]
        if model.carries[edge]:
            device[HELD, here] -= output
            if costs[RETURNS, source]:
                model.clock[READY, source] = max(model.clock[READY, source], _send(model, here, there, output, end))
                state[WAITING, source] -= 1
        if costs[RETURNS, source] and (model.carries[edge] or there == here) and not state[HAS_GRADIENT, source]:
            state[HAS_GRADIENT, source] = 1
            device[HELD, there] += output


@jit.part
def _run_pass(model: Simulation, where: np.ndarray, kind: int) -> None:
    """Events happen in order of time. Each device runs its nodes in `order`, and their backwards in reverse."""
    device, head, state, count = model.device, model.head, model.state, len(model.head)
    for _ in range(len(where)):
        here, end = 0, math.inf
        for other in range(count):
            node = head[other]
            if node >= 0 and not state[WAITING, node]:
                due = max(device[FREE, other], model.clock[READY, node]) + model.node[kind, node] / device[SPEED, other]
                if due < end:
                    here, end = other, due
        node = head[here]
        head[here], device[FREE, here], model.clock[FORWARD_END + kind, node] = state[NEXT + kind, node], end, end
        working = model.node[SCRATCH, node] + (model.node[KEPT, node] if kind == FORWARD else 0.0)
        device[PEAK, here] = max(device[PEAK, here], device[HELD, here] + working)
        if kind == FORWARD:
            _after_forward(model, where, node, end)
        else:
            _after_backward(model, where, node, end)
        device[PEAK, here] = max(device[PEAK, here], device[HELD, here])


@jit.part
def _share_ties(model: Simulation, where: np.ndarray) -> None:
    """Each further holder of a tied weight sends its gradient to the first, gets the sum back, and updates a copy."""
    device = model.device
    for tie in range(len(model.tie)):
        home, trained = where[model.tie_user[model.tie_start[tie]]], model.tie[tie, TIE_TRAINED]
        for there in range(len(model.head)):
            device[ARRIVAL, there] = 0.0
        for index in range(model.tie_start[tie], model.tie_start[tie + 1]):
            there = where[model.tie_user[index]]
            if not device[ARRIVAL, there]:
                device[ARRIVAL, there] = 1.0
                device[PEAK, there] += model.tie[tie, TIE_RESIDENT]
                if there != home and trained:
                    device[FREE, home] = max(
                        device[FREE, home], _send(model, there, home, trained, device[FREE, there])
                    )
        for there in range(len(model.head)):
            if device[ARRIVAL, there] and there != home and trained:
                device[FREE, there] = _send(model, home, there, trained, device[FREE, home])
                device[DUE, there] += model.tie[tie, TIE_UPDATE]


@jit.part
def _step(model: Simulation, where: np.ndarray) -> tuple[float, float, float]:
    """The time of a step, the memory that is lacking as a share of a device's, and a time that guides a search."""
    device, head, state, count = model.device, model.head, model.state, len(model.head)
    for here in range(count):
        head[here] = -1
        device[FREE, here] = device[HELD, here] = device[PEAK, here] = device[DUE, here] = 0.0
        for there in range(count):
            model.link[here, there] = 0.0
    for turn in range(len(where) - 1, -1, -1):
        node = model.order[turn]
        here = where[node]
        state[NEXT, node], head[here] = head[here], node
        state[WAITING, node] = model.in_start[node + 1] - model.in_start[node]
        state[IS_SENT, node] = state[HAS_GRADIENT, node] = 0
        model.clock[READY, node] = 0.0
        device[HELD, here] += model.node[RESIDENT, node]
        device[DUE, here] += model.node[UPDATE, node]
    for kind in range(2):
        _run_pass(model, where, kind)
        for turn in range(len(where) if kind == FORWARD else 0):
            node = model.order[turn]
            state[PREVIOUS, node], head[where[node]] = head[where[node]], node
    _share_ties(model, where)
    time = lacking = 0.0
    for here in range(count):
        time = max(time, device[FREE, here] + device[DUE, here] / device[SPEED, here])
        lacking += max(0.0, device[PEAK, here] / model.capacity[here] - 1)
    return time, lacking, time + 0.02 * model.link[0, 0]


@jit.part
def _latency(model: Calls, where: np.ndarray) -> tuple[float, float, float]:
    """As `_step`. The time is infinite if the calls wait for each other."""
    nodes, count, task = len(model.unit), len(model.held), model.task
    waiting, first, following, stamp, queue = (
        model.state[0],
        model.state[1],
        model.state[2],
        model.state[3],
        task[nodes:],
    )
    start, length = model.clock[0], model.clock[1]
    for index in range(nodes + count):
        waiting[index], first[index], stamp[index], start[index], length[index] = 0, -1, -1, 0.0, 0.0
    for here in range(count):
        model.held[here] = 0.0
    for node in range(nodes):
        here = where[model.unit[node]]
        own = task[node] = nodes + here if model.is_accelerator[here] else node
        length[own] += model.time[node, here]
        model.held[here] += model.size[node]
    for node in range(nodes):
        own, leaves = task[node], False
        for edge in range(model.out_start[node], model.out_start[node + 1]):
            other = task[model.reader[edge]]
            if other != own:
                leaves = True
                waiting[other] += 1
                if other >= nodes and stamp[other] != node:
                    stamp[other] = node
                    length[other] += model.price[node]
        if leaves:
            following[node], first[own] = first[own], node
            length[own] += model.price[node] if own >= nodes else 0.0
    queued = done = 0
    left, time, total, lacking = 0, 0.0, 0.0, 0.0
    for index in range(nodes + count):
        if waiting[index]:
            left += 1
        elif index >= nodes or task[index] == index:
            queue[queued] = index
            queued += 1
    while done < queued:
        own = queue[done]
        end, node = start[own] + length[own], first[own]
        time, total, done = max(time, end), total + length[own], done + 1
        while node >= 0:
            for edge in range(model.out_start[node], model.out_start[node + 1]):
                other = task[model.reader[edge]]
                if other != own:
                    start[other] = max(start[other], end)
                    waiting[other] -= 1
                    if not waiting[other]:
                        queue[queued] = other
                        queued, left = queued + 1, left - 1
            node = following[node]
    for here in range(count):
        lacking += max(0.0, model.held[here] / model.capacity[here] - 1)
    return (math.inf, lacking, math.inf) if left else (time, lacking, time + 0.02 * total)


@jit.part
def _propose(moves: Moves, where: np.ndarray, seed: np.ndarray) -> None:
    """Sends a group or a run of nodes to another device, or exchanges two devices within a run."""
    nodes, count, kind = len(where), moves.allowed.shape[1], _random(seed)
    group = _below(seed, len(moves.group_start) - 1)
    first, end = moves.group_start[group], moves.group_start[group + 1]
    node = moves.member[first + _below(seed, end - first)]
    is_run = kind > 0.55
    if is_run:
        node, way = _below(seed, nodes), 1 if _random(seed) < 0.5 else -1
        while kind > 0.75 and 0 <= node - way < nodes and where[node - way] == where[node]:
            node -= way  # back to a border, so that the run shifts it
        length = int(math.exp(_random(seed) ** 2 * math.log(nodes + 1.0)))
        first, end = (node, min(nodes, node + length)) if way > 0 else (max(0, node + 1 - length), node + 1)
    here, there = where[node], _destination(moves.near_start, moves.near, where, node, count, seed)
    manner = _random(seed)
    for index in range(first, end):
        node = index if is_run else moves.member[index]
        if (where[node] == here or manner < 0.4) and moves.allowed[node, there]:
            where[node] = there
        elif where[node] == there and manner > 0.9 and moves.allowed[node, here]:
            where[node] = here


@jit.part
def _copy(source: np.ndarray, target: np.ndarray) -> int:
    """Returns how many items changed."""
    changes = 0
    for index in range(len(source)):
        changes += target[index] != source[index]
        target[index] = source[index]
    return changes


def _annealer(evaluate: Any) -> Any:
    def anneal(
        model: Any, moves: Moves, rows: np.ndarray, steps: int, hot: float, cold: float, fine: float, seed: np.ndarray
    ) -> tuple[float, float]:
        """From `rows[0]`, which it moves. It leaves the best in `rows[1]`, and returns its time and lack of memory.

        Energy is the logarithm of the guiding time, and `fine` for each device's worth of memory that is lacking.
        """
        where, best, trial = rows[0], rows[1], rows[2]
        energy = least = least_lacking = math.inf
        for step in range(steps + 1):
            _copy(where, trial)
            for _ in range(0 if not step else 1 if _random(seed) < 0.75 else 2):
                _propose(moves, trial, seed)
            time, lacking, guide = evaluate(model, trial)
            if not step or (time < math.inf and (lacking < least_lacking or (not lacking and time < least))):
                least, least_lacking = time, lacking if time < math.inf else math.inf
                _copy(trial, best)
            new = math.log(guide + 1e-300) + fine * (lacking + 0.01 * (lacking > 0))
            if new < energy - (hot + (cold - hot) * step / (steps + 1)) * math.log(_random(seed) + 1e-300):
                energy = new
                _copy(trial, where)
        return least, least_lacking

    anneal.__qualname__ = f"anneal{evaluate.__name__}"  # names its cache
    return jit.entry(anneal)


anneal_step, anneal_latency = _annealer(_step), _annealer(_latency)


@jit.part
def _changes(nets: Nets, node: int, here: int, there: int) -> tuple[float, float]:
    """Of the two devices' loads, if `node` moved. No other load would change."""
    left = joined = 0.0
    for index in range(nets.start[node], nets.start[node + 1]):
        net = nets.net[index]
        pins, price, behind, ahead = nets.pins[net], nets.price[net], nets.present[net, here], nets.present[net, there]
        left += price * ((behind > 1) - (behind < pins))
        joined += price * ((ahead < pins - 1) - (ahead > 0))
    return left * nets.pays[here] - nets.time[node, here], joined * nets.pays[there] + nets.time[node, there]


@jit.part
def _shift(nets: Nets, where: np.ndarray, node: int, there: int) -> None:
    for index in range(nets.start[node], nets.start[node + 1]):
        nets.present[nets.net[index], where[node]] -= 1
        nets.present[nets.net[index], there] += 1
    where[node] = there


@jit.part
def _strain(nets: Nets, device: int, load: float, held: float, target: float, thrift: float) -> float:
    over, lacking = max(0.0, load / target - 1), max(0.0, held / nets.capacity[device] - 1)
    return over * (1 + 10 * over) + thrift * nets.pays[device] * load / target + 20 * lacking + 0.02 * (lacking > 0)


@jit.entry
def balance(
    nets: Nets, rows: np.ndarray, steps: int, hot: float, cold: float, target: float, thrift: float, seed: np.ndarray
) -> None:
    """Anneals `rows[0]` by moves and swaps, and leaves the best that fits in `rows[1]`.

    The largest load is flat to most moves, so the energy is the sum of the loads' excess over `target`, and `thrift`
    times the accelerators' loads, which counts transfers.
    """
    where, load, held, least = rows[0], nets.load, nets.held, math.inf
    nodes, count, heat, cooling = len(where), len(load), hot, (cold / hot) ** (1 / (steps + 1))
    for _ in range(steps):
        heat *= cooling
        node, other = _below(seed, nodes), -1
        here, there = where[node], _destination(nets.near_start, nets.near, where, node, count, seed)
        if not nets.allowed[node, there]:
            continue
        left, joined = _changes(nets, node, here, there)
        size = nets.size[node]
        if _random(seed) < 0.4:
            for _ in range(2 * count):
                other = _below(seed, nodes)
                if where[other] == there:
                    break
            if where[other] != there or not nets.allowed[other, here]:
                continue
            _shift(nets, where, node, there)
            returned, received = _changes(nets, other, there, here)
            _shift(nets, where, node, here)
            left, joined, size = left + received, joined + returned, size - nets.size[other]
        change = 0.0
        for device, more, bytes_more in ((here, left, -size), (there, joined, size)):
            change += _strain(nets, device, load[device] + more, held[device] + bytes_more, target, thrift)
            change -= _strain(nets, device, load[device], held[device], target, thrift)
        if change > 0 and (change > 16 * heat or _random(seed) > math.exp(-change / heat)):
            continue
        _shift(nets, where, node, there)
        if other >= 0:
            _shift(nets, where, other, here)
        load[here], load[there] = load[here] + left, load[there] + joined
        held[here], held[there] = held[here] - size, held[there] + size
        largest = 0.0
        for device in range(count):
            largest = max(largest, load[device] if held[device] <= nets.capacity[device] else math.inf)
        if largest < least:
            least = largest * (1 - 1e-12)
            _copy(where, rows[1])
