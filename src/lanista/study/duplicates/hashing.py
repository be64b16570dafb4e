"""A digest of everything that some objects hold, so that equal digests mean equal objects.

Pickle already knows how to reach all of an object's state, and refuses what it cannot see. Nothing is ever unpickled.
"""

import hashlib
import pickle
import types
import weakref
from typing import Any

import torch
from torch import Tensor

from lanista.graph.contents import digest, memory_of

_BY_IDENTITY = (type, types.CodeType, types.ModuleType, types.BuiltinFunctionType)


class Hasher:
    def __init__(self) -> None:
        self._known: dict[int, Any] = {}
        """Objects that count by their address, which therefore must not be reused."""

    def digest(self, value: Any, without: Any = None) -> str:
        """`without` is an object to leave closed."""
        hashed = hashlib.sha256()
        _Pickler(types.SimpleNamespace(write=hashed.update), self._known, without).dump(value)
        return hashed.hexdigest()[:32]


class _Pickler(pickle.Pickler):
    def __init__(self, sink: Any, known: dict[int, Any], without: Any) -> None:
        super().__init__(sink)
        self._known, self._without = known, without
        self._storages: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            return value.encode("utf-8", "surrogatepass").hex().encode()  # by content, and never by identity
        if isinstance(value, _BY_IDENTITY) and not _is_bound(value):
            return id(self._known.setdefault(id(value), value))
        return 0 if value is self._without and value is not None else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            # Tensors that share memory differ from equal copies.
            place, _ = self._storages.setdefault(memory_of(value), (len(self._storages), value))
            hooks = value._backward_hooks, value._post_accumulate_grad_hooks
            layout = place, value.storage_offset(), value.stride(), str(value.device)
            state: Any = type(value), digest(value), layout, value.requires_grad, hooks, vars(value)
        elif isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            state = value.__code__, id(value.__globals__), cells, value.__defaults__, value.__kwdefaults__, vars(value)
        elif isinstance(value, types.MethodType):
            state = value.__func__, value.__self__
        elif isinstance(value, weakref.ref):
            state = (value(),)
        elif isinstance(value, torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            state = type(value), vars(value)  # their own __getstate__ may leave things out
        else:
            return NotImplemented
        return tuple, (), state


def _is_bound(value: Any) -> bool:
    owner = getattr(value, "__self__", None) if isinstance(value, types.BuiltinFunctionType) else None
    return not (owner is None or isinstance(owner, types.ModuleType | type))
