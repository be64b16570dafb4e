"""One order for the work of all ranks, which each of them works out alike.

An action comes after all that it needs, and otherwise at its time in the plan's table. Since every rank keeps to the
same order, and sending does not block, no table can lead to a deadlock.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

AT_ONCE = -math.inf


@dataclass(eq=False, slots=True)
class Action:
    rank: int
    start: float
    run: Callable[[], Any]
    expects: Sequence[tuple[int, Hashable]] = ()
    """The senders and labels of the messages that it reads."""
    missing: int = 0
    followers: "list[Action] | None" = field(default_factory=list)
    """None once it has its place in the order."""


class Agenda:
    def __init__(self) -> None:
        self._ready: list[tuple[float, int, Action]] = []
        self._numbers = itertools.count()

    def add(self, action: Action, after: Iterable[Action] = ()) -> Action:
        for earlier in after:
            if earlier.followers is not None:
                earlier.followers.append(action)
                action.missing += 1
        self._release(action)
        return action

    def due(self, horizon: float = math.inf) -> list[Action]:
        """The actions that start before `horizon`, as far as what they need does too."""
        order = []
        while self._ready and self._ready[0][0] < horizon:
            order.append(action := heapq.heappop(self._ready)[2])
            followers, action.followers = action.followers or [], None
            for follower in followers:
                follower.missing -= 1
                self._release(follower)
        return order

    def _release(self, action: Action) -> None:
        if not action.missing:
            heapq.heappush(self._ready, (action.start, next(self._numbers), action))
