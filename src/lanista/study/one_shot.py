"""A search with shared weights: the supernet is trained first, and each trial is then only scored."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from torch import nn

from lanista.errors import Invalid
from lanista.exploration.reinforce import Reinforce
from lanista.exploration.strategy import Outcome, Strategy
from lanista.fusion.backends import Backends
from lanista.parallel.feed import SharedReader
from lanista.parallel.mode import on_workers
from lanista.runtime.collectives.group import Group
from lanista.runtime.devices import borrowed, resolve_device
from lanista.space.choose import Choose
from lanista.space.decisions import Choices
from lanista.study import store
from lanista.study.candidates import a_few_of
from lanista.study.deadline import TIMED_OUT
from lanista.study.driver import Driver
from lanista.study.problem import Problem
from lanista.study.progress import bar, shown
from lanista.study.run import Run
from lanista.study.scoring_driver import ScoringDriver
from lanista.study.screening import Screening
from lanista.study.study import Study
from lanista.supernet.gradient import DartsLearner, ProxylessLearner
from lanista.supernet.learner import SupernetLearner, refuse
from lanista.supernet.likeliest import Likeliest
from lanista.supernet.sampled import ControlledLearner, SamplingLearner
from lanista.supernet.scoring import Scorer
from lanista.supernet.settings import Darts, Differentiable
from lanista.supernet.survey import derive
from lanista.training.feed import Feed
from lanista.training.learner import Predictor


def prepare(
    study: Study, problem: Problem, feed: Any, strategy: Strategy, timeout: float | None, progress: bool | None
) -> tuple[Strategy, Callable[..., Driver]] | None:
    """Train the supernet. Returns what proposes and scores the trials, or None if the time ran out first."""
    assert problem.sharing is not None
    backends = dataclasses.replace(problem.backends, device=resolve_device(problem.backends.device))
    status = _Status()
    job = _Job(problem, strategy, store.supernet_file(study.path), time.time() + (timeout or math.inf), status)
    with shown(status, progress):
        is_alone = problem.sharing.workers == 1
        learner: Any = (
            job.as_rank(Group(0, [0]), backends)
            if is_alone
            else on_workers(job.as_rank, problem.sharing.workers, backends)
        )
    study.one_shot["history"] = learner.history
    if learner.reason:
        study.notes.append(f"The supernet trained in PyTorch, because {learner.reason}.")
    if not learner.finished:
        study.stop_reason = f"{TIMED_OUT} after epoch {len(learner.history)} of the supernet"
        return None
    strategy = learner.strategy(strategy)
    if isinstance(strategy, Likeliest):
        decisions = {name: switch.decision for name, switch in learner.net.switches.items()}
        study.one_shot["chances"] = {
            name: dict(zip(map(str, decisions[name].values), chances, strict=True))
            for name, chances in strategy.chances.items()
        }
    scorer = Scorer(learner.net, feed, learner.batch_size, problem.sharing.calibration, backends)
    return strategy, functools.partial(ScoringDriver, scorer=scorer)


class _Status:
    """The live display while the supernet trains. A worker gets an empty one."""

    learner: SupernetLearner | None = None

    def __rich__(self) -> RenderableType:
        if self.learner is None:
            return bar(None, 0, ["deriving the supernet"])
        history, epochs = self.learner.history, self.learner.task.epochs
        parts = [f"supernet: epoch {min(len(history) + 1, epochs)}/{epochs}"]
        return bar(1, self.learner.done, parts + [f"training loss {one['train_loss']:.4g}" for one in history[-1:]])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Status, ()


@dataclass
class _Job:
    problem: Problem
    strategy: Strategy
    file: Path
    deadline: float
    status: _Status

    def as_rank(self, group: Group, backends: Backends) -> SupernetLearner:
        problem, task = self.problem, self.problem.task
        with borrowed(backends.device):
            if backends.deterministic:
                torch.set_num_threads(1)
            feed = Feed(task, problem.seed, functools.partial(SharedReader, group))  # type: ignore[arg-type]
            with contextlib.closing(self._learner(group, feed, backends)) as learner:
                self.status.learner, learner.maximized = learner, problem.maximized
                Run(learner, group, deadline=self.deadline).finish(feed, self.file, {})
                learner.partition.collect()
        return learner

    def _learner(self, group: Group, feed: Feed, backends: Backends) -> SupernetLearner:
        problem, strategy, sample = self.problem, self.strategy, feed.sample
        assert problem.sharing is not None
        few = a_few_of(sample)
        method = type(strategy).__name__ if isinstance(strategy, Differentiable) else None

        def run(model: nn.Module) -> Any:
            predictor = Predictor(model, feed.task, Choose(refuse), 0, None)
            loss, outputs, _ = predictor.forward(few.batch(0, predictor.placement), with_loss=False)
            # A step's loss may read every weight. Under DARTS every option runs, so that is as it should be.
            return outputs if isinstance(strategy, Darts) else (outputs, loss)

        is_channels_last = bool(backends.fuse) and backends.device.type == "cpu"
        net = derive(problem.space, run, problem.seed, backends.device, is_channels_last, method)
        arguments = group, net, feed.task, problem.seed, backends
        if isinstance(strategy, Darts):
            return DartsLearner(*arguments, method=strategy)
        if isinstance(strategy, Differentiable):
            return ProxylessLearner(*arguments, method=strategy)
        if isinstance(strategy, Reinforce) and problem.sharing.sampling is None:
            screening = Screening(problem, Feed(feed.task, problem.seed))
            return ControlledLearner(
                *arguments, reinforce=strategy, judge=functools.partial(_judge, problem, screening)
            )
        return SamplingLearner(*arguments, settings=problem.sharing)


def _judge(problem: Problem, screening: Screening, choices: Choices, scores: Mapping[str, float]) -> Outcome:
    metrics = dict(scores)
    try:
        if problem.criteria.measured:
            screening.load_sample()
            metrics |= screening.examine(Choose.fixed(choices))[1]
    except Invalid:
        return Outcome(0, choices, "failed")
    metrics, violation, error = problem.criteria.assess(metrics, problem.goal)
    if error:
        return Outcome(0, choices, "failed")
    return Outcome(0, choices, "complete", problem.goal.costs(metrics), (), violation)
