"""The lower bound against exact answers, and the search where memory is tight or time is short."""

import itertools
import math
import random
import time

import pytest

from lanista import UsageError
from lanista.planning import Cluster, Device, Link, Node, NoFit, Profile, exact, simulate, solve
from lanista.planning.bounds import lower_bound
from lanista.planning.ideals import ideals_of
from lanista.planning.problem import Problem
from lanista.planning.segmented import Starts

PLAIN = {"recompute": False, "replicate": False, "offload": False, "threads": 1}


def graph(dice, count):
    nodes = []
    for i in range(count):
        inputs = [f"n{j}" for j in range(i) if dice.random() < 0.8 * 0.4 ** (i - j - 1)]
        times, extras = (dice.randint(1, 3), dice.randint(1, 5)), {"weights": dice.random(), "weight_backward": 0.5}
        nodes.append(Node(f"n{i}", *times, dice.choice([0.2, 1, 2]), inputs, saved=dice.randint(0, 6), **extras))
    return Profile(nodes)


def line(count, *figures, **fields):
    return Profile([Node(f"n{i}", *figures, [f"n{i - 1}"][:i], **fields) for i in range(count)])


def orders_of(profile):
    for order in itertools.permutations(profile.named):
        if all(set(profile.named[name].inputs) <= set(order[:i]) for i, name in enumerate(order)):
            yield list(order)


def test_the_ideals_are_the_prefixes_of_all_orders():
    profile = graph(random.Random(4), 6)
    problem, ideals = Problem(profile, Cluster.uniform(1, 1)), ideals_of(profile, 100)
    chains = map(problem.chain_in, orders_of(profile))
    expected = {frozenset(one.order[:i]): cut for one in chains for i, cut in enumerate(one.tables.cuts)}
    sets = [frozenset(itertools.compress(profile.named, row)) for row in ideals.members]
    assert dict(zip(sets, ideals.cuts, strict=True)) == pytest.approx(expected) and len(sets) > 8
    assert ideals.within.tolist() == [[one < other for other in sets] for one in sets]
    assert ideals_of(profile, 8) is None


def test_the_bound_is_below_the_optimum_of_every_order_and_near_it():
    dice, shares = random.Random(0), []
    for _ in range(16):
        cluster = Cluster.uniform(dice.randint(2, 3), dice.randint(13, 20), dice.choice([400, 2000]))
        problem, best = Problem(graph(dice, 4), cluster, recompute=dice.random() < 0.2), None
        for order, batches in itertools.product(orders_of(problem.profile), (1, 2)):
            best = exact.best_plan(problem, problem.chain_in(order), batches, best)[0]
        if best:
            shares.append(lower_bound(problem) / best.time_per_batch)
    assert len(shares) > 10 and max(shares) <= 1 + 1e-6 and math.fsum(shares) / len(shares) > 0.9


@pytest.mark.parametrize("schedule", ["periodic", "flush"])
def test_the_bound_is_below_plans_with_every_mode_on_unlike_devices(schedule):
    dice, found = random.Random(schedule), 0
    for _ in range(20):
        devices = [Device(dice.uniform(15, 40), dice.choice([1, 1, 2]), 4000, name) for name in "aab"]
        profile, cluster = graph(dice, 9), Cluster(devices, Link(1000, 0.1), Link(500))
        modes = {"recompute": dice.random() < 0.3, "offload": dice.random() < 0.3}
        try:
            plan = solve(profile, cluster, schedule=schedule, time_limit=0.05, **PLAIN | modes)
        except NoFit:
            continue
        problem = Problem(profile, cluster, plan.updates, plan.batches * (schedule == "flush"), **modes)
        assert lower_bound(problem) <= plan.time_per_batch * (1 + 1e-6)
        found += 1
    assert found > 10


def test_the_bound_counts_links_and_whole_batches():
    slow_link = solve(line(2, 1, 1, 3), Cluster.uniform(2, 100, 1000), schedule="periodic", **PLAIN)
    one_batch = solve(line(2, 1, 1, 0, saved=10), Cluster.uniform(2, 19, 1000), schedule="periodic", **PLAIN)
    for plan in (slow_link, one_batch):
        assert plan.time_per_batch == pytest.approx(4) and plan.gap < 0.002


def test_the_search_starts_from_segments_when_memory_is_tight():
    # Whole stages cannot fit. Each device recomputes 12 nodes in segments, so 48 ms is enough.
    problem = Problem(line(48, 1, 2, 1, saved=10), Cluster.uniform(4, 48, 1e6), recompute=True)
    layout = Starts(problem).in_each_order()[0]
    assert layout.fits and layout.period < 48.01 and not simulate(problem.profile, layout.plan()).faults


def test_a_short_time_limit_is_kept():
    profile, cluster = line(600, 1, 2, 1, saved=10, weights=1), Cluster.uniform(4, 1500, 1e4)
    solve(profile, cluster, time_limit=0.01)
    began = time.process_time()
    solve(profile, cluster, time_limit=0.3, threads=1)
    assert time.process_time() - began < 1


def test_absurd_figures_are_refused():
    for field in ("forward", "output", "saved", "weights"):
        with pytest.raises(UsageError, match=rf"{field} is 1e\+200, which is too large"):
            Node("a", **{"forward": 1, "backward": 1, "output": 1} | {field: 1e200})
    for profile, device, link, cause in [
        (line(2, 1e15, 1, 1), Device(9), Link(1), "slowest device"),
        (line(2, 1, 1, 1), Device(9, 1e200), Link(1), "fastest device"),
        (line(2, 1, 1, 1), Device(9), Link(1e-200), "moving 1 bytes"),
        (line(2, 1, 1, 1), Device(1e-200), Link(1), "memory is in bytes"),
    ]:
        with pytest.raises(UsageError, match=cause):
            solve(profile, Cluster([device] * 2, link))
