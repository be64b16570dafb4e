"""A learner whose paths take one option of each decision, and so can run on the compiled kernels."""

import functools
import time
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lanista.errors import Unsupported
from lanista.fusion.optimizers import only_sets_rates
from lanista.runtime.startup import importing
from lanista.supernet.learner import Batch, SupernetLearner
from lanista.supernet.net import Candidate
from lanista.training.batches import TableChunk

if TYPE_CHECKING:
    from lanista.supernet.kernel_training import KernelGradients

# Recording and checking every option is paid back after about this many steps.
_BREAK_EVEN_STEPS = 200


class PathLearner(SupernetLearner):
    _kernels: "KernelGradients | None" = None
    _has_tried = False

    def _deal(self, batch: Batch) -> None:
        if not self._has_tried:  # while every rank still holds all the weights
            self._has_tried = True
            self._compile(*batch)
        elif self._kernels is not None and not self._rounds and self._kernels.is_stale():
            self._kernels, self.reasons["kernels"] = None, "the model's Python state changed between epochs"
        super()._deal(batch)
        if self._kernels is not None and (self.group.size > 1 or not self._rounds):
            self._kernels.rebind()

    def _accumulate(self, paths: list[Candidate], batch: Batch) -> Tensor:
        if self._kernels is None or not self._kernels.takes(batch[0]):
            return super()._accumulate(paths, batch)
        self.fused = True
        return self._kernels.accumulate(paths, *batch, self.step_key())

    def _compile(self, chunk: Any, step: int) -> None:
        backends = self.backends
        steps = (self._batches_per_epoch or _BREAK_EVEN_STEPS) * self.task.epochs / self.group.size
        if not (backends.fuse and self.net.suits_kernels):
            return
        if not isinstance(chunk, TableChunk) or (steps < _BREAK_EVEN_STEPS and backends.fuse != "always"):
            return
        first = TableChunk(chunk.table, chunk.rows[step : step + 1])
        plain = functools.partial(super()._accumulate, batch=(first, 0))
        seconds = []
        for at in range(3):
            paths, start = self.paths(f"race {at}")[:1], time.perf_counter()
            self.net.attempt(functools.partial(plain, paths))
            seconds.append(time.perf_counter() - start)

        def checked() -> "KernelGradients":
            kernels = self._kernels_for(first)
            is_slower = kernels.check(first, self.step_key(), plain) > min(seconds)
            if is_slower and backends.fuse != "always" and not backends.deterministic:
                raise Unsupported("PyTorch was faster than the kernels")
            return kernels

        self._kernels, reason = self.net.try_kernels(checked, lambda here: any(self.group.gather_objects(here)))
        if reason is not None:
            self.reasons["kernels"] = reason

    def _kernels_for(self, chunk: TableChunk) -> "KernelGradients":
        with importing():
            from lanista.supernet.kernel_training import KernelGradients
            from lanista.supernet.recording import ModelState

        describe = functools.partial(ModelState, self._active, *self.other_roots)
        if self.steps_scheduler and not only_sets_rates(self.scheduler, describe):
            raise Unsupported("its scheduler may change the model at any step")
        return KernelGradients(self.net, chunk, lambda batch: self.forward(batch)[0], describe)
