"""The learners of one rank: copies of the central model, each with an optimizer of its own."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import UsageError
from lanista.fusion.batched.troupe import Troupe
from lanista.fusion.shared.learner import SharingLearner
from lanista.graph.copying import copy_model
from lanista.parallel.averaging.batched import SeatedLearner
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.startup import without_loading_dynamo
from lanista.runtime.threads import KernelThreads
from lanista.training.learner import Learner

# Some optimizers keep state in their groups, so a schedule's other entries are not passed on.
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay", "dampening", "eps")


class Replicas(list[Learner]):
    """They have no scheduler. The central learner's counts every batch, so its meaning is the same for any number."""

    def __init__(self, central: RankLearner, trainable: Sequence[str], threads: KernelThreads) -> None:
        """`trainable` names the weights that the central optimizer was offered."""
        super().__init__()
        self._central, self._trainable, self._threads = central, set(trainable), threads
        self._task = dataclasses.replace(central.task, scheduler=None)
        fuse, device = central.backends.fuse, central.placement.device
        self.troupe = Troupe(device) if fuse == "batched" or (fuse and device.type == "cuda") else None
        self.tied: list[str] = []
        """The names of the weights that corrections apply to."""
        self.saved_states: list[Any] = []
        """From a checkpoint, of the optimizers of all ranks."""

    def restart(self, count: int) -> None:
        """Have `count` of them, all equal to the central model. New ones copy the optimizer state of others."""
        central = self._central
        del self[count:]
        states = self.saved_states or (self.optimizer_states() if len(self) < count else [])
        for seat in range(len(self), count):
            self.append(self._new(seat))
            if states:
                state = states[(count * central.group.rank + seat) % len(states)]
                self[-1].optimizer.load_state_dict(copy.deepcopy(state))
        self.saved_states = []
        tensors, self._numbers = _tensors(central.model), _numbers(central.model)
        self.tied = [name for name, one in tensors.items() if isinstance(one, nn.Parameter) and one.requires_grad]
        for replica in self:
            _set_tensors(replica.model, tensors)
            _set_numbers(replica.model, self._numbers)
            self.follow_schedule(replica)
            replica.begin_epoch()

    def tied_weights(self, learner: Learner) -> list[Tensor]:
        return [learner.model.get_parameter(name) for name in self.tied]

    def follow_schedule(self, replica: Learner) -> None:
        if self._central.scheduler is None:
            return
        groups = self._central.optimizer.param_groups
        if len(groups) != len(replica.optimizer.param_groups):
            raise UsageError("Under ModelAveraging, a scheduler cannot add parameter groups. Make them all at first.")
        for ours, theirs in zip(groups, replica.optimizer.param_groups, strict=True):
            theirs.update({key: ours[key] for key in _SCHEDULED if key in ours})

    def optimizer_states(self) -> list[Any]:
        with without_loading_dynamo():
            return [replica.optimizer.state_dict() for replica in self]

    def merge_the_rest(self) -> None:
        """Give the central model what changed without corrections: the mean of buffers, and one learner's numbers."""
        model, group = self._central.model, self._central.group
        if any(weight.grad is not None for weight in model.parameters()):
            raise UsageError(
                "ModelAveraging trains copies of the model, so `step` must use the model that it is given."
            )
        tensors, own = _tensors(model), [_tensors(replica.model) for replica in self]
        untied = [name for name in own[0] if name not in self.tied]
        changed = [name for name in untied if any(_differ(tensors.get(name), theirs[name]) for theirs in own)]
        numbers = {key: value for key, value in _numbers(self[0].model).items() if self._numbers.get(key) != value}
        everyone = group.gather_objects((changed, numbers))
        names = sorted({name for theirs, _ in everyone for name in theirs})
        _set_tensors(model, {name: self._mean([theirs[name] for theirs in own]) for name in names})
        _set_numbers(model, everyone[0][1])

    @torch.no_grad()
    def _mean(self, tensors: Sequence[Tensor]) -> Tensor:
        """Over all ranks. Counters have no mean, so they take the first learner's value."""
        group, first = self._central.group, tensors[0]
        if not first.is_floating_point():
            return group.broadcast(first.clone())
        total = group.all_reduce(torch.stack(list(tensors)).sum(0, dtype=torch.float64))
        return (total / (len(tensors) * group.size)).to(first.dtype)

    def _new(self, seat: int) -> Learner:
        central = self._central
        model = copy_model(central.model)
        for name, weight in model.named_parameters():
            weight.requires_grad = name in self._trainable
        arguments = model, self._task, central.choose, central.seed
        replica: Learner
        if self.troupe is not None:
            replica = SeatedLearner(*arguments, central.placement.device, troupe=self.troupe)
            replica.seat = seat
        else:
            replica = central.backends.learner(*arguments, self._threads)
        own = set(model.parameters())
        if not all(weight in own for group in replica.optimizer.param_groups for weight in group["params"]):
            raise UsageError(
                "ModelAveraging trains copies of the model, so optimizer(parameters, choose) must make a new "
                "optimizer of the parameters that it is given."
            )
        if central.steps_scheduler and isinstance(replica, SharingLearner):
            replica.follow(central.scheduler)
        replica.history = central.history  # so that its errors name the epoch
        return replica


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def _differ(first: Tensor | None, second: Tensor) -> bool:
    return first is None or not first.equal(second)


@torch.no_grad()
def _set_tensors(model: nn.Module, sources: dict[str, Tensor]) -> None:
    """In place, so that captured steps hold. Equal ones are not written, so that frozen weights stay shared."""
    targets = _tensors(model)
    for name, source in sources.items():
        if (target := targets.get(name)) is None or target.shape != source.shape:
            path, _, leaf = name.rpartition(".")
            model.get_submodule(path)._buffers[leaf] = source.clone()
            continue
        if isinstance(source, nn.Parameter):
            target.requires_grad_(source.requires_grad)
        if _differ(target, source):
            target.copy_(source)


def _numbers(model: nn.Module) -> dict[tuple[str, str], Any]:
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in (bool, int, float) and name != "training"
    }


def _set_numbers(model: nn.Module, numbers: dict[tuple[str, str], Any]) -> None:
    for (path, name), value in numbers.items():
        vars(model.get_submodule(path))[name] = value
