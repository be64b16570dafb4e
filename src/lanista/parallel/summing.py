"""The learner of `DataParallel`: each rank sums the shares of the gradient, and takes the same step."""

from typing import Any

import torch
from torch import Tensor

from lanista.fusion.compiled.optimizers import Updater
from lanista.parallel.buckets import Buckets
from lanista.parallel.split_learner import SplitLearner
from lanista.training.batches import Chunk


class SummingLearner(SplitLearner):
    def __init__(
        self, *args: Any, accumulate: int, bucket_bytes: int, compression: torch.dtype | None, measures: bool
    ) -> None:
        super().__init__(*args, accumulate=accumulate)
        self._settings, self._measures = (bucket_bytes, compression), measures
        # Buckets leave at different moments on different ranks, so they cannot queue with the norms' collectives.
        self._channel = self.group.twin()
        for weight in self._outsiders:
            self.group.broadcast(weight)
        self._buckets: Buckets | None = None
        self._trained: list[Any] = []
        self._updater = Updater(self.optimizer) if self.backends.fuse and self.placement.device.type == "cpu" else None

    def _begin_last_backward(self) -> None:
        # Lazy layers have their shapes by now, and a schedule may have frozen or thawed some.
        weights = *self._parameters, *self._outsiders
        trained = [one for one in weights if one.requires_grad and not torch.nn.parameter.is_lazy(one)]
        if self._buckets is None or list(map(id, trained)) != list(map(id, self._trained)):
            if self._buckets is not None:
                self._buckets.close()
            self._buckets, self._trained = Buckets(trained, self._channel, *self._settings), trained
            if self._measures and trained:
                self._channel.use_fastest(self._buckets.largest)
                self._measures = False
        self._buckets.arm()
        self._mode.lend = self._buckets.lend

    def _gradients(self, chunk: Chunk, step: int) -> Tensor:
        loss, divisor = self._share_of_gradients(chunk, step)
        assert self._buckets is not None
        self._buckets.finish(self.group.all_reduce)
        for weight in self._trained if divisor != 1 else ():
            if weight.grad is not None:
                weight.grad /= divisor
        self._clip()
        return loss

    def _update(self) -> None:
        if self._updater is None or not self._updater.step():
            super()._update()

    def close(self) -> None:
        for weight in self._trained:
            weight.grad = None  # it would keep every rank's buckets
        if self._buckets is not None:
            self._buckets.close()
