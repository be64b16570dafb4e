"""Undoing what passes that are no part of training did to Python state, such as a counter in a step's closure.

A copy of the model does not protect that. And if one rank alone profiles, the ranks would go on from different states.
"""

import collections
import contextlib
import functools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import nn

from lanista.graph.bytecode import is_library_file, is_library_module, summarise
from lanista.graph.reachable import PythonState


@contextlib.contextmanager
def undoing(*roots: Any) -> Iterator[None]:
    """For the variables, containers and generators that `roots` reach, but not for a tensor's values."""
    undos = [undo for value in PythonState(*roots).reached for undo in _undos(value)]
    try:
        yield
    finally:
        for undo in undos:
            undo()


@contextlib.contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Afterwards each module is back in training or evaluation, as it was."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _undos(value: Any) -> Iterator[Callable[[], Any]]:
    if isinstance(value, dict | list | set | collections.deque):
        yield functools.partial(_refill, value, _contents(value))
    elif isinstance(value, types.FunctionType):
        if not is_library_file(value.__code__.co_filename):
            scope, names = value.__globals__, summarise(value.__code__).global_names
            yield functools.partial(scope.update, {name: scope[name] for name in names if name in scope})
            yield from _undos(vars(value))
            for cell in value.__closure__ or ():
                yield from _rebindings(cell, ["cell_contents"])
    elif isinstance(value, type | types.ModuleType):
        if not is_library_module(value.__module__ if isinstance(value, type) else value.__name__):
            yield from _rebindings(value, [name for name, one in vars(value).items() if isinstance(one, int | float)])
    elif type(value) is random.Random:
        yield functools.partial(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState):
        yield functools.partial(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        yield from _rebindings(value.bit_generator, ["state"])
    elif isinstance(value, nn.Module | types.SimpleNamespace) or not is_library_module(type(value).__module__):
        yield from _undos(getattr(value, "__dict__", {}))


def _rebindings(owner: Any, names: Iterable[str]) -> Iterator[Callable[[], Any]]:
    for name in names:
        with contextlib.suppress(ValueError):  # an empty cell
            yield functools.partial(_rebind, owner, name, getattr(owner, name))


def _rebind(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _contents(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) != list(map(id, contents)):
        container.clear()
        if isinstance(container, dict):
            container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
        else:
            (container.update if isinstance(container, set) else container.extend)(contents)
