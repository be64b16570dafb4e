"""Crashes, hangs, kills and bad disks. Each search has a process of its own, so that it may die."""

import ctypes
import errno
import functools
import multiprocessing
import os
import resource
import signal
import threading
import time
from pathlib import Path

import faults
import pytest
import torch
import toys
import warm
from torch import nn

import lanista
from lanista.strategies import Grid, Halving
from lanista.study import deadline, proposer
from lanista.study.crew import Crew
from lanista.study.ledger import Ledger
from lanista.study.scout import Scout
from lanista.training import saving


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def out_of_memory():
    os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does


def hang():
    ctypes.PyDLL(None).sleep(1000)  # it holds the GIL


def space_with(harm=None, numbers=(), where="forward"):
    class Net(nn.Linear):
        def forward(self, inputs):
            if where == "forward" and self.number in numbers:
                harm()
            return super().forward(inputs)

    def space(choose):
        number = choose.int("number", 0, 7)
        if where == "builder" and number in numbers:
            harm()
        model = nn.Sequential(Net(4, 3 + number), nn.Linear(3 + number, 3))
        model[0].number = number
        return model

    return space


def grid(space, path="run", train=None, **settings):
    task = toys.task(train=train or faults.Stream())  # streamed, so that trials train in cohorts
    return toys.search(space, task, strategy=Grid(), path=path, **settings)


@functools.cache
def unharmed():
    return toys.outcomes(grid(space_with(), "whole"))


def assert_only_failures(numbers, cause):
    study = lanista.load("run")
    assert [trial.number for trial in study.trials if trial.state == "failed"] == list(numbers)
    assert all(cause in study.trials[number].error for number in numbers)
    spared = [[one for one in side if one[0] not in numbers] for side in (toys.outcomes(study), unharmed())]
    assert spared[0] == spared[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_search_that_is_hit_at_random_resumes_to_the_same_result(seed):
    faults.run(seed)


@pytest.mark.parametrize(("harm", "cause"), [(segfault, "Segmentation fault"), (out_of_memory, "more memory")])
@pytest.mark.parametrize("where", ["forward", "builder"])
def test_candidates_that_kill_the_search_fail_alone_when_it_is_resumed(harm, cause, where):
    space = space_with(harm, (2, 5), where)
    assert warm.run(lambda: grid(space), spares=0) < 0
    assert warm.run(lambda: grid(space, workers=2), spares=14) == 0
    assert_only_failures((2, 5), cause.replace("more memory", "signal 9") if where == "builder" else cause)


def test_with_one_worker_a_trial_leaves_the_process_only_when_it_has_killed_it_twice():
    def objective(candidate, trial):
        Path(f"{trial.number}-{'home' if os.getpid() == os.getsid(0) else 'away'}.ran").touch()
        if trial.number == 2 or (trial.number == 0 and not os.path.exists("once")):
            Path("once").touch()
            out_of_memory()
        return 0

    endings = [
        warm.run(lambda: toys.search(problem=objective, trials=3, path="run"), spares) for spares in (0, 0, 0, 4)
    ]
    assert endings == [-signal.SIGKILL] * 3 + [0] and lanista.load("run").summary == "2 complete, 1 failed"
    assert sorted(file.stem for file in Path().glob("*.ran")) == ["0-home", "1-home", "2-away", "2-home"]


def test_a_trial_that_comes_further_each_time_outlives_any_number_of_kills():
    def preempted(outputs, targets):
        saving.Checkpointer.is_due = True
        if os.path.exists(mark := f"{os.getpid()}.epoch"):
            out_of_memory()
        Path(mark).touch()
        return 0

    def run():
        task, lock = toys.task(metrics=[preempted], epochs=5), threading.Lock()
        toys.search(lambda choose: lock and toys.network(choose), task, trials=1, path="run")

    assert [warm.run(run, spares=0) for _ in range(5)] == [-signal.SIGKILL] * 4 + [0]
    assert lanista.load("run").summary == "1 complete"


def test_resuming_makes_progress_with_a_timeout_shorter_than_a_workers_start():
    def objective(candidate, trial):
        if os.getpid() == os.getsid(0):
            out_of_memory()
        return 0

    def run(timeout):
        toys.search(problem=objective, trials=1, workers=2, timeout=timeout, path="run")

    assert warm.run(lambda: run(None), spares=0) == -signal.SIGKILL
    assert warm.run(lambda: run(0.01), spares=2) == 0
    assert lanista.load("run").summary == "1 complete"


def test_a_timeout_does_not_wait_for_ever_for_a_worker(monkeypatch):
    monkeypatch.setattr(deadline, "MOST_SECONDS_TO_FIRST_TRIAL", 0.2)
    monkeypatch.setattr(Crew, "_replace_the_dead", lambda self: None)
    monkeypatch.setattr(Scout, "_ready_worker", lambda self: None)
    study = toys.search(timeout=0.01, trial_timeout=60)
    assert (study.summary, study.stop_reason) == ("no trials", "the timeout was reached")


def test_a_search_in_a_daemon_process_runs_there_alone(monkeypatch):
    def objective(candidate, trial):
        time.sleep(0.1)
        return 0

    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    study = toys.search(problem=objective, trials=6, workers=2)
    assert study.summary == "6 complete" and "because a daemon process" in study.notes[0]
    with pytest.raises(lanista.UsageError, match="but a daemon process"):
        toys.search(trials=2, trial_timeout=60)


def test_a_resumed_search_that_cannot_travel_still_finds_duplicates():
    def run(report=None):
        def space(choose, lock=threading.Lock()):  # noqa: B008
            choose.int("unused", 0, 99)
            return nn.Linear(4, 3)

        Ledger.report = report or Ledger.report
        toys.search(space, trials=12, workers=2, path="run")

    assert warm.run(lambda: run(lambda *_: out_of_memory()), spares=0) < 0
    assert warm.run(run, spares=0) == 0
    assert sum(trial.duplicate_of is None for trial in lanista.load("run").trials) == 1


def test_a_killer_that_cannot_travel_to_a_worker_is_failed_in_the_end():
    def run():
        space, lock = space_with(segfault, (2,)), threading.Lock()
        grid(lambda choose: lock and space(choose))

    assert [warm.run(run, spares=0) for _ in range(5)] == [-signal.SIGSEGV] * 4 + [0]
    assert_only_failures((2,), "died three times")


@pytest.mark.parametrize(("harm", "cause"), [(segfault, "Segmentation fault"), (hang, "trial_timeout=1 seconds")])
@pytest.mark.parametrize("where", ["forward", "builder"])
def test_under_a_time_limit_one_call_survives_crashes_and_hangs(harm, cause, where):
    assert warm.run(lambda: grid(space_with(harm, (3,), where), trial_timeout=1, workers=2)) == 0
    assert_only_failures((3,), cause)


def test_waiting_for_a_verdict_does_not_count_against_the_time_limit():
    def objective(candidate, trial):
        for epoch in range(3):
            time.sleep(0.8 if (trial.number, epoch) in [(0, 0), (1, 2)] else 0)
            trial.report(loss=-trial.number)
        return 0

    settings = {"stopper": Halving(), "deterministic": True, "trial_timeout": 1.4, "workers": 2, "trials": 2}
    assert warm.run(lambda: toys.search(problem=objective, path="run", **settings)) == 0
    assert lanista.load("run").summary == "2 complete"


def test_compiling_kernels_does_not_count_against_the_time_limit():
    def compiler(outputs, targets):
        from numba.core.compiler_lock import global_compiler_lock

        with global_compiler_lock:
            time.sleep(1.5)
        return 0

    task = toys.task(metrics=[compiler], epochs=1)
    assert warm.run(lambda: toys.search(problem=task, trials=1, fuse="always", trial_timeout=1, path="run")) == 0
    assert lanista.load("run").best.fused


def test_a_killed_workers_trial_goes_on_from_its_checkpoint():
    def epoch_counter(outputs, targets):
        saving.Checkpointer.is_due = True
        with open("epochs", "a") as log:
            log.write(".")
        if Path("epochs").read_text() == "....":
            out_of_memory()
        return 0

    def run(path):
        toys.search(problem=toys.task(metrics=[epoch_counter], epochs=6), trials=1, trial_timeout=60, path=path)

    assert warm.run(lambda: run("run")) == 0
    assert len(Path("epochs").read_text()) == 7
    assert warm.run(lambda: run("whole")) == 0
    assert toys.outcomes(lanista.load("run")) == toys.outcomes(lanista.load("whole"))


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_cohort_that_runs_out_of_memory_shrinks(is_killed):
    class Crowded(faults.Stream):
        """Counts the models that read each pass, of which three fit."""

        def __iter__(self):
            readers.clear()
            yield from super().__iter__()

    def space(choose):
        def count(model, inputs):
            readers.update([id(model)] * model.training)
            if len(readers) > 3:
                readers.discard(id(model))
                out_of_memory() if is_killed else torch.empty(2**60, dtype=torch.uint8)

        model = nn.Linear(4, 3 + choose.int("number", 0, 23))
        model.register_forward_pre_hook(count)
        return model

    readers, limit = set(), 60 if is_killed else None
    assert warm.run(lambda: grid(space, train=Crowded(), trial_timeout=limit)) == 0
    assert lanista.load("run").summary == "24 complete"


@pytest.mark.parametrize("most_bytes", [1000, 20_000, 40_000, 100_000])
def test_a_full_disk_is_a_clear_error_that_blames_no_trial_and_loses_nothing(most_bytes):
    def space(choose):
        return nn.Linear(4, choose("width", [3, 4, 5, 6000, 6, 7, 8, 9]))

    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        grid(space, train=toys.blobs(), keep="all")

    error = warm.run(fill_up, spares=0)
    assert isinstance(error, lanista.StorageError) and "If the disk is full" in str(error)
    assert toys.outcomes(grid(space, train=toys.blobs())) == toys.outcomes(grid(space, "whole", train=toys.blobs()))


def test_telling_on_a_full_disk_raises_and_leaves_the_trial_pending(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with lanista.explore(toys.network, minimize="loss", path="run") as study, monkeypatch.context() as patch:
        trial = study.ask()
        assert trial.candidate
        patch.setattr(Path, "write_bytes", refuse)
        with pytest.raises(lanista.StorageError, match="No space"):
            study.tell(trial, 1.0)
    with lanista.explore(toys.network, minimize="loss", path="run") as study:
        assert [trial.number for trial in study.pending] == [0]


@pytest.mark.parametrize("was_killed", [False, True])
def test_a_read_only_folder_is_refused_for_writing_and_opens_for_reading(was_killed):
    def try_both():
        os.chdir("run")
        if os.geteuid() == 0:  # whom permissions do not bind
            os.chroot(".")
            os.setuid(65534)
        assert len(lanista.load(".").ranked) == 3
        grid(space_with(), ".", toys.blobs())

    callback = lambda study, trial: was_killed and trial.number == 2 and out_of_memory()  # noqa: E731
    warm.run(lambda: grid(space_with(), train=toys.blobs(), trials=3, callbacks=callback), spares=0)
    for file in [*Path("run").iterdir(), Path("run")]:
        file.chmod(0o555)
    error = warm.run(try_both, spares=0)
    Path("run").chmod(0o755)
    assert isinstance(error, lanista.UsageError) and "can be written to" in str(error)


def test_limits_are_refused_at_once(monkeypatch):
    def endless(choose):
        for index in range(10**9):
            choose.int(f"layer{index}", 0, 1)

    for settings, cause in [
        ({"trials": 10**9}, "2,000,000 that a study holds"),
        ({"workers": 10**5}, "4,096"),
        ({"trial_timeout": 0}, "trial_timeout must be"),
        ({"backend": "dask"}, "'local' or 'ray'"),
        ({"backend": "ray"}, "never starts one"),
        ({"space": lambda choose, lock=threading.Lock(): toys.network(choose), "trial_timeout": 9}, "cannot be sent"),  # noqa: B008
        ({"space": endless}, "more than 10,000 decisions"),
    ]:
        with pytest.raises(lanista.UsageError, match=cause):
            toys.search(**settings)
    monkeypatch.setattr(proposer, "MOST_TRIALS", 3)
    assert toys.search(timeout=60).stop_reason == "a study holds at most 3 trials"
