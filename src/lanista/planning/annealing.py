"""The search over allocations in which any device holds any stages, each kept, recomputed or offloaded.

Memory jumps when a stage must hold one more batch, so an allocation cannot be judged apart from its schedule. Each
step of the annealer therefore schedules its allocation in full, which takes about a microsecond. Many short runs do
better than a long one: some start afresh, and others reheat one of the best.
"""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lanista.planning.chain import shuffled
from lanista.planning.kernels import BLOCKING, DARING, EVERY_BATCH, HINTS
from lanista.planning.layout import Layout, by_score
from lanista.planning.problem import Problem
from lanista.planning.segmented import Starts

_KEPT, _PATIENCE, _CLOSE_ENOUGH = 8, 60, 1.002


def search(problem: Problem, seeds: Sequence[Layout], bound: float, batches: int | None, threads: int) -> list[Layout]:
    """The best layouts, best first. It ends at the deadline, near the `bound`, or when it has long gained nothing."""
    starts = Starts(problem)
    if min(seed.score for seed in seeds) > bound * _CLOSE_ENOUGH:
        seeds = [*seeds, *starts.in_each_order()]
    if batches:
        seeds = [_with_batches(seed, batches).tightened() for seed in seeds]
    seeds = sorted(seeds, key=by_score)
    elite, last_gain = list(seeds[:_KEPT]), 0
    with ThreadPoolExecutor(threads) as pool:
        for first in itertools.count(0, threads):
            best = elite[0].score
            is_stuck = first > _PATIENCE + 2 * last_gain
            if problem.seconds_left < 0 or best < bound * _CLOSE_ENOUGH or is_stuck:
                break
            runs = [pool.submit(_run, seeds, elite, starts, first + number, batches) for number in range(threads)]
            found = sorted([*elite, *(run.result() for run in runs)], key=by_score)
            # Runs often end in the same place, and the elite must stay various.
            elite = list({f"{np.log(layout.score):.3f}": layout for layout in found[::-1]}.values())
            elite = sorted(elite, key=by_score)[:_KEPT]
            last_gain = first if elite[0].score < 0.999 * best else last_gain
    return elite


def _run(seeds: Sequence[Layout], elite: Sequence[Layout], starts: Starts, number: int, batches: int | None) -> Layout:
    dice = random.Random(number)
    if number >= len(seeds) and number % 3 == 0 and (drawn := starts.at_random(dice, elite[0].score)):
        drawn = _with_batches(drawn, batches or 1)
        return drawn.annealed(_steps(drawn) // 2, number, 0.008, 0.001).tightened()
    is_fresh = number < len(seeds) or dice.random() < 0.4
    among = seeds if is_fresh else elite
    start = seeds[number] if number < len(seeds) else among[int(len(among) * dice.random() ** 2)]
    problem, heat = start.problem, dice.choice((0.01, 0.02, 0.04) if is_fresh else (0.003, 0.006, 0.012, 0.02))
    may_repeat = problem.updates == "two-version" and start.groups == problem.singles
    if not batches and may_repeat and start.fits and number > len(seeds):
        start = _with_batches(start, dice.choice((1, 1, 1, 1, 2, 3) if is_fresh else (1, len(start.shifts), 2)))
    steps, penalty = _steps(start), dice.choice((0.6, 1.2, 2.5)) * (1 if elite[0].fits else 10)
    if not is_fresh and len(problem.chains) > 1 and dice.random() < 0.6:
        # The same stages in another order have other cuts nearby.
        order = shuffled(problem.profile, number, (stage.nodes for stage in start.stages))
        start = dataclasses.replace(start, chain=problem.chain_in(order))
    kick = dice.random() if start.fits and number >= len(seeds) else 1.0
    if kick < 0.15:
        blurred = dataclasses.replace(start, blur=dice.uniform(0.01, 0.8)).annealed(steps // 2, number, 0.03, 0.003)
        start = dataclasses.replace(blurred, blur=0.0, score=np.inf).tightened()
    elif kick < 0.6 and elite[0].fits:
        # Held below the best period, it can only look for an allocation that needs less memory there.
        ceiling = elite[0].period * dice.uniform(0.87, 0.995)
        start, heat, steps = start.annealed(steps, number, 0.03, 0.003, 1.0, ceiling).tightened(), 0.006, steps // 3
    return start.annealed(steps, number, heat, heat / 8, penalty).tightened()


def _steps(layout: Layout) -> int:
    """Fewer near the deadline: a step takes up to 0.2 microseconds for each row and batch."""
    effort = min(1.5e6, 5e6 * max(layout.problem.seconds_left, 0.0) / len(layout.shifts))
    return min(1000 * len(layout.chain), int(effort) // (len(layout.rows) + len(layout.groups) + 4))


def _with_batches(layout: Layout, batches: int) -> Layout:
    """Evenly spaced batches leave several small gaps and no large one, so each must dare to use them."""
    if batches == len(layout.shifts):
        return layout
    rows = layout.rows.copy()
    rows[:, HINTS] = (rows[:, HINTS] % (2 * BLOCKING) | DARING * (batches > 1)) * EVERY_BATCH
    return dataclasses.replace(layout, rows=rows, shifts=(0.0,) * batches, score=np.inf)
