"""`train` and `evaluate`: one model, outside a search."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lanista.errors import UsageError, whole_number
from lanista.fusion.backends import Backends, Fuse
from lanista.graph.shortcuts import keep_padding
from lanista.graph.undoing import keeping_modes
from lanista.parallel.auto import Auto
from lanista.parallel.feed import SharedReader
from lanista.parallel.mode import Parallel
from lanista.parallel.planned.modes import Planned
from lanista.parallel.rank_learner import start_alike
from lanista.planning import Plan
from lanista.runtime.collectives.group import Group
from lanista.runtime.devices import borrowed, device_for, device_of
from lanista.runtime.ray_cluster import Backend, checked_backend
from lanista.runtime.threads import KernelThreads, finish
from lanista.study.folder import PathLike, absolute
from lanista.study.given_choices import choices_for, choose_from
from lanista.study.run import Run
from lanista.training.feed import Feed, Reader
from lanista.training.learner import Learner, Predictor
from lanista.training.sources import as_source, batches_in
from lanista.training.task import Task

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Result:
    """The outcome of `train`. Its fields mean what those of a Trial do."""

    metrics: dict[str, float]
    history: list[dict[str, float]]
    fused: bool
    unfused_reason: str | None
    parallel: Parallel | Plan | None = None
    """How it was trained, with the plan in place of a `Pipeline` or "auto". It can be passed to `train` again."""


def train(
    model: nn.Module,
    task: Task,
    *,
    parallel: Parallel | Auto | Plan | Literal["auto"] | None = None,
    path: PathLike | None = None,
    seed: int = 0,
    choices: Mapping[str, Any] | None = None,
    fuse: Fuse = True,
    device: Any = None,
    deterministic: bool = False,
    backend: Backend = "local",
) -> Result:
    """Train `model` in place, as a search with this seed would. With a `path`, the same call resumes."""
    _check(model, task)
    parallel = Auto() if parallel == "auto" else Planned.of(parallel) if isinstance(parallel, Plan) else parallel
    if not (parallel is None or isinstance(parallel, Parallel | Auto)):
        raise UsageError(
            f'parallel must be "auto", a Plan, or from lanista.parallel, such as DataParallel(2), not {parallel!r}.'
        )
    seed, home = whole_number("seed", seed, 0), device_of(model)
    backends = Backends(fuse, deterministic, device_for(model, device), checked_backend(backend))
    file = None if path is None else absolute(path) / CHECKPOINT
    keep_padding(model)
    job = _Job(model, task, seed, dict(choices_for(model, choices)), backends, file)
    try:
        mode = job.chosen_by(parallel) if isinstance(parallel, Auto) else parallel
        learner = job.alone() if mode is None else mode.run(functools.partial(job.as_rank, mode), backends)
    finally:
        if device_of(model) != home:
            model.to(home)
    model.eval().zero_grad()
    names = task.metric_names if task.valid is not None else ["train_loss"]
    return Result(
        {name: learner.history[-1][name] for name in names},
        learner.history,
        learner.fused or learner.shared is not None,
        learner.reason,
        getattr(learner, "plan", mode),
    )


def evaluate(
    model: nn.Module, task: Task, data: Any = None, *, seed: int = 0, choices: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The task's loss and metrics over all of `data`, by default its validation set."""
    _check(model, task)
    if data is None and task.valid is None:
        raise UsageError("The Task has no validation data, so give the data to score: evaluate(model, task, data).")
    reader = Reader(task.valid if data is None else data, "data", whole_number("seed", seed, 0), shuffle=False)
    predictor = Predictor(model, task, choose_from(choices_for(model, choices)), seed, None)
    with borrowed(predictor.placement.device), keeping_modes(model):
        try:
            predictor.begin_evaluation()
            for chunk in reader.chunks(task.evaluation_batch_size):
                finish(predictor.predict(chunk))
            with predictor.guard:
                return predictor.scores()
        finally:
            reader.rewind()


def _check(model: Any, task: Any) -> None:
    if not isinstance(model, nn.Module) or not isinstance(task, Task):
        raise UsageError(f"Expected an nn.Module and a Task, not {type(model).__name__} and {type(task).__name__}.")


@dataclass
class _Job:
    model: nn.Module
    task: Task
    seed: int
    choices: Mapping[str, Any]
    backends: Backends
    file: Path | None

    def chosen_by(self, auto: Auto) -> Parallel | None:
        from lanista.parallel.planned.planning import Subject, step_of

        task = self.task
        step = step_of(self.model, task, choose_from(self.choices))
        steps = task.epochs * (task.steps_per_epoch or batches_in(as_source(task.train, "train"), step.size))
        return auto.choose(Subject(step, self.backends.device), steps, self.backends)

    def alone(self) -> Learner:
        with borrowed(self.backends.device), KernelThreads(1) as threads:
            learner = self.backends.learner(self.model, self.task, choose_from(self.choices), self.seed, threads)
            return Run(learner, Group(0, [0])).finish(Feed(self.task, self.seed), self.file, self.choices)

    def as_rank(self, parallel: Parallel, group: Group, backends: Backends) -> Learner:
        with borrowed(backends.device):
            feed = Feed(self.task, self.seed, functools.partial(SharedReader, group))
            start_alike(self.model, group)
            learner = parallel.learner(group, self.model, self.task, choose_from(self.choices), self.seed, backends)
            with contextlib.closing(learner):
                Run(learner, group, parallel.method).finish(feed, self.file, self.choices)
                learner.conclude()
                return learner
