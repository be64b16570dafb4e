"""A learner that works out its rank's share of the gradient of a whole batch."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported, UsageError
from lanista.graph.copying import copy_model
from lanista.parallel.borders import Borders
from lanista.parallel.rank_learner import RankLearner
from lanista.parallel.rehearsal import rehearse
from lanista.parallel.shards import Gather, Shard, evenly, length_of, rows_of
from lanista.parallel.split_batch import SplitBatch
from lanista.runtime.seeding import private_generators, seed_everything
from lanista.training.batches import Chunk, TableChunk, map_tensors


class _Seen(BaseException):
    """Ends a pass once the model's inputs are known."""


class _Breach(Exception):
    """Ends a split pass that has to be taken again whole."""


class SplitLearner(RankLearner):
    """One of PyTorch's losses is taken on the rank's own rows. Any other, and a step function, runs on the whole batch
    in every rank, and only the calls of the model itself are split and gathered.
    """

    def __init__(self, *args: Any, accumulate: int = 1) -> None:
        super().__init__(*args)
        may_time = bool(self.backends.fuse) and not self.backends.deterministic
        self._accumulate, self._mode = accumulate, SplitBatch(self.group, may_time)
        self._gathers = self.task.step is not None or self._loss_name is None
        self._can_split: bool | None = None
        self._is_on_trial = False
        self._latest_shard: Shard | None = None
        if accumulate > 1 and self.task.step is None and self._loss_name is None:
            raise UsageError(
                "accumulate needs one of PyTorch's losses, or a step function: another may not be a sum over examples."
            )

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._dropouts = self._mode  # type: ignore[assignment]

    def _begin_last_backward(self) -> None:
        """From here on, a gradient that autograd finishes is this rank's whole share."""

    def _share_of_gradients(self, chunk: Chunk, step: int) -> tuple[Tensor, float]:
        """Leaves in each `.grad` this rank's share. Returns the batch's loss, and what to divide the shares' sum by."""
        batch, length = chunk.batch(step, self.placement), chunk.size(step)
        if self._can_split is None:
            self._can_split = self._rehearse(batch)
            if self._can_split and self._gathers:
                return self._first_gathered_step(chunk, step)
        counts = evenly(
            length, min(length, self._accumulate if isinstance(chunk, TableChunk) or self._can_split else 1)
        )
        # A step function that is not split may leave whole gradients of its own in `.grad`.
        sharing = self.group.size if self._can_split else 1
        total: Any = 0.0
        first, denominator, is_sum = 0, 0.0, False
        with self._stepping(batch, chunk):
            for count in counts:
                part = batch if count == length else rows_of(batch, slice(first, first + count), length)
                if first:
                    seed_everything(self.step_key())
                loss, size = self._loss_of(part, count, first, length)
                first, is_sum = first + count, size == 0 and not loss.isnan()
                weight = 1.0 if len(counts) == 1 or is_sum else size
                if first == length:
                    self._begin_last_backward()
                # Checkpointed blocks run again in here.
                self._mode.shard = self._latest_shard
                self._backward(loss * (weight / sharing) if isinstance(loss, Tensor) else loss)
                self._mode.shard = None
                total, denominator = total + (loss.detach() * weight if weight else 0), denominator + weight
        divisor = 1.0 if is_sum else denominator
        return torch.as_tensor(total) / divisor, (divisor or 1.0) * (self.group.size // sharing)

    def _first_gathered_step(self, chunk: Chunk, step: int) -> tuple[Tensor, float]:
        """What a step function does with the model shows only when it runs, and it may not be safe to run for show."""
        buffers = [(one, one.clone()) for one in self.model.buffers() if not nn.parameter.is_lazy(one)]
        self._is_on_trial = True
        try:
            return self._share_of_gradients(chunk, step)
        except _Breach:
            self._can_split = False
        for buffer, before in buffers:
            buffer.detach().copy_(before)
        return self._share_of_gradients(chunk, step)

    def _check(self, breach: str | None) -> None:
        if self._is_on_trial:
            self._is_on_trial = False
            if not self._agree_to_split(breach):
                raise _Breach
        elif breach:
            raise UsageError(
                f"The batch cannot be split among workers, because in step {self.steps + 1} {breach}. If the first "
                "step does so too, every worker takes the whole batch."
            )

    def _loss_of(self, batch: Any, count: int, first: int, whole: int) -> tuple[Any, float]:
        mode, self._latest_shard = self._mode, None
        mode.losses, mode.drawn = [], []
        if self._gathers:
            with self._splitting_calls(count, first, whole) as borders:
                loss = self.forward(batch)[0]
            self._check(borders.breach(loss))
            return loss, count
        is_split = self._can_split and count >= self.group.size
        shard = Shard.of(count, self.group, first, whole) if is_split else Shard([count], 0, first, whole)
        self._latest_shard = mode.shard = shard
        loss = self.forward(shard.take(batch) if is_split else batch)[0]
        return loss, mode.losses[-1][1] if mode.losses else count

    @contextlib.contextmanager
    def _splitting_calls(self, count: int, first: int, whole: int) -> Iterator[Borders]:
        mode, depth, borders = self._mode, 0, Borders()

        def split(model: nn.Module, args: Any, kwargs: Any) -> Any:
            nonlocal depth
            depth, length = depth + 1, length_of((args, kwargs))
            # With one row, a model that ends in squeeze() would give no rows to gather.
            if depth > 1 or not self._can_split or length < 2 * self.group.size:
                return None
            place = (first, whole) if length == count else ()
            mode.shard = self._latest_shard = Shard.of(length, self.group, *place)
            borders.enter()
            return map_tensors(torch.clone, mode.shard.take((args, kwargs)))

        def gather(model: nn.Module, args: Any, outputs: Any) -> Any:
            nonlocal depth
            depth, shard = depth - 1, mode.shard
            if depth or shard is None:
                return None
            mode.shard = None
            outputs = pytree.tree_map_only(
                Tensor, lambda part: Gather.apply(part, shard, self.group) if part.ndim else part, outputs
            )
            borders.leave((outputs, mode.losses))
            return outputs

        with (
            self.model.register_forward_pre_hook(split, with_kwargs=True, prepend=True),
            self.model.register_forward_hook(gather),
        ):
            yield borders

    def _rehearse(self, batch: Any) -> bool:
        """Whether the model's calls can be split. If not, every rank takes the whole batch."""
        try:
            with self.precision():
                rehearse(self.model, self._inputs_for(batch), self._mode, self._gathers)
        except Unsupported as refusal:
            return self._agree_to_split(str(refusal))
        return self._agree_to_split(None)

    def _agree_to_split(self, reason: str | None) -> bool:
        if reason := next(filter(None, self.group.gather_objects(reason)), None):
            self.reasons["split"] = f"every worker takes the whole batch, because {reason}"
            if self.group.rank == 0 and self.group.size > 1:
                warnings.warn(f"Training is no faster than on one worker: {self.reasons['split']}.", stacklevel=2)
        return reason is None

    def _inputs_for(self, batch: Any) -> tuple[Any, Any]:
        def stop(model: nn.Module, args: Any, kwargs: Any) -> None:
            raise _Seen((args, kwargs))

        spare = copy.copy(self)
        spare.model = copy_model(self.model)
        spare.model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
        try:
            with private_generators():
                spare.forward(map_tensors(torch.clone, batch))
        except _Seen as seen:
            return seen.args[0]
        raise Unsupported("the step function calls parts of the model, and never the model itself")
