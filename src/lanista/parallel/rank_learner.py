"""`RankLearner`: a learner that is one rank among several."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lanista.errors import UsageError
from lanista.fusion.backends import Backends
from lanista.runtime.collectives.group import Group
from lanista.space.choose import Choose
from lanista.training import saving
from lanista.training.batches import Chunk, TableChunk, map_tensors
from lanista.training.learner import Learner, Work
from lanista.training.task import Task


def start_alike(model: nn.Module, group: Group) -> None:
    """Under torchrun, each rank has built a model of its own. All take rank 0's weights."""
    if group.is_launched:
        return
    tensors = [one for one in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(one)]
    shapes = [(one.shape, one.dtype) for one in tensors]
    if any(theirs != shapes for theirs in group.gather_objects(shapes)):
        raise UsageError("The ranks have built models with different weights or buffers.")
    for tensor in tensors:
        group.broadcast(tensor)


class RankLearner(Learner):
    """Every rank has one, which is given the same batches and ends each epoch with the same model and history."""

    def __init__(self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends):
        super().__init__(model, task, choose, seed, backends.device)
        self.group, self.backends = group, backends
        self._places: list[int] = []

    def settle(self) -> None:
        """Finish any updates that are in flight, so that scores and checkpoints are of weights that have them all."""

    def begin_evaluation(self) -> None:
        self.settle()
        super().begin_evaluation()
        self._places = []

    def end_epoch(self) -> None:
        self.settle()
        super().end_epoch()

    def _predict(self, chunk: Chunk, first: int = 0) -> Work:
        """The ranks take whole batches in turn."""
        for step in range(first, chunk.steps):
            if self._batches_predicted % self.group.size != self.group.rank:
                self._batches_predicted += 1
                continue
            self._places.append(self._batches_predicted)
            is_table = isinstance(chunk, TableChunk)
            yield from super()._predict(TableChunk(chunk.table, chunk.rows[step : step + 1]) if is_table else chunk)  # type: ignore[union-attr]

    def scores(self) -> dict[str, float]:
        def moved(move: Callable[[torch.Tensor], torch.Tensor], prediction: Any) -> Any:
            return type(prediction)(**map_tensors(move, vars(prediction)))

        mine = {place: moved(_own_copy, one) for place, one in zip(self._places, self._predictions, strict=True)}
        everyone = {place: one for theirs in self.group.gather_objects(mine) for place, one in theirs.items()}
        self._predictions = [
            moved(lambda part: part.to(self.placement.device), everyone[at]) for at in sorted(everyone)
        ]
        # A metric may be random, and a schedule may follow it.
        return self.group.broadcast_object(super().scores() if self.group.rank == 0 else None)

    def checkpoint(self) -> dict[str, Any]:
        """All ranks are asked at once, between epochs, and rank 0's answer is saved."""
        return saving.learner_state(self)

    def resume(self, state: Any) -> None:
        """All ranks are asked at once, and only rank 0 has the state."""
        self.restore(self.group.broadcast_object(state))

    def restore(self, state: dict[str, Any]) -> None:
        """Every rank is given the same, perhaps from another number of workers."""
        saving.load_learner_state(self, state)

    def conclude(self) -> None:
        """All ranks are asked at once, after the last epoch."""

    def close(self) -> None:
        """Leave nothing of the run on the user's model, also after an error."""


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)  # a view would be pickled with all of its base
