"""The paper's results, and the schedules against their known formulas."""

import dataclasses
import itertools
import math
import random

import pytest

from lanista import UsageError
from lanista.planning import Cluster, Device, Link, Node, NoFit, Plan, Profile, Stage, Tie, simulate, solve
from lanista.planning.exact import best_schedule
from lanista.planning.kernels import KEEP
from lanista.planning.layout import Layout
from lanista.planning.problem import Problem
from lanista.planning.schedules import SCHEDULES

PLAIN = {"recompute": False, "replicate": False, "offload": False, "threads": 1}


def chain(*rows, **fields):
    """Each row is (forward, backward, output), and perhaps weights. At 1,000 bytes a second a byte takes 1 ms."""
    return Profile(
        [
            Node(f"n{i}", *row[:3], inputs=[f"n{i - 1}"][:i], weights=sum(row[3:]), **fields)
            for i, row in enumerate(rows)
        ]
    )


def periodic(profile, cluster, **options):
    return solve(profile, cluster, **{"schedule": "periodic", "time_limit": 20, **PLAIN} | options)


def brute_force(rows, memory):
    """The least whole period of a node to a device, trying every whole wait before every operation."""
    cuts = [0, *(output for _, _, output in rows[:-1]), 0]
    for period in itertools.count(1):
        spans = {0}
        for index, (forward, backward, output) in reversed(list(enumerate(rows))):
            for first, second, size in ((forward, backward, cuts[index] + output), (cuts[index], cuts[index], 0)):
                starts = {first + inner + wait for inner in spans for wait in range(2 * period)}
                spans = {start + second for start in starts if not first or first <= start % period <= period - second}
                spans = {s for s in spans if math.ceil(s / period) * size + 2 * sum(cuts[index : index + 2]) <= memory}
        if spans:
            return period


def test_1f1b_star_equals_brute_force_and_the_ilp():
    dice, periods = random.Random(0), set()
    for _ in range(25):
        rows = [(dice.randint(1, 4), dice.randint(1, 5), dice.randint(1, 2)) for _ in range(dice.randint(2, 4))]
        memory = dice.choice([12, 14, 16, 20, 40])
        problem = Problem(chain(*rows), Cluster.uniform(len(rows), memory, 1000))
        layout = Layout.of(problem, problem.chains[0], [(i, (i,), KEEP) for i in range(len(rows))], 0.0).tightened()
        expected = brute_force(rows, memory)
        assert layout.period == pytest.approx(expected) == best_schedule(problem, layout.stages).period
        assert not simulate(problem.profile, layout.plan()).faults
        periods.add(expected - max(forward + backward for forward, backward, _ in rows))
    assert len(periods) > 3, "memory must decide some of the periods"


def test_the_contiguous_split_is_the_best_of_all_splits():
    dice = random.Random(1)
    for _ in range(15):
        profile = chain(
            *((dice.uniform(1, 4), dice.uniform(1, 6), dice.uniform(0.2, 2), dice.random()) for _ in range(6))
        )
        problem, best = Problem(profile, Cluster.uniform(3, dice.uniform(14, 24), 1000)), math.inf
        for firsts in (c for count in range(3) for c in itertools.combinations(range(1, 6), count)):
            for modes in itertools.product((0, 1), repeat=len(firsts) + 1):
                stages = [(first, (i,), modes[i]) for i, first in enumerate((0, *firsts))]
                layout = Layout.of(problem, problem.chains[0], stages, 0.0).tightened()
                best = min(best, layout.period) if layout.fits else best
        assert periodic(profile, problem.cluster, method="contiguous", recompute=True).period == pytest.approx(
            best, 1e-5
        )


def test_a_k_periodic_schedule_beats_every_1_periodic_one():
    profile, cluster = chain((2, 2, 1), (2, 2, 0), (3, 1, 1)), Cluster.uniform(3, 5, 1000)
    one, two = (periodic(profile, cluster, method="ilp", batches=batches) for batches in (1, 2))
    assert "No 1-periodic plan" in str(one)
    assert (one.time_per_batch, two.time_per_batch) == pytest.approx((6, 5))
    assert periodic(profile, cluster).time_per_batch < one.time_per_batch * 0.99


@pytest.mark.parametrize("k", [2, 3])
def test_a_non_contiguous_allocation_wins_by_2_minus_1_over_k(k):
    profile = chain(*[(0.5, 0.5, 0)] * 2 * k, *[(k - 1, k, 0)] * 2 * k)
    cluster = Cluster.uniform(2 * k, 1, 1000)
    ratio = periodic(profile, cluster, method="contiguous").period / periodic(profile, cluster).time_per_batch
    assert ratio == pytest.approx(2 - 1 / k)


def test_only_a_non_contiguous_allocation_fits():
    profile, cluster = chain((1, 1, 1, 100), (2, 2, 1, 200), (1, 1, 1, 100)), Cluster.uniform(2, 630, 1e6)
    with pytest.raises(NoFit, match="short"):
        periodic(profile, cluster, method="contiguous")
    for method in ("search", "special", "ilp"):
        plan = periodic(profile, cluster, method=method)
        first, middle, last = (stage.devices for stage in plan.stages)
        assert first == last != middle and plan.time_per_batch == pytest.approx(4, 1e-3)


def test_the_search_is_near_the_ilp_and_the_bound_below_it():
    dice = random.Random(2)
    for _ in range(3):
        profile = chain(*((dice.randint(1, 4), dice.randint(1, 6), dice.randint(1, 3)) for _ in range(4)))
        cluster = Cluster.uniform(2, dice.randint(16, 22), 4000)
        exact, found = (
            periodic(profile, cluster, method=name, batches=1, recompute=True) for name in ("ilp", "search")
        )
        assert "No 1-periodic plan" in str(exact)
        assert exact.lower_bound <= exact.period <= found.period * 1.0001 <= exact.period * 1.1


def test_flushed_schedules_have_their_known_bubbles_and_memory():
    profile, cluster = chain(*[(1, 2, 0, 1)] * 8, saved=1000, weight_backward=1), Cluster.uniform(4, 1e6, 1e9)
    plans = {name: solve(profile, cluster, schedule=name, microbatches=8, **PLAIN) for name in SCHEDULES[:5]}
    bubbles = {name: plan.period - 8 * 6 for name, plan in plans.items()}
    assert bubbles.pop("flush") <= 6.001
    assert bubbles == pytest.approx({"gpipe": 18, "1f1b": 18, "interleaved": 9, "zero-bubble": 6})
    held = {name: [usage.memory // 2000 for usage in plan.usage] for name, plan in plans.items()}
    assert (held["gpipe"], held["1f1b"], held["zero-bubble"]) == ([8] * 4, [4, 3, 2, 1], [4] * 4)
    assert [usage.idle for usage in plans["1f1b"].usage] == pytest.approx([18] * 4)
    assert not any(plan.stale_weights for plan in plans.values())


def test_stashing_keeps_a_version_for_each_batch_in_flight():
    profile, cluster = chain(*[(1, 1, 0, 10)] * 4), Cluster.uniform(4, 50, 1000)
    stashed, two = (periodic(profile, cluster, schedule=name, method="contiguous") for name in ("stash", "1f1b*"))
    assert [usage.memory for usage in stashed.usage] == [50, 40, 30, 30]
    assert [usage.memory for usage in two.usage] == [30] * 4
    assert periodic(profile, Cluster.uniform(4, 40, 1000), schedule="stash").period > two.period
    assert "stale weights" in str(two) and two.flushed.time_per_batch > two.time_per_batch


def test_one_device_recomputes_or_offloads_some_segments():
    profile, cluster = chain(*[(1, 2, 100)] * 36), Cluster.uniform(1, 1500, host_bandwidth=4e5)
    with pytest.raises(NoFit, match=r"2.1 kB short.*recomputation.*offloading.*devices.*1/4 the size"):
        solve(profile, cluster, **PLAIN, time_limit=0.2)
    again = solve(profile, cluster, **PLAIN | {"recompute": True}, microbatches=1, time_limit=1)
    assert {stage.recompute for stage in again.stages} == {True, False} and 108 < again.period <= 108 + 26
    moved = solve(profile, cluster, **PLAIN | {"offload": True}, microbatches=1, time_limit=1)
    assert {stage.offload for stage in moved.stages} == {True, False} and moved.period < 115
    assert max(again.usage[0].memory, moved.usage[0].memory) <= 1500


def test_a_hybrid_replicates_the_stage_with_few_weights():
    profile, cluster = chain((10, 20, 1, 0.1), (4, 6, 1, 500)), Cluster.uniform(4, 1e4, 1000)
    for schedule in ("periodic", "flush"):
        plan = periodic(profile, cluster, schedule=schedule, replicate=True, microbatches=48)
        assert [len(stage.devices) for stage in plan.stages] == [3, 1] and plan.time_per_batch < 11.5
        assert "reduce" in {operation.kind for operation in plan.operations}


def test_unlike_devices_and_two_levels_of_links():
    profile = chain(*[(1, 1, 0)] * 12)
    plan = periodic(profile, Cluster([Device(1, speed=3), Device(1)], Link(1000)), method="contiguous")
    assert [len(stage.nodes) for stage in plan.stages] == [9, 3]
    profile = chain((4, 4, 1000), (4, 4, 1000), (4, 4, 1), (4, 4, 1))
    machines = Cluster([Device(1e6, machine=name) for name in "aaab"], Link(1e6), Link(1000, latency=0.5))
    plan = periodic(profile, machines)
    assert plan.time_per_batch == pytest.approx(8) and plan.stages[-1].devices == (3,)


def random_case(dice):
    nodes = []
    for i in range(dice.randint(6, 14)):
        inputs = [f"n{j}" for j in range(i) if dice.random() < 0.6 ** (i - j)]
        times, weights = (dice.choice([0, dice.random(), 3]) for _ in range(2)), dice.choice([0, 5 * dice.random()])
        extras = {"weights": weights, "state": weights, "update": weights / 50, "scratch": dice.random()}
        nodes.append(Node(f"n{i}", *times, dice.choice([0, 1, 3]), inputs, saved=6 * dice.random(), **extras))
    devices = [
        Device(dice.uniform(40, 90), dice.choice([1, 2]), dice.choice([None, 2e4]), str(i // 2))
        for i in range(dice.randint(2, 3))
    ]
    return Profile(nodes, [Tie(["n0", "n5"], weights=2)]), Cluster(devices, Link(2e4, 0.01), Link(5e3, 0.1))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_plans_for_random_graphs_pass_the_simulator_and_survive_a_file(schedule):
    dice, found = random.Random(schedule), 0
    for _ in range(6):
        profile, cluster = random_case(dice)
        try:
            plan = solve(profile, cluster, schedule=schedule, time_limit=0.15)
        except NoFit as error:
            assert error.needed > error.available
            continue
        plan.save("plan.json")
        assert Plan.load("plan.json") == plan
        assert not simulate(profile, plan).faults and plan.lower_bound > 0
        found += 1
    assert found >= 2


def test_the_annealer_and_the_simulator_agree_on_what_fits():
    dice, verdicts = random.Random(3), []
    for seed in range(150):
        profile, cluster = random_case(dice)
        problem = Problem(profile, cluster, recompute=True, offload=True)
        layout = Layout.of(problem, problem.chains[-1], [(0, (0,), KEEP)], 0.0)
        layout = dataclasses.replace(layout, shifts=(0.0,) * dice.randint(1, 3)).annealed(60, seed, heat=1.0)
        faults = simulate(profile, layout.plan()).faults
        assert all("bytes" in fault for fault in faults) and layout.fits == (not faults)
        verdicts.append(layout.fits)
    assert 20 < sum(verdicts) < 130


def test_the_simulator_finds_faults():
    profile, cluster = chain((1, 1, 1), (1, 1, 1)), Cluster.uniform(2, 100, 1e4)
    plan = periodic(profile, cluster)
    assert "overlaps" in simulate(profile, dataclasses.replace(plan, period=plan.period * 0.9)).faults[0]
    assert "needs" in simulate(profile, plan, Cluster.uniform(2, 3, 1e4)).faults[0]
    assert "starts before" in simulate(profile, plan, Cluster.uniform(2, 100, 100)).faults[0]
    backwards = [Stage(("n1",), (0,)), Stage(("n0",), (1,))]
    for change, cause in [
        ({"stages": backwards}, "earlier stage"),
        ({"operations": plan.operations[1:]}, "no forward"),
    ]:
        with pytest.raises(UsageError, match=cause):
            simulate(profile, dataclasses.replace(plan, **change))
