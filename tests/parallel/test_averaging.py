import copy
import os
import time

import pytest
import scenarios
import torch
import toys
from torch import nn

import lanista
from lanista.fusion.batched.pack import Pack
from lanista.parallel import ModelAveraging
from lanista.parallel.averaging import compiled
from lanista.parallel.averaging import learner as averaging
from lanista.runtime.seeding import derive, seed_everything
from lanista.training.batches import Placement
from lanista.training.dropout import CounterDropout
from lanista.training.feed import Feed


class Simulated:
    """A learner in plain PyTorch."""

    def __init__(self, model, task):
        self.model, self.task = copy.deepcopy(model).train(), task
        self.optimizer = task.optimizer([one for one in self.model.parameters() if one.requires_grad], None)
        self.scheduler = task.scheduler and task.scheduler(self.optimizer, None)

    def step(self, batch, number):
        seed_everything(derive(0, 3, number))
        self.optimizer.zero_grad()
        with CounterDropout():
            task, model = self.task, self.model
            loss = task.step(model, batch, None)[0] if task.step else task.loss(model(*batch[:-1]), batch[-1])
        loss.backward()
        if task.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm)
        self.optimizer.step()
        return loss.item() * len(batch[0])

    def schedule(self, interval):
        if self.task.scheduler_interval == interval:
            self.optimizer._opt_called = True
            self.scheduler.step()


def simulate(model, task, counts, parallel):
    """Train `model` as the central one, with so many learners in each epoch. Returns the training losses."""
    learners, number, losses = [Simulated(model, task)], 0, []
    placement = Placement(torch.device("cpu"), next(model.parameters()).dtype)
    for count, chunks in zip(counts, Feed(task, 0).epochs(task.batch_size, 0), strict=False):
        batches = [chunk.batch(step, placement) for chunk in chunks for step in range(chunk.steps)]
        earlier, learners = learners, learners[:count]
        for index in range(len(learners), count):
            learners.append(Simulated(model, task))
            learners[-1].optimizer.load_state_dict(copy.deepcopy(earlier[index % len(earlier)].optimizer.state_dict()))
        for learner in learners:
            learner.model.load_state_dict(model.state_dict())
        previous, total = [one.data.clone() for one in model.parameters()], 0.0
        for start in range(0, len(batches), count * parallel.period):
            for index, batch in enumerate(batches[start:][: count * parallel.period]):
                total, number = total + learners[index % count].step(batch, number), number + 1
                for learner in learners:
                    learner.schedule("step")
            for before, z, *ws in zip(previous, model.parameters(), *(one.model.parameters() for one in learners)):  # noqa: B905
                corrections = [(parallel.correction or 1 / count) * (w.data - z.data) for w in ws]
                for w, correction in zip(ws, corrections, strict=True):
                    w.data -= correction
                change = sum(corrections) + parallel.momentum * (z.data - before)
                before.copy_(z.data)
                z.data += change
        for buffer, *own in zip(model.buffers(), *(one.model.buffers() for one in learners), strict=True):
            buffer.copy_(sum(own) / count if buffer.is_floating_point() else own[0])
        for learner in learners:
            learner.schedule("epoch")
        losses.append(total / sum(len(batch[0]) for batch in batches))
    return losses


def assert_equals_simulation(model, task, parallel, workers=1, **settings):
    twin = copy.deepcopy(model)
    result = lanista.train(model, task, parallel=parallel, device="cpu", **settings)
    losses = simulate(twin, task, [workers * epoch["learners"] for epoch in result.history], parallel)
    tolerance = 1e-9 if next(model.parameters()).dtype == torch.float64 else 1e-4
    toys.assert_same_weights(model, twin, tolerance)
    assert [epoch["train_loss"] for epoch in result.history] == pytest.approx(losses, tolerance)
    if task.valid is not None:
        assert result.metrics == pytest.approx(lanista.evaluate(model, task))
    return result


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 19), nn.Tanh(), nn.BatchNorm1d(19), nn.Dropout(0.2), nn.Linear(19, 3))


def cycle(optimizer, choose):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 200)


def long_task(**settings):
    """Its last batch is short, and so is its last round."""
    return toys.task(**{"train": toys.blobs(41 * 8 + 5), "batch_size": 8} | settings)


def check_every_path(workers):
    for name in ("class weights", "unused weights", "random", "a loader", "wide and tied", "contrastive", "sparse"):
        assert_equals_simulation(*scenarios.scenario(name), ModelAveraging(learners=1), workers, fuse=False)
    scheduled = long_task(optimizer=scenarios.adam, scheduler=cycle, scheduler_interval="step", clip_norm=1.0)
    decaying = long_task(scheduler=scenarios.decay, scheduler_interval="epoch", epochs=3)
    sparing = ModelAveraging(learners=2, period=2, correction=0.1, momentum=0.5)
    for task, parallel in ((scheduled, ModelAveraging(learners=1)), (decaying, sparing)):
        assert assert_equals_simulation(normed(), task, parallel, workers, fuse="always").fused
    assert assert_equals_simulation(normed().double(), scheduled, sparing, workers, fuse="batched").fused


def check_as_rank(rank, size):
    """For test_jobs.py."""
    check_every_path(size)
    # Rank 0 alone has no kernels and is slow, while all load batches together.
    model, data = normed(), torch.utils.data.DataLoader(scenarios.Augmented(*toys.blobs(99)), 4)
    if rank == 0:
        model.register_forward_hook(lambda module, inputs, outputs: time.sleep(0.01 + 0 * outputs.sum().item()))
    result = assert_equals_simulation(model, toys.task(train=data), ModelAveraging(learners=1), size)
    assert result.fused == (rank > 0)


def test_whole_rounds_are_compiled_and_a_batched_cohort_is_one_pack(monkeypatch):
    rounds, packs = [], []
    take_rounds, step = compiled.CompiledCentralModel.take_rounds, Pack.step
    monkeypatch.setattr(
        compiled.CompiledCentralModel, "take_rounds", lambda *args: rounds.append(args[2]) or take_rounds(*args)
    )
    monkeypatch.setattr(Pack, "step", lambda pack, *args: packs.append(pack) or step(pack, *args))
    monkeypatch.setattr("lanista.parallel.averaging.batched._SLAB_BYTES", 2000)
    assert_equals_simulation(normed(), long_task(), ModelAveraging(1, 4), fuse="always")
    assert rounds == [9, 10]
    assert_equals_simulation(normed(), long_task(), ModelAveraging(1, 4), fuse="batched")
    assert len(together := [pack for pack in packs if len(pack.tapes) == 4]) == 20 and len(set(together)) == 1
    assert together[0]._program.merged_calls <= len(together[0].tapes[0].graph.nodes)


class Constrained(nn.Linear):
    """It replaces its weight's memory, counts its passes, and has a call with no kernel."""

    passes = 0

    def forward(self, x):
        if self.training:
            self.weight.data, self.passes = self.weight.data.renorm(2, 0, 0.6), self.passes + 1
        return super().forward(x).logcumsumexp(1)


def test_models_that_kernels_cannot_take_whole():
    parallel, frozen = ModelAveraging(1, 3), toys.mlp()
    result = assert_equals_simulation(model := Constrained(4, 3), long_task(), parallel)
    assert result.unfused_reason and model.passes == 28
    frozen[0].requires_grad_(False)
    for fuse in (True, "batched"):
        assert_equals_simulation(frozen, long_task(), parallel, fuse=fuse)
    rmsprop = long_task(optimizer=lambda parameters, choose: torch.optim.RMSprop(parameters, eps=1e-3))
    assert assert_equals_simulation(toys.mlp(), rmsprop, parallel).unfused_reason is None
    asgd = long_task(optimizer=lambda parameters, choose: torch.optim.ASGD(parameters))
    assert "ASGD" in assert_equals_simulation(toys.mlp(), asgd, parallel).unfused_reason
    loose = [(x, "text", y) for x, y in zip(*(part.split(4) for part in toys.blobs(44)), strict=True)]
    task = toys.task(train=loose, valid=None, step=lambda model, batch, choose: (model(batch[0]).square().mean(), None))
    assert_equals_simulation(toys.mlp(), task, parallel)
    assert lanista.train(nn.LazyLinear(3), long_task(), parallel=parallel).metrics["accuracy"] > 0.7


def test_a_schedule_reaches_the_learners():
    model, scale = toys.mlp(), [1.0]

    def fading(optimizer, choose):
        def rate(step):
            scale[0] = 0.97**step
            return 1

        return torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    def thawing(optimizer, choose):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: model[0].requires_grad_(epoch > 0) and 1)

    def loss(outputs, targets):
        return scale[0] * nn.functional.cross_entropy(outputs, targets)

    assert_equals_simulation(
        model, long_task(loss=loss, scheduler=fading, scheduler_interval="step"), ModelAveraging(1, 2)
    )
    for epochs in (1, 2):
        before, task = model[0].weight.clone(), long_task(scheduler=thawing, scheduler_interval="epoch", epochs=epochs)
        lanista.train(model, task, parallel=ModelAveraging(1, 2))
        assert torch.equal(before, model[0].weight) == (epochs == 1)


@pytest.mark.parametrize(
    "seconds, settings, expected",
    [
        (lambda learners: max(learners, 4), {}, [1, 2, 4, 8, 4, 4]),
        (lambda learners: learners, {}, [1, 2, 1, 1, 1, 1]),
        (lambda learners: 1, {"deterministic": True}, [1] * 6),
        (lambda learners: 1, {"deterministic": True, "fuse": "batched"}, [4] * 6),
    ],
)
def test_learners_are_added_while_that_pays(seconds, settings, expected, monkeypatch):
    timed = averaging.AveragingLearner._time_rounds
    monkeypatch.setattr(averaging, "ROUNDS_TO_MEASURE", 2)
    monkeypatch.setattr(
        averaging.AveragingLearner,
        "_time_rounds",
        lambda self, count, _: timed(self, count, count * seconds(len(self._replicas))),
    )
    result = assert_equals_simulation(toys.mlp(), toys.task(batch_size=3, epochs=6), ModelAveraging(1), **settings)
    assert [epoch["learners"] for epoch in result.history] == expected


def test_no_learner_is_added_without_memory_for_it(monkeypatch):
    monkeypatch.setattr(averaging, "free_bytes", lambda device: 1000)
    result = lanista.train(toys.mlp(), long_task(), parallel=ModelAveraging(1))
    assert [epoch["learners"] for epoch in result.history] == [1, 1]


def test_a_killed_worker_ends_the_run_which_resumes_on_another_number(tmp_path, monkeypatch):
    monkeypatch.setattr("lanista.training.saving.Checkpointer.is_due", True)
    monkeypatch.setenv("PARENT", str(os.getpid()))
    monkeypatch.setenv("KILLED", str(killed := tmp_path / "killed"))

    class Decay(torch.optim.lr_scheduler.ExponentialLR):
        def get_lr(self):
            if self.last_epoch == 2 and os.environ["PARENT"] not in ("", str(os.getpid())):
                with open(os.environ["KILLED"], "w") as file:
                    file.write(str(time.time()))
                os.kill(os.getpid(), 9)
            return super().get_lr()

    schedule = {"scheduler": lambda optimizer, choose: Decay(optimizer, 0.5), "scheduler_interval": "epoch"}
    task, twin, path = long_task(optimizer=scenarios.adam, epochs=3, **schedule), normed(), tmp_path / "run"
    with pytest.raises(lanista.WorkerError, match="Rank 1 was killed"):
        lanista.train(normed(), task, parallel=ModelAveraging(2, 2), path=path)
    assert time.time() - float(killed.read_text()) < 10
    saved = lanista.training.tensor_files.unpack((path / "checkpoint.safetensors").read_bytes())
    assert saved["model"]["weights"].keys() == twin.state_dict().keys() and len(saved["history"]) == 1
    monkeypatch.setenv("PARENT", "")
    with pytest.raises(lanista.UsageError, match="parallel"):
        lanista.train(normed(), task, parallel=ModelAveraging(1, 4, momentum=0), path=path)
    result = lanista.train(model := normed(), task, parallel=ModelAveraging(1, 4), path=path)
    assert [epoch["learners"] for epoch in result.history] == [2, 4, 4]
    simulate(twin, task, [4] * 3, ModelAveraging())
    toys.assert_same_weights(model, twin, 1e-4)


def test_kernels_that_wait_for_a_rank_hear_of_its_error():
    def scheduler(optimizer, choose):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step < 20 or os.getpid() == parent))

    parent, task = os.getpid(), long_task(scheduler=scheduler, scheduler_interval="step")
    with pytest.raises(ZeroDivisionError):
        lanista.train(toys.mlp(), task, parallel=ModelAveraging(2, 1, timeout=20), fuse="always")


def test_code_that_reaches_past_the_copies_is_refused():
    model = toys.mlp()
    for name, function in {
        "optimizer": lambda parameters, choose: torch.optim.SGD(model.parameters()),
        "step": lambda _, batch, choose: (model(batch[0]).sum(), None),
    }.items():
        with pytest.raises(lanista.UsageError, match=f"copies of the model, so `?{name}"):
            lanista.train(model, toys.task(**{name: function}), parallel=ModelAveraging(1, 2))


@pytest.mark.parametrize("settings", [{"learners": 0}, {"momentum": 1}, {"correction": 0}, {"period": 1.5}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(lanista.UsageError, match=next(iter(settings))):
        ModelAveraging(**settings)
