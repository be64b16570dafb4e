"""A comparable description of all the code and state that an object can reach.

It serves twice: to notice that Python state changed under a captured graph, and to notice that a study
is being resumed with edited code or data. The user's own code is followed through its globals, closures
and classes. Installed code is known by name.
"""

import argparse
import collections
import enum
import functools
import itertools
import pathlib
import random
import types
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lanista.graph.bytecode import is_library_file, is_library_module, summarise
from lanista.graph.contents import memory_of

_PLAIN = {type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size}
_TABLES = {dict, collections.OrderedDict, set}
_KNOWN_BY_REPR = (float, complex, int, str, np.generic, enum.Enum, pathlib.PurePath, slice)
_ARRAYS = (Tensor, np.ndarray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_OPEN_LIBRARY_TYPES = (nn.Module, torch.utils.data.Dataset, types.SimpleNamespace, argparse.Namespace)
_OPEN_LIBRARY_MODULES = (
    "torch.utils.data.sampler",
    "torchvision.transforms",
    "transformers.models",
    "lanista.mutation",
)
_CLASS_BOOKKEEPING = {"_abc_impl", "_is_protocol"}
_DEEPEST = 100


class Reachable(ABC):
    """Describes values as nested tuples. Named variables met on the way are set aside in `variables`."""

    def __init__(self) -> None:
        self.variables: dict[str, list[Any]] = collections.defaultdict(list)
        self._visited: dict[int, Any] = {}
        self._depth = 0

    @abstractmethod
    def _array(self, array: Tensor | np.ndarray) -> Any: ...

    @abstractmethod
    def _generator(self, generator: Any) -> Any: ...

    @abstractmethod
    def _library_object(self, value: Any) -> Any: ...

    def describe(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, _ARRAYS):
            return self._array(value)
        if isinstance(value, _KNOWN_BY_REPR):
            return repr(value)
        if self._depth > _DEEPEST or (id(value) in self._visited and type(value) is not tuple):
            return self._again(value)
        self._visited[id(value)] = value
        self._depth += 1
        description = self._compound(value)
        self._depth -= 1
        return description

    def _again(self, value: Any) -> Any:
        """For a value that was met before, or lies too deep."""
        return getattr(value, "__qualname__", "seen") if callable(value) else "seen"

    def _compound(self, value: Any) -> Any:
        describe = self.describe
        if isinstance(value, nn.Module):
            return self._instance(value)
        if isinstance(value, dict):
            return [(describe(key), describe(item)) for key, item in list(value.items())]
        if isinstance(value, list | tuple | collections.deque):
            return [describe(item) for item in list(value)]
        if isinstance(value, set | frozenset):
            return sorted(repr(describe(item)) for item in value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.MethodType):
            return describe(value.__func__), describe(value.__self__)
        if isinstance(value, functools.partial):
            return describe((value.func, value.args, value.keywords))
        if isinstance(value, types.BuiltinFunctionType):
            return value.__name__, describe(value.__self__)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, property):
            return describe(value.fget)
        if isinstance(value, (*_GENERATORS, itertools.count, types.GeneratorType)):
            return self._generator(value)
        return self._instance(value)

    def _variable(self, name: str, value: Any) -> None:
        if type(value) is dict and 0 < len(value) <= 1000 and id(value) not in self._visited:
            # Key by key, so that a counter in a dict of settings does not hide an edit to the rest.
            self._visited[id(value)] = value
            for key, item in list(value.items()):
                self._variable(f"{name}[{self.describe(key)!r}]", item)
            return
        description = self.describe(value)
        self.variables[name].append(description)

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        if is_library_file(code.co_filename):
            return function.__qualname__, self.describe(function.__dict__.get("__wrapped__"))
        summary = summarise(code)
        scope = {name: function.__globals__[name] for name in summary.global_names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                scope[name] = cell.cell_contents
        for name, value in scope.items():
            self._variable(name, value)
            if isinstance(value, types.ModuleType):
                self._members(value, summary.attribute_names)
        for name, value in vars(function).items():
            self._variable(f"{function.__name__}.{name}", value)
        return summary.digest, self.describe((function.__defaults__, function.__kwdefaults__))

    def _members(self, module: types.ModuleType, names: tuple[str, ...]) -> None:
        """Follow `module.name` into the user's own modules."""
        if not is_library_module(module.__name__):
            for name in names:
                if name in vars(module):
                    member = vars(module)[name]
                    is_new = id(member) not in self._visited
                    self._variable(f"{module.__name__}.{name}", member)
                    if is_new and isinstance(member, types.ModuleType):
                        self._members(member, names)

    def _class(self, cls: type) -> Any:
        if not is_library_module(cls.__module__):
            for name, member in list(vars(cls).items()):
                is_method = isinstance(member, types.FunctionType) and member.__code__.co_filename != "<string>"
                if (is_method and "annotate" not in name) or not (name.startswith("__") or name in _CLASS_BOOKKEEPING):
                    self._variable(f"{cls.__name__}.{name}", member)
            return cls.__name__, self.describe(cls.__bases__)
        return cls.__qualname__

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        attributes = getattr(value, "__dict__", {})
        if not is_library_module(cls.__module__):
            slots = {name: getattr(value, name, None) for name in getattr(cls, "__slots__", ())}
            for name, attribute in {**attributes, **slots}.items():
                self._variable(f"{cls.__name__}.{name}", attribute)
            return self.describe(cls)
        if isinstance(value, _OPEN_LIBRARY_TYPES) or cls.__module__.startswith(_OPEN_LIBRARY_MODULES):
            # Most attributes of a module are empty tables of hooks.
            return cls.__name__, [
                (name, attribute if type(attribute) in _PLAIN else self.describe(attribute))
                for name, attribute in attributes.items()
                if type(attribute) not in _TABLES or attribute
            ]
        if cls.__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            return self._array(value.to_numpy())
        wrapped = value.__wrapped__ if isinstance(value, staticmethod | classmethod) else None
        return cls.__name__, self.describe(attributes.get("__wrapped__", wrapped)), self._library_object(value)


class PythonState(Reachable):
    """The state that a captured graph takes for granted. Tensors count by identity, not by content."""

    def __init__(self, *roots: Any) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.variables["the model's attributes"].append(self.describe(roots))

    @property
    def functions(self) -> list[types.FunctionType]:
        """The user's own functions that were reached."""
        return [function for function in self.all_functions if not is_library_file(function.__code__.co_filename)]

    @property
    def all_functions(self) -> list[types.FunctionType]:
        return [value for value in self._visited.values() if isinstance(value, types.FunctionType)]

    @property
    def reached(self) -> list[Any]:
        return list(self._visited.values())

    def reaches(self, ids: set[int]) -> bool:
        return not (ids.isdisjoint(self._visited) and ids.isdisjoint(self.tensors))

    def _library_object(self, value: Any) -> Any:
        """Its numbers, such as a scheduler's count of steps, and an optimizer's rates."""
        attributes = getattr(value, "__dict__", {})
        groups = attributes.get("param_groups", ()) if isinstance(value, torch.optim.Optimizer) else ()
        parts = (*attributes.values(), *(setting for group in groups for setting in group.values()))
        return [repr(part) for part in parts if isinstance(part, int | float)], self.describe(
            attributes.get("_last_lr")
        )

    def difference(self, other: "PythonState") -> str | None:
        """The name of a variable that differs, if any does."""
        if self.variables == other.variables:
            return None
        names = [*self.variables, *other.variables]
        return next(name for name in names if self.variables.get(name) != other.variables.get(name))

    def _array(self, array: Tensor | np.ndarray) -> Any:
        if isinstance(array, np.ndarray):
            return array.tobytes() if array.size <= 4096 else id(array)
        self.tensors[id(array)] = array
        if type(array) not in (Tensor, nn.Parameter) or array.layout != torch.strided:
            return id(array)
        hooked = bool(array._backward_hooks or array._post_accumulate_grad_hooks)
        return id(array), memory_of(array), array.storage_offset(), array.requires_grad, hooked

    def _generator(self, generator: Any) -> Any:
        if isinstance(generator, random.SystemRandom | types.GeneratorType):
            return object()  # unreadable, so never equal
        if isinstance(generator, random.Random):
            return generator.getstate()
        if isinstance(generator, torch.Generator):
            return generator.get_state().numpy().tobytes()
        if isinstance(generator, np.random.RandomState):
            return self.describe(generator.get_state())
        return repr((getattr(generator, "bit_generator", None) and generator.bit_generator.state) or generator)
