"""Without its extra, a feature says which to install. The reports' tests cover theirs."""

import sys

import pytest
import torch

import lanista
from lanista.exploration import from_optuna
from lanista.planning import Cluster, Node, Profile


def export_to_onnx():
    lanista.graphs.export(torch.nn.Linear(2, 2), "model.onnx", torch.ones(1, 2))


def sample_with_optuna():
    from_optuna._optuna.cache_clear()
    lanista.strategies.FromOptuna(None)


def place_with_scotch():
    profile = Profile([Node("a", 1.0, 2.0, 1e3), Node("b", 1.0, 2.0, 1e3, ("a",))])
    lanista.placement.place(profile, Cluster.uniform(2, "1GB", "10GB/s"), method="scotch")


def search_on_ray():
    lanista.search(lambda choose: 0, lambda candidate, trial: 0, minimize="cost", backend="ray")


@pytest.mark.parametrize(
    ("module", "extra", "feature"),
    [
        ("onnx", "onnx", export_to_onnx),
        ("optuna", "optuna", sample_with_optuna),
        ("scotchpy", "scotch", place_with_scotch),
        ("ray", "ray", search_on_ray),
    ],
)
def test_the_error_names_the_extra(module, extra, feature, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(lanista.UsageError, match=rf"lanista\[{extra}\]"):
        feature()
