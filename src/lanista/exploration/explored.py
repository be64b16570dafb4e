"""What is known of a space: the tree of decisions that builders have asked so far.

A space is a program, so its shape is learnt by running it. Each path from the root to a leaf is one set of
choices, tried or ruled out. The tree finds repeats without building anything, and knows when none is left.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lanista.errors import UsageError
from lanista.space.decisions import Answer, Decision, Trace, check_same


@dataclass(slots=True)
class _Branch:
    decision: Decision | None = None
    children: dict[str, "_Branch"] = field(default_factory=dict)
    exhausted_children: int = 0
    exhausted: bool = False


_LEAF = _Branch(exhausted=True)


class Explored:
    """The choice sets that have been tried, are running, or were ruled out."""

    def __init__(self) -> None:
        self.decisions: dict[str, Decision] = {}
        self._root = _Branch()

    @property
    def exhausted(self) -> bool:
        return self._root.exhausted

    def add(self, trace: Trace) -> bool:
        """Record a choice set, and say whether it is new."""
        path = [self._root]
        for decision, value in trace:
            check_same(self.decisions.setdefault(decision.name, decision), decision)
            branch = path[-1]
            if branch.decision is None and branch.exhausted:
                return False
            branch.decision = branch.decision or decision
            if branch.decision.name != decision.name:
                raise UsageError(
                    f"After the same earlier choices, one build asked for {branch.decision.name!r} and "
                    f"another for {decision.name!r}. What a builder asks may depend only on its choices."
                )
            path.append(branch.children.setdefault(repr(value), _Branch()))
        if path[-1].exhausted or path[-1].decision is not None:
            # Stopping short of a known decision was an accident, and rules nothing out.
            return not path[-1].exhausted
        path.pop().exhausted = True
        if path:  # a tree may have a million leaves, and they are all alike
            path[-1].children[repr(trace[-1][1])] = _LEAF
        for branch in reversed(path):
            branch.exhausted_children += 1
            values = branch.decision.values if branch.decision else None
            if values is None or values[branch.exhausted_children :]:
                break
            branch.exhausted = True
        return True

    def contains(self, answer: Answer) -> bool:
        """Whether these answers lead to a choice set that is already known."""
        branch: _Branch | None = self._root
        while branch is not None and branch.decision is not None:
            branch = branch.children.get(repr(branch.decision.accept(answer(branch.decision))))
        return branch is not None and branch.exhausted

    def first_unexplored(self, preference: Callable[[Decision], Iterable[Any]]) -> Answer:
        """Answers that take, at each decision, the first preferred value with something new behind it."""
        branch = self._root

        def answer(decision: Decision) -> Any:
            nonlocal branch
            for value in preference(decision):
                child = branch.children.get(repr(value), _Branch())
                if not child.exhausted:
                    break
            branch = child
            return value

        return answer


def rotated(values: Sequence[Any], start: Any) -> Iterable[Any]:
    """All of `values`, beginning at `start`."""
    index = values.index(start)
    yield from values[index:]
    yield from values[:index]
