"""What a search costs beside training: python -m benchmarks.overhead trials|driver|ray

trials: an empty objective with Random and the default workers, and then `lanista show` on its study.
driver: the processor time of the search's own process while workers train every trial.
ray:    the same, on a Ray cluster of two nodes on the loopback interface.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch import nn

import lanista
from lanista.strategies import Bayesian, Random
from lanista.study import scout


def settings(choose):
    return choose.float("x", 0, 1), choose.int("layers", 1, 8), choose("kind", ["a", "b", "c"])


def empty(candidate, trial):
    return candidate[0]


def per_trial(count, folder):
    marks, process, step = [], psutil.Process(), count // 10

    def mark(study, trial):
        if trial.number % step == step - 1 or not trial.number:
            marks.append((time.perf_counter(), process.memory_info().rss))

    lanista.search(settings, empty, minimize="x", trials=count, strategy=Random(), path=folder, callbacks=mark)
    tenths = [1e3 * (marks[index + 1][0] - marks[index][0]) / step for index in range(10)]
    print(f"{count:,} trials. ms a trial, by tenth:", " ".join(f"{cost:.2f}" for cost in tenths))
    grown, stored = marks[-1][1] - marks[0][1], (folder / "study.sqlite").stat().st_size
    print(f"Memory grew by {grown / 1e6:.0f} MB from {marks[0][1] / 1e6:.0f} MB. The study has {stored / 1e6:.0f} MB.")
    for options in ([], ["--json"]):
        times = []
        for _ in range(3):
            start = time.perf_counter()
            command = [sys.executable, "-m", "lanista", "show", folder, *options]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            times.append(time.perf_counter() - start)
        print(" ".join(["lanista show", *options]) + f": {statistics.median(times):.2f} s")


def network(choose):
    width = choose.int("width", 32, 256)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def adamw(parameters, choose):
    return torch.optim.AdamW(parameters, choose.float("lr", 1e-4, 1e-1, log=True))


def per_cohort(folder, **where):
    data = torch.randn(1024, 64), torch.randint(10, (1024,))
    task = lanista.Task(train=data, valid=data, loss=nn.functional.cross_entropy, optimizer=adamw, epochs=9)
    for name, space, problem, strategy, count in [
        ("empty objective, Random", settings, empty, Random(), 2000),
        ("MLP, Random", network, task, Random(), 400),
        ("MLP, Bayesian", network, task, Bayesian(), 400),
    ]:
        cost = driver_cost(space, problem, count, strategy=strategy, path=folder, **where)
        print(f"{name}: {cost[0]:.2f} ms of processor time a trial, and {cost[1]:.2f} ms waiting for its scout")


def driver_cost(space, problem, count, **arguments):
    """Over the last three quarters of the trials. The driver's thread waits while its scout works, so that counts."""
    marks, scouts, start = [], [], scout.LocalWorker

    def watched(*job):
        worker = start(*job)
        scouts.append(psutil.Process(worker._process.pid))
        return worker

    def mark(study, trial):
        is_read = len(marks) + 1 in (count // 4, count)
        marks.append(is_read and (time.process_time(), sum(scouts[-1].cpu_times()[:2])))

    with mock.patch.object(scout, "LocalWorker", watched):
        rules = {"minimize": "loss", "trials": count, "workers": 2, "callbacks": mark, "overwrite": True}
        lanista.search(space, problem, **rules, **arguments)
    first, measured = marks[count // 4 - 1], count - count // 4
    return [1e3 * (end - start) / measured for start, end in zip(first, marks[-1], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["trials", "driver", "ray"])
    parser.add_argument("--trials", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.what == "trials":
            per_trial(options.trials, Path(name))
        elif options.what == "driver":
            per_cohort(name, trial_timeout=math.inf)
        else:
            sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
            import loopback_ray

            with loopback_ray.cluster(head_cpus=0) as nodes:
                nodes.add(2)
                per_cohort(name, backend="ray")


if __name__ == "__main__":
    main()
