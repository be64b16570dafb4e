"""How the planner's and the placer's kernels are compiled. Numba's cache does not notice a change to this file."""

import contextlib
from typing import Any

import numba
from numba.extending import register_jitable

_OPTIONS = {"error_model": "numpy", "_nrt": False}

part = register_jitable(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""Marks a function that kernels call. Called from Python, it runs as Python."""


def entry(function: Any) -> Any:
    """A kernel that Python calls. It is cached, releases the GIL, and cannot allocate."""
    compiled = numba.njit(no_cfunc_wrapper=True, nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # there is no folder that can be written to
        compiled.enable_caching()
    return compiled
