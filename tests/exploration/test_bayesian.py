import itertools
import math
import random

import numpy as np
import pytest

from lanista.exploration.axes import Axes, Axis
from lanista.exploration.conditions import Conditions
from lanista.exploration.gaussian_process import Blocks, Kernel, log_expected_gain
from lanista.exploration.layout import MOST_COLUMNS, Layout, Table
from lanista.exploration.standing import places, standing
from lanista.exploration.strategy import Outcome
from lanista.space.decisions import Categorical, Continuous, Integer
from lanista.strategies import Bayesian, Random
from lanista.testing import Simulation


def bowl(choose):
    return sum((choose.float(name, 0, 1) - 0.3) ** 2 for name in "xyz")


def table_of(space, trials):
    search, table = Simulation(Random(), space).run(trials), Table()
    table.extend(Axes.of(search.progress), search.outcomes)
    return table


@pytest.mark.parametrize("warp", [lambda cost: cost, lambda cost: 10 ** (8 * cost), lambda cost: 1e-9 * cost - 5])
def test_the_optimum_is_found_whatever_the_scale(warp):
    assert min(Simulation(Bayesian(), lambda choose: warp(bowl(choose))).run(50).built) < warp(3e-3)


def test_a_batch_spreads_out():
    search = Simulation(Bayesian(), bowl).run(10)
    points = [list(search.outcomes[number].choices.values()) for number in search.ask(16)]
    assert np.median([min(math.dist(a, b) for b in points if b is not a) for a in points]) > 0.1


def test_a_long_search_with_stragglers_resumes_exactly():
    search = Simulation(Random(), bowl).run(430, batch=10).resumed(Bayesian())
    for number in search.ask(12)[1:]:
        search.tell(number, search.built[number])
    search.run(446).tell(430, 0.0)
    assert search.resumed(Bayesian()).run(450).outcomes == search.run(450).outcomes


def test_ever_new_names_do_not_widen_the_model_for_ever():
    def space(choose):
        return choose(f"after {choose.float('x', 0, 1)}", [1, 2])

    assert len(table_of(space, 400).axes) <= MOST_COLUMNS + 4
    assert len(Simulation(Bayesian(), space).run(14).outcomes) == 14


def test_which_decisions_will_be_asked_is_learnt():
    def space(choose):
        if choose("optimizer", ["adam", "sgd", "lion"]) == "sgd":
            choose.float("momentum", 0, 1)
        for layer in range(choose.int("depth", 1, 3)):
            if choose(f"kind{layer}", ["dense", "convolution"]) == "convolution":
                choose(f"kernel{layer}", [3, 5])
        return 0

    table = table_of(space, 60)
    layout = Layout(table)
    filled = np.where(np.isnan(table.rows), layout.draw(60, np.random.default_rng(0)), table.rows)
    np.testing.assert_array_equal(Conditions(layout, table.rows).apply(filled), table.rows)


def test_the_kernels_gradient_is_that_of_the_likelihood():
    rng = np.random.default_rng(0)
    x, y, rough, logs = rng.random((12, 3)), rng.normal(size=(12, 2)), np.arange(12.0) % 2, rng.normal(size=7)
    blocks = Blocks(np.array([0, 1, 1]), np.zeros(2), np.zeros(2))

    def likelihood(logs):
        kernel = Kernel(blocks, logs)
        covariance = kernel.between(x, x) + np.diag(kernel.noise(rough))
        return -(y * np.linalg.solve(covariance, y)).sum() / 2 - np.linalg.slogdet(covariance)[1]

    differences = [(likelihood(logs + step) - likelihood(logs - step)) / 2e-5 for step in 1e-5 * np.eye(7)]
    np.testing.assert_allclose(Kernel(blocks, logs)._gradient(blocks, x, y, rough), differences, atol=1e-5)


def test_expected_gain_is_right_and_keeps_its_order_far_out():
    noise = np.random.default_rng(0).normal(size=(200_000, 1))
    margins = np.array([-2.0, 0, 3, 50])
    expected = np.maximum(margins + 2 * noise, 0).mean(0)
    np.testing.assert_allclose(np.exp(log_expected_gain(margins, np.full(4, 2.0))), expected, rtol=0.02)
    assert (np.diff(log_expected_gain(np.linspace(-100, 100, 999), np.ones(999))) > 0).all()


@pytest.mark.parametrize(
    ("decision", "ordered"),
    [
        (Categorical("c", (64, 16, 0.5)), True),
        (Categorical("c", (1, True, 1.0, None, (1, 2))), False),
        (Integer("i", -3, 10**9), True),
        (Integer("i", 5, 5), True),
        (Continuous("f", -1e307, 1e307, False), True),
        (Continuous("f", 1e-8, 0.3, True), True),
    ],
)
def test_a_value_comes_back_from_its_position(decision, ordered):
    axis = Axis(decision)
    assert axis.ordered == ordered
    for seed in range(20):
        value = decision.sample(random.Random(seed))
        back = axis.value(axis.position(value))
        assert back == pytest.approx(value) if isinstance(decision, Continuous) else repr(back) == repr(value)


def ended(*curves, epochs=3):
    states = {0: "failed", epochs: "complete"}
    curves = [[(cost,) for cost in curve] for curve in curves]
    return [Outcome(0, {}, states.get(len(curve), "stopped"), curve[-1] if curve else (), curve) for curve in curves]


def test_trials_are_compared_at_the_epochs_that_they_share():
    trials = ended([0.5, 0.45, 0.4], [0.6], [0.7, 0.5, 0.2], [0.8], [], [0.8])
    assert list(places(trials)[:, 0] * 6 - 0.5) == pytest.approx([2, 1, 0, 3.5, 5, 3.5])


def test_a_tie_at_the_first_epoch_does_not_hide_later_differences():
    assert list(np.argsort(standing(ended([1], [1, 1, 0.5], [1, 1, 0.2], [1, 0.9])))) == [3, 2, 1, 0]


def test_breaking_a_constraint_ranks_behind_any_cost_and_before_failing():
    pairs = [(math.inf, 0), (0, 0.1), (-1, 5)]
    trials = [*(Outcome(0, {}, "complete", (cost,), violation=by) for cost, by in pairs), Outcome(0, {}, "failed")]
    assert all(a < b for a, b in itertools.pairwise(standing(trials)))
