"""Real worker processes. The search's own process dawdles until one of them has joined in."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import toys
import warm
from torch import nn

import lanista
from lanista.strategies import Grid, Random

CELL = """
import torch
from torch import nn

SCALE = 2.0

class Net(nn.Module):
    def __init__(self, width, activation):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, 3))
        self.activation = activation

    def forward(self, x):
        return self.layers(self.activation(x)) * SCALE

def scaled_loss(factor):
    return lambda outputs, targets: factor * nn.functional.cross_entropy(outputs, targets)

space = lambda choose: Net(choose("width", [4, 8, 16]), choose("activation", [lambda x: x, lambda x: x.tanh()]))
"""


def meeting(in_worker=lambda: None):
    """A metric that holds up this process until a worker has called it too."""
    driver, sign = os.getpid(), Path("a worker came").absolute()

    def process(outputs, targets):
        if os.getpid() != driver and not sign.exists():
            sign.touch()
            in_worker()
        # Short waits, because the search's own thread also has to send the task to the workers.
        if not sign.exists():
            time.sleep(0.5)
        return os.getpid()

    return process


def without_process(study):
    return [(trial.choices, [entry | {"process": 0} for entry in trial.history]) for trial in study.trials]


def test_notebook_code_in_three_processes_gives_twelve_distinct_repeatable_trials():
    cell = {"__name__": "__main__"}
    exec(compile(CELL, "<cell>", "exec"), cell)
    task = toys.task(loss=cell["scaled_loss"](0.5), optimizer=toys.tuned_sgd, metrics=[meeting()], epochs=20)
    shared, alone = (toys.search(cell["space"], task, workers=n, deterministic=True, keep="all") for n in (3, 1))
    assert len({str(trial.choices) for trial in shared.trials}) == 12 and shared.notes == []
    assert without_process(shared) == without_process(alone)
    workers = {int(trial.metrics["process"]) for trial in shared.trials} - {os.getpid()}
    assert workers
    for trial, twin in zip(shared.trials, alone.trials, strict=True):
        toys.assert_same_weights(trial.model(), twin.model())
    toys.wait_until(lambda: all(map(is_gone, workers)))
    assert {file.suffix for file in shared.path.iterdir()} <= {".sqlite", ".safetensors", ".lock"}


def test_the_trial_of_a_worker_that_crashes_once_goes_on_elsewhere():
    def run():
        task = toys.task(optimizer=toys.tuned_sgd, metrics=[meeting(lambda: os._exit(7))], epochs=20)
        toys.search(problem=task, workers=2, path="run")

    assert warm.run(run) == 0
    assert lanista.load("run").summary == "12 complete" and Path("a worker came").exists()


def test_a_loader_that_raises_in_a_worker_ends_the_search_with_its_own_error():
    driver = os.getpid()

    class Local:
        def __iter__(self):
            if os.getpid() != driver:
                raise OSError("the handle is closed")
            time.sleep(0.2)
            yield toys.blobs()

    with pytest.raises(OSError, match="the handle is closed") as caught:
        toys.search(problem=toys.task(train=Local(), epochs=50), workers=2, path="run")
    assert "in __iter__" in caught.value.__notes__[0]
    assert "failed" not in lanista.load("run").summary


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(("cargo", "note"), [(threading.Lock(), "cannot be sent"), (Unloadable(), "could not load")])
def test_a_task_that_cannot_travel_runs_here_and_the_study_says_why(cargo, note):
    def objective(candidate, trial):
        return cargo and candidate

    def dawdle(study, trial):
        time.sleep(0 if study.notes else 0.5)

    study = toys.search(lambda choose: choose.float("x", 0, 1), objective, workers=2, trials=100, callbacks=dawdle)
    assert study.summary == "100 complete"
    assert note in lanista.load(study.path).notes[0]


def test_an_objective_in_a_worker_returns_weights_history_and_errors():
    driver = os.getpid()

    class Private(Exception):
        pass

    def objective(model, trial):
        if os.getpid() == driver:
            toys.wait_until(lambda: len(list(Path().glob("done*"))) >= 2)
            return 100
        Path(f"done{trial.number}").touch()
        if trial.number == 1:
            raise Private("only in the worker")
        trial.report(loss=9)
        nn.init.constant_(model.weight, trial.number)
        return trial.number

    study = toys.search(lambda c: nn.Linear(1, c.int("size", 1, 3)), objective, workers=2, strategy=Grid())
    assert "Private: only in the worker" in study.trials[1].error
    assert study.best.history == [{"epoch": 1, "loss": 9}]
    assert torch.equal(study.best.model().weight, torch.full((3, 1), 2.0))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


STUCK = """
    import os, pathlib, signal, time, toys

    signal.signal(signal.SIGINT, signal.default_int_handler)
    driver = os.getpid()

    def objective(candidate, trial):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        try:
            time.sleep(300)
        finally:
            if os.getpid() == driver:
                time.sleep(1.5)  # as when a long operation delays the interrupt

    toys.search(toys.network, objective, workers=2, path="run")
"""


@pytest.mark.parametrize("ending", ["kill", "ctrl-c"])
def test_workers_end_with_their_parent_and_no_trial_is_blamed(python, ending):
    parent = python(STUCK, start_new_session=True)
    toys.wait_until(lambda: len(list(Path().glob("*.pid"))) == 2)
    children = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
    assert {int(file.stem) for file in Path().glob("*.pid")} - {parent.pid} <= set(children)
    if ending == "kill":
        parent.kill()
    else:
        os.killpg(parent.pid, signal.SIGINT)  # a terminal signals the script's whole group
    parent.wait(60)
    toys.wait_until(lambda: all(map(is_gone, children)), 30)
    assert lanista.load("run").summary == ("2 running" if ending == "kill" else "2 paused")


def test_a_callback_stops_a_search_whose_workers_outrun_its_proposals():
    driver = os.getpid()

    def space(choose):
        time.sleep(0.01 * (os.getpid() == driver))
        return choose.float("x", 0, 1)

    def stop(study, trial):
        if trial.number >= 10:
            study.stop()

    settings = {"minimize": "x", "trials": 300, "strategy": Random(), "workers": 2, "trial_timeout": 60}
    assert len(lanista.search(space, lambda x, trial: x, callbacks=stop, **settings).trials) < 30
