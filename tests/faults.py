"""One seeded run of the fault test: a search is hit at random moments, resumed, and compared with an unharmed one."""

import collections
import contextlib
import functools
import os
import random
import signal
import time
from pathlib import Path

import torch
import toys
import warm
from torch import nn

import lanista
from lanista.strategies import Evolution, Halving, InheritedWeights, Random
from lanista.study.ledger import Ledger
from lanista.training import saving, tensor_files

TRIALS, EPOCHS = 12, 4
FAULTS = ("kill the driver", "kill a worker", "kill all", "Ctrl-C")


def space(choose):
    return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(choose.float("p", 0, 0.3)), toys.network(choose))


def pause(*_):
    time.sleep(0.008)
    return 0


def objective(model, trial):
    optimizer, (inputs, labels) = toys.sgd(model.parameters(), None), toys.blobs()
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(inputs), labels)).backward()
        optimizer.step()
        trial.report(loss=loss.item() + pause())
    return loss.item()


class Stream:
    def __iter__(self):
        return zip(*(part.split(16) for part in toys.blobs()), strict=True)


def search(kind, has_stopper, has_parents, workers, path):
    task = toys.task(
        train=Stream() if kind == "streamed" else toys.blobs(),
        optimizer=lambda parameters, choose: torch.optim.AdamW(parameters, 0.05),
        metrics=[pause],
        epochs=EPOCHS,
    )
    hand_out = Ledger._ticket

    def logged(self, trial, *args):
        _note(f"{path}.started", trial.number)
        return hand_out(self, trial, *args)

    Ledger._ticket, saving.Checkpointer.is_due = logged, True  # so that kills often meet a file being written
    lanista.search(
        space,
        objective if kind == "objective" else task,
        minimize="loss",
        trials=TRIALS,
        strategy=Evolution(4, 2) if has_parents else Random(),
        stopper=Halving() if has_stopper else None,
        weights=InheritedWeights() if has_parents else None,
        fuse=kind in ("compiled", "streamed"),
        keep=3,
        workers=workers,
        deterministic=True,
        path=path,
        callbacks=lambda study, trial: _note(f"{path}.ended", trial.number),
    )


def run(seed, has_fresh_workers=False):
    """In the current folder, which is empty. Returns the faults that struck."""
    rng, struck = random.Random(seed), []
    faults = rng.choices(FAULTS, (4, 4, 1, 2), k=rng.choice([1, 2]))
    kind = rng.choice(["eager", "compiled", "streamed", "objective"])
    job = functools.partial(search, kind, rng.random() < 0.4, rng.random() < 0.3)
    workers = rng.choice([2, 3] if "kill a worker" in faults else [1, 2, 3])
    assert warm.run(functools.partial(job, 1, "whole"), spares=0) == 0
    finished = {}
    for fault in [*faults, None]:
        Path("workers.log").write_text("")
        earlier = len(_noted("run.started"))
        driver = warm.Process(functools.partial(job, workers, "run"), spares=0 if has_fresh_workers else 6)
        if fault:
            _await_moment(driver, fault, earlier + rng.randrange(max(1, TRIALS - len(finished) - 1)))
            time.sleep(rng.uniform(0, 0.06))
            struck += [fault] * _strike(driver, fault, rng)
        ending = driver.end()
        assert ending == 0 or fault not in (None, "kill a worker"), ending
        assert ending in (0, -signal.SIGKILL) or isinstance(ending, KeyboardInterrupt), ending
        assert not finished.keys() & _noted("run.started")[earlier:], "a finished trial was repeated"
        finished = _check_folder(finished)
    assert max(collections.Counter(_noted("run.ended")).values(), default=1) == 1, "a trial ended twice"
    resumed, whole = lanista.load("run", space), lanista.load("whole", space)
    assert toys.outcomes(resumed) == toys.outcomes(whole), [trial.error for trial in resumed.trials]
    toys.assert_same_weights(resumed.best.model(), whole.best.model())
    assert sorted(os.listdir("run")) == sorted(os.listdir("whole")), os.listdir("run")
    return struck


def _await_moment(driver, fault, trials_started):
    def has_come():
        return len(_noted("run.started")) >= trials_started and (fault != "kill a worker" or _noted("workers.log"))

    toys.wait_until(lambda: has_come() or not driver.is_alive)


def _strike(driver, fault, rng):
    with contextlib.suppress(ProcessLookupError):
        if not driver.is_alive:
            return False
        if fault == "kill a worker":
            victim = rng.choice(_noted("workers.log"))
            if os.getsid(victim) != driver.pid:
                return False
            os.kill(victim, signal.SIGKILL)
        elif fault == "kill the driver":
            os.kill(driver.pid, signal.SIGKILL)
        else:
            os.killpg(driver.pid, signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
        return True
    return False


def _check_folder(finished_before):
    """Returns what has become of each finished trial."""
    try:
        trials = lanista.load("run").trials
    except lanista.UsageError:  # it was hit before it had a study
        trials = []
    finished = {one.number: (one.choices, one.metrics, one.history, one.seconds) for one in trials if one.has_ended}
    assert finished.items() >= finished_before.items() and finished.keys() >= set(_noted("run.ended")), "work was lost"
    for file in Path("run").glob("*.safetensors"):
        tensor_files.unpack(file.read_bytes(), file.parent)  # it raises if the file is torn
    assert all(Path(f"run/weights-{trial.number}.safetensors").exists() for trial in trials if trial.has_weights)
    return finished


def _note(file, number):
    with open(file, "a") as log:
        log.write(f"{number}\n")


def _noted(file):
    return list(map(int, Path(file).read_text().split())) if Path(file).exists() else []
