"""Running plans on two workers with a core each. See docs/pipelines.md.

python -m benchmarks.plan_runs race|auto|cap [NAME ...]
"""

import argparse
import functools
import resource
import statistics
import subprocess
import sys
import time

import psutil
import torch
from torch import nn
from torch.nn import functional

import lanista
from lanista.fusion.backends import Backends
from lanista.parallel import Auto, DataParallel, ParameterServer, Pipeline
from lanista.parallel.mode import on_workers
from lanista.parallel.planned.modes import Planned
from lanista.parallel.planned.planning import Subject, step_of
from lanista.parallel.planned.trials import time_alone, time_mode
from lanista.planning import Cluster
from lanista.space.choose import Choose

BACKENDS = Backends(True, False, torch.device("cpu"))
PEERS = "GPipe 1F1B Interleaved1F1B InterleavedZeroBubble ZBVZeroBubble".split()


class Block(nn.Module):
    def __init__(self, width, ratio=4):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, ratio * width), nn.GELU(), nn.Linear(ratio * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


def token_loss(outputs, targets):
    return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def transformer(width=256, depth=8, words=256, rows=32, length=128, steps=1):
    torch.manual_seed(0)
    blocks = [Block(width) for _ in range(depth)]
    blocks[0] = nn.Sequential(nn.Embedding(words, width), blocks[0])
    blocks[-1] = nn.Sequential(blocks[-1], nn.LayerNorm(width), nn.Linear(width, words))
    tokens = torch.randint(words, (rows * steps, length + 1))
    return nn.Sequential(*blocks), lanista.Task(train=(tokens[:, :-1], tokens[:, 1:]), loss=token_loss, batch_size=rows)


def convolutional():
    from torchvision.models import resnet18

    data = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return resnet18(num_classes=10), lanista.Task(train=data, loss=functional.cross_entropy, batch_size=32)


def recurrent():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.last = nn.Embedding(1000, 256), nn.Linear(256, 1000)
            self.layers = nn.ModuleList(nn.LSTM(256, 256, batch_first=True) for _ in range(4))

        def forward(self, x):
            x = self.embed(x)
            for layer in self.layers:
                x = layer(x)[0]
            return self.last(x)

    tokens = torch.randint(1000, (64, 33))
    return Tagger(), lanista.Task(train=(tokens[:, :-1], tokens[:, 1:]), loss=token_loss, batch_size=64)


MODELS = {
    "balanced": transformer,
    "uneven": functools.partial(transformer, words=16384),
    "resnet": convolutional,
    "lstm": recurrent,
}


def seconds_of(step, barrier=int):
    """After a step to warm up."""
    step(), barrier()
    start = time.perf_counter()
    step(), barrier()
    return time.perf_counter() - start


def plain_loop(model, task, parts=1):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        for x, y in zip(*(column.chunk(parts) for column in task.train), strict=True):
            (task.loss(model(x), y) / parts).backward()
        optimizer.step()

    return step


def peer_step(name, parts, model, task, rank):
    """`torch.distributed.pipelining`, with the layers dealt out by count."""
    from torch.distributed import pipelining

    count = 2 if name in PEERS[:2] else 4
    mine = [rank] if count == 2 else [rank, 3 - rank if name.startswith("ZBV") else rank + 2]
    each = len(model) // count
    modules = [model[index * each : (index + 1) * each] for index in mine]
    stages = [
        pipelining.PipelineStage(one, n, count, torch.device("cpu")) for n, one in zip(mine, modules, strict=True)
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(stages[0] if count == 2 else stages, parts, task.loss)
    optimizer = torch.optim.AdamW(nn.ModuleList(modules).parameters(), fused=True)
    x, y = (column.contiguous() for column in task.train)

    def step():
        optimizer.zero_grad()
        schedule.step(*[x] * (0 in mine), target=y if count - 1 in mine else None, return_outputs=False)
        optimizer.step()

    return step


def race_on_ranks(name, plan, alone, group, backends):
    """The peer's settings are tried once. Then all sides take turns, three times."""
    model, task = MODELS[name]()
    step = step_of(model, task, Choose.fixed({}))
    peers = {(one, parts): peer_step(one, parts, *MODELS[name](), group.rank) for one in PEERS for parts in (8, 16)}
    tried = group.broadcast_object({key: seconds_of(one, group.barrier) for key, one in peers.items()})
    best, times = min(tried, key=tried.get), {}
    single = type(group)(0, [0])
    sides = {
        f"pipelining, {best[0]} x {best[1]}": lambda: seconds_of(peers[best], group.barrier),
        "Lanista, two workers": lambda: time_mode(Planned.of(plan), step, group, backends) / 1e3,
        "Lanista, one worker": lambda: group.rank or time_mode(Planned.of(alone), step, single, backends) / 1e3,
        "Lanista, one worker, while the other core does the same": lambda: (
            time_mode(Planned.of(alone), step, single, backends) / 1e3
        ),
        "PyTorch, one worker": lambda: group.rank or seconds_of(plain_loop(model, task, 8)),
    }
    sides = {side: timed for side, timed in sides.items() if alone or "one worker" not in side}
    for _ in range(3):
        for side, timed in sides.items():
            times.setdefault(side, []).append(timed())
            group.barrier()
    return {side: statistics.median(found) for side, found in times.items()}


def race(name):
    model, task = MODELS[name]()
    plan = lanista.plan(model, task, Cluster.uniform(2, "8GB", "5GB/s"), replicate=False, time_limit=2)
    print(f"{name}: {plan.schedule} on {plan.batches} micro-batches\n{lanista.measure(model, task, plan)}", flush=True)
    torch.set_num_threads(1)
    alone = lanista.plan(model, task, Cluster.uniform(1, "8GB"), time_limit=1) if name == "balanced" else None
    times = on_workers(functools.partial(race_on_ranks, name, plan, alone), 2, BACKENDS, needs_network=True)
    for side, seconds in times.items():
        print(f"  {side}: {1e3 * seconds:.0f} ms, {seconds / times['Lanista, two workers']:.2f}x ours", flush=True)


def modes_on_ranks(modes, step, group, backends):
    turns = [[time_mode(mode, step, group, backends) for mode in modes] for _ in range(2)]
    return list(map(min, *turns))


def auto(name):
    model, task = MODELS[name]()
    step, start = step_of(model, task, Choose.fixed({})), time.perf_counter()
    chosen = Auto(2).choose(Subject(step, BACKENDS.device), 10**6, BACKENDS)
    print(f"{name}: auto took {time.perf_counter() - start:.0f} s to choose {getattr(chosen, 'plan', chosen)!r}")
    pipeline = Planned.of(lanista.plan(model, task, Cluster.uniform(2, "8GB", "5GB/s"), replicate=False, time_limit=1))
    modes = {"DataParallel": DataParallel(2), "ParameterServer": ParameterServer(2), "Pipeline": pipeline}
    modes |= {"auto": chosen} if chosen else {}
    work = functools.partial(modes_on_ranks, list(modes.values()), step)
    times = dict(zip(modes, on_workers(work, 2, BACKENDS), strict=True))
    times["one process"] = min(time_alone(step, BACKENDS) for _ in range(2))
    ours = times.pop("auto", times["one process"])
    print("  " + ", ".join(f"{side} {ms:.0f} ms" for side, ms in times.items()))
    print(f"  auto {ours:.0f} ms, {ours / min(times.values()):.2f}x the best", flush=True)


CAP = 3e9


def capped(side):
    """The kernel refuses private memory past the cap, in this process and each that it starts."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(CAP), int(CAP)))
    model, task = transformer(width=1024, depth=10, rows=16, length=128, steps=2)
    result = lanista.train(
        model, task, parallel={"plain": None, "pipeline": Pipeline(2), "auto": "auto"}[side], fuse=side != "plain"
    )
    print(result.parallel, result.metrics)


def cap(side):
    command = [sys.executable, "-m", "benchmarks.plan_runs", "capped", side]
    process, peaks = psutil.Popen(command, stderr=subprocess.PIPE, text=True), {}
    while process.poll() is None:
        try:
            for one in (process, *process.children(recursive=True)):
                memory = one.memory_info()
                peaks[one.pid] = max(peaks.get(one.pid, 0), memory.rss - memory.shared)
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.005)
    outcome = process.stderr.read().strip().splitlines()[-1][-120:] if process.returncode else "trained"
    sizes = [round(peak / 1e9, 2) for peak in peaks.values() if peak > 1e8]
    print(f"{side}, capped at {CAP / 1e9} GB: {outcome}. The processes' peaks were {sizes} GB")


if __name__ == "__main__":
    parts = {race: ["balanced", "uneven"], auto: ["balanced", "resnet", "lstm"], cap: ["plain", "auto"], capped: []}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[part.__name__ for part in parts])
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    part = next(part for part in parts if part.__name__ == arguments.part)
    for name in arguments.names or parts[part]:
        part(name)
