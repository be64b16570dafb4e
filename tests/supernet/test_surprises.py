"""Spaces and searches in which sharing could go wrong unnoticed."""

import pytest
import torch
import toys
from supernets import fit, learner_of, model_of, supernet
from torch import nn
from torch.nn import functional

import lanista
from lanista.strategies import Darts, Grid, Random, Reinforce, SharedWeights


def search(space, task=None, **settings):
    return toys.search(space, task, **{"strategy": Grid(), "weights": SharedWeights(), "keep": "all"} | settings)


def blocks(choose):
    options = {"linear": lambda: nn.Linear(4, 4), "squashed": lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())}
    return nn.Sequential(choose.layer("first", options), choose.layer("second", options), nn.Linear(4, 3))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_pretrained_weights_that_one_line_loads_are_told_apart(is_frozen):
    saved = {name: toys.mlp(seed).state_dict() for seed, name in enumerate("ab", 1)}

    def space(choose):
        backbone = nn.Sequential(nn.Linear(*saved["a"]["0.weight"].shape[::-1]))
        backbone.load_state_dict(saved[choose("checkpoint", "a b".split())], strict=False)
        return nn.Sequential(backbone.requires_grad_(not is_frozen), nn.LazyLinear(3)).double()

    net = supernet(space)
    first, second = (model_of(net, checkpoint=name) for name in "ab")
    assert first[1].weight is second[1].weight
    for model, name in ((first, "a"), (second, "b")):
        assert torch.equal(model[0][0].weight.float(), saved[name]["0.weight"])


class Featured(nn.Module):
    def __init__(self, width, table):
        super().__init__()
        self.before, self.after = nn.Linear(4, width), nn.Linear(width, 3)
        table = table(width)
        self.register_parameter("table", table) if type(table) is nn.Parameter else self.register_buffer("table", table)

    def forward(self, x):
        return self.after(self.before(x) + self.table)


def test_a_frozen_table_is_what_the_builder_computes_and_a_random_buffer_is_refused():
    def space(table):
        return lambda choose: Featured(choose("width", [3, 5]), table).double()

    net = supernet(space(lambda width: nn.Parameter(torch.linspace(0, 1, width), False)))
    assert model_of(net, width=3).table.tolist() == [0, 0.5, 1]
    with pytest.raises(lanista.UsageError, match="'table' is drawn at random"):
        supernet(space(torch.randn))
    supernet(space(lambda width: torch.randn(width, generator=torch.Generator().manual_seed(0))))


def test_a_sparse_embedding_cannot_be_sliced():
    with pytest.raises(lanista.UsageError, match="sparse=True"):
        supernet(lambda choose: nn.Embedding(5, choose("size", [2, 4]), sparse=True), torch.arange(3))


@pytest.mark.parametrize("sampling", ["uniform", "fair", "sandwich", "progressive"])
def test_a_space_may_have_one_candidate(sampling):
    assert len(search(lambda choose: nn.Linear(4, 3), weights=SharedWeights(sampling)).ranked) == 1


def test_a_builder_that_sets_the_seed_still_shares():
    def space(choose):
        torch.manual_seed(5)
        return nn.Sequential(nn.Linear(4, width := choose("width", [3, 5])), nn.Linear(width, 3)).double()

    assert len(supernet(space).bank.entries) == 4


@pytest.mark.parametrize("odd", range(5))
def test_every_option_is_compared_with_its_plain_candidate(odd):
    def space(choose):
        kinds = {at: nn.Tanh if at == odd else nn.ReLU for at in range(5)}
        layer = choose.layer("act", kinds)
        return nn.Sequential(layer, *[nn.Linear(4, 4)] * isinstance(layer, nn.Tanh), nn.Linear(4, 3)).double()

    assert supernet(space).whole is None


def test_a_step_that_reads_the_parameters_sees_only_those_of_its_path():
    counts = set()

    def step(model, batch, choose):
        weights, outputs = list(model.parameters()), model(batch[0])
        counts.update([len(weights)] * model.training)
        return functional.cross_entropy(outputs, batch[1]) + 1e-9 * sum(one.square().sum() for one in weights), outputs

    search(blocks, toys.task(step=step, loss=None))
    assert counts == {6}


def test_a_weight_keeps_its_hooks_and_attributes():
    def space(choose):
        model = blocks(choose).double()
        model[2].weight.register_hook(torch.zeros_like)
        model[2].weight.is_head = True
        return model

    net = supernet(space)
    (head,) = (weight for weight in net.bank.parameters() if hasattr(weight, "is_head"))
    before = head.detach().clone()
    fit(learner_of(net, toys.task(optimizer=lambda parameters, choose: torch.optim.SGD(parameters, 0.1))))
    assert torch.equal(head, before)


def test_darts_takes_lazy_layers_noise_and_dropout_in_place():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    def space(choose):
        options = {"lazy": lambda: nn.LazyLinear(4), "drop": lambda: nn.Dropout(inplace=True)}
        return nn.Sequential(nn.Linear(4, 4), choose.layer("middle", options), Noise(), nn.LazyLinear(3))

    study = search(space, strategy=Darts(), weights=SharedWeights(retrain=2))
    assert len(study.retrained.ranked) == 2


def test_a_checkpoint_is_refused_if_roles_have_changed_and_does_not_decide_the_layout():
    def elsewhere(choose):
        return blocks(choose).double()

    def learner(space):
        return learner_of(supernet(space), toys.task())

    earlier, later = learner(elsewhere), learner(elsewhere)
    earlier.net.bank.lay_out(is_channels_last=False)
    later.restore(state := fit(earlier).checkpoint())
    assert later.net.bank.is_channels_last
    with pytest.raises(lanista.UsageError, match="no weight in the role"):
        learner(lambda choose: blocks(choose).double()).restore(state)


def test_weights_that_training_never_met_are_reported():
    def rare(choose):
        return nn.Sequential(*[nn.Linear(4, 4)] * (choose.int("luck", 0, 10**6) == 7), nn.Linear(4, 3))

    study = search(rare, strategy=lanista.strategies.Manual([{"luck": 1}, {"luck": 7}]))
    assert "{'luck': 7}" in " ".join(study.notes)


def test_a_plateau_follows_the_metric_that_is_maximized():
    def plateau(optimizer, choose):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")

    task = toys.task(metrics=["accuracy", "auc"], scheduler=plateau, scheduler_interval="epoch")
    assert len(search(blocks, task, maximize="auc").ranked) == 4


def test_the_controller_learns_from_a_metric_that_one_batch_cannot_give():
    x, _ = toys.blobs(64, seed=1)
    task = toys.task(valid=(x, (torch.arange(64) == 0).long()), metrics=["auc"], batch_size=4, epochs=1)
    assert search(blocks, task, maximize="auc", strategy=Reinforce(), trials=1).best


def test_loosening_constraints_that_ruled_everything_out_keeps_the_supernet():
    with pytest.raises(lanista.LanistaError, match="parameters"):
        search(blocks, constraints={"parameters": 1}, path="run")
    file = lanista.load("run").path / "supernet" / "checkpoint.safetensors"
    written = file.stat().st_mtime_ns
    for _ in range(2):
        assert len(search(blocks, constraints={"parameters": 100}, path="run").ranked) == 4
    assert file.stat().st_mtime_ns == written


def test_a_first_cohort_that_fails_before_it_is_scored_gives_its_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        search(blocks, constraints={"flops": 10**6}, example=torch.ones(1, 5))


def test_trust_is_of_a_learnt_score_and_says_when_it_is_unknown():
    weights = SharedWeights(trust=4)
    assert "stand-alone loss is" in search(blocks, minimize=["parameters", "loss"], weights=weights).notes[-2]
    assert "unknown" in search(blocks, trials=2, weights=weights).notes[-2]
    study = search(blocks, toys.task(metrics={"one": lambda *_: 1}), maximize="one", weights=weights)
    assert "the same one" in study.notes[-2] and "trust" not in study.one_shot


def test_a_timeout_that_leaves_no_time_to_retrain_says_how_to_go_on():
    def endless(choose):
        return nn.Sequential(nn.Dropout(choose.float("rate", 0, 0.5)), nn.Linear(4, 3))

    settings = {"strategy": Random(), "weights": SharedWeights(retrain=1), "path": "run"}
    study = search(endless, toys.task(epochs=1), timeout=1, **settings)
    assert f"trials={len(study.trials)}" in study.notes[-1]
    assert search(endless, toys.task(epochs=1), trials=len(study.trials), **settings).retrained.best
