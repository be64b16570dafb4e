"""Frozen layers run once for each example, are held and saved once, and change no result."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import lanista
from lanista.fusion.shared import features
from lanista.fusion.shared.learner import SharingLearner
from lanista.graph.contents import original_of
from lanista.space.build import build
from lanista.strategies import Grid
from lanista.training import saving, tensor_files


class Encoder(nn.Module):
    """Branches on its data and returns a dict, as a library's encoder does."""

    def __init__(self, seed=0, middle=None):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(6, 200), middle or nn.BatchNorm1d(200), nn.Linear(200, 100))
        self.requires_grad_(False)

    def forward(self, x):
        hidden = self.layers(x if x.isfinite().all() else x.nan_to_num())
        return {"hidden": hidden, "unused": hidden * 2}


class Classifier(nn.Module):
    def __init__(self, encoder, width, is_live=False, scale=1.0):
        super().__init__()
        self.encoder, self.is_live, self.scale = encoder, is_live, scale
        self.head = nn.Sequential(nn.Linear(100, width), nn.Dropout(0.2), nn.Linear(width, 3))
        self.register_buffer("centre", torch.full((6,), 0.1))

    def train(self, mode=True):
        super().train(mode)
        self.encoder.train(mode and self.is_live)
        return self

    def forward(self, x):
        return self.head(self.encoder(x=(x - self.centre.view(1, 6)) * self.scale)["hidden"])


GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(90, 6, generator=GENERATOR)
DATA = X, X[:, :3].argmax(1)


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.noise * torch.randn(6), DATA[1][index]


@pytest.fixture
def encoded(monkeypatch):
    """How many examples each computation of features covered, leaving out the few that a prefix is tried on."""
    counts, compute = [], SharingLearner._compute

    def counting(self, prefix, training, table, rows):
        counts.extend([len(rows)] if len(table) > 5 else [])
        return compute(self, prefix, training, table, rows)

    monkeypatch.setattr(SharingLearner, "_compute", counting)
    return counts


def search_both_ways(space, train=DATA, optimizer=torch.optim.SGD, fast="always", **settings):
    task = lanista.Task(
        train=train,
        valid=(X[:40], DATA[1][:40]),
        loss=F.cross_entropy,
        optimizer=lambda weights, choose: optimizer(weights, lr=0.02),
        epochs=3,
        batch_size=16,
        **settings,
    )
    fused, plain = (
        lanista.search(space, task, minimize="loss", strategy=Grid(), fuse=fuse, keep="all", workers=1)
        for fuse in (fast, False)
    )
    for ours, theirs in zip(fused.trials, plain.trials, strict=True):
        assert ours.metrics == pytest.approx(theirs.metrics, rel=2e-4)
        torch.testing.assert_close(ours.model().state_dict(), theirs.model().state_dict(), rtol=1e-3, atol=1e-4)
    return fused


@pytest.mark.parametrize("own_copy", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.ASGD])
def test_each_example_is_encoded_once(own_copy, optimizer, encoded):
    encoder = Encoder()
    study = search_both_ways(
        lambda choose: Classifier(Encoder() if own_copy else encoder, choose("width", [4, 8, 9])), optimizer=optimizer
    )
    assert encoded == [90, 40]
    assert all(trial.fused and trial.shared == "encoder" for trial in study.trials)
    assert (optimizer is torch.optim.SGD) == all(trial.unfused_reason is None for trial in study.trials)
    assert len(list(study.path.glob("frozen-*"))) == 1
    assert all(file.stat().st_size < 30_000 for file in study.path.glob("weights-*"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_batched_back_end_reads_cached_features(device, encoded):
    encoder = Encoder()
    study = search_both_ways(lambda choose: Classifier(encoder, choose("width", range(4, 12))), fast="batched")
    assert encoded == [90, 40]
    assert {(trial.shared, trial.unfused_reason) for trial in study.trials} == {("encoder", None)}


def test_encoders_or_inputs_that_differ_are_kept_apart(encoded):
    search_both_ways(
        lambda choose: Classifier(Encoder(choose("seed", [0, 1])), 4, scale=choose("scale", [1.0, 1.0001]))
    )
    assert sum(encoded) == 4 * 130


@pytest.mark.parametrize("noise, expected", [(0.0, 90 + 40), (0.1, 3 * 90 + 40)])
def test_a_loader_is_cached_by_what_it_gives(noise, expected, encoded):
    search_both_ways(lambda choose: Classifier(Encoder(), choose("width", [4, 8])), DataLoader(Noisy(noise), 16, True))
    assert sum(encoded) == expected


def test_features_beyond_the_budget_are_computed_again(encoded, monkeypatch):
    monkeypatch.setattr(features, "BUDGET_BYTES", 40 * 400)
    monkeypatch.setattr(features, "_PIECE_BYTES", 32 * 400)
    search_both_ways(lambda choose: Classifier(Encoder(), choose("width", [4])))
    assert 130 < sum(encoded) < 3 * 90 + 40 and max(encoded) <= 40


@pytest.mark.parametrize(
    "middle",
    [nn.Dropout(0.3), nn.BatchNorm1d(200), nn.BatchNorm1d(200, track_running_stats=False), nn.RReLU()],
    ids=["dropout", "batch norm", "batch statistics", "random slopes"],
)
def test_what_is_random_or_depends_on_the_batch_is_never_cached(middle, encoded):
    search_both_ways(lambda choose: Classifier(Encoder(0, copy.deepcopy(middle)), choose("width", [4, 8]), True))
    assert 90 not in encoded


class Unfreezing(Classifier):
    def train(self, mode=True):
        self.epochs = getattr(self, "epochs", 0) + mode
        self.encoder.layers[2].weight.data *= 0.9 if mode and self.epochs == 2 else 1
        return super().train(mode)


class Teacher(Classifier):
    def forward(self, x):
        if self.training:
            self.encoder.layers[2].weight.data.mul_(0.99)
        return super().forward(x)


@pytest.mark.parametrize("kind", [Unfreezing, Teacher])
def test_frozen_weights_that_change_affect_their_own_candidate_alone(kind):
    encoder = Encoder()
    before = copy.deepcopy(encoder.state_dict())
    search_both_ways(lambda choose: kind(encoder, choose("width", [4, 8])))
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


def test_a_stem_of_several_modules_is_shared_up_to_the_first_trainable_layer():
    def space(choose):
        torch.manual_seed(0)
        layers = [nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9), nn.Linear(9, 3)]
        for index in {0, 2, 4, 5} - {choose("trained", [2, 4])}:
            layers[index].requires_grad_(False)
        return nn.Sequential(*layers)

    assert [trial.shared for trial in search_both_ways(space).trials] == ["0", "0, 2"]


def test_equal_frozen_weights_are_held_once():
    models = [build(lambda choose: Classifier(Encoder(), 4), {}, seed=0) for _ in range(2)]
    originals = [original_of(model.encoder.layers[2].weight) for model in models]
    assert originals[0] is originals[1] is not None


def test_frozen_weights_leave_the_disk_with_the_last_trial_that_needs_them():
    task = lanista.Task(train=DATA, valid=DATA, loss=F.cross_entropy)
    space = lambda choose: Classifier(Encoder(choose("seed", range(5))), 4)  # noqa: E731
    study = lanista.search(space, task, minimize="loss", strategy=Grid(), keep=2)
    assert len(list(study.path.glob("frozen-*"))) == 2
    assert lanista.evaluate(study.best.model(), task) == pytest.approx(study.best.metrics, rel=1e-5)
    for file in itertools.islice(study.path.glob("frozen-*"), 2):
        file.unlink()
    with pytest.raises(lanista.LanistaError, match="missing"):
        study.best.model()


def test_a_dataset_is_loaded_once_for_all_candidates():
    loads = []

    class Counted(Noisy):
        def __getitem__(self, index):
            loads.append(index)
            return super().__getitem__(index)

    task = lanista.Task(train=Counted(0.1), valid=DATA, loss=F.cross_entropy, epochs=2)
    space = lambda choose: nn.Linear(6, choose("outputs", range(3, 12)))  # noqa: E731
    study = lanista.search(space, task, minimize="loss", strategy=Grid())
    assert len(study.ranked) == 9 and loads.count(50) == 2


class Follower(Classifier):
    """Its encoder changes on some steps only, and through `.data`."""

    def forward(self, x):
        if self.training and x[0, 0] > 0.5:
            for weight in self.encoder.parameters():
                weight.data *= 0.95
        return super().forward(x)


def test_an_encoder_that_changes_within_an_epoch_is_run_again():
    search_both_ways(lambda choose: Follower(Encoder(), choose("width", [4])))


class Capped(nn.Module):
    def forward(self, x):
        return x / x.abs().max().clamp(min=3)


def test_a_dependence_on_the_batch_that_rarely_shows_is_found(encoded):
    search_both_ways(lambda choose: Classifier(Encoder(0, Capped()), choose("width", [4])))
    assert not encoded


def test_a_hook_inside_a_frozen_module_runs_on_every_step():
    def space(choose):
        model, taps = Classifier(Encoder(), choose("width", [4])), {}
        model.encoder.layers[0].register_forward_hook(lambda module, inputs, output: taps.update(first=output))
        model.register_forward_hook(lambda module, inputs, output: output + taps.pop("first")[:, :3])
        return model

    search_both_ways(space)


class Quiet(Classifier):
    """Its encoder asks for gradients, and gets none until epoch `thaw`."""

    def __init__(self, width, thaw):
        super().__init__(Encoder().requires_grad_(True), width)
        self.thaw = thaw
        self.register_buffer("epochs", torch.tensor(0))

    def train(self, mode=True):
        self.epochs += mode
        return super().train(mode)

    def forward(self, x):
        with torch.set_grad_enabled(self.training and bool(self.epochs >= self.thaw)):
            hidden = self.encoder(x)["hidden"]
        return self.head(hidden)


@pytest.mark.parametrize("thaw", [2, 9])
def test_an_encoder_under_no_grad_is_shared_until_it_is_trained(thaw, encoded):
    study = search_both_ways(lambda choose: Quiet(choose("width", [4, 8]), thaw))
    assert encoded == [90, 40] and study.best.shared == "encoder"


class Siamese(Classifier):
    def forward(self, x):
        with torch.no_grad():
            target = self.encoder(x)["hidden"]
        return self.head(target + self.encoder(x.flip(1))["hidden"])


def test_an_encoder_that_is_also_trained_is_not_shared(encoded):
    search_both_ways(lambda choose: Siamese(Encoder().requires_grad_(True), choose("width", [4])))
    assert not encoded


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Decoder(Encoder):
    def forward(self, x):
        return super().forward(x) | {"cache": Cache(x * 2), "attentions": None}


class Reader(Classifier):
    def forward(self, x):
        outputs = self.encoder(x)
        return self.head(outputs["hidden"]) + outputs["cache"].keys[:, :3]


@pytest.mark.parametrize("kind, expected", [(Classifier, [90, 40]), (Reader, [])])
def test_a_decoder_is_shared_unless_its_cache_is_used(kind, expected, encoded):
    search_both_ways(lambda choose: kind(Decoder(), choose("width", [4, 8])))
    assert encoded == expected


def test_encoders_that_differ_only_in_which_layer_repeats_are_kept_apart(encoded):
    def space(choose):
        layers = [nn.Linear(200, 200), nn.Linear(200, 200)]
        return Classifier(Encoder(0, nn.Sequential(*layers, layers[choose("again", [0, 1])])), 4)

    search_both_ways(space)
    assert sum(encoded) == 2 * 130


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.layer, self.activation = nn.Linear(200, 200), activation

    def forward(self, x):
        return self.activation(self.layer(x)) if self.activation else self.layer(x)


def test_encoders_that_differ_only_in_which_block_has_a_part_are_kept_apart(encoded):
    def space(choose):
        blocks = [Block(None if index == choose("plain", [1, 2]) else nn.Tanh()) for index in range(3)]
        return Classifier(Encoder(0, nn.Sequential(*blocks)), 4)

    search_both_ways(space)
    assert sum(encoded) == 2 * 130


class Picky(Classifier):
    def forward(self, x):
        with torch.set_grad_enabled(self.training and len(x) == self.scale):
            hidden = self.encoder(x)["hidden"]
        return self.head(hidden)


@pytest.mark.parametrize("size", [16, 10])
def test_an_encoder_that_only_some_batch_sizes_train_is_trained(size):
    search_both_ways(lambda choose: Picky(Encoder().requires_grad_(True), choose("width", [4]), scale=size))


def test_saving_a_frozen_weight_leaves_it_shared():
    encoder = Encoder()
    saved, training = (build(lambda choose: Classifier(encoder, 4), {}, 0) for _ in range(2))
    packed = tensor_files.pack(saving.model_state(saved), frozen_apart=True)
    assert [len(packed.frozen_file(name)) > 80_000 for name in packed.frozen] == [True]
    assert original_of(training.encoder.layers[2].weight) is not None
