"""Cohort sizes follow measurements and memory, and trials spread over GPUs."""

import os
import time

import pytest
import torch
import toys
from torch.utils.data import Dataset

import lanista
from lanista.runtime import devices
from lanista.study import packing, sites
from lanista.study.problem import Report


def sizes(timings_of, by_rule=False):
    tuner, found = packing.CohortTuner(devices.CPU, 1, by_rule), []
    for _ in range(5):
        found.append(size := tuner.size)
        tuner.formed(size)
        for number in range(size):
            tuner.observe(Report(number, "complete", [{}], timings=timings_of(size)))
    return found


@pytest.mark.parametrize(
    "timings_of, expected",
    [
        (lambda size: {"loading": 640 / size, "compiled kernels": 1}, [64, 128, 256, 512, 512]),
        (lambda size: {"loading": 6 / size, "compiled kernels": 1}, [64] * 5),
        (lambda size: {"batched": max(1, 128 / size)}, [64, 128, 256, 128, 128]),
    ],
    ids=["costly loading", "cheap loading", "a device that fills up"],
)
def test_cohorts_grow_while_that_pays(timings_of, expected):
    assert sizes(timings_of) == expected
    assert sizes(timings_of, by_rule=True) == [64] * 5


@pytest.mark.parametrize("free, passes", [(2**30, 1), (1, 6)])
def test_a_cohort_fits_in_memory(free, passes, monkeypatch):
    loads = []

    class Counted(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            loads.append(index)
            return torch.ones(3), 0

    monkeypatch.setattr(packing, "free_bytes", lambda device: free)
    task = lanista.Task(
        train=Counted(), valid=(torch.ones(4, 3), torch.zeros(4).long()), loss=torch.nn.CrossEntropyLoss()
    )
    space = lambda choose: torch.nn.Linear(3, choose("outputs", range(2, 8)))  # noqa: E731
    study = lanista.search(space, task, minimize="loss", strategy=lanista.strategies.Grid(), workers=1)
    assert len(study.ranked) == 6 and loads.count(7) == passes


@pytest.mark.parametrize("free, sizes", [(2**30, [4, 4]), (2**22, [4, 1, 1, 1, 1])])
def test_activations_count_once_they_are_known(free, sizes, monkeypatch):
    def space(choose):
        layers = torch.nn.Linear(4, choose("width", range(2, 10))), torch.nn.AdaptiveAvgPool1d(2**14)
        return torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.AdaptiveAvgPool1d(3))

    formed = []
    monkeypatch.setattr(packing, "FIRST_SIZE", 4)
    monkeypatch.setattr(packing, "LARGEST_SIZE", 4)
    monkeypatch.setattr(packing, "free_bytes", lambda device: free)
    monkeypatch.setattr(packing.CohortTuner, "formed", lambda self, members: formed.append(members))
    study = toys.search(space, toys.task(epochs=1), strategy=lanista.strategies.Grid(), fuse="batched")
    assert all(trial.fused for trial in study.trials) and formed[1::2] == sizes


@pytest.mark.parametrize("visible, expected", [(None, ["1", "2"]), ("5,GPU-ab,3", ["GPU-ab", "3"])])
def test_spare_gpus_are_named_as_the_environment_names_them(visible, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    assert devices.spare_gpus(devices.ANY_GPU) == expected
    assert devices.spare_gpus(torch.device("cuda:0")) == devices.spare_gpus(devices.CPU) == []


def test_each_spare_gpu_gets_a_worker_that_sees_it_alone(monkeypatch):
    """The GPUs are make-believe: the trials only say which one they were shown."""
    monkeypatch.setattr(sites, "spare_gpus", lambda device: ["71", "72"])
    monkeypatch.setattr(sites, "core_count", lambda: 3)
    seen = set()

    def objective(candidate, trial):
        time.sleep(0.1)
        return {"score": candidate, "gpu": {"71": 71, "72": 72}.get(os.environ.get("CUDA_VISIBLE_DEVICES"), 0)}

    def until_all_are_seen(study, trial):
        seen.add(trial.metrics["gpu"])
        if len(seen) == 3:
            study.stop()

    space = lambda choose: choose.float("x", 0, 1)  # noqa: E731
    lanista.search(space, objective, minimize="score", timeout=60, callbacks=until_all_are_seen, device="cpu")
    assert seen == {0, 71, 72}


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_search_trains_on_every_gpu():
    own = os.environ.get("CUDA_VISIBLE_DEVICES")

    def elsewhere(outputs, targets):
        return float(os.environ.get("CUDA_VISIBLE_DEVICES") != own)

    def space(choose):
        return torch.nn.Sequential(torch.nn.Dropout(choose.float("p", 0, 0.5)), torch.nn.Linear(4, 3))

    study = toys.search(space, toys.task(metrics=[elsewhere], epochs=20), timeout=40, fuse="batched", workers=None)
    assert {trial.metrics["elsewhere"] for trial in study.ranked} == {0, 1}
