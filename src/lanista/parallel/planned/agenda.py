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

from lanista.errors import UsageError
from lanista.planning import Plan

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


class Timetable:
    """A plan's table, repeated without end."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._operations = plan, {operation[:3]: operation for operation in plan.operations}
        for key in itertools.product(("forward", "backward"), range(len(plan.stages)), range(plan.batches)):
            if key not in self._operations:
                raise UsageError("The plan has no {} of stage {} for batch {}.".format(*key))

    def has(self, kind: str, stage: int) -> bool:
        return all((kind, stage, batch) in self._operations for batch in range(self._plan.batches))

    def start(self, kind: str, stage: int, number: int) -> float:
        """For micro-batch `number`."""
        turns, batch = divmod(number, self._plan.batches)
        return self._operations[kind, stage, batch].start + turns * self._plan.period

    def end(self, kind: str, stage: int, number: int) -> float:
        """A hair early, so as to come before whatever starts then."""
        return self.start(kind, stage, number) + 0.999 * self._operations[kind, stage, number % self._plan.batches][4]

    def delays(self, parts: int) -> list[int]:
        """For each device, how many updates old its weights are in a step of so many micro-batches."""
        plan, delays = self._plan, [int(self._plan.updates == "two-version")] * len(self._plan.cluster.devices)
        for index, stage in enumerate(plan.stages if plan.updates == "stash" else ()):
            flight = max(self.end("backward", index, n) - self.start("forward", index, n) for n in range(plan.batches))
            for device in stage.devices:
                delays[device] = max(delays[device], math.ceil((parts - 1 + flight / plan.time_per_batch) / parts) - 1)
        return delays
