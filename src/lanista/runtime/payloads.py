"""The file in which a model, a task and their data travel to workers."""

import copyreg
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch leaves out the hooks of a weight, such as one that masks its gradient."""
        if type(value) is torch.nn.Parameter and value.requires_grad:
            hooks = [list((one or {}).values()) for one in (value._backward_hooks, value._post_accumulate_grad_hooks)]
            if any(hooks):
                return *value.__reduce_ex__(2), hooks, None, None, _hook
        return super().reducer_override(value)


def _hook(weight: torch.Tensor, hooks: list[list[Any]]) -> None:
    for register, some in zip((weight.register_hook, weight.register_post_accumulate_grad_hook), hooks, strict=True):
        for hook in some:
            register(hook)


_PICKLING: Any = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler, dump=cloudpickle.dump)


def write_payload(payload: Any, path: Path, is_own_module: Callable[[str], bool]) -> None:
    """Save what workers need. They map its tensors into memory, so all of them share one copy.

    The user's own modules travel by value: importing them again would rerun them and lose their globals.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for name, module in list(sys.modules.items())
        if is_own_module(name) and name not in registered and vars(module).get("__name__") == name
        if str(vars(module).get("__file__")).endswith(".py")
    ]
    # Code that names `torch` and `self.ops` is taken to need `torch.ops`, which is no plain module.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and isinstance(module, ModuleType) and type(module) is not ModuleType:
            copyreg.pickle(type(module), _by_name)
    settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        torch.save((settings, payload), path, pickle_module=_PICKLING)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _by_name(module: ModuleType) -> tuple[Any, ...]:
    return importlib.import_module, (next(name for name, one in list(sys.modules.items()) if one is module),)


def read_payload(path: Path) -> Any:
    (dtype, deterministic), payload = torch.load(path, mmap=True, weights_only=False)
    torch.set_default_dtype(dtype)
    if deterministic:
        torch.use_deterministic_algorithms(True)
    return payload
