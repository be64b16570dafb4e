"""A real Ray cluster of three nodes on the loopback interface. The tests share it, and run in this order."""

import contextlib
import math
import os
import time
from pathlib import Path

import loopback_ray
import pytest
import torch
import toys
from torch import nn

import lanista
from lanista.parallel import DataParallel, Pipeline
from lanista.runtime import ray_cluster
from lanista.strategies import Evolution, Halving, InheritedWeights
from lanista.study import desk
from lanista.study.driver import Driver


@pytest.fixture(scope="module")
def cluster():
    """A head with no cores for work, and the others by their raylets' process numbers."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        nodes = stack.enter_context(loopback_ray.cluster(head_cpus=0))
        yield nodes, {node.all_processes["raylet"][0].process.pid: node for node in (nodes.add(2), nodes.add(1))}


def test_ranks_in_a_placement_group_train_as_one_process_does(cluster):
    import ray

    def in_rank(outputs, targets):
        Path(log, str(os.getpid())).touch()
        return nn.functional.cross_entropy(outputs, targets)

    log = Path("ranks").absolute()
    log.mkdir()
    task = toys.task(train=toys.blobs(dtype=torch.float64), valid=toys.blobs(30, 1, torch.float64), loss=in_rank)
    alone, spread = toys.mlp().double(), toys.mlp().double()
    lanista.train(alone, task, fuse=False)
    lanista.train(spread, task, parallel=DataParallel(4), backend="ray")  # on three nodes, two of them side by side
    toys.assert_same_weights(spread, alone, 1e-10)
    assert len(list(log.iterdir())) == 4
    piped = toys.mlp().double()
    lanista.train(piped, task, parallel=Pipeline(2), backend="ray")
    toys.assert_same_weights(piped, alone, 1e-10)
    with pytest.raises(lanista.WorkerError, match="no room within 1 s for 8 more ranks"):
        lanista.train(toys.mlp(), toys.task(), parallel=DataParallel(9, timeout=1), backend="ray")
    assert [group["state"] for group in ray.util.placement_group_table().values()] == ["REMOVED"] * 3


def test_a_search_equals_the_local_one_though_a_node_is_killed_and_another_joins(cluster, monkeypatch):
    nodes, named = cluster
    driver, signs, frozen = os.getpid(), Path().absolute(), nn.Linear(4, 8192).requires_grad_(False)
    doomed_name, doomed = next(iter(named.items()))

    def node(outputs, targets):
        """The doomed node's workers take a checkpoint and then stall. Others wait for a worker on the new node."""
        if os.getpid() == driver:
            return 0
        here = int(os.environ["RAY_RAYLET_PID"])
        with open(signs / f"{here}-{os.getpid()}.epochs", "a") as log:
            log.write(".")
            epochs = log.tell()
        if here == doomed_name:
            time.sleep(1.1 if epochs == 1 else 600)
        elif here in names:
            toys.wait_until(lambda: len({file.name.split("-")[0] for file in signs.glob("*.epochs")}) == 3, 200)
        return here

    def space(choose):
        width = choose.int("width", 4, 40)
        return nn.Sequential(frozen, nn.AdaptiveAvgPool1d(16), nn.Linear(16, width), nn.Dropout(), nn.Linear(width, 3))

    def replace_the_node(self, real=Driver._announce):
        """On the main thread, as a node ends with the thread that started it."""
        saved = [int(file.stem.split("-")[1]) for file in self._ledger.study.path.glob("checkpoint-*.safetensors")]
        stalled = [one for one in saved if self._ledger.study.trials[one].history[0]["node"] == doomed_name]
        if len(stalled) == 2 and not checkpoints:
            checkpoints.update(stalled)
            nodes.kill(doomed)
            nodes.add(1)
        real(self)

    def deliver(self, node, hold, real=ray_cluster.Shipment.deliver):
        real(self, node, hold)
        copies.append((node.name, self._copies[node.name][-1].inode))

    def read(self, file, real=desk.Desk.read):
        fetched.add(file.name)
        return real(self, file)

    def search(**settings):
        task = toys.task(metrics=[node], epochs=4)
        rules = {"strategy": Evolution(4, 2), "stopper": Halving(min_epochs=2), "weights": InheritedWeights()}
        study = toys.search(space, task, trials=14, deterministic=True, **rules, **settings)
        curves = [(one.choices, one.state, [epoch["loss"] for epoch in one.history]) for one in study.trials]
        return study, curves

    names, checkpoints, copies, fetched = list(named), set(), [], set()
    monkeypatch.setattr(Driver, "_announce", replace_the_node)
    monkeypatch.setattr(desk.Desk, "read", read)
    monkeypatch.setattr(ray_cluster.Shipment, "deliver", deliver)
    (spread, curves), (local, local_curves) = search(backend="ray", workers=None), search()
    assert curves == local_curves and spread.notes == []
    toys.assert_same_weights(spread.best.model(), local.best.model())
    assert len({epoch["node"] for trial in spread.trials for epoch in trial.history} - {0}) == 3
    for number in checkpoints:  # their first epochs were not repeated
        assert spread.trials[number].history[0]["node"] == doomed_name
    assert {name.partition("-")[0] for name in fetched} == {"checkpoint", "weights", "frozen"}
    assert len(copies) >= 4 and len(set(copies)) == 3


def test_a_candidate_that_crashes_on_the_cluster_fails_alone(cluster):
    def objective(candidate, trial):
        return os._exit(7) if trial.number == 1 else trial.number

    study = toys.search(problem=objective, trials=4, backend="ray", trial_timeout=math.inf)
    assert study.summary == "3 complete, 1 failed" and "exited with code 7" in study.trials[1].error
