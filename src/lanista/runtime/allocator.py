"""Keeping the memory of large tensors for the next ones.

glibc hands each block of 32 MB or more back to the kernel, so the next tensor of that size faults in every page again.
That can take a fifth of a step, and by so varying an amount that no profile predicts it.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# Any setting stops glibc from adapting its thresholds, so they are left where large tensors would have driven them.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """The heap may then have gaps, so use it only with room to spare."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
