"""One rank's part of the user's optimizer: the same class and settings, on the weights that this rank serves."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lanista.fusion.compiled.optimizers import Updater
from lanista.parallel.optimizers import settings_for_later
from lanista.runtime.collectives.group import Group


class Server:
    """It may run on another thread, some steps behind the schedule. So each update brings its own settings."""

    def __init__(self, optimizer: Any, group: Group, limits: tuple[float | None, float | None], uses_kernels: bool):
        self._original, self._group, (self._clip_norm, self._clip_value) = optimizer, group, limits
        self._optimizer = copy.copy(optimizer)
        self._optimizer.state = defaultdict(dict)
        self._kernels = Updater(self._optimizer) if uses_kernels else None
        self.states: dict[int, dict[str, Any]] = {}
        """What the optimizer keeps for each key."""

    def updater(self, keys: dict[Tensor, int], divisor: float) -> Callable[..., None]:
        """For `KVStore.set_updater`: a step with the optimizer's present settings, on gradients over `divisor`."""
        groups = [
            group | {"params": [keys[weight] for weight in group["params"] if weight in keys]}
            for group in settings_for_later(self._original)
        ]

        def update(gradients: dict[int, Tensor], stored: dict[int, Tensor]) -> None:
            for key, weight in stored.items():
                weight.grad = gradients.get(key)
                if divisor != 1 and weight.grad is not None:
                    weight.grad /= divisor
                self._optimizer.state[weight] = self.states.setdefault(key, {})
            self._clip([stored[key] for key in gradients])
            self._optimizer.param_groups = [
                group | {"params": [stored[key] for key in group["params"] if key in stored]} for group in groups
            ]
            if gradients and not (self._kernels and self._kernels.step()):
                self._optimizer.step()

        return update

    def _clip(self, weights: list[Any]) -> None:
        if self._clip_norm is not None:
            own = nn.utils.get_total_norm([weight.grad for weight in weights])
            norm = self._group.all_reduce(own.to("cpu", torch.float64).square()).sqrt()
            nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm.to(own))
        if self._clip_value is not None and weights:
            nn.utils.clip_grad_value_(weights, self._clip_value)
