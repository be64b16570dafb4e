"""Small data, spaces and tasks for the tests."""

import time

import torch
from torch import nn

import lanista


def blobs(count=48, seed=0, dtype=torch.float32):
    """Four features, and three classes that a linear model can learn."""
    features = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return features.to(dtype), features[:, :3].argmax(1)


def network(choose):
    width = choose("width", [4, 8, 16])
    activation = choose.layer("activation", {"relu": nn.ReLU, "tanh": nn.Tanh})
    return nn.Sequential(nn.Linear(4, width), activation, nn.Linear(width, 3))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(parameters, choose):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def tuned_sgd(parameters, choose):
    return torch.optim.SGD(parameters, lr=choose("lr", [0.01, 0.1]), momentum=0.9)


def task(**settings):
    defaults = {
        "train": blobs(),
        "valid": blobs(30, seed=1),
        "loss": nn.functional.cross_entropy,
        "optimizer": sgd,
        "metrics": ["accuracy"],
        "epochs": 2,
        "batch_size": 16,
    }
    return lanista.Task(**defaults | settings)


def search(space=network, problem=None, **settings):
    """A search in this process, in plain PyTorch, for the lowest loss unless told otherwise."""
    defaults = {"workers": 1, "fuse": False} | ({} if "maximize" in settings else {"minimize": "loss"})
    return lanista.search(space, problem or task(), **defaults | settings)


def outcomes(study):
    return [(trial.number, trial.choices, trial.state, trial.metrics, trial.history) for trial in study.trials]


def assert_same_weights(model, other, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
