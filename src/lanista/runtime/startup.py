"""Trimming the fixed costs of a first search in a process, which can exceed all its training."""

import atexit
import contextlib
import gc
import random
import sys
import threading
from collections.abc import Iterator

_sparing, _has_spared = threading.Event(), threading.Event()


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which scans all of PyTorch again and again while many objects are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The surroundings of a large import."""
    if not gc.isenabled():
        yield
        return
    state = random.getstate()  # some libraries draw from it as they load
    with without_collection():
        try:
            yield
        finally:
            # This files the new objects with the oldest, without scanning them.
            if _sparing.is_set():
                gc.freeze()
            elif not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            random.setstate(state)


@contextlib.contextmanager
def sparing_old_objects(seconds: float = 15.0) -> Iterator[None]:
    """For a while, keep the garbage collector from scanning what exists now. Each scan takes up to half a second.

    It acts once in a process. Done at every call, it would put off for ever the scan that frees old garbage.
    """
    if _has_spared.is_set() or gc.get_freeze_count():
        yield
        return
    _has_spared.set()

    def end() -> None:
        _sparing.clear()
        gc.unfreeze()

    timer = threading.Timer(seconds, end)
    _sparing.set()
    gc.freeze()
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        end()


def collect_rarely() -> None:
    """For a process that is all ours. Scanning PyTorch's objects, as they load and at exit, is a third of a command."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def uncompiled() -> contextlib.AbstractContextManager[None]:
    """Run a model that the user has passed to `torch.compile` as plain calls."""
    import torch

    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def without_loading_dynamo() -> Iterator[None]:
    """Make or save an optimizer without importing `torch._dynamo`, which takes a second and 150 MB.

    PyTorch imports it only to hide these methods from a compiler that, not being loaded, is not running. It
    remembers each hidden form in an attribute, so for now the plain function stands in for that form.
    """
    from torch.optim import Optimizer

    methods = () if "torch._dynamo" in sys.modules else (Optimizer.add_param_group, Optimizer.state_dict)
    functions = [getattr(method, "__wrapped__", method) for method in methods]
    for function in functions:
        vars(function)["__dynamo_disable"] = function
    try:
        yield
    finally:
        for function in functions:
            vars(function).pop("__dynamo_disable", None)
