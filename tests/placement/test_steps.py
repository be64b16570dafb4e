"""Placing a profile: the event simulator, the plan that it gives, slow judges and the learned placers."""

import itertools
import math
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import lanista
from lanista import UsageError
from lanista.placement import METHODS, GraphNetwork, place, place_profile
from lanista.placement.learned.learner import Costs
from lanista.placement.problem import UNFIT
from lanista.placement.solving import LEARNED
from lanista.planning import Cluster, Device, Link, Node, NoFit, Plan, Profile, Tie

ONE_BYTE_A_MS = Link(1e3)


def cluster(count, memory=1e9, link=ONE_BYTE_A_MS):
    return Cluster([Device(memory)] * count, link)


def branchy(seed, count=30, output=0.2):
    rng, nodes = random.Random(seed), []
    for index in range(count):
        inputs = tuple(f"n{rng.randrange(max(0, index - 6), index)}" for _ in range(2 * bool(index)))
        forward = rng.random() * (rng.random() < 0.8)
        costs = {"weights": 1.0, "update": 0.01} if forward else {}
        nodes.append(Node(f"n{index}", forward, 2 * forward, output * rng.random(), inputs, **costs))
    return Profile(nodes, [Tie(("n2", "n9", "n20"), weights=0.5)], batch_size=8)


def test_a_link_carries_one_tensor_at_a_time_and_each_once():
    nodes = [Node("a", 1, 2, 4), Node("b", 1, 2, 4), Node("c", 3, 6, 0, ("a", "b")), Node("d", 1, 2, 0, ("a", "c"))]
    machine = Cluster([Device(100), Device(100, speed=0.5)], Link(1e3, latency=1))
    plan = place(Profile(nodes), machine, assignment={"[ab]": 0, "[cd]": "acc1"})
    # a arrives at 6 and b at 11. c and d take 24 at half speed. The gradients arrive at 40 and 45, a's first.
    assert [stage.nodes for stage in plan.stages] == [("a",), ("b",), ("c", "d")]
    assert [round(one.start, 6) for one in plan.operations] == [0, 1, 11, 19, 45, 47]
    assert plan.period == pytest.approx(49) and plan.usage[1].idle == pytest.approx(25)


def test_memory_is_followed_through_the_step():
    nodes = [Node("a", 1, 1, 8, saved=0, weights=10, state=5), Node("b", 1, 1, 2, ("a",), scratch=3)]
    profile = Profile([*nodes, Node("c", 1, 1, 0, ("b",), saved=20)])
    # a's output is gone by the time that c keeps 20. Then b's gradient is made as c's 20 go.
    assert place(profile, cluster(1)).usage[0].memory == 25 + 2 + 20
    assert [usage.memory for usage in place(profile, cluster(2), assignment={"a": 0, "b": 1}).usage] == [25 + 16, 30]
    with pytest.raises(NoFit, match="acc0, which has 46 B: it is 1 B short"):
        place(profile, cluster(1, 46))
    assert len(place(profile, cluster(2, 46)).stages) == 2


def test_a_tied_weight_is_held_summed_and_updated_on_each_device():
    profile = Profile([Node("a", 5, 5, 0, update=1), Node("b", 5, 5, 0)], [Tie(("a", "b"), weights=2)])
    plan = place(profile, cluster(2))
    assert plan.period == pytest.approx(10 + 2 + 2 + 1) and [usage.memory for usage in plan.usage] == [4, 4]
    assert [one.duration for one in plan.operations if one.kind == "update"] == [1, 1]
    assert place(profile, cluster(2, link=Link(100))).period == pytest.approx(21)


def test_a_trifle_is_not_worth_a_stage():
    profile = Profile([Node("count", 0.01, 0, 0), Node("a", 50, 50, 0), Node("b", 50, 50, 0, ("a", "count"))])
    assert len(place(profile, cluster(2), method="exact").stages) == 3
    assert len(place(profile, cluster(2)).stages) == 1


def check_runs(profile, plan):
    """Each operation starts after what it needs, on a free device, and in the table's order nothing waits for ever."""
    stage_of = {name: index for index, stage in enumerate(plan.stages) for name in stage.nodes}
    assert sorted(stage_of) == sorted(profile.named) and sum(len(one.nodes) for one in plan.stages) == len(stage_of)
    at = {(one.kind, one.stage): one for one in plan.operations}
    pairs = [(("forward", index), ("backward", index), 0.0) for index in range(len(plan.stages))]
    for node in profile.nodes:
        for name in node.inputs:
            source, reader = stage_of[name], stage_of[node.name]
            assert source <= reader
            if source < reader:
                trip = profile.named[name].output * (plan.stages[source].devices != plan.stages[reader].devices)
                pairs.append((("forward", source), ("forward", reader), trip))
                pairs += [(("backward", reader), ("backward", source), trip)] * bool(profile.named[name].backward)
    for device in range(len(plan.cluster.devices)):
        own = [(one.kind, one.stage) for one in plan.operations if plan.stages[one.stage].devices == (device,)]
        pairs += [(first, second, 0.0) for first, second in itertools.pairwise(own)]
    for first, second, trip in pairs:
        assert at[first].start < at[second].start >= at[first].start + at[first].duration + trip - 1e-6
    assert max(one.start + one.duration for one in plan.operations) == pytest.approx(plan.period)


def test_any_placement_gives_a_plan_that_runs_and_survives_a_file(tmp_path):
    for seed in range(20):
        profile, rng = branchy(seed), random.Random(seed)
        plan = place(profile, cluster(3), assignment={name: rng.randrange(3) for name in profile.named})
        check_runs(profile, plan)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan and "lower bound" in str(plan)
    assert (plan.schedule, plan.updates, plan.batches, plan.batch_size) == ("placed", "flush", 1, 8)


@pytest.mark.parametrize("judge", ["step", "throughput", "latency"])
def test_each_model_gives_a_plan_that_fits(judge):
    profile, machine = branchy(0), cluster(3, memory=22)
    plan = place(profile, machine, judge=judge, time_limit=0.4)
    check_runs(profile, plan)
    assert max(usage.memory for usage in plan.usage) <= 22 and plan.lower_bound <= plan.period
    assert judge != "step" or plan.period < place(profile, machine, method="list").period


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"hand", "scotch", "mincut", "exact"}))
def test_a_slow_judge_is_asked_little_and_has_the_last_word(method):
    seen = []

    def judge(plan):
        seen.append(plan)
        return plan.period + 100 * len(plan.stages)

    budget = {"samples": 32} if method in LEARNED else {"time_limit": 0.6}
    plan = place(branchy(1), cluster(3), method=method, judge=judge, evaluations=5, **budget)
    assert 1 <= len(seen) == len({one.stages for one in seen}) <= 5
    assert plan.stages == min(list(seen), key=judge).stages
    assert method != "search" or len(plan.stages) == 1


def test_a_judge_that_fails_or_takes_long():
    profile = branchy(1)
    with pytest.raises(NoFit, match="judge failed each"):
        place(profile, cluster(2), judge=lambda plan: math.inf, time_limit=0.2)
    with pytest.raises(UsageError, match="not nan"):
        place(profile, cluster(2), method="list", judge=lambda plan: math.nan)
    seen = []
    place(profile, cluster(2), judge=lambda plan: seen.append(time.sleep(0.3)) or 1.0, time_limit=0.2)
    assert len(seen) == 1


@pytest.mark.parametrize("method", LEARNED)
def test_a_learner_splits_only_where_that_pays(method):
    def towers(output):
        nodes = [Node("in", 0.1, 0.2, output)]
        for tower, level in itertools.product("abc", range(4)):
            nodes.append(Node(f"{tower}{level}", 1, 2, output, (f"{tower}{level - 1}" if level else "in",)))
        return Profile([*nodes, Node("out", 0.1, 0.2, 0, ("a3", "b3", "c3"))])

    state, run = torch.get_rng_state(), {"method": method, "samples": 640, "workers": 2}
    assert len(place(towers(20), cluster(3), **run).stages) == 1
    assert place(towers(0.2), cluster(3), **run).period < 20
    assert torch.equal(state, torch.get_rng_state())


def test_failures_cost_most_and_stop_teaching_late():
    scores = np.array([1.0, 4.0, UNFIT, 2 * UNFIT, math.nan])
    early, late = Costs(0.5).advantages(scores, 0.1), Costs(0.5).advantages(scores, 0.9)
    assert early[0] > early[1] > early[2] > early[3] and early[4] == 0
    assert late == pytest.approx([1, -1, 0, 0, 0], abs=1e-4)


def test_a_trained_network_starts_ahead_on_another_graph_and_machine(tmp_path):
    network = GraphNetwork().train([(branchy(seed, 24, 2), cluster(count)) for seed, count in enumerate((2, 4))], 320)
    network.save(tmp_path / "network")
    fresh, trained, loaded = (
        place_profile(branchy(9, 60, 2), cluster(3), method="graph", samples=16, network=start).time
        for start in (None, network, tmp_path / "network")
    )
    assert loaded == trained < 0.8 * fresh


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "scotsh"}, "Did you mean 'scotch'"),
        ({"timelimit": 1}, "Did you mean 'time_limit'"),
        ({"time_limit": 0}, "seconds above 0"),
        ({"method": "hand"}, "needs an assignment"),
        ({"assignment": {"m1": 0}}, "no node matches 'm1'"),
        ({"assignment": {"n1": 2}}, "Use acc0, acc1"),
        ({"method": "exact"}, "too many placements"),
        ({"method": "graph", "network": __file__}, "was not written by"),
        ({"judge": "speed"}, "not by 'speed'"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        place(branchy(0), cluster(2), **options)


def test_a_model_is_placed_by_its_modules_or_spread_to_fit():
    model, example = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), torch.zeros(512, 64)
    plan = lanista.place(model, example, cluster(2), assignment={"0": 1, "2": 0})
    assert [(stage.devices, stage.nodes[0].split("/")[0]) for stage in plan.stages] == [((1,), "0"), ((0,), "2")]
    whole = lanista.place(model, example, cluster(1)).usage[0].memory
    assert all(usage.memory for usage in lanista.place(model, example, cluster(2, 0.9 * whole)).usage)
