"""The planner's inner loops, which Numba compiles once and caches.

They are in one file because the cache notices changes only to a function's own file, and they allocate nothing,
which keeps the first compilation to a few seconds. `layout.py` calls `anneal`, and `contiguous.py` calls `split`.
"""

import math
from typing import NamedTuple

import numpy as np

from lanista.planning import jit
from lanista.planning.chain import BACKWARD, FORWARD, RESIDENT, SAVED, TRAINED, UPDATE, Tables
from lanista.planning.costs import INSTANT

# The columns of a layout, which has a row for each stage, and one more whose FIRST is the end of the chain.
# WAIT, in 2^-16 of a period, delays the stage's backward, or if negative advances its forward.
FIRST, GROUP, MODE, HINTS, WAIT = range(5)
KEEP, RECOMPUTE, OFFLOAD = range(3)
# Hints on placing a stage's operations: four bits for each batch of a period.
BACKWARD_FIRST, DARING, SNUG, BLOCKING = 1, 2, 4, 8
EVERY_BATCH, MOST_BATCHES = 0x11111111, 8
# The columns of a table of groups, as in `costs.Group`. `split` has one more: the batches held, if a rule fixes them.
WIDTH, SPEED, MEMORY, HOST_PACE, REDUCE_PACE, IN_FLIGHT = range(6)
# A stage's operations, as the first six of `plan.KINDS`.
F, B, SEND, RETURN, OUT, IN = range(6)
UNFIT = 1e12
"""The score of a layout that does not fit is this, times the fullest device's share of its memory."""

_EPSILON = INSTANT / 100


@jit.part
def _scratch(table: np.ndarray, first: int, end: int) -> float:
    level = 0
    while 2 << level <= end - first:
        level += 1
    return max(table[level, first], table[level, end - (1 << level)])


@jit.part
def outer_span(inner: float, load: float, cycle: float) -> float:
    """The rule of 1F1B*: a stage joins the group of those after it if they fit in a cycle, or else starts another."""
    turns = np.floor((inner + _EPSILON / 2) / cycle)
    return inner + load if inner + load <= (turns + 1) * cycle + _EPSILON / 2 else (turns + 1) * cycle + load


@jit.entry
def split(
    tables: Tables,
    places: np.ndarray,
    widths: np.ndarray,
    groups: np.ndarray,
    links: np.ndarray,
    period: float,
    flush: int,
    may_recompute: bool,
    stashes: bool,
    spans: np.ndarray,
    choices: np.ndarray,
) -> None:
    """The contiguous allocations that reach `period`. `groups[device, w]` has `widths[w]` devices from `device` on.

    `spans[place, device]` becomes the least time from forward to backward of the chain from that place on, when it
    starts on that device. A shorter one never needs more memory upstream. `choices` gets (end, w, mode).
    """
    sums, cuts, last, devices = tables.sums, tables.cuts, len(places) - 1, len(groups)
    for j in range(last, 0, -1):
        end = places[j]
        for after in range(devices, 0, -1):
            if spans[j, after] == np.inf:
                continue
            for w in range(len(widths)):
                device = after - widths[w]
                if device < 0:
                    break
                cycle, inner = widths[w] * period, spans[j, after]
                speed, memory = groups[device, w, SPEED], groups[device, w, MEMORY]
                if j < last:
                    width = widths[choices[j, after, 1]]
                    both_ways = 2 * (
                        links[device, after + width - 1, 0] * cuts[end] + links[device, after + width - 1, 1]
                    )
                    if both_ways > min(cycle, width * period):
                        continue
                    inner = outer_span(inner, both_ways, min(cycle, width * period))
                for i in range(j - 1, -1, -1):
                    first = places[i]
                    forward = (sums[end, FORWARD] - sums[first, FORWARD]) / speed
                    backward = (sums[end, BACKWARD] - sums[first, BACKWARD]) / speed
                    trained, saved = sums[end, TRAINED] - sums[first, TRAINED], sums[end, SAVED] - sums[first, SAVED]
                    closing = (
                        trained * groups[device, w, REDUCE_PACE] + (sums[end, UPDATE] - sums[first, UPDATE]) / speed
                    )
                    load = (
                        max(forward, INSTANT) + max(backward, INSTANT) + closing * (widths[w] / flush if flush else 1)
                    )
                    fixed = sums[end, RESIDENT] - sums[first, RESIDENT] + 2 * cuts[end]
                    if load > cycle or fixed + saved > memory:
                        break
                    if i and (not device or 2 * links[device - 1, after - 1, 0] * cuts[first] > cycle):
                        continue
                    fixed += 2 * cuts[first] + _scratch(tables.scratch, first, end)
                    for tie in range(len(tables.tied)):
                        fixed += tables.tied[tie] * (tables.uses[tie, end] > tables.uses[tie, first])
                    for mode in range(1 + may_recompute):
                        span = outer_span(inner, load + mode * forward, cycle)
                        if load + mode * forward > cycle or span >= spans[i, device]:
                            break
                        count = groups[device, w, IN_FLIGHT] or np.ceil((span - _EPSILON) / cycle)
                        count = min(count, np.ceil(flush / widths[w])) if flush else count
                        held = count * cuts[first] + (saved if mode else count * saved)
                        if fixed + held + stashes * max(0.0, count - 2) * trained <= memory:
                            spans[i, device] = span
                            choices[i, device, 0], choices[i, device, 1], choices[i, device, 2] = j, w, mode
                            break


class Bench(NamedTuple):
    """A cluster's groups, the rules, and room to schedule a layout. Operation `kind` of a stage is `6 * stage + kind`.

    Resources are numbered: the groups, then their host links, then the links between pairs of them.
    """

    groups: np.ndarray
    links: np.ndarray
    """[group, group] is (ms per byte, latency)."""
    modes: np.ndarray
    """Those that are allowed."""
    batches: int
    flush: int
    """The micro-batches between flushes, or 0."""
    stashes: bool
    blur: float
    """Above 0, nothing is scheduled: a backward waits this share of its resource's load, and memory is averaged."""
    durations: np.ndarray
    resources: np.ndarray
    widths: np.ndarray
    loads: np.ndarray
    """Of each resource: the time of its operations that are still to be placed."""
    heads: np.ndarray
    """Of each resource: a list of its placed operations, through `following`."""
    following: np.ndarray
    starts: np.ndarray
    """[operation * batches + batch]"""
    gaps: np.ndarray
    """The free time after each placed operation."""
    fronts: np.ndarray
    """[batch] is the start and end of what has been placed of it."""
    fixed: np.ndarray
    """[group] is (bytes, scratch bytes)."""
    holdings: np.ndarray


@jit.part
def _price(tables: Tables, bench: Bench, rows: np.ndarray, count: int) -> tuple[float, float]:
    """Find durations and fixed memory. Returns the greatest load of a resource, and the groups' root mean square."""
    sums, groups, durations, resources, loads = tables.sums, bench.groups, bench.durations, bench.resources, bench.loads
    for group in range(len(groups)):
        bench.fixed[group, 0] = bench.fixed[group, 1] = loads[group] = 0.0
    for stage in range(count):
        first, end, group, at = rows[stage, FIRST], rows[stage + 1, FIRST], rows[stage, GROUP], 6 * stage
        before, cut = rows[max(stage - 1, 0), GROUP], tables.cuts[first]
        width, speed = groups[group, WIDTH], groups[group, SPEED]
        forward = (sums[end, FORWARD] - sums[first, FORWARD]) / speed
        backward = (sums[end, BACKWARD] - sums[first, BACKWARD]) / speed + forward * (rows[stage, MODE] == RECOMPUTE)
        closing = (sums[end, TRAINED] - sums[first, TRAINED]) * groups[group, REDUCE_PACE]
        closing += (sums[end, UPDATE] - sums[first, UPDATE]) / speed
        durations[at + F] = max(forward, INSTANT)
        durations[at + B] = max(backward, INSTANT) + closing * (width / bench.flush if bench.flush else 1)
        if rows[stage, MODE] == OFFLOAD and not groups[group, HOST_PACE]:
            rows[stage, MODE] = KEEP
        moved = (cut + sums[end, SAVED] - sums[first, SAVED]) * (rows[stage, MODE] == OFFLOAD)
        durations[at + OUT] = durations[at + IN] = moved * groups[group, HOST_PACE]
        sending = (before != group) * (cut * bench.links[before, group, 0] + bench.links[before, group, 1])
        durations[at + SEND] = durations[at + RETURN] = sending
        host, link = len(groups) + group, len(groups) * (2 + min(before, group)) + max(before, group)
        resources[at + F] = resources[at + B] = group
        resources[at + SEND] = resources[at + RETURN] = link
        resources[at + OUT] = resources[at + IN] = host
        bench.widths[group] = bench.widths[host] = width
        bench.widths[link] = min(width, groups[before, WIDTH])
        loads[host] = loads[link] = 0.0
        bench.heads[group] = bench.heads[host] = bench.heads[link] = -1
        bench.fixed[before, 0] += 2 * cut * (before != group)
        bench.fixed[group, 0] += 2 * cut * (before != group) + sums[end, RESIDENT] - sums[first, RESIDENT]
        bench.fixed[group, 1] = max(bench.fixed[group, 1], _scratch(tables.scratch, first, end))
    for tie in range(len(tables.tied)):
        for group in range(len(groups)):
            for stage in range(count):
                uses = tables.uses[tie, rows[stage + 1, FIRST]] - tables.uses[tie, rows[stage, FIRST]]
                if uses and rows[stage, GROUP] == group:
                    bench.fixed[group, 0] += tables.tied[tie]
                    break
    most = squares = 0.0
    for at in range(0, 6 * count, 2):
        loads[resources[at]] += (durations[at] + durations[at + 1]) * bench.batches
        most = max(most, loads[resources[at]] / bench.widths[resources[at]])
    for group in range(len(groups)):
        squares += (loads[group] / groups[group, WIDTH]) ** 2
    return most / bench.batches, math.sqrt(squares / len(groups)) / bench.batches


@jit.part
def _place(bench: Bench, at: int, batch: int, moment: float, direction: int, hints: int, period: float) -> float:
    """Put an operation in a gap, as soon after `moment` as can be, or (direction -1) ending as shortly before it.

    Returns its far end. Unless it is daring, it leaves one gap that can hold all the rest, so that nothing fails.
    """
    duration, resource, me = bench.durations[at], bench.resources[at], at * bench.batches + batch
    starts, gaps, cycle = bench.starts, bench.gaps, period * bench.widths[resource]
    wait, offset, chosen, head = 0.0, 0.0, -1, bench.heads[resource]
    if bench.blur:
        wait = bench.blur * bench.loads[resource] * duration / cycle if direction > 0 else 0.0
        starts[me] = moment + wait if direction > 0 else moment - duration
        return moment + direction * (wait + duration)
    bench.loads[resource] -= duration
    rest = bench.loads[resource] - _EPSILON / 10
    if duration and head >= 0:
        roomy, other, wait = 0, head, np.inf
        while other >= 0:
            roomy += gaps[other] >= rest
            other = bench.following[other]
        other = head
        while other >= 0:
            room = gaps[other] - duration
            if room >= -_EPSILON:
                opens = starts[other] + bench.durations[other // bench.batches]
                late = moment - opens if direction > 0 else opens + gaps[other] - moment
                late -= cycle * np.floor((late + _EPSILON) / cycle)
                inside = late
                if late > room + _EPSILON:
                    inside, late = 0.0, late - cycle
                elif hints & SNUG and late > _EPSILON:
                    inside = room
                elif not hints & DARING and roomy <= (gaps[other] >= rest) and room - rest < late < rest <= room:
                    inside = min(room, bench.loads[resource])
                if inside - late < wait:
                    wait, offset, chosen = inside - late, inside if direction > 0 else room - inside, other
            other = bench.following[other]
    if chosen >= 0:
        gaps[me], gaps[chosen] = gaps[chosen] - duration - offset, offset
    else:
        gaps[me] = cycle - duration
    if duration:
        bench.following[me], bench.heads[resource] = head, me
    starts[me] = moment + wait if direction > 0 else moment - wait - duration
    return moment + direction * (wait + duration)


@jit.part
def _arrange(bench: Bench, rows: np.ndarray, count: int, shifts: np.ndarray, period: float) -> float:
    """Schedule from the last stage outwards, so that each batch is held as briefly as the gaps allow.

    With one stage on each device this is 1F1B*. Returns the longest time of a batch, or infinity.
    """
    fronts, batches, later, earlier, longest = bench.fronts, bench.batches, np.int64(1), np.int64(-1), 0.0
    for batch in range(batches):
        fronts[batch, 0] = fronts[batch, 1] = period * (batch + shifts[batch]) / batches
    for stage in range(count - 1, -1, -1):
        at, offloads = 6 * stage, rows[stage, MODE] == OFFLOAD
        for batch in range(batches):
            early, late, hints = fronts[batch, 0], fronts[batch, 1], rows[stage, HINTS] >> 4 * batch
            moving, is_swapped, daring = (
                bench.durations[at + OUT],
                hints & BACKWARD_FIRST and not offloads,
                hints & DARING,
            )
            wait = rows[stage, WAIT] * period / batches / 2**16
            early, late = early + min(wait, 0.0), late + max(wait, 0.0)
            blocked = moving if hints & BLOCKING else 0.0
            if is_swapped:
                late = _place(bench, at + B, batch, late, later, daring, period)
            early = _place(bench, at + F, batch, early - blocked, earlier, hints if is_swapped else daring, period)
            if offloads:
                moved = _place(bench, at + OUT, batch, early + bench.durations[at + F], later, daring, period)
                moved = max(moved, late - moving + blocked)
                late = max(late, _place(bench, at + IN, batch, moved, later, daring, period))
            if not is_swapped:
                late = _place(bench, at + B, batch, late, later, hints, period)
            if stage and rows[stage - 1, GROUP] != rows[stage, GROUP]:
                early = _place(bench, at + SEND, batch, early, earlier, daring, period)
                late = _place(bench, at + RETURN, batch, late, later, daring, period)
            if not late - early < np.inf:
                return np.inf
            fronts[batch, 0], fronts[batch, 1], longest = early, late, max(longest, late - early)
    return longest


@jit.part
def _hold(bench: Bench, row: int, first: int, last: int, size: float, cycle: float) -> float:
    """Note bytes held from one operation's start to another's end. Returns those that are held at every moment."""
    start = bench.starts[first] / cycle
    turns = (bench.starts[last] + bench.durations[last // bench.batches] - INSTANT / 10) / cycle - start
    bench.holdings[row, 0], bench.holdings[row, 1] = start - np.floor(start), turns - np.floor(turns)
    bench.holdings[row, 2] = size
    return size * (max(1.0, turns + bench.blur / 2) if bench.blur and first != last else np.floor(turns))


@jit.part
def _overflow(tables: Tables, bench: Bench, rows: np.ndarray, count: int, period: float) -> tuple[float, float]:
    """The sum of the shares of their memory that the groups lack, and the greatest share that any needs."""
    total, fullest, holdings, batches = 0.0, 0.0, bench.holdings, bench.batches
    for group in range(len(bench.groups)):
        cycle, always, held = (
            period * bench.groups[group, WIDTH],
            bench.fixed[group, 0] + bench.fixed[group, 1],
            np.int64(0),
        )
        for stage in range(count):
            if rows[stage, GROUP] != group:
                continue
            first, end, mode = rows[stage, FIRST], rows[stage + 1, FIRST], rows[stage, MODE]
            cut, saved = tables.cuts[first], tables.sums[end, SAVED] - tables.sums[first, SAVED]
            for at in range(6 * stage * batches, (6 * stage + 1) * batches):
                back = at + B * batches
                if mode == OFFLOAD:
                    always += _hold(bench, held, at, at + OUT * batches, cut + saved, cycle)
                    always += _hold(bench, held + 1, at + IN * batches, back, cut + saved, cycle)
                    held += 2
                    continue
                always += _hold(bench, held, at, back, cut + saved * (mode == KEEP), cycle)
                held += 1
                if mode == RECOMPUTE:
                    always += _hold(bench, held, at, at, saved, cycle) + _hold(
                        bench, held + 1, back, back, saved, cycle
                    )
                    held += 2
            if bench.stashes:
                span = bench.starts[6 * stage + B] + bench.durations[6 * stage + B] - bench.starts[6 * stage + F]
                versions = np.ceil((span - INSTANT / 10) / cycle)
                always += max(0.0, versions - 2) * (tables.sums[end, TRAINED] - tables.sums[first, TRAINED])
        peak = 0.0
        for now in range(0 if bench.blur else held):
            alive = 0.0
            for row in range(held):
                since = holdings[now, 0] - holdings[row, 0]
                alive += holdings[row, 2] * (since + (since < 0) < holdings[row, 1])
            peak = max(peak, alive)
        share = (always + peak) / bench.groups[group, MEMORY]
        total, fullest = total + max(0.0, share - 1 - 1e-12), max(fullest, share)
    return total, fullest


@jit.part
def _random(state: np.ndarray) -> float:
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return (np.int64(state[0] >> np.uint64(12)) + 0.5) / 2.0**52


@jit.part
def _copy(source: np.ndarray, target: np.ndarray, first: int, end: int, shift: int) -> None:
    for step in range(end - first):
        row = end - 1 - step if shift > 0 else first + step
        for column in range(5):
            target[row + shift, column] = source[row, column]


@jit.part
def _mutate(tables: Tables, bench: Bench, rows: np.ndarray, count: int, random: np.ndarray) -> int:
    """Change a layout a little, and return its new number of stages."""
    pick, stage = _random(random), int(_random(random) * count)
    first, end = rows[stage, FIRST], rows[stage + 1, FIRST]
    other, group = int(_random(random) * count), int(_random(random) * len(bench.groups))
    mode, coin = bench.modes[int(_random(random) * len(bench.modes))], _random(random)
    if pick < 0.1:
        batches = EVERY_BATCH if _random(random) < 0.5 else 1 << 4 * int(_random(random) * bench.batches)
        rows[stage, HINTS] ^= batches << int(coin * (4 if rows[stage, MODE] == OFFLOAD else 3))
    elif pick < 0.13:
        change = int((_random(random) - 0.5) * 2**16 * math.exp(-4 * _random(random)))
        rows[stage, WAIT] = 0 if coin < 0.4 else rows[stage, WAIT] + change
    elif pick < 0.45:  # move a boundary, or several
        final = min(count - 1, stage + int(-math.log(coin) * 0.8))
        reach = math.exp(_random(random) * math.log(1.0 + end - first))
        step = int(reach) if _random(random) < 0.5 else -int(reach)
        if stage and rows[stage - 1, FIRST] < first + step and rows[final, FIRST] + step < rows[final + 1, FIRST]:
            for row in range(stage, final + 1):
                rows[row, FIRST] += step
    elif pick < 0.62:  # split a stage, or carve a piece out of it, at small cuts
        for piece in range(2 if coin < 0.4 else 1):
            if end - first > 1 and count + 2 < len(rows):
                one, two = (
                    first + 1 + int(_random(random) * (end - first - 1)),
                    first + 1 + int(_random(random) * (end - first - 1)),
                )
                first = one if tables.cuts[one] <= tables.cuts[two] else two
                _copy(rows, rows, stage + piece, count + 1, np.int64(1))
                rows[stage + piece + 1, FIRST], rows[stage + piece + 1, WAIT], count = first, 0, count + 1
        stage = min(count - 1, stage + (coin < 0.7))
        if _random(random) < (0.6 if len(bench.modes) > 1 else 1.0):
            rows[stage, GROUP] = group
        rows[stage, MODE] = mode
    elif pick < 0.74:  # give a stage to a neighbour
        if count > 1:
            if not stage or (coin < 0.5 and stage < count - 1):
                rows[stage + 1, FIRST] = first
            _copy(rows, rows, stage + 1, count + 1, np.int64(-1))
            count -= 1
    elif pick < 0.82:
        rows[stage, GROUP] = group
    elif pick < 0.86:
        rows[stage, GROUP], rows[other, GROUP] = rows[other, GROUP], rows[stage, GROUP]
    elif pick < 0.92:  # two groups exchange all that they have from here on
        mine = rows[stage, GROUP]
        for row in range(stage, count):
            if rows[row, GROUP] == mine or rows[row, GROUP] == group:
                rows[row, GROUP] = mine + group - rows[row, GROUP]
    else:
        rows[stage, MODE] = mode
    return count


@jit.entry
def anneal(
    tables: Tables,
    bench: Bench,
    layouts: np.ndarray,
    timings: np.ndarray,
    count: int,
    steps: int,
    ceiling: float,
    heat: float,
    cooling: float,
    penalty: float,
    random: np.ndarray,
) -> tuple[float, int]:
    """Simulated annealing from `layouts[0]`. `layouts[2]` becomes the best: its score and stages are returned.

    A row of `timings` is the batches' shifts, then the period per batch. With no steps, it schedules the first layout.
    """
    energy, best, best_count, batches, zero = np.inf, np.inf, count, bench.batches, np.int64(0)
    rows, timing, shifts = layouts[1], timings[1], timings[1, :batches]
    for step in range(steps + 1):
        stages, heat = count, heat * cooling
        _copy(layouts[0], rows, zero, count + 1, zero)
        for index in range(batches + 1):
            timing[index] = timings[0, index]
        while step:
            pick = _random(random)
            if pick < 0.2:
                index = int(_random(random) * batches) + 1
                change = (_random(random) - 0.5) * math.exp(-6 * _random(random))
                timing[index] = timing[index] + 2 * change if index < batches else timing[index] * (1 + change)
            else:
                stages = _mutate(tables, bench, rows, stages, random)
            if _random(random) > 0.35:
                break
        # The threshold is drawn first, because the loads alone reject most moves.
        threshold = energy - heat * math.log(_random(random))
        load, spread = _price(tables, bench, rows, stages)
        period = max(min(timing[batches], ceiling), load)
        if not step:
            timings[2, batches] = period
        steady = (bench.flush - 1) / bench.flush if bench.flush else 1.0
        extra = 0.3 * spread + 2e-4 * stages * load
        if math.log(steady * period + extra) > threshold:
            continue
        latency = _arrange(bench, rows, stages, shifts, period * batches)
        if latency == np.inf:
            continue
        time = steady * period + (1 - steady) * latency
        lacking, fullest = _overflow(tables, bench, rows, stages, period * batches)
        score = UNFIT * fullest if lacking else time * (1 + 1e-4 * stages)
        if score < best:
            best, best_count = score, stages
            _copy(rows, layouts[2], zero, stages + 1, zero)
            for index in range(batches + 1):
                timings[2, index] = timing[index] if index < batches else period
        found = math.log(time + extra) + penalty * lacking + 0.01 * (lacking > 0)
        if found <= threshold:
            energy, count = found, stages
            _copy(rows, layouts[0], zero, stages + 1, zero)
            timing[batches] = min(max(timing[batches], 0.97 * load), 2 * latency, 1.03 * ceiling)
            for index in range(batches + 1):
                timings[0, index] = timing[index]
    return best, best_count
