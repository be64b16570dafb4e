"""Device placement: every method against reference figures, the paper's table in the simulator, and transfer.

python -m benchmarks.placements default DATA CHECKER [--only throughput] [--cold]
python -m benchmarks.placements methods DATA CHECKER [--only latency] [--methods rl,graph] [--samples 2000]
python -m benchmarks.placements altered DATA CHECKER [--only latency] [--seconds 0.5]
python -m benchmarks.placements paper [--only nmt] [--samples 8000]
python -m benchmarks.placements transfer [DATA] [--only nmt] [--seeds 5] [--samples 2000] [--lessons 1000]

DATA is a folder of the workloads of Tarnawski et al. (2020) with anchors.tsv. CHECKER is an independent script that
judges a placement. `default` times the whole command; the others give CPU time, on one thread.
"""

import argparse
import functools
import json
import math
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pipeline_plans import rows_of
from lanista import placement
from lanista.placement.solving import LEARNED
from lanista.planning import NoFit

MODELS = ("rnnlm", "nmt", "inception")
OTHER_MODELS = ("googlenet", "resnet", "deep", "squeezenet", "resnet50", "narrow")
SLOW_LINKS = {"rnnlm": "100Mbit/s", "nmt": "100Mbit/s", "inception": "1Gbit/s"}


def workloads(options):
    for row in rows_of(options.data / "anchors.tsv"):
        if options.only in row["workload"]:
            yield row, options.data / f"{row['workload']}.json", row["workload"].partition("-")[0]


def checked(options, file, objective, assignment, **machine):
    verdict = runpy.run_path(options.checker)["check"](
        json.loads(file.read_text()) | machine, assignment, objective == "latency"
    )
    assert verdict["feasible"], verdict["violations"]
    return verdict["latency" if objective == "latency" else "max_load"]


def timed(function, *arguments, **options):
    """The result, or None if nothing fits, and the CPU seconds."""
    began = time.process_time()
    try:
        return function(*arguments, workers=1, **options), time.process_time() - began
    except NoFit:
        return None, time.process_time() - began


def summary(ratios):
    return f"{statistics.geometric_mean(ratios):.4f} (worst {max(ratios):.4f}, of {len(ratios)})"


def default(options):
    ratios = {}
    print("workload best_known ours ratio bound seconds")
    for row, file, objective in workloads(options):
        command = [sys.executable, "-m", "lanista", "place", file, "--objective", objective, "--json"]
        with tempfile.TemporaryDirectory() as empty:
            began, cache = time.perf_counter(), {"NUMBA_CACHE_DIR": empty} if options.cold else {}
            found = json.loads(subprocess.run(command, env=os.environ | cache, capture_output=True, check=True).stdout)
        seconds, ours = time.perf_counter() - began, checked(options, file, objective, found["assignment"])
        for anchor in ("best_known", "scotch", "expert", "greedy", "dp"):
            if row[anchor] != "-":
                ratios.setdefault((objective, anchor), []).append(round(ours, 3) / float(row[anchor]))
        figures = ours, ratios[objective, "best_known"][-1], found["lower_bound"], seconds
        print(row["workload"], row["best_known"], "{:.3f} {:.4f} {:.3f} {:.1f}".format(*figures), flush=True)
    for (objective, anchor), found in ratios.items():
        print(objective, "against", anchor, summary(found))


def methods(options):
    results = {}
    for row, file, objective in workloads(options):
        print(row["workload"], end=" ")
        for method in options.methods.split(","):
            given = {"samples": options.samples} if method in LEARNED else {}
            if method == "hand":
                if row["expert"] == "-":
                    continue
                # Without a split for training, the one for inference decides each colour class.
                names = (f"{file.stem}_expert.json", f"{file.stem.partition('_')[0]}_inference_expert.json")
                given["assignment"] = next(filter(Path.exists, (options.data / "human-experts" / n for n in names)))
            if (objective, method) not in results:  # imports and compiles
                timed(placement.place_workload, file, objective, method=method, time_limit=0.01, **given)
            found, seconds = timed(placement.place_workload, file, objective, method=method, **given)
            ours = found and checked(options, file, objective, found.assignment)
            results.setdefault((objective, method), []).append((ours and ours / float(row["best_known"]), seconds))
            print(method, f"{ours:.3f}" if found else "none", end=" ")
        print(flush=True)
    for (objective, method), found in results.items():
        ratios, seconds = [ratio for ratio, _ in found if ratio], statistics.mean(time for _, time in found)
        print(objective, method, summary(ratios) if ratios else "none", f"{seconds:.2f} s")


def altered(options):
    """Other machines have no reference figures, so each run is compared with the best of other seeds and methods."""
    ratios = {}
    print("workload accelerators fill seed0 seed1 seed2 chain scotch")
    for row, file, objective in workloads(options):
        rng = random.Random(row["workload"])  # so that --only changes no machine
        count, fill = rng.choice([1, 2, 3, 4, 8, 12, 16]), rng.choice([0.5, 0.9, 0.97, 1.1])
        memory = sum(node["size"] for node in json.loads(file.read_text())["nodes"]) / count / fill
        runs = [{"seed": seed, "time_limit": options.seconds} for seed in range(3)]
        runs += [{"method": "chain"}, {"method": "scotch"}]
        found = [
            timed(placement.place_workload, file, objective, accelerators=count, memory=memory, **run) for run in runs
        ]
        machine = {"maxFPGAs": count, "maxSizePerFPGA": memory}
        times = [checked(options, file, objective, one.assignment, **machine) if one else math.inf for one, _ in found]
        ratios.setdefault(objective, []).append(max(times[:3]) / min(times))
        print(row["workload"], count, fill, *(f"{time:.3f}" for time in times), flush=True)
    for objective, found in ratios.items():
        print(objective, "the worst of three seeds against the best of all:", summary(found))


def expert(name, profile, count):
    """A layer to a device, as in the paper. Inception's blocks are cut into runs of about equal time."""
    if name == "inception":
        done, where, total = 0.0, {}, profile.total("forward")
        for node in profile.nodes:
            if (block := node.name.split("/")[0].split(".")[0]).startswith(("Conv", "Mixed")):
                where.setdefault(block, min(count - 1, int(count * done / total)))
            done += node.forward
        return where
    parts = ["rnn"] if name == "rnnlm" else ["encoder", "decoder"]
    layers = {f"{part}.cells.{layer}": (2 * n + layer) % count for n, part in enumerate(parts) for layer in range(2)}
    return layers | ({"softmax": 2} if name == "rnnlm" and count > 2 else {})


def paper(options):
    from benchmarks.workloads.placed import machine, profile_of

    for name in (name for name in MODELS if options.only in name):
        profile = profile_of(name)
        timed(placement.place, profile, machine(2), method="rl", samples=1)
        for count, link in ((2, "6GB/s"), (4, "6GB/s"), (4, SLOW_LINKS[name])):
            print(name, len(profile.nodes), "nodes,", count, "accelerators,", link, end=": ")
            runs = {"cpu": {"assignment": {"*": "cpu0"}}, "expert": {"assignment": expert(name, profile, count)}}
            runs |= {method: {"method": method} for method in ("single", "scotch", "mincut", "list", "search")}
            runs |= {method: {"method": method, "samples": options.samples} for method in LEARNED}
            for label, run in runs.items():
                found, seconds = timed(placement.place_profile, profile, machine(count, bandwidth=link), **run)
                print(f"{label} {found.time:.0f} ({seconds:.1f} s, on {len(set(found.where))})", end=" ", flush=True)
            print(f"bound {found.lower_bound:.0f}")


def unseen(options):
    """Each test graph, with how to place it and what to train on: other graphs, and other numbers of accelerators."""
    if options.data:
        files = sorted((options.data / "throughput-layer").glob("*.json"))
        for file in (file for file in files if "training" in file.stem and options.only in file.stem):
            others = [(other, "throughput") for other in files if other.stem[:4] != file.stem[:4]]
            yield file.stem, functools.partial(placement.place_workload, file, accelerators=4), others
        return
    from benchmarks.workloads.placed import machine, profile_of

    profiles = {name: profile_of(name) for name in (*MODELS, *OTHER_MODELS)}
    machines = machine(2), machine(4), machine(4, bandwidth="20GB/s")
    for name in (name for name in MODELS if options.only in name):
        others = [(profiles[other], one) for other in profiles if other != name for one in machines]
        yield name, functools.partial(placement.place_profile, profiles[name], machine(3)), others


def transfer(options):
    """The goals are a little above where training from scratch ends. All figures are medians over the seeds."""
    for name, place, others in unseen(options):
        began = time.process_time()
        network = placement.GraphNetwork().train(others, options.lessons)
        print(f"{name}: trained on the others in {time.process_time() - began:.0f} s")
        run = functools.partial(place, method="graph", samples=options.samples)
        found = [[run(network=start, seed=seed) for seed in range(options.seeds)] for start in (None, network)]
        ends = [statistics.median(one.time for one in runs) for runs in found]
        print("  from scratch it ends at {:.1f} ms, and trained at {:.1f}".format(*ends))
        for margin in (0.02, 0.05, 0.1):
            goal = (1 + margin) * ends[0]
            needed = [[next((n for n, ms in one.history if ms <= goal), math.inf) for one in runs] for runs in found]
            scratch, trained = map(statistics.median, needed)
            print(f"  samples to within {margin:.0%}: {scratch} and {trained}, {trained / scratch:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["default", "methods", "altered", "paper", "transfer"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("checker", nargs="?")
    parser.add_argument("--only", default="", help="the workloads or models whose names contain this")
    parser.add_argument("--methods", default="single,hand,scotch,mincut,list,chain,rl,hierarchical,graph")
    parser.add_argument("--samples", type=int, help="for a learned method: by default 8000 for paper, or else 2000")
    parser.add_argument("--lessons", type=int, default=1000, help="samples of each graph that transfer trains on")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each search on an altered machine")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="with an empty cache of compiled kernels")
    options = parser.parse_args()
    if options.what in ("default", "methods", "altered") and not options.checker:
        parser.error(f"{options.what} needs DATA and CHECKER")
    options.samples = options.samples or (8000 if options.what == "paper" else 2000)
    globals()[options.what](options)
