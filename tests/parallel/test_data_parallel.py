import itertools
import os
import time
from pathlib import Path

import pytest
import ranks
import scenarios
import torch
import toys
from scenarios import assert_equals_one_process

import lanista
from lanista.fusion.backends import Backends
from lanista.parallel import DataParallel
from lanista.study.single import _Job


def check_as_rank(rank, size):
    """For test_jobs.py."""
    for name in scenarios.SCENARIOS:
        assert_equals_one_process(name, DataParallel(bucket_bytes=200))
    for name in scenarios.ACCUMULATING:
        algorithm = "ring" if name == "random" else "auto"
        assert_equals_one_process(name, DataParallel(accumulate=3, algorithm=algorithm))
    check_streams_of_their_own_use_each_example_once(rank)


def test_thawing_leaks_no_memory_and_a_late_stash_is_refused():
    def work(group):
        def train(model, **settings):
            job = _Job(model, toys.task(**settings), 0, {}, Backends(False, False, torch.device("cpu")), None)
            job.as_rank(DataParallel(), group, job.backends)

        def scheduler(optimizer, choose):
            def rate(epoch):
                model[0].requires_grad_(epoch % 2 == 0)
                mapped.append(Path("/proc/self/maps").read_text().count("memfd:lanista"))
                return 1

            return torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

        model, mapped, steps = toys.mlp(), [], itertools.count()
        train(model, scheduler=scheduler, scheduler_interval="epoch", epochs=8)
        assert mapped[-1] == mapped[2]

        def step(model, batch, choose):
            outputs = model(batch[0])
            return outputs.sum() + (model.penalty if next(steps) else 0), outputs

        with pytest.raises(lanista.UsageError, match="in step 2 the loss uses a tensor"):
            train(scenarios.Net(scenarios.stashing), step=step)

    ranks.launch(work, 2)


def test_it_starts_its_own_workers_and_steps_by_kernels_in_float32():
    assert_equals_one_process("a loader", DataParallel(3))
    task, model, twin, rounded = toys.task(optimizer=scenarios.adam), toys.mlp(), toys.mlp(), toys.mlp()
    for one in (model, twin, rounded):
        one[0].weight.register_hook(lambda gradient: gradient.tril())  # which pickling would drop
    lanista.train(model, task, parallel=DataParallel(2))
    lanista.train(rounded, task, parallel=DataParallel(1, compression="bfloat16"))
    lanista.train(twin, task, fuse=False)
    toys.assert_same_weights(model, twin, 1e-5)
    toys.assert_same_weights(rounded, twin, 1e-2)
    assert not torch.equal(rounded[0].weight, twin[0].weight) and not model[0].weight._post_accumulate_grad_hooks


def check_streams_of_their_own_use_each_example_once(rank):
    x, y = toys.blobs(32, dtype=torch.float64)
    streams = [list(zip(x[part].split(4), y[part].split(4), strict=True)) for part in (slice(20), slice(20, 32))]
    together = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*streams, strict=False)] + streams[0][3:]

    class Stream:
        def __iter__(self):
            return iter([*streams, [], []][rank])

    model, twin = toys.mlp(seed=rank).double(), toys.mlp().double()
    lanista.train(model, toys.task(train=Stream()), parallel=DataParallel())
    lanista.train(twin, toys.task(train=together), fuse=False)
    toys.assert_same_weights(model, twin, 1e-12)


def test_a_killed_worker_ends_the_run_which_resumes_on_another_number(tmp_path, monkeypatch):
    monkeypatch.setattr("lanista.training.saving.Checkpointer.is_due", True)
    monkeypatch.setenv("PARENT", str(os.getpid()))

    def scheduler(optimizer, choose):
        def rate(step):
            if step == 4 and os.environ["PARENT"] not in ("", str(os.getpid())):
                Path(os.environ["KILLED"]).write_text(str(time.time()))
                os.kill(os.getpid(), 9)
            return 0.8**step

        return torch.optim.lr_scheduler.LambdaLR(optimizer, rate)

    monkeypatch.setenv("KILLED", str(tmp_path / "killed"))
    task = toys.task(optimizer=scenarios.adam, scheduler=scheduler, scheduler_interval="step", epochs=3)
    twin = toys.mlp().double()
    with pytest.raises(lanista.WorkerError, match=r"Rank \d was killed"):
        lanista.train(toys.mlp().double(), task, parallel=DataParallel(3), path=tmp_path / "run")
    assert time.time() - float((tmp_path / "killed").read_text()) < 10
    monkeypatch.setenv("PARENT", "")
    lanista.train(model := toys.mlp(seed=1).double(), task, parallel=DataParallel(2), path=tmp_path / "run")
    lanista.train(twin, task, fuse=False)
    toys.assert_same_weights(model, twin, 1e-10)


@pytest.mark.parametrize("settings", [{"workers": 0}, {"algorithm": "tree"}, {"compression": 8}, {"timeout": -1}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(lanista.UsageError, match=next(iter(settings))):
        DataParallel(**settings)
