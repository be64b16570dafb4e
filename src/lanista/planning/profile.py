"""`Profile`: what each node of a model's graph costs for one batch. Times are in ms and sizes in bytes."""

import dataclasses
import functools
import graphlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lanista.errors import UsageError, suggest, whole_number
from lanista.planning.files import PathLike, Source, as_json, check_keys, header, names, write
from lanista.planning.units import amount

MOST_NODES = 200_000


def figure(name: str, value: Any) -> float:
    if amount(name, value) > 1e18:
        raise UsageError(f"{name} is {value:g}, which is too large to be real. Times are in ms, and sizes in bytes.")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class Weights:
    weights: float = 0.0
    """Parameters and buffers."""
    frozen: float = 0.0
    """The part of them that has no gradient, and so only one version."""
    state: float = 0.0
    """The optimizer's."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is float:
                figure(field.name, getattr(self, field.name))
        if self.frozen > self.weights:
            raise UsageError(f"frozen is a part of weights, so {self.frozen:g} cannot exceed {self.weights:g}.")

    @property
    def trained(self) -> float:
        return self.weights - self.frozen

    def resident(self, versions: int) -> float:
        """With a gradient, the optimizer's state, and this many versions."""
        return self.weights + versions * self.trained + self.state


@dataclass(frozen=True)
class Node(Weights):
    name: str
    forward: float
    backward: float
    output: float
    """What crosses a link if another device reads it."""
    inputs: tuple[str, ...] = ()
    saved: float | None = None
    """What it leaves in memory for the backward pass. By default, its output."""
    scratch: float = 0.0
    """What it holds besides, only while it runs."""
    weight_backward: float = 0.0
    """The part of `backward` that gives the weights' gradients, which a zero-bubble schedule puts off."""
    update: float = 0.0
    """Its share of the optimizer's step."""
    operation: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.name, str) or not isinstance(self.operation, str):
            raise UsageError(f"name and operation must be text, not {self.name!r} and {self.operation!r}.")
        figure("saved", self.kept)
        object.__setattr__(self, "inputs", tuple(dict.fromkeys(names("inputs", self.inputs))))
        if self.weight_backward > self.backward:
            raise UsageError(f"weight_backward is a part of backward, so it cannot exceed {self.backward:g}.")

    @property
    def kept(self) -> float:
        return self.output if self.saved is None else self.saved


@dataclass(frozen=True)
class Tie(Weights):
    """Weights that several nodes use. They belong to none of them, and a device that runs any holds one copy."""

    nodes: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nodes", names("nodes", self.nodes))


class _BadGraph(UsageError):
    def __init__(self, culprit: object, cause: str) -> None:
        super().__init__(cause)
        self.culprit = culprit


@dataclass(frozen=True, repr=False)
class Profile:
    """A directed acyclic graph. Its times are those of a device whose speed is 1."""

    nodes: Sequence[Node]
    ties: Sequence[Tie] = ()
    batch_size: int | None = None
    notes: Sequence[str] = ()
    """How its figures were found. Plans repeat them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(self.nodes))
        object.__setattr__(self, "ties", tuple(self.ties))
        object.__setattr__(self, "notes", names("notes", self.notes))
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size)
        if len(self.nodes) > MOST_NODES:
            raise UsageError(f"a profile has at most {MOST_NODES:,} nodes, and this one has {len(self.nodes):,}.")
        if not any(node.forward + node.backward for node in self.nodes):
            raise UsageError("a profile needs a node that takes some time.")
        for node in self.nodes:
            if self.named[node.name] is not node:
                raise _BadGraph(self.named[node.name], f"two nodes are called {node.name!r}.")
        for part, named in [*((node, node.inputs) for node in self.nodes), *((tie, tie.nodes) for tie in self.ties)]:
            for name in named:
                if name not in self.named:
                    raise _BadGraph(part, f"there is no node {name!r}.{suggest(name, self.named)}")
        try:
            graphlib.TopologicalSorter({node.name: node.inputs for node in self.nodes}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            shown = cycle if len(cycle) < 9 else [*cycle[:4], "...", *cycle[-3:]]
            raise _BadGraph(self.named[cycle[0]], f"the graph has a cycle: {' -> '.join(shown)}.") from None

    @functools.cached_property
    def named(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def total(self, field: str) -> float:
        """Of a field over all nodes, and over the ties if they have it."""
        return sum(getattr(part, field, 0.0) for part in (*self.nodes, *self.ties))

    def as_dict(self) -> dict[str, Any]:
        nodes, ties = list(map(_as_dict, self.nodes)), list(map(_as_dict, self.ties))
        return header("profile") | {"batch_size": self.batch_size, "notes": [*self.notes], "nodes": nodes, "ties": ties}

    def save(self, path: PathLike) -> None:
        write(path, as_json(self.as_dict()))

    @staticmethod
    def load(path: PathLike) -> "Profile":
        """From our JSON, or from PipeDream's graph.txt."""
        from lanista.planning.pipedream import read_pipedream  # it imports this module

        source = Source(path)
        is_json = source.text.lstrip().startswith(("{", "["))
        lines, facts = _read_json(source) if is_json else read_pipedream(source)
        try:
            nodes = [part for part, _ in lines if isinstance(part, Node)]
            return Profile(nodes, [part for part, _ in lines if isinstance(part, Tie)], **facts)
        except UsageError as error:
            culprit = getattr(error, "culprit", None)
            raise source.fault(next((line for part, line in lines if part is culprit), 1), error) from None

    def __repr__(self) -> str:
        return f"Profile({len(self.nodes):,} nodes, {self.total('forward') + self.total('backward'):.4g} ms)"


def _as_dict(part: Node | Tie) -> dict[str, Any]:
    fields = sorted(dataclasses.fields(part), key=lambda field: bool(field.kw_only))
    return {field.name: value for field in fields if (value := getattr(part, field.name)) != field.default}


Parts = tuple[list[tuple[Any, int]], dict[str, Any]]
"""Each node and tie with its line, and the profile's other fields."""


def _read_json(source: Source) -> Parts:
    content, lines = source.document("profile"), []
    with source.at(content.line):
        check_keys(content, ["format", "version", "batch_size", "notes", "nodes", "ties"], ["nodes"])
    for key, kind in (("nodes", Node), ("ties", Tie)):
        fields = dataclasses.fields(kind)
        known = [field.name for field in fields]
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        for record in source.records(content, key):
            with source.at(record.line):
                check_keys(record, known, required)
                lines.append((kind(**record), record.line))
    return lines, {key: content[key] for key in ("batch_size", "notes") if key in content}
