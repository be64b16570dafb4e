"""Candidates that train together affect neither each other nor memory that is not theirs."""

import pytest
import torch
from agreement import Net
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lanista
from lanista.strategies import Manual


def network(choose):
    def forward(net, x, tokens):
        return net.body(torch.cat([x[:, : net.columns], net.table(tokens)], 1))

    columns, width = choose("columns", [3, 4]), choose("width", [8, 19])
    body = nn.Sequential(nn.Linear(columns + 2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))
    model = Net(forward, table=nn.Embedding(choose("entries", [5, 100]), 2), body=body.append(nn.Linear(width, 3)))
    model.columns = columns
    return model


def data():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(150, 4, generator=generator)
    return x, torch.randint(5, (150,), generator=generator), x[:, :3].argmax(1)


def run(candidates, columns, streamed=False, fuse="always"):
    source = list(DataLoader(TensorDataset(*columns), 20)) if streamed else columns
    task = lanista.Task(
        train=source,
        valid=source,
        loss=F.cross_entropy,
        optimizer=lambda weights, choose: torch.optim.SGD(weights, choose.float("lr", 0, 1e30), momentum=0.5),
        clip_norm=lambda choose: choose("clip", [None, 0.5]),
        epochs=3,
        batch_size=20,
    )
    return lanista.search(network, task, minimize="loss", strategy=Manual(candidates), fuse=fuse, keep="all").trials


SOUND = {"columns": 3, "width": 19, "entries": 100, "lr": 0.1, "clip": 0.5}
OTHERS = [SOUND | {"width": 8}, SOUND | {"lr": 1e30, "clip": None}, SOUND | {"columns": 4}, SOUND | {"entries": 5}]


def assert_same(trial, other):
    assert trial.fused and trial.history == other.history
    torch.testing.assert_close(trial.model().state_dict(), other.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_neighbours_and_position_do_not_matter(streamed):
    (alone,) = run([SOUND], data(), streamed)
    first, *_ = run([SOUND, *OTHERS], data(), streamed)
    *others, last = run([*OTHERS, SOUND], data(), streamed)
    assert [trial.state for trial in others] == ["complete", "failed", "complete", "complete"]
    assert_same(first, alone)
    assert_same(last, alone)


def test_a_fused_trial_follows_its_unfused_run():
    (fused,), (plain,) = run([SOUND], data()), run([SOUND], data(), fuse=False)
    assert (fused.fused, plain.fused) == (True, False)
    assert fused.metrics == pytest.approx(plain.metrics, rel=1e-4)
    torch.testing.assert_close(fused.model().state_dict(), plain.model().state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("streamed", [False, True])
def test_bad_data_fails_only_those_that_read_it(streamed):
    x, tokens, labels = data()
    x[77, 3], tokens[111] = float("nan"), 99
    (alone,) = run([SOUND], (x, tokens, labels), streamed)
    reads_nan, small_table, sound = run([*OTHERS[2:], SOUND], (x, tokens, labels), streamed)
    assert "NaN" in reads_nan.error and "out of range" in small_table.error
    assert_same(sound, alone)


@pytest.mark.parametrize("index", [-1, 100, 2**22, 2**40, -(2**62)])
def test_a_wild_index_is_an_error(index):
    x, tokens, labels = data()
    tokens[111] = index
    with pytest.raises(IndexError, match="out of range"):
        run([SOUND], (x, tokens, labels))


@pytest.mark.parametrize("label", [-1, 4])
def test_a_computed_label_out_of_range_is_an_error(label):
    x, _, labels = data()
    labels[111] = label - 1
    task = lanista.Task(
        train=[*zip(x.split(30), labels.split(30), strict=True)], loss=lambda out, y: F.cross_entropy(out, y + 1)
    )
    with pytest.raises(IndexError, match="out of range"):
        lanista.train(nn.Linear(4, 4), task, fuse="always")


def test_a_batch_with_no_counted_label_does_no_harm():
    x, _, labels = data()
    labels[60:90] = -100
    task = lanista.Task(train=[*zip(x.split(30), labels.split(30), strict=True)], loss=F.cross_entropy)
    model = nn.Linear(4, 3)
    assert lanista.train(model, task, fuse="always").fused
    assert model.weight.isfinite().all()
