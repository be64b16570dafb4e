"""The learner of `ParameterServer`: it pushes its share of each gradient to a `KVStore`, and pulls the weights."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lanista.parallel.kvstore import KVStore
from lanista.parallel.optimizers import check_separable
from lanista.parallel.server import Server
from lanista.parallel.split_learner import SplitLearner
from lanista.training.batches import Chunk, map_tensors


class PushingLearner(SplitLearner):
    """A weight's key is its place in the model. On a CPU the model's weights are views of the store, not copies."""

    def __init__(self, *args: Any, accumulate: int, staleness: int, timeout: float) -> None:
        super().__init__(*args, accumulate=accumulate)
        check_separable(self.optimizer, set(self._parameters))
        device = self.placement.device
        # Without staleness the next step waits for the round, so a thread would only add its delays.
        self._store = KVStore(staleness, timeout=timeout, device=device, background=staleness > 0, group=self.group)
        uses_kernels = bool(self.backends.fuse) and device.type == "cpu"
        self._server = Server(self.optimizer, self._store.group, (self.clip_norm, self.clip_value), uses_kernels)
        self._keys: dict[Tensor, int] = {}
        self._unlent: dict[Tensor, int] = {}
        self._divisor = 1.0
        # Not a method: autograd's graph holds it, and the garbage collector cannot see a cycle through that.
        self._mode.lend = functools.partial(_lend, self._store, self._unlent)

    def _begin_last_backward(self) -> None:
        self._unlent.update(self._keys)

    def _gradients(self, chunk: Chunk, step: int) -> Tensor:
        loss, self._divisor = self._share_of_gradients(chunk, step)
        self._unlent.clear()
        return loss

    def _update(self) -> None:
        store = self._store
        self._add_keys()
        for weight, value in self._values() if not store.staleness else ():
            if weight.data_ptr() != value.data_ptr():
                value.copy_(weight.detach())  # a step function or a schedule may have changed it
        store.set_updater(self._server.updater(self._keys, self._divisor), together=True)
        store.push(list(self._keys.values()), [weight.grad for weight in self._keys])
        self._pull()

    def _add_keys(self) -> None:
        """Lazy layers have their shapes by now, and a schedule may have thawed some."""
        new: dict[Tensor, int] = {
            weight: key
            for key, weight in enumerate(self._parameters)
            if weight.requires_grad and weight not in self._keys and not nn.parameter.is_lazy(weight)
        }
        if new:
            self._store.init(list(new.values()), list(new))
            self._keys |= new
        for weight, key in new.items():
            state = self.optimizer.state.pop(weight, None)
            if state and self._store.server_of(key) == self.group.rank:
                self._server.states[key] = state

    def _values(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._keys, self._store.view(list(self._keys.values())), strict=True)

    def _pull(self) -> None:
        for weight, value in self._values():
            weight.grad = None
            if weight.is_cpu:
                weight.data = value
            else:
                weight.detach().copy_(value)  # cuDNN wants a recurrent layer's weights left where it put them

    def settle(self) -> None:
        if self._store.staleness:
            self._store.flush()
            self._pull()

    def checkpoint(self) -> dict[str, Any]:
        mine = map_tensors(torch.Tensor.cpu, {key: state for key, state in self._server.states.items() if state})
        states = {
            self._parameters[key]: one for theirs in self.group.gather_objects(mine) for key, one in theirs.items()
        }
        self.optimizer.state.update(states)
        try:
            return super().checkpoint()
        finally:
            for weight in states:
                del self.optimizer.state[weight]

    def close(self) -> None:
        self._store.close(cancel=True)
        for weight in self._keys:
            weight.grad = None
            if weight.is_cpu:
                weight.data = weight.data.clone()


def _lend(store: KVStore, unlent: dict[Tensor, int], weight: nn.Parameter) -> Tensor | None:
    key = unlent.pop(weight, None)
    return None if key is None else store.outbox(key)
