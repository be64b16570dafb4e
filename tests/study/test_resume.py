import contextlib
import itertools
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import toys
import warm
from torch import nn

import lanista
from lanista.strategies import Grid


def doomed_search(path, fuse):
    def doom(outputs, targets):
        with open(f"{path}.epochs", "a") as log:
            log.write(".")
        epochs = os.path.getsize(f"{path}.epochs")
        if os.path.exists("doomed") and epochs == 10:
            time.sleep(1.1)  # so that a checkpoint is due
        if os.path.exists("doomed") and epochs == 11:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    def space(choose):
        return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), toys.network(choose))

    task = toys.task(
        optimizer=lambda parameters, choose: torch.optim.AdamW(parameters, choose.float("lr", 0.01, 0.1)),
        scheduler=lambda optimizer, choose: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        scheduler_interval="step",
        metrics=[doom],
        epochs=4,
    )
    toys.search(space, task, trials=6, keep="all", deterministic=True, fuse=fuse, path=path)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_killed_search_resumes_to_the_result_of_an_uninterrupted_one(fuse):
    Path("doomed").touch()
    assert warm.run(lambda: doomed_search("killed", fuse), spares=0) == -signal.SIGKILL
    before = lanista.load("killed")
    assert before.stop_reason is None
    assert any(trial.state == "running" and trial.history for trial in before.trials)
    Path("doomed").unlink()
    Path("killed.epochs").unlink()
    assert warm.run(lambda: [doomed_search(path, fuse) for path in ("killed", "whole")], spares=0) == 0
    epochs_on_resuming = len(Path("killed.epochs").read_text())
    resumed = lanista.load("killed")
    assert epochs_on_resuming == 24 - sum(len(trial.history) for trial in before.trials)
    assert resumed.summary == "6 complete"
    assert toys.outcomes(resumed) == toys.outcomes(lanista.load("whole"))
    files = [{file.name: file.read_bytes()[-400:] for file in Path(run).glob("*.safe*")} for run in ("killed", "whole")]
    assert files[0] == files[1] and len(files[0]) == 6


@pytest.mark.parametrize("at", [1, 6])
def test_a_keyboard_interrupt_leaves_nothing_running_and_the_same_call_resumes(at):
    calls = []

    def interrupt(outputs, targets):
        calls.append(None)
        if len(calls) == at:
            raise KeyboardInterrupt
        return 0

    task = toys.task(metrics=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        toys.search(problem=task, path="run")
    stopped = lanista.load("run")
    assert [trial.state for trial in stopped.trials] == ["complete"] * ((at - 1) // 2) + ["paused"]
    assert stopped.stop_reason == "KeyboardInterrupt was raised"
    assert toys.outcomes(toys.search(problem=task, path="run")) == toys.outcomes(toys.search(problem=task))


def test_raising_trials_trains_only_the_new_ones():
    trained = []
    for trials in (2, 2, 5, 3):
        study = toys.search(trials=trials, path="run", callbacks=lambda study, trial: trained.append(trial.number))
    assert trained == [0, 1, 2, 3, 4]
    assert toys.outcomes(study) == toys.outcomes(toys.search(trials=5))


CELL = """
import dataclasses
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import lanista, toys

WIDTH = 8
UNUSED = 1
calls = 0
pretrained = toys.mlp(seed=1)[0]

@dataclasses.dataclass
class Settings:
    smoothing: float = 0.1

settings = Settings()

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem, self.head = pretrained, nn.Sequential(nn.Linear(8, width), nn.Linear(width, 3))

    def forward(self, x):
        return self.head(self.stem(x).relu())

def space(choose):
    global calls
    calls += 1
    return Net(WIDTH * choose("factor", [1, 2, 3]))

def loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, label_smoothing=settings.smoothing)

task = toys.task(
    train=toys.blobs(48),
    valid=DataLoader(TensorDataset(*toys.blobs(30, seed=2)), 10),
    loss=loss,
    optimizer=lambda parameters, choose: torch.optim.SGD(parameters, lr=0.1),
    epochs=1,
)

def run(**more):
    return toys.search(space, task, minimize="loss", seed=0, path="run", **more)
"""


def notebook(old="", new=""):
    assert old in CELL
    namespace = {"__name__": "__main__"}
    exec(compile(CELL.replace(old, new, 1), "<cell>", "exec"), namespace)
    return namespace


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("[1, 2, 3]", "[1, 2, 4]", "space builder"),
        ("WIDTH = 8", "WIDTH = 9", "space builder (through WIDTH)"),
        (".relu()", ".tanh()", "space builder (through Net.forward)"),
        ("mlp(seed=1)", "mlp(seed=2)", "space builder (through pretrained)"),
        ("settings.smoothing)", "settings.smoothing) * 2", "loss"),
        ("Settings()", "Settings(0.2)", "loss (through Settings.smoothing)"),
        ("lr=0.1", "lr=0.2", "optimizer"),
        ("optim.SGD", "optim.Adam", "optimizer"),
        ("blobs(48)", "blobs(48, seed=5)", "train data"),
        ("seed=2))", "seed=3))", "valid data"),
        ("epochs=1", "epochs=2", "epochs"),
        ('minimize="loss"', 'maximize="loss"', "direction"),
        ("seed=0", "seed=1", "seed"),
    ],
)
def test_an_edit_is_refused_by_name(old, new, named):
    before = toys.outcomes(notebook()["run"](trials=2))
    edited = notebook(old, new)["run"]
    with pytest.raises(lanista.UsageError, match=re.escape(f"has changed: {named}. ")):
        edited(trials=3)
    assert toys.outcomes(lanista.load("run")) == before
    assert edited(trials=1, overwrite=True).summary == "1 complete"
    assert [file.name for file in Path("run").glob("*.safetensors")] == ["weights-0.safetensors"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "\n\n# moved down\n"),
        ("    calls += 1\n", "    calls += 1  # counted\n\n"),
        ("def space(choose):\n", 'def space(choose):\n    """Documented."""\n'),
        ("(outputs, targets, label", "(\n        outputs,\n        targets,\n        label"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("calls = 0", "calls = 7"),
    ],
)
def test_what_changes_no_result_is_no_edit(old, new):
    first = notebook()["run"]
    first(trials=1)
    before = toys.outcomes(first(trials=2))
    after = toys.outcomes(notebook(old, new)["run"](trials=3))
    assert after[:2] == before and len(after) == 3


def test_loading_with_an_edited_space_warns_and_a_model_that_no_longer_fits_is_refused():
    notebook()["run"](trials=1)
    with pytest.warns(UserWarning, match="through WIDTH"):
        study = lanista.load("run", notebook("WIDTH = 8", "WIDTH = 9")["space"])
    with pytest.raises(lanista.LanistaError, match=r"(?s)do not fit.*head\.0\.weight"):
        study.best.model()


def test_an_interrupt_at_any_line_of_the_bookkeeping_loses_nothing():
    def run(path, interrupt_at=0):
        lines = itertools.count(1)

        def trace(frame, event, argument):
            if event == "line" and next(lines) == interrupt_at:
                raise KeyboardInterrupt
            return trace if Path(frame.f_code.co_filename).name in ("ledger.py", "store.py") else None

        earlier = sys.gettrace()
        sys.settrace(trace if interrupt_at else earlier)
        try:
            return toys.search(space, lambda model, trial: -trial.number, strategy=Grid(), keep=1, path=path)
        finally:
            sys.settrace(earlier)

    def space(choose):
        return nn.Linear(1, choose("size", [1, 2]))

    whole = run("whole")
    for line in itertools.count(1):
        with contextlib.suppress(KeyboardInterrupt):
            run(str(line), interrupt_at=line)
            break
        resumed = run(str(line))
        assert toys.outcomes(resumed) == toys.outcomes(whole)
        toys.assert_same_weights(resumed.best.model(), whole.best.model())
    assert line > 100


def test_an_untouched_script_with_everyday_globals_resumes_in_another_process(python, monkeypatch):
    pytest.importorskip("pandas")
    script = """
        import argparse, enum, functools, logging, pathlib, re, sys, typing
        import numpy as np, pandas, torch, toys

        class Kind(enum.Enum):
            SMALL = 1

        class Shape(typing.NamedTuple):
            width: int

        @functools.lru_cache
        def cached(name):
            return name in {"ab", "cd", "ef"}

        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.frame = pandas.DataFrame({"day": pandas.date_range("2020-01-01", periods=8), "name": "x"})
                self.random = np.random.default_rng()

            def __len__(self):
                return len(self.frame)

            def __getitem__(self, index):
                return self.random.normal(size=4), index % 3

        THINGS = [
            Kind, Shape(3), {"relu", "tanh", "gelu"}, logging.getLogger(__name__), re.compile("a"), object(),
            argparse.Namespace(rate=0.1), pathlib.Path("data"), np.array(["a"]), torch.eye(2).to_sparse(),
            torch.tensor(True), torch.ones(2).bfloat16(), torch.ones(4)[::4], torch.ones(1).expand(3), sys.stderr,
            pandas.Timestamp("2020-01-01"), torch.arange(6).view(2, 3)[:1, 1], torch.ones(0, 3),
        ]

        def space(choose):
            assert THINGS and cached("ab")
            return toys.network(choose)

        print(toys.search(space, toys.task(train=Rows()), trials=int(sys.argv[1]), path="run").summary)
    """
    for trials in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", trials)
        assert toys.output_of(python(script, trials)) == f"{trials} complete\n"


def test_edits_inside_samplers_estimators_and_dicts_with_counters_are_refused():
    from sklearn.preprocessing import StandardScaler

    x, y = torch.randn(20, 2), torch.randn(20, 1)
    settings = {"calls": 0, "scale": 1.0}

    def run(first_weight=1.0, shift=0.0):
        scaler = StandardScaler().fit(x.numpy() + shift)

        def space(choose):
            settings["calls"] += 1
            return torch.nn.Linear(2, int(scaler.n_features_in_ * settings["scale"]) // 2)

        sampler = torch.utils.data.WeightedRandomSampler([first_weight] + [1.0] * 19, 20)
        train = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 5, sampler=sampler)
        task = lanista.Task(train=train, valid=(x, y), loss=torch.nn.functional.mse_loss)
        return lanista.search(space, task, minimize="loss", path="study")

    assert run().best.metrics == run().best.metrics
    with pytest.raises(lanista.UsageError, match="train data"):
        run(first_weight=2.0)
    with pytest.raises(lanista.UsageError, match="scaler"):
        run(shift=1.0)
    settings["scale"] = 1.1
    with pytest.raises(lanista.UsageError, match="scale"):
        run()
