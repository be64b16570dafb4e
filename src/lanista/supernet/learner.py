"""Training a supernet. A method says which paths each batch takes; only what they use is updated.

On several ranks, each takes a whole batch and its own paths in a round, and the weights that all hold are kept alike.
"""

import collections
import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import UsageError
from lanista.exploration.strategy import Strategy
from lanista.fusion.backends import Backends
from lanista.parallel.buckets import Buckets
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.collectives.group import Group
from lanista.runtime.seeding import seed_everything
from lanista.space.choose import Choose
from lanista.space.decisions import Decision, choices_of
from lanista.supernet.bank import Cut
from lanista.supernet.calibration import calibrating, live_norms
from lanista.supernet.net import Candidate, Supernet
from lanista.supernet.partition import Partition
from lanista.training.batches import Chunk
from lanista.training.feed import Reader
from lanista.training.learner import Work
from lanista.training.sources import as_source, batches_in
from lanista.training.task import Task

Batch = tuple[Chunk, int]
_ROUNDS_PER_DEAL, _BATCHES_TO_CALIBRATE, _BUCKET_BYTES = 32, 4, 2**23


class SupernetLearner(RankLearner, ABC):
    divides = False
    """Whether its paths can be drawn from a part of the options."""

    def __init__(self, group: Group, net: Supernet, task: Task, seed: int, backends: Backends) -> None:
        super().__init__(group, net.bank, task, Choose(refuse), seed, backends)
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise UsageError("LBFGS moves all its weights together, so it cannot train shared ones.")
        self.net, self.shared = net, "a supernet"
        self.partition = Partition(net, group, self.optimizer, self.divides)
        net.bank.on_growth = self._grown
        self._round: list[Batch] = []
        self._recent: collections.deque[Batch] = collections.deque(maxlen=_BATCHES_TO_CALIBRATE)
        self._rounds = self._batches = 0
        """In this epoch."""
        self._buckets: Buckets | None = None
        self._active: nn.Module = net.bank
        self._validation = Reader(task.valid, "valid", seed, shuffle=True)
        self._batches_per_epoch = task.steps_per_epoch or _count_batches(task, self.batch_size)

    @abstractmethod
    def paths(self, key: str) -> list[Candidate]:
        """For one batch. `key` is a seed that no other batch has."""

    def strategy(self, given: Strategy) -> Strategy:
        """What proposes the trials once the supernet is trained."""
        return given

    def representative(self) -> Candidate:
        """The path whose scores go in the history."""
        return self.paths(f"{self.seed} validation")[0]

    @property
    def done(self) -> float:
        """The share of the training that is over. For a stream of unknown length, that moves an epoch at a time."""
        within = self._batches / self._batches_per_epoch if self._batches_per_epoch else 0.999
        return (len(self.history) + min(within, 1.0)) / self.task.epochs

    def forward(self, batch: Any, with_loss: bool = True) -> tuple[Any, Any, Any]:
        self.model = self._active
        try:
            return super().forward(batch, with_loss)
        finally:
            self.model = self.net.bank

    def step_key(self, ahead: Any = 0) -> Any:
        return super().step_key(ahead + self.group.rank)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._rounds = self._batches = 0
        self._recent.clear()
        self._held_out = self._validation_batches()
        if self.net.whole is not None:
            self.net.whole.model.train()

    def begin_evaluation(self) -> None:
        if self._round:
            self._take_round()
            self._loss_sum = float(self._loss_sum)
        self._end_training_pass()
        super().begin_evaluation()
        self.net.attempt(functools.partial(self._calibrate, self.representative()))

    def checkpoint(self) -> dict[str, Any]:
        self.partition.collect()
        return super().checkpoint() | {"layout": self.net.bank.layout()}

    def restore(self, state: dict[str, Any]) -> None:
        bank, is_channels_last = self.net.bank, self.net.bank.is_channels_last
        bank.adopt(state["layout"], state["model"]["weights"])
        super().restore(state)
        bank.is_channels_last = is_channels_last  # values were loaded, and not how they lay

    def close(self) -> None:
        self.net.bank.on_growth = lambda key, widen: None
        self._drop_buckets()

    def _before_round(self, batches: list[Batch]) -> None:
        """For a method that learns something besides the weights."""

    def _end_training_pass(self) -> None:
        """The same, once an epoch."""

    def _train(self, chunk: Chunk, first: int = 0) -> Work:
        for step in range(first, chunk.steps):
            self._round.append((chunk, step))
            if len(self._round) == self.group.size:
                self._take_round()
                yield None

    def _take_round(self) -> None:
        batches, self._round, rank = self._round, [], self.group.rank
        if self._rounds % _ROUNDS_PER_DEAL == 0:
            self._deal(batches[0])
        self._before_round(batches)
        # Where candidates are built, every rank builds them all, so that its bank grows and is updated as the others'.
        ranks = range(len(batches)) if self.net.whole is None else range(len(batches))[rank : rank + 1]
        paths = {one: self.paths(f"{self.seed} {self.steps + one}") for one in ranks}
        losses = torch.zeros(len(batches), dtype=torch.float64, device=self.placement.device)
        if rank in paths:
            losses[rank] = self.net.attempt(functools.partial(self._accumulate, paths[rank], batches[rank]))
            self._clip()
        else:
            self.net.bank.forget_gradients()
        self._average(len(batches))
        used: dict[str, set[Cut]] = collections.defaultdict(set)
        for key, cut in (item for some in paths.values() for path in some for item in path.cuts.items()):
            used[key].add(cut)
        with self.net.bank.updating_only(used, self.optimizer.state):
            self.optimizer.step()
        for (chunk, step), loss in zip(batches, self.group.all_reduce(losses), strict=True):
            self._count_step(loss, chunk.size(step))
        self._recent.extend(batches)
        self._rounds, self._batches = self._rounds + 1, self._batches + len(batches)

    def _deal(self, batch: Batch) -> None:
        self.partition.deal(f"{self.seed} {self.steps}")

    def _accumulate(self, paths: list[Candidate], batch: Batch) -> Tensor:
        """The sum of the paths' gradients, and the mean of their losses."""
        losses = []
        with self._passing(batch) as loss_of:
            for path in paths:
                try:
                    loss = loss_of(path)
                    is_weightless = isinstance(loss, Tensor) and not loss.requires_grad
                    losses.append(loss if is_weightless else self._backward(loss))
                except Exception as error:
                    if path.trace:
                        error.add_note(f"The supernet was training the candidate {choices_of(path.trace)}.")
                    raise
        return torch.stack(losses).mean()

    @contextlib.contextmanager
    def _passing(self, batch: Batch) -> Iterator[Callable[[Candidate], Tensor]]:
        """Gives the function from a path to its training loss on this batch."""
        chunk, step = batch

        def loss_of(path: Candidate) -> Tensor:
            seed_everything(self.step_key())
            self._active = self.net.activate(path)
            if not self._active.training:
                self._active.train()
            return self.forward(chunk.batch(step, self.placement))[0]

        with self._stepping(chunk.batch(step, self.placement), chunk):
            yield loss_of

    def _average(self, count: int) -> None:
        if self.group.size == 1:
            return
        common = [one for one in self._parameters if one.requires_grad and self.partition.is_common(one)]
        if common:
            self._buckets = self._buckets or Buckets(common, self._bucket_group, _BUCKET_BYTES, None)
            self._buckets.arm()
            self._buckets.finish(self.group.all_reduce)
        # An option takes the whole gradient of its batch, so beside those the common weights take the sum.
        if common and not self.partition.is_divided:
            torch._foreach_div_([one.grad for one in common if one.grad is not None] or [torch.zeros(())], count)

    @functools.cached_property
    def _bucket_group(self) -> Group:
        """Between machines, buckets are summed on another thread while this one agrees on which were used."""
        return self.group.twin()

    def _drop_buckets(self) -> None:
        if self._buckets is not None:
            self._buckets.close()
        self._buckets = None

    def _calibrate(self, path: Candidate) -> None:
        with torch.no_grad():
            self._active = self.net.activate(path)
            with calibrating(live_norms(self._active)) as expect:
                for chunk, step in self._recent:
                    expect(chunk.size(step))
                    self.forward(chunk.batch(step, self.placement), with_loss=False)

    def _validation_batches(self) -> Iterator[Batch]:
        """Without end. A batch of one example is left out where there are others, as batch norm cannot take it."""
        while True:
            is_first = True
            for chunk in self._validation.chunks(self.batch_size, len(self.history)):
                yield from ((chunk, step) for step in range(chunk.steps) if is_first or chunk.size(step) > 1)
                is_first = False

    def _grown(self, key: str, widen: Callable[[Tensor], Tensor] | None) -> None:
        bank, weight = self.net.bank, self.net.bank[key]
        self._drop_buckets()
        if widen is not None:
            weight.grad, state = None, self.optimizer.state.get(weight, {})
            state.update({name: widen(one) for name, one in state.items() if torch.is_tensor(one) and one.ndim})
            return
        self._parameters.append(weight)
        if weight.requires_grad:
            # It joins the group of the weight whose name ends most like its own.
            names = {one: name.split(".")[::-1] for name, one in bank.named_parameters()}

            def likeness(member: nn.Parameter) -> tuple[bool, ...]:
                return member.ndim == weight.ndim, *map(str.__eq__, names[member], names[weight])

            groups = (group for group in self.optimizer.param_groups if group["params"])
            max(groups, key=lambda group: max(map(likeness, group["params"])))["params"].append(weight)


def refuse(decision: Decision) -> Any:
    if decision.values is not None and not decision.values[1:2]:
        return decision.values[0]
    raise UsageError(
        f"Choice {decision.name!r} is a setting of training, and candidates that share weights are trained together. "
        "Fix its value, or search it with fresh weights, or with weights=InheritedWeights()."
    )


def _count_batches(task: Task, batch_size: int) -> int | None:
    batches = batches_in(as_source(task.train, "train"), batch_size)
    return None if batches == math.inf else math.ceil(batches)
