"""Cutting a recorded graph into the segments that a plan's stages run."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from lanista.graph.graph import Node, Value, needed_for
from lanista.parallel.planned.recording import Recording


@dataclass(eq=False)
class Segment:
    recording: Recording
    stage: int
    nodes: list[Node] = field(default_factory=list)
    exports: dict[int, list[Value]] = field(default_factory=dict)
    """By the stage that reads them. A tensor goes straight there, past any stages between."""

    def finish(self) -> "Segment":
        """Work out, from its nodes and exports, what it may free and overwrite."""
        recording = self.recording
        self.exported = list(dict.fromkeys(value for values in self.exports.values() for value in values))
        read = [*(value for node in self.nodes for value in node.operands), *self.exported]
        self.stored = list(dict.fromkeys(value.tensor for value in read if value.tensor is not None))
        last_use = {value: node for node in self.nodes for value in (*node.outputs, *node.operands)}
        self.releases: dict[Node, list[Value]] = collections.defaultdict(list)
        for value in last_use.keys() - self.exported:
            self.releases[last_use[value]].append(value)
        self.in_place: set[Node] = set()
        own, promised, exported = set[Value](), set[Value](), set(self.exported)
        for node in self.nodes:
            root = recording.roots.get(node.outputs[0]) if node.overwrites else None
            if root is not None and root in own and root not in promised:
                self.in_place.add(node)
            elif root is not None:  # it works on a copy, which later calls may overwrite
                own.add(root)
                promised.discard(root)
            own.update(value for value in node.outputs if value not in recording.roots)
            promised.update(recording.roots.get(value, value) for value in node.outputs if value in exported)
        return self


def cut(
    recording: Recording, nodes: list[Node], wanted: list[Value], planned: Mapping[str, int], count: int
) -> list[Segment]:
    """The `nodes` in `count` stages. They export `wanted` to stage number `count`, in that order within each."""
    stage_of = _stages(recording, nodes, planned)
    segments = [Segment(recording, stage) for stage in range(count)]
    makers = {value: stage_of[node] for node in nodes for value in node.outputs}
    routes: dict[tuple[int, int], dict[Value, None]] = collections.defaultdict(dict)
    for node in nodes:
        segments[stage_of[node]].nodes.append(node)
        for value in node.operands:
            if makers.get(value, stage_of[node]) != stage_of[node]:
                routes[makers[value], stage_of[node]][value] = None
    for value in wanted:
        routes[makers.get(value, count - 1), count][value] = None
    for (source, target), values in routes.items():
        segments[source].exports[target] = list(values)
    return [segment.finish() for segment in segments if segment.nodes or segment.exports]


def live_nodes(recording: Recording, wanted: Iterable[Value], left_out: Iterable[Node] = ()) -> list[Node]:
    """Those that the stages must run. A guard on the batch alone is checked beforehand."""
    gone = set(left_out)
    return needed_for(
        wanted,
        [node for node in recording.nodes if node not in gone],
        lambda node: recording.writes(node) or (node in recording.steering and recording.needs_weights(node)),
    )


def _stages(recording: Recording, nodes: list[Node], planned: Mapping[str, int]) -> dict[Node, int]:
    """A node that the plan does not know, as in evaluation, joins the one before it.

    All that touch a changing buffer share a stage, so that they keep their order and the buffer has one home.
    """
    homes: dict[Tensor | None, int] = {}
    while True:
        stages, made, stage, before = dict[Node, int](), dict[Value, int](), 0, dict(homes)
        for node in nodes:
            buffers = recording.changing.intersection(map(recording.stored, node.operands))
            earliest = [*(made.get(value, 0) for value in node.operands), *(homes.get(one, 0) for one in buffers)]
            stages[node] = stage = max([planned.get(recording.name_of(node), stage), *earliest])
            made |= dict.fromkeys(node.outputs, stage)
            homes |= dict.fromkeys(buffers, stage)
        if homes == before:
            return stages
