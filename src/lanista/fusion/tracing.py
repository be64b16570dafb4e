"""What every fast path shares: capturing steps, noticing when they go stale, and falling back.

The first batch of each mode and shape runs in PyTorch, under a recorder. If a back end accepts the recording
and gives the same result, that pass is forgotten and the back end takes the step again. If not, the pass was
simply a step of the reference trainer. So user code with side effects never runs for nothing.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported, why_uncompiled
from lanista.fusion import optimizers
from lanista.fusion.shared.learner import SharingLearner
from lanista.graph.capture import Recorder
from lanista.graph.custom import custom_functions_as_calls
from lanista.graph.graph import Graph
from lanista.graph.premises import Premises
from lanista.graph.reachable import PythonState
from lanista.runtime.seeding import seed_everything
from lanista.runtime.startup import uncompiled
from lanista.training.batches import Chunk, TableChunk, map_tensors
from lanista.training.dropout import CounterDropout
from lanista.training.learner import Work
from lanista.training.losses import fit_targets

Step = TypeVar("Step")
Fused = Generator["Future[Any] | None", None, tuple[Any, list[Tensor]]]
"""Work that returns the sum of its steps' losses, and each of the graph's outputs over all its batches."""
Taken = Generator["Future[Any] | None", None, int]
"""Work that returns how many steps it took."""

# A first pass may differ from the rest, by filling a cache or a lazy layer, so a refusal gets one more try.
_ATTEMPTS = 2
_MOST_SHAPES = 64
_MOST_CAPTURES_IN_AN_EPOCH = 4


class Footprint(NamedTuple):
    """The bytes of activations that a candidate's step needs, and that any number like it need, as they take turns."""

    each: int = 0
    most: int = 0

    def of_cohort(self, members: int) -> int:
        return min(members * self.each, self.most)


@dataclass
class Capture:
    """One recorded pass, over batch `first` of `chunk`. In training, the weights still hold its gradients."""

    chunk: TableChunk
    first: int
    training: bool
    has_loss: bool
    """Whether the graph's first output is the loss."""
    buffers_before: dict[Tensor, Tensor]
    graph: Graph = field(init=False)
    results: list[Any] = field(init=False)
    """What PyTorch gave for the graph's outputs."""
    seconds: float = 0.0
    """What the pass took, cold and under the recorder."""


@dataclass
class Steps:
    """Batches of a chunk from `first` on, one for each key."""

    chunk: TableChunk
    first: int
    keys: np.ndarray
    """The uint64 from which each step's dropout masks derive."""
    settings: list[float] = field(default_factory=list)
    """`optimizers.settings` for each step, end to end, or once if they do not change."""
    missed: int = 0
    """How many of the last were not taken, because the first of those needs a path that was not recorded."""


@dataclass
class _Mode(Premises):
    """What is known of training, or of evaluation, for as long as the premises and `optimizer` hold."""

    optimizer: list[Any] = field(default_factory=list)
    refusals: dict[Hashable, int] = field(default_factory=dict)
    steps: dict[Hashable, Any] = field(default_factory=dict)
    output_structures: dict[Hashable, Any] = field(default_factory=dict)


def check_recording(problem: str | None, before: PythonState, describe: Callable[[], PythonState]) -> None:
    """Raise Unsupported if the recorder had a `problem`, or the pass changed state, which no replay would."""
    if problem:
        raise Unsupported(problem)
    if changed := before.difference(describe()):
        raise Unsupported(f"its forward pass changes Python state ({changed})")


class TracingLearner(SharingLearner, ABC, Generic[Step]):
    wanted: Container[str]
    """The torch calls that the back end may be able to run."""
    optimizer_kinds: Container[type] = optimizers.KINDS
    """The optimizers whose steps it can take."""
    is_versatile = False
    """Whether it can run guards, random calls and custom autograd functions."""
    footprint = Footprint()
    """Of the largest step that it has captured."""

    def __init__(self, *args: Any, measure: bool) -> None:
        """With `measure`, a fast path is dropped if PyTorch was faster."""
        super().__init__(*args, measure=measure)
        self._modes: dict[bool, _Mode] = {}
        self._times_stale, self._has_missed = 0, False

    @abstractmethod
    def _compile(self, capture: Capture) -> Step:
        """A step that was checked against the capture, with the buffers put back. Else raise Unsupported.

        Any tensor whose contents the step copies goes in the graph's `assumed`.
        """

    @abstractmethod
    def _run(self, step: Step, steps: Steps) -> Fused: ...

    def _has_guards(self, step: Step) -> bool:
        return False

    def _known_step(self, chunk: TableChunk, training: bool) -> Step | None:
        has_missed, self._has_missed = self._has_missed, False
        return None if has_missed else self._modes[training].steps.get(self._shape_of(chunk))

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._times_stale = 0

    def _train(self, chunk: Chunk, first: int = 0) -> Work:
        while first < chunk.steps:
            if not isinstance(chunk, TableChunk) or not self._is_worth_trying(chunk, training=True):
                self._leave_to_pytorch(chunk)
                yield from super()._train(chunk, first)
                return
            with self.timings.of("capture"):
                step = self._known_step(chunk, True) or self._capture_training(chunk, first)
            if step is None:
                first += 1
                yield None
                continue
            may_run_ahead = self._schedule_is_known and not (self.steps_scheduler and self._has_guards(step))
            first += yield from self._train_fused(step, chunk, first, chunk.steps - first if may_run_ahead else 1)

    def _train_fused(self, step: Step, chunk: TableChunk, first: int, count: int) -> Taken:
        keys = self.step_key(np.arange(count, dtype=np.uint64))
        steps = Steps(chunk, first, keys, optimizers.settings(self.optimizer))
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        if self.steps_scheduler:
            for _ in range(count - 1):
                self.schedule_step()
                steps.settings += optimizers.settings(self.optimizer)
        self.fused = True
        loss_sum, _ = yield from self._run(step, steps)
        count, self._has_missed = count - steps.missed, steps.missed > 0
        if not self.steps_scheduler:
            self.steps += count
        elif count:
            self.schedule_step()
        self._loss_sum += loss_sum * chunk.batch_size
        self._examples += count * chunk.batch_size
        if not self._schedule_is_known:
            self._snapshot = None
        return count

    def _predict(self, chunk: Chunk, first: int = 0) -> Work:
        while first < chunk.steps:
            if not isinstance(chunk, TableChunk) or not self._is_worth_trying(chunk, training=False):
                self._leave_to_pytorch(chunk)
                yield from super()._predict(chunk, first)
                return
            with self.timings.of("capture"):
                step = self._known_step(chunk, False) or self._capture_evaluation(chunk, first)
            first += 1 if step is None else (yield from self._predict_fused(step, chunk, first))

    def _predict_fused(self, step: Step, chunk: TableChunk, first: int) -> Taken:
        steps = Steps(chunk, first, self.evaluation_key(np.arange(chunk.steps - first, dtype=np.uint64)))
        loss_sum, parts = yield from self._run(step, steps)
        count, self._has_missed = len(steps.keys) - steps.missed, steps.missed > 0
        if not count:
            return 0
        structure = self._modes[False].output_structures[self._shape_of(chunk)]
        outputs = pytree.tree_unflatten(parts, structure) if parts else None
        targets = chunk.targets(first, count, self.placement)
        if self.task.step is None:
            targets = fit_targets(self._loss_name, outputs, targets)
        self._add_prediction(loss_sum / count, outputs, targets, count * chunk.batch_size, count)
        return count

    def _leave_to_pytorch(self, chunk: Chunk) -> None:
        self._snapshot, self._has_missed = None, False
        if not isinstance(chunk, TableChunk):
            self.reasons["loose"] = "its batches hold more than tensors with a row for each example"

    def _is_worth_trying(self, chunk: TableChunk, training: bool) -> bool:
        """Whether the chunk has a step, or may get one. Steps that have gone stale are dropped first."""
        if training and (obstacle := optimizers.obstacle(self.optimizer, self.optimizer_kinds)):
            self.reasons["optimizer"] = obstacle
            return False
        if training and self._times_stale > _MOST_CAPTURES_IN_AN_EPOCH:
            self.reasons["stale"] = "its scheduler keeps changing state that the model or the step can read"
            return False
        mode, shape = self._modes.get(training), self._shape_of(chunk)
        if mode is not None and mode.refusals.get(shape, 0) >= _ATTEMPTS:
            return False
        if mode is None or mode.state is not self._state():
            optimizer = optimizers.structure(self.optimizer) if training else []
            if mode is None or optimizer != mode.optimizer or not self._still_hold(mode):
                self._times_stale += 1
                mode = self._modes[training] = _Mode(self._state(), {}, optimizer, mode.refusals if mode else {})
        if shape not in mode.steps and len(mode.steps) + len(mode.refusals) >= _MOST_SHAPES:
            self.reasons["shapes"] = f"its batches come in more than {_MOST_SHAPES} shapes"
            return False
        return True

    def _begin_capture(self, chunk: TableChunk, first: int, training: bool) -> tuple[Capture, Recorder, Any]:
        batch = chunk.batch(first, self.placement)
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers() if type(buffer) is Tensor}
        capture = Capture(chunk, first, training, training or self.task.step is not None, buffers)
        recorder = Recorder(
            pytree.tree_leaves(batch), self._modes[training].state.tensors, self.wanted, self.is_versatile
        )
        return capture, recorder, batch

    @contextlib.contextmanager
    def _recording(self, recorder: Recorder) -> Iterator[None]:
        custom = custom_functions_as_calls() if self.is_versatile else contextlib.nullcontext()
        with uncompiled(), recorder, custom:
            yield

    def _capture_training(self, chunk: TableChunk, first: int) -> Step | None:
        capture, recorder, batch = self._begin_capture(chunk, first, training=True)
        start = time.perf_counter()
        with self._stepping(batch, chunk):
            with self._recording(recorder):
                loss = self.forward(batch)[0]
            capture.graph = recorder.finish([loss])
            capture.results = [self._backward(loss)]
        self._clip()
        step = self._adopt(capture, recorder.problem, time.perf_counter() - start)
        if step is None:
            self._update()
            self._count_step(capture.results[0], chunk.batch_size)
        for parameter in self._parameters:
            parameter.grad = None
        return step

    def _capture_evaluation(self, chunk: TableChunk, first: int) -> Step | None:
        capture, recorder, batch = self._begin_capture(chunk, first, training=False)
        seed_everything(self.evaluation_key())
        start = time.perf_counter()
        with torch.no_grad(), CounterDropout(), self._recording(recorder):
            result = self.forward(batch, with_loss=False)
        parts, structure = pytree.tree_flatten(result[1] if self.task.metrics or not capture.has_loss else [])
        capture.results = [result[0], *parts] if capture.has_loss else parts
        capture.graph = recorder.finish(capture.results)
        if self._modes[False].output_structures.setdefault(self._shape_of(chunk), structure) != structure:
            recorder.problem = "the structure of its outputs depends on the data"
        step = self._adopt(capture, recorder.problem, time.perf_counter() - start)
        if step is None:
            loss, outputs, targets = map_tensors(Tensor.detach, result)
            self._add_prediction(loss, outputs, targets, chunk.batch_size)
        return step

    def _time_pytorch(self, capture: Capture) -> float:
        """Take the captured pass again. It changes the buffers, and leaves the same gradients."""
        start = time.perf_counter()
        if capture.training:
            self._gradients(capture.chunk, capture.first)
        else:
            with torch.no_grad():
                self.forward(capture.chunk.batch(capture.first, self.placement), with_loss=False)
        return time.perf_counter() - start

    def _adopt(self, capture: Capture, problem: str | None, seconds: float) -> Step | None:
        mode, shape = self._modes[capture.training], self._shape_of(capture.chunk)
        capture.seconds = seconds
        try:
            check_recording(problem, mode.state, lambda: self._state(afresh=True))
            mode.state = self._state()
            mode.steps[shape] = self._compile(capture)
        except Exception as error:
            refusal = why_uncompiled(error)
            mode.refusals[shape] = mode.refusals.get(shape, 0) + 1
            self.reasons[capture.training, shape] = refusal if capture.training else f"in evaluation, {refusal}"
            if capture.training:  # it says more than the reasons for single calls
                self.reasons = {(True, shape): refusal} | self.reasons
            self._snapshot = None
            return None
        if not self._has_guards(mode.steps[shape]):
            self.reasons.pop((capture.training, shape), None)
            mode.refusals.pop(shape, None)
        mode.optimizer = optimizers.structure(self.optimizer) if capture.training else []  # it now has state
        mode.stamps.update(capture.graph.assumed)
        return mode.steps[shape]

    def _shape_of(self, chunk: TableChunk) -> Hashable:
        return chunk.batch_size, chunk.table.layout, self._prefix and (self._prefix.key, self._has_woken)
