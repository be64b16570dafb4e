"""One step of clipping and of SGD or Adam for a whole pack, each member with its own settings.

The weights are a matrix of blocks, and every setting is a column with an entry for each block. Settings are
inputs of a step, never part of it, so a replayed step follows any scheduler.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import SGD

from lanista.fusion.batched.shelf import BLOCK, Shelf
from lanista.fusion.batched.tape import Tape
from lanista.fusion.optimizers import GROUP_WIDTH, moments_of
from lanista.fusion.tracing import Steps

_FLAGS = ("maximize", "nesterov", "decoupled_weight_decay", "amsgrad")
# For a weight that has a gradient, and so counts in clipping, but that the optimizer was not given.
_IDLE = (0.0, 0.0, 0.0, 0.0, 1.0)


class Update:
    def __init__(self, shelf: Shelf, tapes: Sequence[Tape]) -> None:
        self._shelf, self._device = shelf, shelf.flat.device
        self._is_sgd = type(tapes[0].optimizer) is SGD
        groups: list[tuple[Any, Any]] = [
            (tape.optimizer, group) for tape in tapes for group in tape.optimizer.param_groups
        ]
        numbers = {weight: number for number, (_, group) in enumerate(groups) for weight in group["params"]}
        groups.append((None, {}))
        self._groups = [groups[numbers.get(weight, -1)] for weight in shelf.tensors]
        self._group_numbers = self._tensor([numbers.get(weight, -1) for weight in shelf.tensors])
        self._flags = self._tensor([[float(group.get(flag, 0)) for _, group in self._groups] for flag in _FLAGS])
        self._owners = self._tensor(np.repeat(np.arange(len(shelf.tensors)), shelf.blocks))
        names = max((moments_of(*pair) for pair in groups[:-1]), key=len)
        self._moments = {name: torch.zeros_like(shelf.flat) for name in names}
        self.gradient = torch.zeros_like(shelf.flat)
        self._widths = [len(tape.optimizer.param_groups) for tape in tapes]
        self._prepare_clipping(tapes)

    def load(self, requests: Sequence[Steps]) -> Tensor:
        """Take in the optimizers' state. Gives, for each step, the coefficients of each weight."""
        self._states: list[dict[str, Tensor]] = [
            optimizer.state.get(weight, {}) if optimizer else {}
            for weight, (optimizer, _) in zip(self._shelf.tensors, self._groups, strict=True)
        ]
        for name, flat in self._moments.items():
            self._shelf.load(flat, [state.get(name) for state in self._states])
        count = len(requests[0].keys)
        tables = [
            np.reshape(steps.settings, (-1, width, GROUP_WIDTH))
            for steps, width in zip(requests, self._widths, strict=True)
        ]
        tables = [np.broadcast_to(table, (count, *table.shape[1:])) for table in (*tables, np.array([[_IDLE]]))]
        settings = self._tensor(np.concatenate(tables, 1))[:, self._group_numbers].unbind(2)
        columns = (self._sgd_coefficients if self._is_sgd else self._adam_coefficients)(*settings)
        return torch.stack([column.to(self.gradient.dtype) for column in torch.broadcast_tensors(*columns)], 1)

    def store(self, count: int) -> None:
        """Give the optimizers their state, `count` steps on."""
        for name, flat in self._moments.items():
            self._shelf.store(flat, [state.get(name) for state in self._states])
        if counters := [state["step"] for state in self._states if "step" in state]:
            torch._foreach_add_(counters, count)

    def clip(self) -> None:
        blocks = self.gradient.view(-1, BLOCK)
        if self._norms is not None:
            squares = functional.pad(blocks.square().sum(1), (0, 1))
            norms = squares[self._blocks_of_members].sum(1).sqrt()
            scales = torch.where(self._norms < math.inf, (self._norms / (norms + 1e-6)).clamp(max=1), 1)
            blocks.mul_(scales[self._members, None])
        if self._values is not None:
            blocks.clamp_(-self._values, self._values)

    def apply(self, coefficients: Tensor) -> None:
        sign, pull, *own = coefficients.index_select(1, self._owners)[..., None]
        weight, change = self._shelf.flat.view(-1, BLOCK), self.gradient.view(-1, BLOCK)
        moments = [flat.view(-1, BLOCK) for flat in self._moments.values()]
        change.mul_(sign).addcmul_(weight, pull)
        (_sgd if self._is_sgd else _adam)(weight, change, moments, *own)

    def _sgd_coefficients(self, rate: Tensor, decay: Tensor, momentum: Tensor, dampening: Tensor, eps: Tensor) -> Any:
        maximize, nesterov, *_ = self._flags
        moving = (momentum != 0).double()  # without momentum, PyTorch leaves the velocity alone
        by_velocity = nesterov * momentum + (1 - nesterov) * moving
        by_change = 1 - (1 - nesterov) * moving
        kept, taken = momentum + (1 - moving), (1 - dampening) * moving
        return 1 - 2 * maximize, decay, kept, taken, -rate * by_velocity, -rate * by_change

    def _adam_coefficients(self, rate: Tensor, decay: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor) -> Any:
        maximize, _, decoupled, amsgrad = self._flags
        taken = self._tensor([float(state.get("step", 0)) for state in self._states])
        step = taken + torch.arange(1, len(rate) + 1, device=self._device)[:, None]
        stride, correction = -rate / (1 - beta1**step), (1 - beta2**step).rsqrt()
        pull, shrink = decay * (1 - decoupled), 1 - rate * decay * decoupled
        return 1 - 2 * maximize, pull, shrink, 1 - beta1, 1 - beta2, amsgrad, correction, eps, stride

    def _prepare_clipping(self, tapes: Sequence[Tape]) -> None:
        self._norms = self._values = None
        if not any(tape.clip_norm or tape.clip_value for tape in tapes):
            return
        member_of = {weight: member for member, tape in enumerate(tapes) for weight in tape.trained}
        members = np.repeat([member_of[weight] for weight in self._shelf.tensors], self._shelf.blocks)
        self._members = self._tensor(members)
        if any(tape.clip_value for tape in tapes):
            limits = self.gradient.new_tensor([tape.clip_value or math.inf for tape in tapes])
            self._values = limits[self._members, None]
        if any(tape.clip_norm for tape in tapes):
            self._norms = self.gradient.new_tensor([tape.clip_norm or math.inf for tape in tapes])
            # Summed through a table, since atomic additions would round differently on every run.
            table = np.full((len(tapes), np.bincount(members).max()), len(members))
            for member, line in enumerate(table):
                (own,) = np.nonzero(members == member)
                line[: len(own)] = own
            self._blocks_of_members = self._tensor(table)

    def _tensor(self, numbers: Any) -> Tensor:
        return torch.from_numpy(np.asarray(numbers)).to(self._device)


def _sgd(weight: Tensor, change: Tensor, moments: list[Tensor], *coefficients: Tensor) -> None:
    kept, taken, by_velocity, by_change = coefficients
    for velocity in moments:
        weight.addcmul_(velocity.mul_(kept).addcmul_(change, taken), by_velocity)
    weight.addcmul_(change, by_change)


def _adam(weight: Tensor, change: Tensor, moments: list[Tensor], *coefficients: Tensor) -> None:
    shrink, taken1, taken2, amsgrad, correction, eps, stride = coefficients
    average, square, *largest = moments
    average.lerp_(change, taken1)
    square.lerp_(change.square_(), taken2)
    if largest:
        square = largest[0].mul_(amsgrad).clamp_(min=square)
    spread = torch.sqrt(square, out=change).mul_(correction).add_(eps)
    weight.mul_(shrink).addcmul_(torch.div(average, spread, out=change), stride)
