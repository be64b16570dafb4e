"""The time of each public function and command, on a small and a large input: python -m benchmarks.interfaces

A function is timed on its second call on the small input, and on its first on the large. A command is a fresh process.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import lanista
from lanista.planning import Cluster
from lanista.strategies import Random

HERE = Path(__file__)


def small_space(choose):
    width = choose.int("width", 8, 64)
    return nn.Sequential(nn.Linear(20, width), nn.ELU(), nn.Linear(width, 5))


def large_space(choose):
    from torchvision.models import regnet_y_800mf

    return regnet_y_800mf(num_classes=5, activation=choose("activation", [nn.ReLU, nn.SiLU]))


def task_on(rows, *shape):
    data = torch.randn(rows, *shape), torch.randint(5, (rows,))
    return lanista.Task(train=data, valid=data, loss=nn.functional.cross_entropy, batch_size=16)


def small_model():
    return small_space(lanista.Choose.fixed({"width": 32}))


def large_model():
    return large_space(lambda name, options: options[0])


small_task, large_task = task_on(256, 20), task_on(64, 3, 64, 64)


def numbers(choose):
    return [choose.float(f"x{index}", 0, 1) for index in range(8)]


def ask_and_tell(path, count):
    with lanista.explore(numbers, minimize="error", strategy=Random(), path=path) as study:
        for _ in range(count):
            trial = study.ask()
            study.tell(trial, sum(trial.candidate))


def command(*words):
    return lambda: subprocess.run([sys.executable, "-m", "lanista", *map(str, words)], capture_output=True, check=True)


def first_result(size):
    script = (
        f"import os, tempfile, lanista; from benchmarks.interfaces import {size}_space as space, {size}_task as task\n"
        "lanista.search(space, task, minimize='loss', path=tempfile.mkdtemp(), callbacks=lambda *_: os._exit(0))"
    )
    return lambda: subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)


def calls(size, folder):
    space, make, task = (globals()[f"{size}_{name}"] for name in ("space", "model", "task"))
    model, example, cluster = make(), task.train[0][:2], Cluster.uniform(2, "4GB", "5GB/s")
    many, few, profile = folder / "many", folder / "few", folder / "profile.json"
    named = {name: f"{HERE}:{size}_{name}" for name in ("space", "model", "task")}
    machine, made = ("--devices", 4, "--memory", "4GB", "--bandwidth", "10GB/s"), {}
    functions = {
        "explore: 20 or 5,000 asks and tells": lambda: ask_and_tell(many, 20 if size == "small" else 5000),
        "load": lambda: lanista.load(many),
        "to_dataframe": lambda: lanista.load(many).to_dataframe(),
        "to_optuna": lambda: lanista.load(many).to_optuna(),
        "search: 2 trials": lambda: lanista.search(space, task, minimize="loss", trials=2, path=few, progress=False),
        "trial.model": lambda: lanista.load(few, space).best.model(),
        "preflight": lambda: lanista.preflight(space, task),
        "train": lambda: lanista.train(model, task),
        'train, "auto"': lambda: lanista.train(model, task, parallel="auto"),
        "evaluate": lambda: lanista.evaluate(model, task),
        "graphs.trace": lambda: lanista.graphs.trace(model, example).summary(),
        "profile": lambda: lanista.profile(model, task).save(profile),
        "plan": lambda: made.update(plan=lanista.plan(model, task, cluster)),
        "place": lambda: lanista.place(model, task, cluster),
        "measure": lambda: lanista.measure(model, task, made["plan"]),
    }
    commands = {
        "a script's first trial": first_result(size),
        "lanista --help": command("--help"),
        "lanista show": command("show", many),
        "lanista report": command("report", many),
        "lanista export": command("export", few, "--space", named["space"], "-o", folder / "best.pt2", "--overwrite"),
        "lanista preflight": command("preflight", "--space", named["space"], "--task", named["task"]),
        "lanista profile": command("profile", named["model"], "--task", named["task"]),
        "lanista plan": command("plan", profile, *machine),
        "lanista place": command("place", profile, *machine),
    }
    return functions, commands


def timed(named_calls):
    seconds = {}
    for name, call in named_calls.items():
        start = time.perf_counter()
        call()
        seconds[name] = time.perf_counter() - start
    return seconds


def main():
    columns = []
    for size, with_commands in ("small", False), ("small", True), ("large", True):
        with tempfile.TemporaryDirectory() as folder:
            functions, commands = calls(size, Path(folder))
            columns.append(timed(functions | commands if with_commands else functions))
    for name, large in columns[2].items():
        print(f"| {name} | {columns[1][name]:.2f} | {large:.2f} |")


if __name__ == "__main__":
    main()
