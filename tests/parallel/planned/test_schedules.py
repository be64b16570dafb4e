"""Every kind of plan that the planners emit: stale ones against their serial simulation, the rest against the loop."""

import copy
import dataclasses

import torch
from plans import assert_as_plain, cluster_of, in_float64, momentum, outline, plan_for, task_on, train_by
from ranks import launch
from torch import nn
from torch.nn import functional

from lanista.parallel.planned.timetable import Timetable
from lanista.placement import place
from lanista.planning import solve


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.layers[-1].weight = self.layers[0].weight

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).relu_()
        return x


class Branches(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.arms = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3))

    def forward(self, x):
        return sum(arm(x) for arm in self.arms)


def batches(count=7, rows=6):
    return [(torch.randn(rows, 4), torch.randint(4, (rows,))) for _ in range(count)]


def halving(optimizer, choose):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def simulate(model, data, delays, epochs, clip):
    """Step t takes its gradient at each weight's value after t - delay updates. Each epoch starts afresh."""
    optimizer, old = momentum(model.parameters(), None), copy.deepcopy(model)
    scheduler = halving(optimizer, None)
    for _ in range(epochs):
        versions = []
        for step, (x, y) in enumerate(data):
            versions.append(copy.deepcopy(dict(model.named_parameters())))
            for name, weight in old.named_parameters():
                weight.data, weight.grad = versions[max(0, step - delays[name])][name].data, None
            functional.cross_entropy(old(x), y).backward()
            for weight, source in zip(model.parameters(), old.parameters(), strict=True):
                weight.grad = source.grad
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            scheduler.step()
    return model


def check_stale(group, clip=None, part_size=None, **options):
    model, data = Tied(), batches()
    task = task_on(data, scheduler=halving, scheduler_interval="step", clip_norm=clip)
    profile = dataclasses.replace(outline(model, task), batch_size=part_size)
    plan = solve(profile, cluster_of(group.size), time_limit=0.2, threads=1, **options) if group.rank == 0 else None
    plan, start = group.broadcast_object(plan), copy.deepcopy(model)
    assert plan.stale_weights and len({device for stage in plan.stages for device in stage.devices}) == group.size
    train_by(plan, model, task, group)
    ages = Timetable(plan).delays(6 // (part_size or 6))
    homes = {name: stage.devices[0] for stage in plan.stages for name in stage.nodes}
    delays = {name: ages[homes[f"{name.rpartition('.')[0]}/linear"]] for name, _ in model.named_parameters()}
    if group.rank == 0:
        torch.testing.assert_close(
            model.state_dict(), simulate(start, data, delays, 2, clip).state_dict(), rtol=1e-9, atol=1e-9
        )
    return plan, ages


def check_all(group):
    with in_float64():
        assert check_stale(group, schedule="1f1b*", replicate=False, part_size=2)[1] == [1] * group.size
        assert check_stale(group, schedule="periodic", batches=2, clip=0.3, part_size=3)[0].batches == 2
        assert len(check_stale(group, schedule="periodic", method="contiguous")[0].stages[0].devices) > 1
        ages = check_stale(group, schedule="stash", method="contiguous", replicate=False)[1]
        assert ages[0] >= group.size - 1 and ages == sorted(ages, reverse=True) and ages[-1] <= 1

        model, task = Branches(), task_on(batches(2))
        plan = group.broadcast_object(place(outline(model, task), cluster_of(group.size), method="list"))
        assert len({stage.devices for stage in plan.stages}) == group.size
        assert_as_plain(plan, model, task, group)

        # Four micro-batches in the table, and three times as many in a batch.
        model, task = Tied(), task_on(batches(2, rows=12))
        plan = dataclasses.replace(plan_for(model, task, group.size, parts=4), batch_size=1)
        assert_as_plain(plan, model, task, group)

        # Recomputing must not update batch norm's statistics twice.
        model, task = Branches(), task_on(batches(2))
        assert_as_plain(plan_for(model, task, group.size, parts=1, mode="recompute"), model, task, group)
        check_split_norms(group)


def check_split_norms(group):
    model, data = Branches(), batches(1)
    plain, task = copy.deepcopy(model), task_on(data, epochs=1)
    train_by(plan_for(model, task, group.size, parts=2, mode="any"), model, task, group)
    for x, y in zip(*(column.chunk(2) for column in data[0]), strict=True):
        (functional.cross_entropy(plain(x), y) / 2).backward()
    momentum(plain.parameters(), None).step()
    if group.rank == 0:
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_stale_placed_and_accumulating_plans_equal_their_references():
    launch(check_all, 3, timeout=60)
