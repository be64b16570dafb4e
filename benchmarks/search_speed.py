"""How much sooner the same search finishes. The method is in docs/benchmarks.md.

python -m benchmarks.search_speed --data FOLDER [small-mlp wide-mlp]
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.sides import CORES, PARTS, SIDES
from benchmarks.workloads import WORKLOADS
from lanista import Choose


def sample_candidates(workload, seed):
    rng, candidates = random.Random(seed), []
    for _ in range(workload.candidates):
        choose = Choose(lambda decision: decision.sample(rng))
        workload.optimizer(workload.network(choose).parameters(), choose)
        candidates.append({decision.name: value for decision, value in choose.trace})
    return candidates


def run_side(options):
    """In the child: time one side, from loaded data to its last result."""
    # On one thread, because a fork must not inherit a pool of them.
    torch.set_num_threads(1)
    workload = WORKLOADS[options.workloads[0]](options.data)
    workload = workload.with_data_repeated(options.repeat_data)
    torch.set_num_threads(CORES)
    candidates = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        accuracies = (SIDES | PARTS)[options.side](
            workload, candidates, Path(folder), options.device, options.processes
        )
        print(json.dumps({"seconds": time.perf_counter() - start, "accuracies": accuracies}))


def measure(side, name, candidates, options, environment=None):
    """Run a side in a fresh interpreter, and watch the memory of all its processes."""
    command = [sys.executable, "-m", "benchmarks.search_speed", name, "--side", side, "--data", options.data]
    command += ["--device", options.device, "--processes", str(options.processes)]
    command += ["--repeat-data", str(options.repeat_data)]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    child = psutil.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | hidden | (environment or {}),
    )
    with child.stdin:
        json.dump(candidates, child.stdin)
    peak, start = 0, time.monotonic()
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            # Proportional set sizes, so that a page shared by several processes counts once.
            peak = max(peak, sum(process.memory_full_info().pss for process in (child, *child.children(True))))
        # Reading them takes processor time from the side, so the readings thin out.
        with contextlib.suppress(psutil.TimeoutExpired):
            child.wait(0.5 if time.monotonic() - start < 5 else 3)
    if child.returncode:
        sys.exit(f"{side} failed")
    result = json.load(child.stdout) | {"megabytes": peak / 1e6}
    print(f"  {side:8}{result['seconds']:7.2f} s", file=sys.stderr)
    return result


def search_flops(workload, candidates):
    """The multiplications and additions in the search's matrix products, less frozen features."""
    from torch.utils.flop_counter import FlopCounterMode

    total, inputs = 0, [part[:2] for part in workload.valid[:-1]]
    inputs = workload.frozen_features(*inputs) if workload.frozen_features else inputs
    examples = len(workload.train[0] if isinstance(workload.train, tuple) else workload.train)
    for choices in candidates:
        model = (workload.after_features or workload.network)(Choose.fixed(choices))
        with FlopCounterMode(display=False) as counter:
            outputs = model(*inputs)
            forward = counter.get_total_flops()
            outputs.sum().backward()
        # The counter overstates the backward pass of grouped convolutions.
        total += (min(counter.get_total_flops(), 3 * forward) * examples + forward * len(workload.valid[0])) / 2
    return total * workload.epochs


def peak_flops():
    """The best rate of a large float32 product on all cores, by the BLAS library or by oneDNN."""
    square = torch.randn(2048, 2048)
    products = [lambda: square @ square]
    if torch.backends.mkldnn.is_available():
        packed = square.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(packed, packed))
    times = []
    for product in products * 8:
        start = time.perf_counter()
        product()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def compare(name, options):
    workload = WORKLOADS[name](options.data)
    candidates = sample_candidates(workload, options.seed)
    print(f"{name}: {len(candidates)} candidates, {workload.epochs} epochs", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        environment = {"NUMBA_CACHE_DIR": cache}
        cold = measure("lanista", name, candidates, options, environment)
        rounds = [
            {side: measure(side, name, candidates, options, environment) for side in options.sides}
            for _ in range(options.rounds)
        ]
    print(f"{'':8}{'seconds':>9}{'ratio':>8}{'peak MB':>9}{'mean accuracy':>15}{'best':>8}")
    for side in options.sides:
        seconds = statistics.median(one[side]["seconds"] for one in rounds)
        ratio = statistics.median(one[side]["seconds"] / one["lanista"]["seconds"] for one in rounds)
        megabytes, scores = max(one[side]["megabytes"] for one in rounds), rounds[-1][side]["accuracies"]
        print(f"{side:8}{seconds:9.2f}{ratio:8.1f}{megabytes:9.0f}{statistics.mean(scores):15.4f}{max(scores):8.4f}")
    print(f"lanista with no kernel cache: {cold['seconds']:.2f} s")
    if options.device == "cpu":
        rate = search_flops(workload, candidates) / statistics.median(one["lanista"]["seconds"] for one in rounds)
        peak = peak_flops()
        print(f"lanista's matrix products: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the peak of {peak / 1e9:.0f}")


def shares(name, options):
    """What each optimisation adds, on the first third of the candidates."""
    workload = WORKLOADS[name](options.data)
    candidates = sample_candidates(workload, options.seed)[: workload.candidates // 3]
    sides = [side for side in (*PARTS, "lanista") if side != "+ frozen layers" or workload.frozen_features]
    measure("lanista", name, candidates[:2], options)
    print(name, ", ".join(f"{side} {measure(side, name, candidates, options)['seconds']:.1f} s" for side in sides))


def scaling(name, options):
    """Lanista alone, with ten times the candidates and with ten times the data."""
    workload = WORKLOADS[name](options.data)
    few = max(4, workload.candidates // 8)
    workload.candidates = 10 * few
    candidates = sample_candidates(workload, options.seed)
    # The same few models at other rates, so that the work grows exactly tenfold.
    candidates = [candidates[index % few] | {"lr": choices["lr"]} for index, choices in enumerate(candidates)]
    measure("lanista", name, candidates[:few], options)
    for count, options.repeat_data in ((few, 1), (10 * few, 1), (few, 10)):
        result = measure("lanista", name, candidates[:count], options)
        seconds, megabytes = result["seconds"], result["megabytes"]
        print(f"{name}: {count} candidates, data x{options.repeat_data}: {seconds:.1f} s, {megabytes:.0f} MB")


REPORTS = {"compare": compare, "shares": shares, "scaling": scaling}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {list(WORKLOADS)}")
    parser.add_argument("--data", type=Path, required=True, help="the folder with the data sets")
    parser.add_argument("--report", choices=list(REPORTS), default="compare")
    parser.add_argument("--repeat-data", type=int, default=1, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="which candidates are drawn")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--processes", type=int, default=CORES, help="how many the peers use")
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return run_side(options)
    print(f"{CORES} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}, {options.device}")
    for name in options.workloads:
        REPORTS[options.report](name, options)


if __name__ == "__main__":
    main()
