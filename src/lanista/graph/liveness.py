"""Liveness analysis: buffers whose lifetimes do not overlap share memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Buffer = TypeVar("Buffer", bound=Hashable)


def assign_offsets(
    steps: Sequence[Iterable[Buffer]], size_of: Callable[[Buffer], int]
) -> tuple[dict[Buffer, int], int]:
    """Place buffers in one arena, given those that each step touches. Returns offsets and the arena's size.

    A buffer lives from the first step that touches it to the last. It takes the most recently freed place
    of its size, which is the likeliest to be in cache.
    """
    last_use = {buffer: index for index, step in enumerate(steps) for buffer in step}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    end = 0
    for index, step in enumerate(steps):
        for buffer in step:
            if buffer not in offsets:
                size = size_of(buffer)
                if free[size]:
                    offsets[buffer] = free[size].pop()
                else:
                    offsets[buffer], end = end, end + size
        for buffer in step:
            if last_use.get(buffer) == index:
                del last_use[buffer]
                free[size_of(buffer)].append(offsets[buffer])
    return offsets, end
