"""`Mutator`: applying an edit to each match of a target, and naming its decisions."""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lanista.errors import Invalid, MutationError, UsageError
from lanista.mutation import targets
from lanista.mutation.editing import ModelGraph, Node
from lanista.mutation.shapes import Broken
from lanista.space.choose import Choose

Owners = dict[str, object]
"""Who asked each decision, so that two mutators of one node do not share a name."""


class Mutator(ABC):
    """Edits a candidate wherever `target` matches. A subclass needs `mutate` alone."""

    def __init__(
        self,
        target: targets.Target,
        *,
        name: str | None = None,
        tied: bool | Callable[[str], Any] = False,
        required: bool = True,
    ) -> None:
        """`tied` makes one decision for all matches, or for those whose paths it maps to the same key."""
        if not (name is None or isinstance(name, str)) or not (isinstance(tied, bool) or callable(tied)):
            raise UsageError(f"name must be a string, and tied a bool or a function of a path; not {name!r}, {tied!r}.")
        self.target, self.name, self.tied, self.required = targets.checked(target), name, tied, required

    @abstractmethod
    def mutate(self, graph: ModelGraph, nodes: list[Node], choose: Choose) -> None:
        """Edit one match: a single node, or those of a chain. The names given to `choose` belong to this match."""

    def matches(self, graph: ModelGraph) -> list[list[Node]]:
        return targets.matches(self.target, graph)

    def edits(self, graph: ModelGraph, choose: Choose, owners: Owners) -> Iterator[str]:
        """Edit each match in turn, and say which that was."""
        token = object()
        for nodes in _found_by(self, graph):
            prefix = self._prefix(nodes[0].name)

            def rename(name: str, prefix: str = prefix) -> str:
                full = _within(prefix, name)
                return full if self.name else _free_name(owners, token, full)

            yield self.edit(graph, nodes, choose.renamed(rename))
        self._finish(graph)

    def _finish(self, graph: ModelGraph, node: Node | None = None) -> None:
        with _blaming(self, node):
            graph.commit()
        if not type(self).mutate.__module__.startswith("lanista."):
            graph.shapes.forget()  # it may have assigned to a module's settings

    def edit(self, graph: ModelGraph, nodes: list[Node], choose: Choose) -> str:
        graph.focus = nodes[0], choose
        with _blaming(self, nodes[0]):
            self.mutate(graph, nodes, choose)
        answers = ", ".join(repr(value) for _, value in choose.trace)
        return f"{self!r} at {nodes[0].name!r}" + (f" (it chose {answers})" if answers else "")

    def _prefix(self, path: str) -> str:
        if self.tied is True:
            return self.name or targets.described(self.target)
        place = str(self.tied(path)) if callable(self.tied) else path
        return f"{self.name}:{place}" if self.name else place

    def __repr__(self) -> str:
        return f"{type(self).__name__}({targets.described(self.target)!r})"


def _free_name(owners: Owners, owner: object, name: str) -> str:
    names = itertools.chain([name], (f"{name}#{count}" for count in itertools.count(2)))
    return next(one for one in names if owners.setdefault(one, owner) is owner)


def _found_by(mutator: Mutator, graph: ModelGraph) -> list[list[Node]]:
    with _blaming(mutator, None):
        found = mutator.matches(graph)
        if not found and mutator.required:
            why = targets.why_nothing_matches(mutator.target, graph)
            raise UsageError(f"its target matches nothing. {why} If only some candidates have it, pass required=False.")
    return found


def _within(prefix: str, name: str) -> str:
    return f"{prefix}:{name}" if name else prefix


@contextlib.contextmanager
def _blaming(mutator: Mutator, node: Node | None) -> Iterator[None]:
    where = f"{mutator!r} at {node.name!r}" if node else repr(mutator)
    try:
        yield
    except (Broken, Invalid):
        raise
    except (MutationError, UsageError) as error:
        raise type(error)(f"{where}: {error}") from error.__cause__
    except Exception as error:
        error.add_note(f"Raised in {where}.")
        raise


class Evolving:
    """Up to `steps` mutations, one after another. Each picks one of `mutators`, and one of its present matches.

    A candidate with one step more is its parent plus one mutation.
    """

    def __init__(self, mutators: Iterable[Mutator], steps: int | Iterable[int], *, name: str = "step") -> None:
        self.mutators, self.name = checked_mutators(mutators), name
        self.steps = list(range(steps + 1) if isinstance(steps, int) else steps)
        is_counts = self.steps and all(isinstance(count, int) and count >= 0 for count in self.steps)
        if not (is_counts and self.mutators and all(isinstance(one, Mutator) for one in self.mutators)):
            raise UsageError("Evolving takes a list of mutators, and the most steps or a list of numbers of steps.")

    def edits(self, graph: ModelGraph, choose: Choose, owners: Owners) -> Iterator[str]:
        choose = choose.renamed(functools.partial(_free_name, owners, object()))
        for step in range(1, choose(f"{self.name}s", self.steps) + 1):
            index = choose(f"{self.name}{step}", range(len(self.mutators)))
            mutator, prefix = self.mutators[index], f"{self.name}{step}:{index}"
            try:
                found = _found_by(mutator, graph)
            except UsageError:
                if step == 1:
                    raise
                found = []
            if not found:
                raise Invalid(f"{mutator!r} has no match left")
            # One name is one list of options, and the matches differ from candidate to candidate.
            nodes = found[choose(f"{prefix}:match of {len(found)}", range(len(found)))]
            edit = mutator.edit(graph, nodes, choose.renamed(functools.partial(_within, prefix)))
            mutator._finish(graph, nodes[0])
            yield edit


def checked_mutators(mutators: Any) -> list[Any]:
    listed = list(mutators) if isinstance(mutators, Iterable) else [mutators]
    for mutator in listed:
        if not isinstance(mutator, Mutator | Evolving):
            raise UsageError(f"Expected a list of mutators, such as OperatorMutator(...), but got {mutator!r:.60}.")
        if isinstance(mutator, Mutator) and not hasattr(mutator, "required"):
            raise UsageError(f"{type(mutator).__name__}.__init__ must call super().__init__(target).")
    return listed
