"""`profile`, `plan` and `measure`: what a model's training step costs, and how to split it among devices."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import UsageError, whole_number
from lanista.exporting.inputs import described
from lanista.fusion.backends import Backends
from lanista.graph.examples import Call
from lanista.inspection.training_memory import default_loss
from lanista.parallel.planned.modes import Planned
from lanista.parallel.planned.planning import Subject, step_of
from lanista.parallel.planned.trials import Measurement, measure_plan
from lanista.planning import Cluster, Plan, Profile
from lanista.planning.files import PathLike
from lanista.planning.measuring.profiler import Step
from lanista.runtime.devices import device_for
from lanista.study.given_choices import choices_for, choose_from
from lanista.training.task import Task


def profile(
    model: nn.Module,
    task: Any,
    *,
    batch_size: int | None = None,
    meta: bool | None = None,
    flops: float | None = None,
    choices: Mapping[str, Any] | None = None,
) -> Profile:
    """The cost of each node of a training step, on the first `batch_size` rows of a batch. The model is not changed.

    In place of a Task, give an example: an input, a tuple of them, or a dict of keywords. It then trains with AdamW.
    """
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    return subject_of(model, task, choices, meta, flops, batch_size).profile(batch_size, is_lean=False)


def plan(
    model: nn.Module,
    task: Task,
    cluster: Cluster | PathLike,
    *,
    meta: bool | None = None,
    flops: float | None = None,
    choices: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """Profile the model and plan its training on `cluster`. The other options are those of `planning.solve`.

    By default the plan keeps the maths of the plain loop: it flushes, and does not split a batch under batch norm.
    """
    cluster = cluster_of(cluster)
    return subject_of(model, task, choices, meta, flops).plan(cluster, **options)


def measure(
    model: nn.Module, task: Task, plan: Plan, *, choices: Mapping[str, Any] | None = None, device: Any = None
) -> Measurement:
    """Run a few steps of `plan`, and compare them with its predictions. The model is not changed."""
    if not isinstance(plan, Plan) or not isinstance(task, Task):
        raise UsageError(f"Expected a Task and a Plan, not {type(task).__name__} and {type(plan).__name__}.")
    step, mode = subject_of(model, task, choices).step, Planned.of(plan)
    return mode.run(functools.partial(measure_plan, mode.plan, step), Backends(True, False, device_for(model, device)))


def cluster_of(cluster: Any) -> Cluster:
    if not isinstance(cluster, Cluster | str | os.PathLike):
        raise UsageError(f"cluster must be a lanista.planning.Cluster or the path of a TOML file, not {cluster!r}.")
    return cluster if isinstance(cluster, Cluster) else Cluster.load(cluster)


def subject_of(
    model: Any,
    task: Any,
    choices: Mapping[str, Any] | None,
    meta: bool | None = None,
    flops: float | None = None,
    batch_size: int | None = None,
) -> Subject:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UsageError(f"Expected an nn.Module that runs as Python, not a {type(model).__name__}.")
    choose = choose_from(choices_for(model, choices))
    if isinstance(task, Task):
        step = step_of(model, task, choose, batch_size)
    else:
        call = described(task)[0]
        task = Task(train=(torch.zeros(1), torch.zeros(1)), step=_step_on_example)
        step = Step(model, task, choose, tuple(call), next((len(one) for one in call.tensors if one.ndim), 1))
    return Subject(step, device_for(model, None), meta, flops)


def _step_on_example(model: nn.Module, batch: Any, choose: Any) -> tuple[Tensor, None]:
    return default_loss(Call(*batch).on(model)), None
