import copy
import gc
import os
import time
import weakref

import pytest
import scenarios
import torch
import toys
from torch import nn

import lanista
from lanista.parallel import ParameterServer
from lanista.training import tensor_files

BATCHES = list(zip(*(part.split(7) for part in toys.blobs(35, dtype=torch.float64)), strict=True))


def grouped(parameters, choose):
    groups = [{"params": parameters[:2], "weight_decay": 0.3}, {"params": parameters[2:]}]
    return torch.optim.AdamW(groups, 0.05, eps=1e-4)


def ordered(dtype=torch.float64, **settings):
    """A model with batch norm and unused weights, and a task that a plain loop can follow."""
    torch.manual_seed(0)
    defaults = {
        "train": [(x.to(dtype), y) for x, y in BATCHES],
        "optimizer": grouped,
        "clip_norm": 0.3,
        "clip_value": 0.1,
    }
    defaults |= {"scheduler": scenarios.decay, "scheduler_interval": "step"}
    model = scenarios.Net(lambda net, y: net.norm(scenarios.routed(net, y))).to(dtype)
    return model, toys.task(**defaults | settings)


def simulate(model, task, staleness):
    """A plain loop whose gradients are taken at earlier weights. Returns its optimizer."""
    optimizer = task.optimizer(weights := list(model.parameters()), None)
    scheduler = task.scheduler(optimizer, None)
    for _ in range(task.epochs):
        versions = []
        for inputs, targets in task.train:
            versions.append({name: weight.detach().clone() for name, weight in model.named_parameters()})
            old = {name: one.clone().requires_grad_() for name, one in versions[-1 - staleness :][0].items()}
            task.loss(torch.func.functional_call(model, old, inputs), targets).backward()
            for weight, one in zip(weights, old.values(), strict=True):
                weight.grad = one.grad
            nn.utils.clip_grad_norm_(weights, task.clip_norm)
            nn.utils.clip_grad_value_(weights, task.clip_value)
            optimizer.step()
            scheduler.step()
    return optimizer


def assert_equals_its_simulation(parallel, path=None, **settings):
    (model, task), (twin, _) = ordered(**settings), ordered(**settings)
    lanista.train(model, task, parallel=parallel, path=path)
    optimizer = simulate(twin, task, parallel.staleness if parallel else 0)
    toys.assert_same_weights(model, twin, 1e-5 if "dtype" in settings else 1e-9)
    return optimizer


def check_as_rank(rank, size):
    """For test_jobs.py."""
    for name in scenarios.SCENARIOS:
        scenarios.assert_equals_one_process(name, ParameterServer())
    for name in ("class weights", "sparse", "wide and tied"):
        scenarios.assert_equals_one_process(name, ParameterServer(accumulate=3))
    for staleness in (0, 1, 3):
        assert_equals_its_simulation(ParameterServer(staleness=staleness))
        assert_equals_its_simulation(ParameterServer(staleness=staleness), dtype=torch.float32, optimizer=toys.sgd)


@pytest.mark.parametrize("name", "ASGD Adadelta Adafactor Adagrad Adamax NAdam RAdam RMSprop Rprop".split())
def test_other_optimizers_serve_too(name):
    def optimizer(parameters, choose):
        # Without a bias before the norm, whose gradient is all rounding.
        return getattr(torch.optim, name)([parameters[0], *parameters[2:6]], 0.01)

    assert_equals_its_simulation(ParameterServer(1, staleness=1), optimizer=optimizer)


@pytest.mark.parametrize("mode", [ParameterServer, lanista.parallel.DataParallel])
def test_a_model_with_large_layers_is_freed_afterwards(mode):
    model, task = scenarios.scenario("wide and tied")
    lanista.train(model, task, parallel=mode(1), device="cpu")
    weight = weakref.ref(model[2].weight)
    del model
    gc.collect()
    assert weight() is None


def test_kernels_step_in_float32_and_weights_may_be_thawed_or_changed():
    def step(model, batch, choose):
        model[2].weight.data = model[2].weight.data.clamp(-0.2, 0.2)
        model[2].bias.data.clamp_(-0.1, 0.1)
        outputs = model(batch[0])
        return nn.functional.cross_entropy(outputs, batch[1]), outputs

    def trained(**settings):
        def thaw(count):
            model[0].requires_grad_(count in (2, 3, 5))
            return 1

        def scheduler(optimizer, choose):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, thaw)

        model = toys.mlp()
        task = toys.task(step=step, optimizer=scenarios.adam, scheduler=scheduler, scheduler_interval="step")
        lanista.train(model, task, **settings)
        return model

    model = trained(parallel=ParameterServer(1))
    toys.assert_same_weights(model, trained(fuse=False), 1e-6)
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())


def test_an_optimizer_that_cannot_be_sharded_is_not():
    task = toys.task(optimizer=lambda parameters, choose: torch.optim.LBFGS(parameters, max_iter=2))
    twin = copy.deepcopy(model := toys.mlp().double())
    with pytest.warns(UserWarning, match="LBFGS"):
        assert "LBFGS" in lanista.train(model, task, parallel=ParameterServer(1)).unfused_reason
    lanista.train(twin, task, fuse=False)
    toys.assert_same_weights(model, twin, 1e-9)
    with pytest.raises(lanista.UsageError, match=r"staleness must be 0.*LBFGS"):
        lanista.train(model, task, parallel=ParameterServer(1, staleness=1))


@pytest.mark.parametrize(
    ("staleness", "fault", "error", "resumed"),
    [(0, "raise", "broken schedule", None), (2, "kill", "was killed", ParameterServer(2, staleness=2))],
)
def test_a_failed_worker_ends_the_run_which_resumes_on_fewer(staleness, fault, error, resumed, tmp_path, monkeypatch):
    monkeypatch.setattr("lanista.training.saving.Checkpointer.is_due", True)
    monkeypatch.setenv("PARENT", str(os.getpid()))
    monkeypatch.setenv("FAILED", str(tmp_path / "failed"))

    def scheduler(optimizer, choose):
        def rate(step):
            if step == 7 and os.environ["PARENT"] not in ("", str(os.getpid())):
                open(os.environ["FAILED"], "w").close()
                if fault == "raise":
                    raise ArithmeticError("broken schedule")
                os.kill(os.getpid(), 9)
            return 0.8**step

        return torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    with pytest.raises((ArithmeticError, lanista.WorkerError), match=error):
        parallel = ParameterServer(3, staleness=staleness)
        lanista.train(*ordered(scheduler=scheduler), parallel=parallel, path=tmp_path / "run")
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 10
    file = tmp_path / "run" / "checkpoint.safetensors"
    assert len(tensor_files.unpack(file.read_bytes())["history"]) == 1
    monkeypatch.setenv("PARENT", "")
    with pytest.raises(lanista.UsageError, match="parallel"):
        assert_equals_its_simulation(ParameterServer(1, staleness=1), file.parent, scheduler=scheduler)
    optimizer = assert_equals_its_simulation(resumed, file.parent, scheduler=scheduler)
    saved = tensor_files.unpack(file.read_bytes())
    assert list(saved["model"]["weights"]) == list(ordered()[0].state_dict())
    torch.testing.assert_close(saved["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("settings", [{"staleness": -1}, {"staleness": 0.5}, {"accumulate": 0}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(lanista.UsageError, match=next(iter(settings))):
        ParameterServer(**settings)
