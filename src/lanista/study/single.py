"""`train` and `evaluate`: one model, outside a search."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lanista.errors import UsageError, whole_number
from lanista.fusion.backends import Backends, Fuse
from lanista.graph.bytecode import is_library_module
from lanista.runtime.devices import CPU, borrowed, device_of, resolve_device
from lanista.runtime.threads import KernelThreads, finish
from lanista.space.choose import Choose
from lanista.space.decisions import Decision
from lanista.study.fingerprint import Fingerprint, refusal, task_parts
from lanista.study.folder import PathLike, absolute, write_whole, writing_to
from lanista.training import saving
from lanista.training.feed import Feed, Reader
from lanista.training.learner import Learner, Predictor
from lanista.training.loop import fit
from lanista.training.task import Task

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Result:
    """The outcome of `train`. Its fields mean what those of a Trial do."""

    metrics: dict[str, float]
    history: list[dict[str, float]]
    fused: bool
    unfused_reason: str | None


def train(
    model: nn.Module,
    task: Task,
    *,
    parallel: None = None,
    path: PathLike | None = None,
    seed: int = 0,
    choices: Mapping[str, Any] | None = None,
    fuse: Fuse = True,
    device: Any = None,
    deterministic: bool = False,
) -> Result:
    """Train `model` in place, as a search with this seed would. With a `path`, the same call resumes."""
    _check(model, task)
    if parallel is not None:
        raise UsageError("This version of Lanista trains a model on one device, so parallel must be None.")
    seed, home = whole_number("seed", seed, 0), device_of(model)
    backends = Backends(fuse, deterministic, resolve_device(home if device is None and home != CPU else device))
    feed, given = Feed(task, seed), _given(model, choices)
    with contextlib.ExitStack() as stack:
        for context in (borrowed(backends.device), feed.reading()):
            stack.enter_context(context)
        if backends.device != home:
            stack.callback(model.to, home)
        threads = stack.enter_context(KernelThreads(1))
        run = _Run(backends.learner(model, task, _choose(given), seed, threads))
        if path is not None:
            stack.enter_context(writing_to(absolute(path)))
            run.resume(absolute(path) / CHECKPOINT, given)
        if not run.learner.finished:
            finish(fit([run], feed))
    learner = run.learner
    model.eval().zero_grad()
    names = task.metric_names if task.valid is not None else ["train_loss"]
    return Result(
        {name: learner.history[-1][name] for name in names},
        learner.history,
        learner.fused or learner.shared is not None,
        learner.reason,
    )


def evaluate(
    model: nn.Module, task: Task, data: Any = None, *, seed: int = 0, choices: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The task's loss and metrics over all of `data`, by default its validation set."""
    _check(model, task)
    if data is None and task.valid is None:
        raise UsageError("The Task has no validation data, so give the data to score: evaluate(model, task, data).")
    reader = Reader(task.valid if data is None else data, "data", whole_number("seed", seed, 0), shuffle=False)
    predictor = Predictor(model, task, _choose(_given(model, choices)), seed, None)
    modes = {module: module.training for module in model.modules()}
    with borrowed(predictor.placement.device):
        try:
            predictor.begin_evaluation()
            for chunk in reader.chunks(task.evaluation_batch_size):
                finish(predictor.predict(chunk))
            with predictor.guard:
                return predictor.scores()
        finally:
            reader.rewind()
            for module, training in modes.items():
                module.training = training


def _check(model: Any, task: Any) -> None:
    if not isinstance(model, nn.Module) or not isinstance(task, Task):
        raise UsageError(f"Expected an nn.Module and a Task, not {type(model).__name__} and {type(task).__name__}.")


def _given(model: nn.Module, choices: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return saving.CHOICES.get(model, {}) if choices is None else choices


def _choose(given: Mapping[str, Any]) -> Choose:
    def answer(decision: Decision) -> Any:
        if decision.name not in given:
            raise UsageError(
                f"The task asks for choice {decision.name!r} ({decision}), and there is no search to decide it. "
                f"Pass choices={{{decision.name!r}: ...}}, or choices=trial.choices."
            )
        return given[decision.name]

    return Choose(answer)


def _architecture(module: nn.Module) -> Any:
    """What training leaves as it is. The description of a user's own layer might show a trained value."""
    shapes = [weight.shape for weight in module.parameters(recurse=False) if not nn.parameter.is_lazy(weight)]
    return type(module), shapes, is_library_module(type(module).__module__) and module.extra_repr()


class _Run:
    """The one member of the cohort."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._file: Path | None = None
        self._checkpoints = saving.Checkpointer()
        self._drifting: list[str] = []

    def resume(self, file: Path, choices: Mapping[str, Any]) -> None:
        learner = self.learner
        layers = [(name, _architecture(module)) for name, module in learner.model.named_modules()]
        settings = {"model": layers, "seed": learner.seed, "choices": sorted(choices.items())}
        self._file, self._fingerprint = file, Fingerprint(task_parts(learner.task) | settings)
        if file.exists():
            state = saving.unpack(file.read_bytes())
            self._drifting = state["drifting"]
            if changes := self._fingerprint.changes(state["fingerprint"], self._drifting):
                raise refusal(file.parent, changes, f"Undo the change, use another path, or delete {file}.")
            saving.load_learner_state(learner, state)

    def epoch_ended(self) -> bool:
        if self._file is not None:
            checkpoint = self._checkpoints.take_if_due(lambda: saving.pack(self._state()), force=self.learner.finished)
            if checkpoint is not None:
                write_whole(self._file, checkpoint.data)
        return not self.learner.finished

    def failed(self, error: Exception) -> None:
        raise error

    def _state(self) -> dict[str, Any]:
        drifting = sorted({*self._drifting, *self._fingerprint.drifted()})
        return saving.learner_state(self.learner) | {
            "fingerprint": self._fingerprint.digests,
            "drifting": drifting,
        }
