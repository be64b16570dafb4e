import random

import pytest
import torch
import toys

import lanista
from lanista.exploration.strategy import Child
from lanista.strategies import Halving, Strategy


class Climber(Strategy):
    """Moves near the best that it has heard of, and notes what it knew."""

    def __init__(self):
        self.heard, self.knew = [], {}

    def observe(self, outcome):
        self.heard.append(outcome)

    def propose(self, count, progress):
        for _ in range(count):
            number = len(progress.outcomes)
            known = [outcome for outcome in progress.outcomes if outcome.costs]
            assert [trial.number for trial in progress.trials if trial.metrics] == [one.number for one in known]
            self.knew[number] = len(known)
            draw = random.Random(number).random()
            best = min(known, key=lambda outcome: outcome.costs, default=None)
            yield Child({"x": (best.choices["x"] + draw) / 2}, best.number) if best else {"x": draw}


def line(choose):
    return choose.float("x", 0, 1)


def test_a_strategy_hears_every_outcome_before_its_next_proposal_and_again_on_resuming():
    def objective(x, trial):
        for epoch in (1, 2, 3, 4):
            trial.report(score=x * epoch, other=1 / (trial.number != 2))
        return {"score": 5 * x}

    settings = {"maximize": "score", "stopper": Halving(), "path": "run"}
    study = toys.search(line, objective, strategy=(first := Climber()), trials=12, **settings)
    assert first.knew == {number: number - (number > 2) for number in range(12)}
    assert [outcome.state for outcome in first.heard] == [trial.state for trial in study.trials]
    assert {outcome.state for outcome in first.heard} == {"complete", "stopped", "failed"}
    x = study.trials[0].choices["x"]
    assert (first.heard[0].costs, first.heard[0].curve) == ((-5 * x,), [(-x * epoch,) for epoch in (1, 2, 3, 4)])
    assert all(outcome.costs == outcome.curve[-1] for outcome in first.heard if outcome.state == "stopped")
    assert [trial.parent for trial in lanista.load("run").trials[:2]] == [None, 0]
    toys.search(line, objective, strategy=(second := Climber()), trials=13, **settings)
    assert second.heard[:12] == first.heard and list(second.knew) == [12]


@pytest.mark.parametrize("streamed", [False, True])
def test_by_rule_a_proposal_knows_the_same_however_the_search_is_cut_or_shared(streamed):
    task = toys.task(
        train=[toys.blobs()] if streamed else toys.blobs(),
        optimizer=lambda parameters, choose: torch.optim.SGD(parameters, choose.float("x", 0, 1)),
        epochs=3,
    )

    def run(trials, **more):
        settings = {"stopper": Halving(), "deterministic": True, "fuse": True, "strategy": Climber()} | more
        return toys.search(lambda choose: toys.mlp(), task, trials=trials, **settings)

    whole = run(21, strategy=(climber := Climber()))
    assert sorted(set(climber.knew.values())) == ([0, 8, 16] if streamed else [0, 4, 8, 12, 16])
    for trials in (3, 10, 11, 21):
        resumed = run(trials, path="run", workers=3)
    assert toys.outcomes(resumed) == toys.outcomes(whole)


def test_a_quick_objective_function_is_proposed_for_one_trial_at_a_time(monkeypatch):
    monkeypatch.setattr("lanista.study.sites.core_count", lambda: 4)
    toys.search(line, lambda x, trial: x, strategy=(climber := Climber()), trials=12, workers=None)
    assert all(climber.knew[number] == number for number in range(6, 12))


def test_a_cohort_is_no_larger_than_the_strategy_can_afford_and_the_data_is_loaded_once():
    class Counted(list):
        passes = 0

        def __iter__(self):
            Counted.passes += 1
            return super().__iter__()

    task = toys.task(
        train=Counted([toys.blobs()]),
        optimizer=lambda parameters, choose: torch.optim.SGD(parameters, choose.float("x", 0, 1)),
    )
    toys.search(lambda choose: toys.mlp(), task, strategy=(climber := Climber()), trials=20, fuse=True)
    assert max(number - known for number, known in climber.knew.items()) <= 8
    assert Counted.passes <= 4  # two are the fingerprint's


@pytest.mark.parametrize(
    ("proposal", "message"), [(Child({"x": 0}, 3), "names 3 as its parent"), (3, "must be a dict")]
)
def test_mistakes(proposal, message):
    class Wrong(Strategy):
        def propose(self, count, progress):
            return [proposal]

    with pytest.raises(lanista.UsageError, match=message):
        toys.search(line, lambda x, trial: x, strategy=Wrong())


@pytest.mark.parametrize("result", [None, {"width": 4}])
def test_propose_must_give_a_series(result):
    class Forgetful(Strategy):
        def propose(self, count, progress):
            return result

    with pytest.raises(lanista.UsageError, match=r"Forgetful\.propose must yield"):
        toys.search(strategy=Forgetful())
