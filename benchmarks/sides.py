"""The three ways to run a search. Each takes a workload and its candidates, and returns their accuracies."""

import multiprocessing
import os

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import lanista
from benchmarks.workloads import adamw
from lanista import Choose

CORES = len(os.sched_getaffinity(0))
# Forked, so that the peers' processes start at once and share the data.
FORK = multiprocessing.get_context("fork")


def in_processes(work, count):
    def on_one_thread():
        torch.set_num_threads(1)
        work()

    processes = [FORK.Process(target=on_one_thread) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def step(model, optimizer, batch):
    optimizer.zero_grad()
    cross_entropy(model(*batch[:-1]), batch[-1]).backward()
    optimizer.step()


def with_optuna(workload, candidates, folder, device, processes):
    """As in Optuna's PyTorch example: data loaders and the default optimizer."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = JournalStorage(JournalFileBackend(str(folder / "optuna.log")))
    study = optuna.create_study(storage=storage, study_name="search", direction="maximize")
    for index in range(len(candidates)):
        study.enqueue_trial({"candidate": index})

    def objective(trial):
        choose = Choose.fixed(candidates[trial.suggest_int("candidate", 0, len(candidates) - 1)])
        model = workload.network(choose).to(device)
        optimizer = adamw(model.parameters(), choose)
        train = DataLoader(TensorDataset(*workload.train), workload.batch_size, shuffle=True)
        valid = DataLoader(TensorDataset(*workload.valid), workload.batch_size)
        for epoch in range(workload.epochs):
            model.train()
            for batch in train:
                step(model, optimizer, [part.to(device) for part in batch])
            model.eval()
            right = 0
            with torch.no_grad():
                for *inputs, labels in valid:
                    outputs = model(*(part.to(device) for part in inputs))
                    right += (outputs.argmax(1) == labels.to(device)).sum().item()
            trial.report(right / len(valid.dataset), epoch)
        return right / len(valid.dataset)

    left = FORK.Semaphore(len(candidates))

    def work():
        own = optuna.load_study(storage=storage, study_name="search")
        while left.acquire(block=False):
            own.optimize(objective, n_trials=1)

    in_processes(work, processes)
    return [trial.value for trial in study.trials]


def as_an_expert(workload, candidates, folder, device, processes):
    """Tensors indexed in memory, a fused optimizer, and validation in one pass."""
    accuracies, taken = FORK.Array("d", len(candidates)), FORK.Value("i", 0)

    def work():
        train, valid = ([part.to(device) for part in data] for data in (workload.train, workload.valid))
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(candidates):
                return
            choose = Choose.fixed(candidates[index])
            model = workload.network(choose).to(device)
            optimizer = adamw(model.parameters(), choose, fused=True)
            for _ in range(workload.epochs):
                model.train()
                order = torch.randperm(len(train[0]), device=device)
                for batch in zip(*(part[order].split(workload.batch_size) for part in train), strict=True):
                    step(model, optimizer, batch)
                model.eval()
                with torch.inference_mode():
                    accuracies[index] = (model(*valid[:-1]).argmax(1) == valid[-1]).float().mean().item()

    in_processes(work, processes)
    return list(accuracies)


def with_lanista(workload, candidates, folder, device, processes):
    """One call, with default settings."""
    task = lanista.Task(
        train=workload.train,
        valid=workload.valid,
        loss=cross_entropy,
        optimizer=adamw,
        metrics=["accuracy"],
        epochs=workload.epochs,
        batch_size=workload.batch_size,
    )
    strategy = lanista.strategies.Manual(candidates)
    study = lanista.search(workload.network, task, maximize="accuracy", strategy=strategy, path=folder)
    return [trial.metrics["accuracy"] for trial in study.trials]


SIDES = {"optuna": with_optuna, "expert": as_an_expert, "lanista": with_lanista}
