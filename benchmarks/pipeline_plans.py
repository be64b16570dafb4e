"""The pipeline planner against reference figures, on PipeDream's profiles.

python -m benchmarks.pipeline_plans anchors DATA CHECKER [--no-recompute] [--rows 0:14] [--threads 1]
python -m benchmarks.pipeline_plans pipedream DATA
python -m benchmarks.pipeline_plans times DATA
python -m benchmarks.pipeline_plans scale

DATA is a folder of graph.txt profiles with anchors.tsv and pipedream_predictions.tsv. CHECKER is an independent
script that judges a plan.
"""

import argparse
import csv
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lanista.planning import Cluster, Node, NoFit, Profile, solve
from lanista.planning.contiguous import leanest, pipedream_split
from lanista.planning.problem import Problem


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines(), delimiter="\t"))


def anchors(options):
    checker, gains = runpy.run_path(options.checker), {}
    column = "contiguous_recompute" if options.recompute else "contiguous"
    print("profile devices memory anchor ours gain flushed bound schedule stages seconds")
    for row in rows_of(options.data / "anchors.tsv")[slice(*map(int, options.rows.split(":")))]:
        file, machine = options.data / f"{row['profile']}.txt", (int(row["devices"]), float(row["memory"]), 1e10)
        profile, start = Profile.load(file), time.perf_counter()
        print(row["profile"], row["devices"], row["memory"], row[column], end=" ")
        rules = {"recompute": options.recompute, "replicate": False, "offload": False, "threads": options.threads}
        try:
            plan = solve(profile, Cluster.uniform(*machine), schedule="periodic", **rules)
        except NoFit as error:
            print(f"none: nearest {error.needed:.3g}, any number of devices {least_memory(profile, options):.3g}")
            continue
        verdict = checker["check"](*checker["read_profile"](file), plan.as_dict(), *machine)
        assert verdict["valid"], verdict
        ratios = {
            key: float(row[key]) / plan.time_per_batch for key in (column, "pipedream_split") if row[key] != "none"
        }
        if column in ratios:
            ratios["flushed"] = float(row[column]) / plan.flushed.time_per_batch
            ratios["ceiling"] = float(row[column]) / plan.lower_bound
        for key, ratio in ratios.items():
            gains.setdefault(key, []).append(ratio)
        figures = plan.time_per_batch, ratios.get(column, np.nan), plan.flushed.time_per_batch, plan.lower_bound
        print(
            *(f"{x:.3f}" for x in figures),
            plan.schedule,
            len(plan.stages),
            f"{time.perf_counter() - start:.1f}",
            flush=True,
        )
    for key, ratios in gains.items():
        print(f"{key}: {statistics.geometric_mean(ratios):.3f}x over {len(ratios)} rows, least {min(ratios):.4f}x")


def least_memory(profile, options):
    """With a device for every run of stages. Sharing devices can only add to it, so for a chain this is a proof."""
    problem = Problem(profile, Cluster.uniform(64, 1.0, 1e10))
    layouts = (leanest(problem, chain, int(options.recompute), len(chain)) for chain in problem.chains)
    return min(layout.fullest for layout in layouts)


def pipedream(options):
    for column in ("straight", "replicated"):
        ratios = []
        for row in rows_of(options.data / "pipedream_predictions.tsv"):
            profile = Profile.load(options.data / f"{row['profile']}.txt")
            problem = Problem(profile, Cluster.uniform(int(row["devices"]), 1e18, 1e10), replicate=column != "straight")
            ratios.append(float(row[column]) / pipedream_split(problem)[1])
            if ratios[-1] < 0.99999:
                print("worse:", row, ratios[-1])
        print(f"{column}: {len(ratios)} rows, from {min(ratios):.5f}x to {max(ratios):.3f}x PipeDream's throughput")


def command_seconds(file, devices, **environment):
    machine = ["--devices", str(devices), "--memory", "16GB", "--bandwidth", "10GB/s"]
    start, command = time.perf_counter(), [sys.executable, "-m", "lanista", "plan", str(file), *machine]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    return f"{time.perf_counter() - start:.1f} s: {lines[0]} {lines[1]} Flushed: {lines[-2].split()[0]}"


def times(options):
    """Of the whole command, with every option on."""
    with tempfile.TemporaryDirectory() as empty:
        print("nasnetalarge, compiling", command_seconds(options.data / "nasnetalarge.txt", 8, NUMBA_CACHE_DIR=empty))
    for file in sorted(options.data.glob("*.txt")):
        print(file.stem, command_seconds(file, 8), flush=True)


def scale(options):
    """A random residual network of 10,000 nodes."""
    nodes = []
    for index, (work, size, weights) in enumerate(np.random.default_rng(0).lognormal(0, 0.7, (10_000, 3)).tolist()):
        inputs = [f"n{index - back}" for back in ((1, 8) if index % 8 == 0 else (1,)) if index >= back]
        nodes.append(Node(f"n{index}", work, 2 * work, 1e7 * size, inputs, weights=2e7 * weights))
    with tempfile.TemporaryDirectory() as folder:
        Profile(nodes).save(Path(folder) / "large.json")
        print("10,000 nodes on 256 devices", command_seconds(Path(folder) / "large.json", 256))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (anchors, pipedream, times, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("checker", nargs="?")
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rows", default="0:1000")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
