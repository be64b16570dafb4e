"""A learner that runs compiled steps where it can, and PyTorch's where it cannot.

The first batch of each mode and shape runs in PyTorch, under a recorder. If the recording lowers, and the
program gives the same result, that pass is forgotten and the kernels take the step again. If not, the pass
was simply a step of the reference trainer. Either way user code never runs for nothing with side effects.
"""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.fusion.compiled import optimizers
from lanista.fusion.compiled.lowering import RULES
from lanista.fusion.compiled.step import CompiledStep, Run
from lanista.graph.bytecode import is_library_module
from lanista.graph.capture import Recorder
from lanista.graph.reachable import PythonState
from lanista.runtime.seeding import seed_everything
from lanista.runtime.threads import KernelThreads
from lanista.training.batches import Chunk, TableChunk
from lanista.training.dropout import CounterDropout
from lanista.training.learner import Learner, Work
from lanista.training.losses import fit_targets

# A first pass may differ from the rest, by filling a cache or a lazy layer, so a refusal gets one more try.
_ATTEMPTS = 2
_MOST_SHAPES = 64
# Handing work to a thread costs about this much, and a step shorter than the second is never the slower.
_HANDOVER_SECONDS = 2e-4
_MEASURABLE_SECONDS = 3e-3


@dataclass
class _Mode:
    """What is known of training, or of evaluation, for as long as `state` and `optimizer` stay the same."""

    state: PythonState
    optimizer: list[Any]
    steps: dict[Hashable, CompiledStep] = field(default_factory=dict)
    output_structures: dict[Hashable, Any] = field(default_factory=dict)
    refusals: dict[Hashable, int] = field(default_factory=dict)


class CompiledLearner(Learner):
    def __init__(self, *args: Any, threads: KernelThreads, measure: bool) -> None:
        """With `measure`, a program is dropped if PyTorch was faster."""
        super().__init__(*args)
        self._threads, self._measure = threads, measure
        self._modes: dict[bool, _Mode] = {}
        self._state_may_differ = True
        # A hand-written step() could touch the model, so it cannot be run ahead of the kernels.
        self._schedules_ahead = is_library_module(getattr(getattr(self.scheduler, "step", None), "__module__", "torch"))

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._state_may_differ = True

    def begin_evaluation(self) -> None:
        super().begin_evaluation()
        self._state_may_differ = True

    def _train(self, chunk: Chunk, first: int = 0) -> Work:
        while first < chunk.steps:
            step = self._step_for(chunk, training=True)
            if step is False:
                yield from super()._train(chunk, first)
                return
            assert isinstance(chunk, TableChunk)
            step = step or self._capture_training(chunk, first)
            if step is None:
                first += 1
                yield None
                continue
            count = chunk.steps - first if self._schedules_ahead or not self.steps_scheduler else 1
            yield from self._train_compiled(step, chunk, first, count)
            first += count

    def _train_compiled(self, step: CompiledStep, chunk: TableChunk, first: int, count: int) -> Work:
        keys, settings = self.step_key(np.arange(count, dtype=np.uint64)), optimizers.settings(self.optimizer)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        if self.steps_scheduler:
            for _ in range(count - 1):
                self.schedule_step()
                settings += optimizers.settings(self.optimizer)
        else:
            self.steps += count - 1
        run = Run(step, chunk, first, keys, settings)
        yield from self._execute(step, run)
        self.schedule_step()
        self._loss_sum += float(run.loss_sum[0]) * chunk.batch_size
        self._examples += count * chunk.batch_size
        self._state_may_differ |= not self._schedules_ahead
        self.fused = True

    def _predict(self, chunk: Chunk, first: int = 0) -> Work:
        while first < chunk.steps:
            step = self._step_for(chunk, training=False)
            if step is False:
                yield from super()._predict(chunk, first)
                return
            assert isinstance(chunk, TableChunk)
            if step := step or self._capture_evaluation(chunk, first):
                yield from self._predict_compiled(step, chunk, first)
                return
            first += 1

    def _predict_compiled(self, step: CompiledStep, chunk: TableChunk, first: int) -> Work:
        count = chunk.steps - first
        run = Run(step, chunk, first, self.evaluation_key(np.arange(count, dtype=np.uint64)), [])
        yield from self._execute(step, run)
        typed = [output.to(value.dtype) for output, value in zip(run.outputs, step.outputs, strict=True)]
        structure = self._modes[False].output_structures[_shape_of(chunk)]
        outputs = pytree.tree_unflatten(typed, structure) if typed else None
        targets, loss = chunk.targets(first, self.placement), float(run.loss_sum[0]) / count
        if self.task.step is None:
            targets = fit_targets(self._loss_name, outputs, targets)
        self._add_prediction(loss, outputs, targets, count * chunk.batch_size, count)

    def _execute(self, step: CompiledStep, run: Run) -> Work:
        if run.steps * step.seconds < _HANDOVER_SECONDS:
            self._threads.run_here(run)
        else:
            future = self._threads.submit(run)
            yield future
            future.result()

    def _step_for(self, chunk: Chunk, training: bool) -> Any:
        """The compiled step for a chunk, None if it is worth capturing, or False if PyTorch must run it."""
        obstacle = optimizers.obstacle(self.optimizer) if training else None
        if obstacle or not isinstance(chunk, TableChunk):
            self.reasons[training] = obstacle or "its batches hold more than tensors with a row for each example"
            self._state_may_differ = True
            return False
        mode = self._modes.get(training)
        if mode is None or self._state_may_differ:
            state, optimizer = self._python_state(), optimizers.structure(self.optimizer)
            outdated = mode is None or state.difference(mode.state) or optimizer != mode.optimizer
            if mode is None or outdated or not all(step.is_current for step in mode.steps.values()):
                self._modes[training] = _Mode(state, optimizer, refusals=mode.refusals if mode else {})
            mode, self._state_may_differ = self._modes[training], False
        shape = _shape_of(chunk)
        if shape not in mode.steps:
            if len(mode.steps) + len(mode.refusals) >= _MOST_SHAPES:
                self.reasons["shapes"] = f"its batches come in more than {_MOST_SHAPES} shapes"
            elif mode.refusals.get(shape, 0) < _ATTEMPTS:
                return None
            self._state_may_differ = True
            return False
        return mode.steps[shape]

    def _python_state(self) -> PythonState:
        hooks = torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks
        return PythonState(self.model, self.loss_function, self.task.step, hooks)

    def _capture_training(self, chunk: TableChunk, first: int) -> CompiledStep | None:
        batch = chunk.batch(first, self.placement)
        capture = _Capture(self, batch, self._modes[True].state)
        with self._stepping(batch, chunk):
            with capture.recorder:
                loss = self.forward(batch)[0]
            capture.finish([loss])
            loss = self._backward(loss)
        self._clip()
        capture.stop_clock()

        def compile_step() -> CompiledStep:
            step = CompiledStep(capture.graph, chunk.batch_size, True, self)
            if any(weight.grad is not None and weight not in step.gradients for weight in self._parameters):
                raise Unsupported("a parameter gets a gradient that the recording does not explain")
            keys = self.step_key(np.zeros(1, np.uint64))
            step.check(
                Run(step, chunk, first, keys, optimizers.settings(self.optimizer)),
                [loss],
                capture.buffers,
                self._time_limit(capture),
            )
            return step

        step = self._adopt(capture, chunk, True, compile_step)
        if step is None:
            self.optimizer.step()
            self._count_step(loss, chunk.batch_size)
        for parameter in self._parameters:
            parameter.grad = None
        return step

    def _capture_evaluation(self, chunk: TableChunk, first: int) -> CompiledStep | None:
        batch = chunk.batch(first, self.placement)
        capture = _Capture(self, batch, self._modes[False].state)
        seed_everything(self.evaluation_key())
        with torch.no_grad(), CounterDropout(), capture.recorder:
            loss, outputs, targets = self.forward(batch, with_loss=False)
        has_loss = self.task.step is not None
        parts, structure = pytree.tree_flatten(outputs if self.task.metrics or not has_loss else [])
        results = [loss, *parts] if has_loss else parts
        capture.finish(results)
        capture.stop_clock()

        def compile_step() -> CompiledStep:
            step = CompiledStep(capture.graph, chunk.batch_size, has_loss, None)
            keys = self.evaluation_key(np.zeros(1, np.uint64))
            step.check(Run(step, chunk, first, keys, []), results, capture.buffers, self._time_limit(capture))
            self._modes[False].output_structures[_shape_of(chunk)] = structure
            return step

        step = self._adopt(capture, chunk, False, compile_step)
        if step is None:
            self._add_prediction(loss, outputs, targets, chunk.batch_size)
        return step

    def _time_limit(self, capture: "_Capture") -> float:
        return max(capture.seconds, _MEASURABLE_SECONDS) if self._measure else math.inf

    def _adopt(
        self, capture: "_Capture", chunk: TableChunk, training: bool, compile_step: Callable[[], CompiledStep]
    ) -> CompiledStep | None:
        mode, shape = self._modes[training], _shape_of(chunk)
        try:
            if capture.recorder.problem:
                raise Unsupported(capture.recorder.problem)
            if changed := mode.state.difference(self._python_state()):
                raise Unsupported(f"its forward pass changes Python state ({changed})")
            step = compile_step()
        except Exception as error:
            refusal = error if isinstance(error, Unsupported) else f"it could not be compiled ({error!r})"
            mode.refusals[shape] = mode.refusals.get(shape, 0) + 1
            self.reasons[training, shape] = str(refusal) if training else f"in evaluation, {refusal}"
            self._state_may_differ = True
            return None
        self.reasons.pop((training, shape), None)
        mode.refusals.pop(shape, None)
        mode.steps[shape] = step
        return step


class _Capture:
    """One recorded pass, with the buffers as they were before it and the time that it took."""

    def __init__(self, learner: Learner, batch: Any, state: PythonState) -> None:
        self.buffers = {buffer: buffer.clone() for buffer in learner.model.buffers() if type(buffer) is Tensor}
        self.recorder = Recorder(pytree.tree_leaves(batch), state.tensors, RULES)
        self._start = time.perf_counter()

    def finish(self, outputs: list[Any]) -> None:
        self.graph = self.recorder.finish(outputs)

    def stop_clock(self) -> None:
        self.seconds = time.perf_counter() - self._start


def _shape_of(chunk: TableChunk) -> Hashable:
    return chunk.batch_size, chunk.table.layout
