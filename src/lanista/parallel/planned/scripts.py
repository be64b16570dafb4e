"""`Script`: how batches of one shape go through the stages, in parts if they can be split."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.graph.graph import Node, Value, leaves, substitute
from lanista.parallel.planned.calls import Scene
from lanista.parallel.planned.foresight import Foresight
from lanista.parallel.planned.recording import Recording
from lanista.parallel.planned.rows import Roles
from lanista.parallel.planned.segments import Segment, cut, live_nodes
from lanista.parallel.planned.studio import inputs_of
from lanista.parallel.shards import rows_of
from lanista.parallel.split_batch import LOSSES, denominator_of
from lanista.training.losses import CLASS_LOSSES


@dataclass
class Part:
    """A micro-batch, or the whole batch at the finale."""

    recording: Recording
    scene: Scene
    given: dict[Value, Tensor]


class Script:
    def __init__(
        self, counts: list[int], recordings: dict[int, Recording], whole: Recording | None, roles: Roles
    ) -> None:
        """`recordings` has one for each number of rows in `counts`."""
        self.counts, self.recordings, self.whole, self.roles = counts, recordings, whole, roles
        self.gathers = bool(roles.gathered)
        """Whether the finale computes, and so every backward pass waits for all the forward ones."""
        self.segments: dict[int, list[Segment]] = {}
        """For each number of rows."""
        self._totals = {
            one: [node for node in one.nodes if one.name_of(node) in roles.totals and not self.gathers]
            for one in recordings.values()
        }
        self._counting = {
            one: Foresight(one, leaves([_counted(node) for node in totals], Value), self._given_nodes(one))
            for one, totals in self._totals.items()
        }
        if whole is not None:
            self._foresight = Foresight(whole, (value for node in self._given_nodes(whole) for value in node.outputs))

    def cut(self, planned: dict[str, int], count: int) -> None:
        """Into `count` stages, and a finale that joins the parts' results."""
        last = self.whole if self.gathers and self.whole else self.recordings[self.counts[0]]
        outputs, nodes = last.graph.outputs, list[Node]()
        self._joined = outputs
        if self.gathers:
            body = [node for node in last.nodes if last.needs_weights(node) and node not in self._gathered(last)]
            nodes = live_nodes(last, outputs, body)
            made = {value for node in nodes for value in node.outputs}
            read = dict.fromkeys((*(value for node in nodes for value in node.operands), *outputs))
            self._joined = [v for v in read if v in last.weighted and v.tensor is None and v not in made]
        self.finale = Segment(last, count, nodes, {count + 1: outputs}).finish()
        self._wanted: dict[Recording, list[Value]] = {}
        for rows, one in self.recordings.items():
            wanted = [one.values[last.names[value]] for value in self._joined] if self.gathers else one.graph.outputs
            nodes = live_nodes(one, wanted, [*self._given_nodes(one), *self._gathered(one)])
            self._wanted[one], self.segments[rows] = wanted, cut(one, nodes, wanted, planned, count)

    def parts(self, batch: Any, key: int) -> list[Part] | None:
        """Each micro-batch, and then the finale's. None if the batch takes another path through the model."""
        rows, whole, first, parts = sum(self.counts), self.whole, 0, []
        device = self.recordings[self.counts[0]].device
        batch = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
        scene, known = Scene(key), {}
        finale = Part(self.finale.recording, scene, {})
        if whole is not None:
            finale.given = dict(zip(whole.graph.inputs, inputs_of(batch), strict=True))
            if (found := self._foresight.of(finale.given, scene)) is None:
                return None
            known = {whole.names[value]: tensor for value, tensor in found.items()}
        if len(self.counts) == 1:
            return [finale, finale]
        for count in self.counts:
            one, own = self.recordings[count], rows_of(batch, slice(first, first + count), rows)
            given = dict(zip(one.graph.inputs, inputs_of(own), strict=True))
            for name in known.keys() & one.values.keys():
                axis = self.roles.axes.get(name)
                given[one.values[name]] = axis.part(known[name], first, count, rows) if axis else known[name]
            parts.append(Part(one, Scene(key, first, count, rows, self.roles.axes), given))
            first += count
        self._scale_totals(parts)
        return [*parts, finale]

    def join(self, results: list[dict[Value, Tensor]]) -> dict[Value, Tensor]:
        """From what each part gave for the finale."""
        last, joined = self.finale.recording, {}
        wanted = [self._wanted[self.recordings[count]] for count in self.counts]
        for place, value in enumerate(self._joined):
            pieces = [result[values[place]] for result, values in zip(results, wanted, strict=True)]
            name = last.names.get(value, ("", -1))
            if axis := self.roles.axes.get(name):
                joined[value] = axis.joined(pieces, self.counts)
            else:
                is_share = name[0] in self.roles.totals or name[0] in self.roles.affine
                joined[value] = torch.stack(pieces).mean(0) if is_share else pieces[0]
        return joined

    def _given_nodes(self, recording: Recording) -> list[Node]:
        return [node for node in recording.nodes if recording.name_of(node) in self.roles.given]

    def _gathered(self, recording: Recording) -> set[Node]:
        """With the guards that depend on them."""
        names, made, nodes = self.roles.gathered, set[Value](), set()
        for node in recording.nodes if names else ():
            if recording.needs_weights(node) and (recording.name_of(node) in names or made & set(node.operands)):
                made.update(node.outputs)
                nodes.add(node)
        return nodes

    def _scale_totals(self, parts: list[Part]) -> None:
        counted = [self._counting[part.recording].of(part.given, part.scene) or {} for part in parts]
        for nodes in zip(*(self._totals[part.recording] for part in parts), strict=True):
            sizes = [_size_of(*those) for those in zip(nodes, parts, counted, strict=True)]
            is_sum = nodes[0].kwargs.get("reduction", nodes[0].name) == "sum"
            for node, part, size in zip(nodes, parts, sizes, strict=True):
                part.scene.scales[node] = len(parts) * (1 if is_sum or not sum(sizes) else size / sum(sizes))


def _counted(total: Node) -> Any:
    """The labels and settings of a loss whose denominator depends on them."""
    is_counted = total.function in LOSSES and total.name in CLASS_LOSSES and not total.args[1].dtype.is_floating_point
    return (total.args[1], total.kwargs) if is_counted else ()


def _size_of(total: Node, part: Part, known: dict[Value, Tensor]) -> float:
    counted = substitute(_counted(total), Value, known.__getitem__)
    return float(denominator_of(total.name, counted[0], *counted)) if counted else part.scene.count
