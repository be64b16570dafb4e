import numpy as np
import pytest
import scipy.sparse
import torch
import toys
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lanista

X, Y = toys.blobs()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"metrics": [lambda o, t: 0, lambda o, t: 1]}, "Name your metrics"),
        ({"train": (X[:0], Y[:0])}, "train is empty"),
        ({"valid": []}, "valid is empty"),
        ({"train": DataLoader(TensorDataset(X[:0], Y[:0]))}, "train is empty"),
        ({"train": (X, Y[:5])}, r"lengths \[48, 5\]"),
        ({"train": X}, r"Pass a tuple: \(inputs, targets\)"),
        ({"train": None}, "train must be a tuple"),
        ({"train": zip(X, Y, strict=True)}, "train is a one-shot iterator"),
        ({"valid": (batch for batch in [(X, Y)])}, "valid is a one-shot iterator"),
        ({"train": (X, np.array(["cat"] * 48))}, r"train\[1\] must hold only numbers"),
        ({"train": (X, np.array(["1"] * 48, dtype=object))}, r"train\[1\] must hold only numbers"),
        ({"train": (scipy.sparse.csr_matrix(X.numpy()), Y)}, r"train\[0\] is sparse.*toarray"),
        ({"loss": None}, "needs loss="),
        ({"loss": nn.CrossEntropyLoss}, r"Pass CrossEntropyLoss\(\)"),
        ({"loss": nn.Bilinear(3, 3, 1)}, "trainable parameters"),
        ({"optimizer": torch.optim.Adam}, r"optimizer\(parameters, choose\)"),
        ({"scheduler": lambda optimizer, choose: None}, "scheduler_interval"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"batch_size": 1.5}, "batch_size must be a whole number"),
        ({"clip_norm": -1}, "clip_norm must be a number above 0"),
        ({"precision": "half"}, "precision must be one of"),
    ],
)
def test_the_task_refuses(settings, message):
    with pytest.raises(lanista.UsageError, match=message):
        toys.task(**settings)


def squared_error(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def with_last(label):
    return torch.cat([Y[:-1], torch.tensor([label])])


@pytest.mark.parametrize(
    ("outputs", "settings", "message"),
    [
        (3, {"train": (X, Y + 1)}, "Label 3 is out of range: the model has 3 outputs"),
        (3, {"train": (X, with_last(-1))}, "Label -1 is out of range"),
        (3, {"train": (X, with_last(1.5))}, "Label 1.5 is out of range"),
        (3, {"valid": (X, with_last(7))}, "Label 7 is out of range"),
        (3, {"train": DataLoader(TensorDataset(X, with_last(7)), 16)}, "Label 7 is out of range"),
        (1, {"train": (X, Y % 2 * 2 - 1), "loss": nn.BCEWithLogitsLoss()}, "Label -1 is out of range"),
        (1, {"train": (X, Y % 2 + 1), "loss": nn.BCEWithLogitsLoss()}, "Label 2 is out of range"),
        (1, {"loss": squared_error}, r"\(16, 1\) and targets of shape \(16,\) would broadcast"),
        (1, {"loss": lambda o, t: functional.mse_loss(o, t.float())}, "would broadcast"),
        (3, {"train": (X, X[:, :1]), "loss": functional.mse_loss}, "would broadcast"),
        (3, {"loss": nn.CrossEntropyLoss(reduction="none")}, "one element.*Take its mean"),
        (3, {"loss": lambda o, t: o.detach().mean()}, "does not depend on any trainable parameter"),
        (3, {"train": (X,)}, r"must be \(inputs..., target\)"),
        (3, {"step": lambda model, batch, choose: model(batch[0]).mean()}, r"the pair \(loss, outputs\)"),
        (3, {"optimizer": lambda parameters, choose: None}, "must return an optimizer"),
        (3, {"batch_size": 100, "drop_last": True}, "drop_last leaves no batch of 100"),
    ],
)
@pytest.mark.parametrize("fuse", [False, "always"])
def test_a_search_says_what_is_wrong_before_it_ends_an_epoch(outputs, settings, message, fuse):
    with pytest.raises(lanista.LanistaError, match=message):
        toys.search(lambda choose: nn.Linear(4, outputs), toys.task(**settings), path="run", fuse=fuse)
    assert not any(trial.history for trial in lanista.load("run").trials)


def test_a_binary_loss_may_mask_its_unknown_labels():
    def masked(outputs, targets):
        losses = functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.float(), reduction="none")
        return losses[targets >= 0].mean()

    task = toys.task(train=(X, Y - 1), valid=(X, Y - 1), loss=masked, metrics=[], epochs=10)
    assert toys.search(lambda choose: nn.Linear(4, 1), task).best.metrics["loss"] < 0.3


class Once:
    def __init__(self):
        self.batches = iter([(X, Y)])

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": Once()}, "train gave no batches.*only once"),
        ({"train": (X * torch.nan, Y)}, "training loss became nan"),
        ({"valid": (X * torch.nan, Y)}, "validation loss is nan"),
        ({"metrics": {"each": lambda outputs, targets: targets}}, "'each' must return one number"),
        ({"metrics": ["mae"]}, "outputs and targets of one shape"),
        ({"optimizer": toys.tuned_sgd}, "asks for choice 'lr'.*Pass choices="),
    ],
)
def test_train_says_what_is_wrong(settings, message):
    with pytest.raises(lanista.LanistaError, match=message):
        lanista.train(toys.mlp(), toys.task(**settings), fuse=False)


def test_evaluate_needs_data():
    with pytest.raises(lanista.UsageError, match="no validation data"):
        lanista.evaluate(toys.mlp(), toys.task(valid=None))


def buggy(*arguments):
    return len(5)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": buggy},
        {"step": buggy},
        {"optimizer": buggy},
        {"scheduler": buggy, "scheduler_interval": "step"},
        {"metrics": [buggy]},
        {"batch_size": buggy},
        {"train": DataLoader(TensorDataset(X, Y), collate_fn=buggy)},
    ],
)
def test_an_error_in_the_users_code_arrives_as_itself(settings):
    with pytest.raises(TypeError, match="'int' has no len") as caught:
        toys.search(problem=toys.task(**settings), trials=2)
    assert caught.traceback[-1].name == "buggy"


@pytest.mark.parametrize("fuse", [False, "always"])
def test_batch_norm_on_a_last_batch_of_one_names_the_way_out(fuse):
    with pytest.raises(ValueError, match="drop_last=True"):
        lanista.train(nn.BatchNorm1d(4), toys.task(train=toys.blobs(17)), fuse=fuse)
