"""The learner that the batched back end steps."""

import contextlib
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from lanista.errors import Unsupported
from lanista.fusion.batched.bounds import ConfinedLearner
from lanista.fusion.batched.calls import Repeatable
from lanista.fusion.batched.tape import Tape
from lanista.fusion.batched.troupe import Seat, Troupe
from lanista.fusion.shared.prefix import Prefix
from lanista.fusion.tracing import Capture, Footprint, Fused, Steps, TracingLearner
from lanista.training.batches import Table, TableChunk

# Each shape of batch keeps working copies of the trained weights, and a model this large keeps a GPU busy anyway.
_MOST_COPIED_BYTES = 256 * 2**20
_HARMLESS_WARNINGS = ".*(batching rule|single contiguous chunk|Synchronization debug mode)"
_DONE: "Future[None]" = Future()
_DONE.set_result(None)


class BatchedLearner(TracingLearner[Seat], ConfinedLearner):
    wanted = Repeatable()
    optimizer_kinds = SGD, Adam, AdamW

    def __init__(self, *args: Any, troupe: Troupe) -> None:
        super().__init__(*args, measure=False)
        self.troupe = troupe

    def _capture_evaluation(self, chunk: TableChunk, first: int) -> Seat | None:
        with self._confined():
            return super()._capture_evaluation(chunk, first)

    def _find(self, table: Table, training: bool) -> Prefix | None:
        with self._confined():
            return super()._find(table, training)

    def _idle_weights(self, table: Table) -> set[str]:
        with self._confined():
            return super()._idle_weights(table)

    def _compute(self, prefix: Prefix, training: bool, table: Table, rows: Tensor) -> list[Tensor]:
        with self._confined():
            return super()._compute(prefix, training, table, rows)

    def _compile(self, capture: Capture) -> Seat:
        trained_bytes = sum(weight.nbytes for weight in self._parameters if weight.grad is not None)
        if capture.training and trained_bytes * (len(self._modes[True].steps) + 1) > _MOST_COPIED_BYTES:
            raise Unsupported("it is too large to gain from batching")
        if any(value.shape[:1] != (capture.chunk.batch_size,) for value in capture.graph.outputs[capture.has_loss :]):
            raise Unsupported("an output has no batch dimension")
        with _quietly():
            tape = Tape(capture, self)
        each = tape.activation_bytes
        self.footprint = max(self.footprint, Footprint(each, self.troupe.most_bytes(each)))
        return Seat(tape)

    def _run(self, step: Seat, steps: Steps) -> Fused:
        request = self.troupe.ask(step, steps)
        yield _DONE  # so that the rest of the cohort asks too
        with _quietly():
            outcome = self.troupe.answer(request)
        self.timings.add("batched", request.seconds)
        if isinstance(outcome, Exception):
            raise outcome
        if step.tape.setback:
            self.reasons["batched"] = step.tape.setback
        return outcome


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """For calls that are ours, not the user's: no mode watches them, and PyTorch's advice on them is muted."""
    with torch._C.DisableTorchFunction(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
        yield
