"""Which ranks hold each weight, and keeping their copies equal.

A weight has one owner, which alone has its optimizer state. The other holders, be they replicas or stages that it is
tied to, push their gradients to the owner and pull the new value. Step t uses the weights after t - delay updates, so a
flush, two versions and stashing differ only in each owner's delay.
"""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lanista.fusion.compiled.optimizers import Updater
from lanista.parallel.optimizers import settings_for_later
from lanista.runtime.collectives.mail import Mail
from lanista.runtime.spilling import spill
from lanista.training.batches import map_tensors
from lanista.training.learner import Learner

Uses = dict[Tensor, list[tuple[int, ...]]]
"""For each weight, the devices of each stage that reads it."""


class Weights:
    def __init__(self, learner: Learner, mail: Mail, device: torch.device, delays: list[int], uses_kernels: bool):
        self._learner, self._optimizer, self._mail, self._device = learner, learner.optimizer, mail, device
        self.delays, self._rank, self.clips_norm = delays, mail.rank, learner.clip_norm is not None
        self._numbers: dict[Tensor, int] = {weight: number for number, weight in enumerate(learner.model.parameters())}
        self.owners: dict[Tensor, int] = {}
        self.holders: dict[Tensor, set[int]] = {}
        self._homes: dict[Tensor, int] = {}
        """Of the buffers that change."""
        self._kernels = Updater(self._optimizer) if uses_kernels and device.type == "cpu" else None
        self._leaves: dict[int, dict[Tensor, Tensor]] = collections.defaultdict(dict)
        self._counts: set[tuple[int, str]] = set()
        """The groups and names of the settings that the optimizer itself writes."""
        self.restart()

    def restart(self) -> None:
        """Count steps from 0, with nothing in flight and so no older versions."""
        self._older: dict[tuple[int, int], dict[Tensor, Tensor]] = collections.defaultdict(dict)
        """By owner and number of updates."""

    def lacks(self, uses: Uses, changing: set[Tensor]) -> bool:
        return any(
            self._homes.get(tensor) != groups[0][0]
            if tensor in changing
            else tensor in self._numbers and not self.holders.get(tensor, set()).issuperset(sum(groups, ()))
            for tensor, groups in uses.items()
        )

    def place(self, uses: Uses, changing: set[Tensor], is_restored: bool) -> None:
        """Bring each weight to the devices that read it. Nothing may be in flight. Only rank 0 reads a checkpoint."""
        self.share_buffers()
        self._homes |= {tensor: groups[0][0] for tensor, groups in uses.items() if tensor in changing}
        loads = collections.Counter[int]()
        for weight in sorted(uses.keys() & self._numbers.keys(), key=lambda one: (-one.nbytes, self._numbers[one])):
            wanting = set(sum(uses[weight], ()))
            if weight not in self.owners:
                self.owners[weight], self.holders[weight] = min(uses[weight][0], key=loads.__getitem__), wanting
                loads[self.owners[weight]] += weight.nbytes
                value, state = weight.data, self._optimizer.state.pop(weight, None)
                for rank in sorted(wanting - {0}) if is_restored else ():
                    value, state = self._pass_on(weight, 0, rank, (value, state)) or (value, state)
                if self._rank in wanting:
                    weight.data = value.to(self._device, copy=True)
                self._take_state(weight, state)
            for rank in sorted(wanting - self.holders[weight]):
                self._hand_over(weight, rank)

    def set_aside(self) -> None:
        """Free the memory of the weights that this rank does not hold."""
        for weight in self._numbers if self._device.type == "cpu" else ():
            if self._rank not in self.holders.get(weight, ()):
                weight.data = spill(weight)

    def of_step(self, step: int, stored: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """Each trained weight is a leaf of its own in each step, where that step's gradient gathers."""
        leaves, found = self._leaves[step] if torch.is_grad_enabled() else {}, {}
        for weight in filter(self._numbers.__contains__, stored):
            if weight not in leaves:
                owner = self.owners[weight]
                older = self._older.get((owner, max(0, step - self.delays[owner])), {})
                leaves[weight] = nn.Parameter(older.get(weight, weight.data), weight.requires_grad)
            found[weight] = leaves[weight]
        return found

    def shared(self) -> dict[tuple[int, int], list[Tensor]]:
        """The trained weights of each owner that each other rank holds."""
        found = collections.defaultdict(list)
        for weight, holders in self.holders.items():
            for holder in holders - {self.owners[weight]} if weight.requires_grad else ():
                found[self.owners[weight], holder].append(weight)
        return found

    def push(self, step: int, owner: int, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            leaf = self._leaves[step].pop(weight, None)
            self._mail.send(owner, ("gradient", step, self._numbers[weight]), None if leaf is None else leaf.grad)

    def reduce(self, step: int, pushed: dict[int, list[Tensor]]) -> None:
        """Gather the gradients of this rank's own weights, and tell the others their norm if that is needed."""
        gradients = {weight: leaf.grad for weight, leaf in self._leaves.pop(step, {}).items()}
        for holder, weights in pushed.items():
            for weight in weights:
                theirs = self._mail.receive(holder, ("gradient", step, self._numbers[weight]))
                if theirs is not None:
                    gradients[weight] = _sum(gradients.get(weight), theirs.to(self._device))
        self._leaves[step] = {weight: gradient for weight, gradient in gradients.items() if gradient is not None}
        if self.clips_norm:
            norm = float(nn.utils.get_total_norm(list(self._leaves[step].values())))
            for rank in range(self._mail.size):
                self._mail.send(rank, ("norm", step), norm)

    def settings(self) -> list[dict[str, Any]]:
        return settings_for_later(self._optimizer)

    def update(self, step: int, settings: list[dict[str, Any]], pulled: dict[int, list[Tensor]]) -> None:
        gradients = self._leaves.pop(step)
        own = [weight for weight, owner in self.owners.items() if owner == self._rank and weight.requires_grad]
        spare = self._retire(self._rank, step, own)
        for weight in own if self.delays[self._rank] else ():
            weight.data = spare[weight].copy_(weight.data) if weight in spare else weight.data.clone()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        self._clip(step, list(gradients))
        self._step(settings, bool(gradients))
        for weight in list(gradients):
            weight.grad = None
            del gradients[weight]
        for holder, weights in pulled.items():
            for weight in weights:
                self._mail.send(holder, ("weight", step, self._numbers[weight]), weight.data)

    def pull(self, step: int, owner: int, weights: Sequence[Tensor]) -> None:
        self._retire(owner, step, weights)
        for weight in weights:
            weight.data = self._mail.receive(owner, ("weight", step, self._numbers[weight])).to(self._device)

    def share_buffers(self) -> None:
        """Every rank gets the buffers that have changed."""
        mine = [buffer for buffer, home in self._homes.items() if home == self._rank]
        for rank, theirs in enumerate(self._mail.exchange(mine) if self._homes else ()):
            for buffer, value in zip([b for b, home in self._homes.items() if home == rank], theirs, strict=True):
                if rank != self._rank:
                    buffer.data.copy_(value)

    def collect(self, with_state: bool) -> None:
        """Give rank 0 every weight, and perhaps its optimizer state, without taking up its memory."""
        states = self._optimizer.state
        for weight, owner in self.owners.items():
            if owner and (got := self._pass_on(weight, owner, 0, (weight.data, with_state and states.get(weight)))):
                if 0 not in self.holders[weight]:
                    weight.data = spill(got[0])
                if got[1]:
                    states[weight] = map_tensors(spill, got[1])

    def forget_collected_state(self) -> None:
        for weight, owner in self.owners.items():
            if owner != self._rank:
                self._optimizer.state.pop(weight, None)

    def _step(self, settings: list[dict[str, Any]], has_gradients: bool) -> None:
        """Some optimizers keep a count of steps among their settings, and every rank must keep that up."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        for number, name in self._counts:
            settings[number][name] = groups[number][name]
        optimizer.param_groups, before = settings, [dict(group) for group in settings]
        versions = {one: one._version for group in settings for one in group.values() if isinstance(one, Tensor)}
        try:
            if not has_gradients:
                with contextlib.suppress(Exception):  # it may never have met such a step
                    optimizer.step()
            elif not (self._kernels and self._kernels.step()):
                optimizer.step()
        finally:
            optimizer.param_groups = groups
        for number, group in enumerate(settings):
            for name, value in group.items():
                is_written = isinstance(value, Tensor) and versions.get(value) != value._version
                if is_written or name not in before[number] or before[number][name] is not value:
                    self._counts.add((number, name))
                    groups[number][name] = value

    def _take_state(self, weight: Tensor, state: dict[str, Any] | None) -> None:
        if state and self.owners[weight] == self._rank:
            # PyTorch keeps the count of steps on the host.
            moved = map_tensors(lambda one: one.to(self._device if one.ndim else one.device, copy=True), state)
            self._optimizer.state[weight] = moved

    def _hand_over(self, weight: Tensor, rank: int) -> None:
        self.holders[weight].add(rank)
        older = {key: some[weight] for key, some in self._older.items() if weight in some}
        if got := self._pass_on(weight, self.owners[weight], rank, (weight.data, older)):
            weight.data, older = map_tensors(lambda one: one.to(self._device), got)
            for key, version in older.items():
                self._older[key][weight] = version

    def _pass_on(self, weight: Tensor, source: int, target: int, content: Any) -> Any:
        """The target gets the source's `content`. The source waits for that, or such messages would pile up."""
        label = "passed", self._numbers[weight]
        if self._rank == source:
            self._mail.send(target, label, content)
            self._mail.receive(target, label)
        elif self._rank == target:
            content = self._mail.receive(source, label)
            self._mail.send(source, label, None)
            return content
        return None

    def _retire(self, owner: int, version: int, weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Keep the present version while later steps need it. Returns the one that none does any more."""
        if delay := self.delays[owner]:
            self._older[owner, version] = {weight: weight.data for weight in weights}
        return self._older.pop((owner, version - delay), {})

    def _clip(self, step: int, weights: list[Tensor]) -> None:
        learner = self._learner
        if learner.clip_norm is not None:
            norms = [self._mail.receive(rank, ("norm", step)) for rank in range(self._mail.size)]
            nn.utils.clip_grads_with_norm_(weights, learner.clip_norm, torch.tensor(norms, dtype=torch.float64).norm())
        if learner.clip_value is not None and weights:
            nn.utils.clip_grad_value_(weights, learner.clip_value)


def _sum(own: Tensor | None, theirs: Tensor) -> Tensor:
    if own is None:
        return theirs
    return theirs + own if own.is_sparse else own.add_(theirs)
