"""`Script`: how batches of one shape go through the stages, in parts if they can be split."""

import collections
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.graph.contents import stamp
from lanista.graph.graph import Node, Value, leaves, substitute
from lanista.parallel.planned.calls import Scene
from lanista.parallel.planned.foresight import Foresight
from lanista.parallel.planned.recording import Recording, Stateful, Studio, inputs_of
from lanista.parallel.planned.rows import Roles, roles_of
from lanista.parallel.planned.segments import Segment, cut, live_nodes
from lanista.parallel.shards import evenly, rows_of
from lanista.parallel.splitting import LOSSES, denominator_of
from lanista.training.losses import CLASS_LOSSES

_MOST_SHAPES, _MOST_PATHS = 128, 8
_MOST_ALIVE = 12
"""How many of its largest tensors a pass without gradients may be expected to hold, with room for the weights."""
Cutter = Callable[[Recording, list[Node], list[Value]], list[Segment]]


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


class Scripts:
    """Writes a script for each new kind of batch, in micro-batches of at most `part_size` rows where it can."""

    def __init__(self, studio: Studio, may_split_norms: bool, memory: float) -> None:
        self._studio, self._may_split_norms, self._memory = studio, may_split_norms, memory
        self._has_checked = False
        self._size_matters: Unsupported | None = None
        self._known: collections.OrderedDict[Hashable, list[Script]] = collections.OrderedDict()
        self._roles: dict[Hashable, Roles | Unsupported] = {}
        self._states: dict[bool, Any] = {}
        self._stateful: set[bool] = set()
        self.obstacle: str | None = None
        """Why a training batch was taken whole."""

    def refresh(self) -> None:
        """Forget what no longer holds: a schedule may have frozen a layer, or changed a setting."""
        is_training, state = torch.is_grad_enabled(), self._studio.state()
        has_changed = is_training in self._states and state.difference(self._states[is_training])
        self._states[is_training] = state
        for shape, scripts in list(self._known.items()):
            assumed = (pair for one in scripts for pair in one.recordings[one.counts[0]].graph.assumed)
            if shape[0] == is_training and (has_changed or any(stamp(tensor) != old for tensor, old in assumed)):  # type: ignore[index]
                del self._known[shape]
                self._roles.clear()

    @property
    def is_stateful(self) -> bool:
        """Whether each pass is recorded as the Python state of this rank has it."""
        return torch.is_grad_enabled() in self._stateful

    def known(self, batch: Any, key: int) -> tuple[Script, list[Part]] | None:
        if (shape := _shape_of(batch)) in self._known:
            self._known.move_to_end(shape)
        for script in self._known.get(shape, ()):
            if parts := script.parts(batch, key):
                return script, parts
        return None

    def write(self, batch: Any, key: int, rows: int, part_size: int) -> Script:
        is_training = torch.is_grad_enabled()
        if is_training not in self._stateful:
            try:
                script = self._split(batch, key, rows, part_size) or _unsplit(self._studio.record(batch, key), rows)
            except Stateful as reason:
                self._stateful.add(is_training)
                self.obstacle = str(reason) if is_training and rows > part_size else self.obstacle
            else:
                if not script.recordings[script.counts[0]].volatility:
                    self._remember(_shape_of(batch), script)
                return script
        return _unsplit(self._studio.advance(batch, key), rows)

    def _remember(self, shape: Hashable, script: Script) -> None:
        self._known[shape] = [script, *self._known.get(shape, ())][:_MOST_PATHS]
        if len(self._known) > _MOST_SHAPES:
            self._known.popitem(last=False)

    def _split(self, batch: Any, key: int, rows: int, part_size: int) -> Script | None:
        # A single row trips batch norm, and a squeeze() that names no axis.
        for count in dict.fromkeys([math.ceil(rows / part_size), min(math.ceil(rows / part_size), rows // 2)]):
            try:
                return self._in_parts(batch, key, evenly(rows, count)) if count > 1 else None
            except Stateful:
                raise
            except Exception as error:  # a fault of the model's own shows again on the whole batch
                obstacle = str(error) if isinstance(error, Unsupported) else f"a part of the batch raises {error!r}"
        self.obstacle = obstacle if torch.is_grad_enabled() else self.obstacle
        return None

    def _in_parts(self, batch: Any, key: int, counts: list[int]) -> Script:
        studio, whole = self._studio, None

        def record(count: int, like: Recording | None) -> Recording:
            answers = [guard.args[1] for guard in like.guards] if like else ()
            return studio.record(rows_of(batch, slice(count), sum(counts)), key, answers)

        first = record(counts[0], None)
        if first.volatility:
            raise Unsupported(first.volatility)
        if not all(map(first.needs_weights, first.guards)):
            whole = studio.record(batch, key)  # its branches are those of the plain loop
            first = record(counts[0], whole)
        roles = self._roles_of(batch, first, counts)
        if whole is None and (roles.given or roles.gathered):
            whole = record(sum(counts), first)
        recordings = {count: first if count == counts[0] else record(count, first) for count in dict.fromkeys(counts)}
        if any(one.signature != first.signature for one in (*recordings.values(), whole or first)):
            raise Unsupported("the calls that it makes depend on the number of rows")
        return Script(counts, recordings, whole, roles)

    def _roles_of(self, batch: Any, like: Recording, counts: list[int]) -> Roles:
        if self._size_matters:
            raise Unsupported(str(self._size_matters))
        if (key := (torch.is_grad_enabled(), like.signature)) not in self._roles:
            try:
                self._roles[key] = roles = roles_of(self._studio, batch, like)
                self._check_at_full_size(batch, like, counts, roles)
            except Unsupported as refusal:
                self._roles[key] = Unsupported(str(refusal))
        if isinstance(found := self._roles[key], Unsupported):
            raise Unsupported(str(found))
        if found.splits_norms and not self._may_split_norms:
            raise Unsupported("batch norm's statistics would change")
        return found

    def _check_at_full_size(self, batch: Any, like: Recording, counts: list[int], roles: Roles) -> None:
        """Three rows do not show `if len(x) == 64`. The first step has room to look, as no gradients exist yet."""
        rows, few, has_checked, self._has_checked = sum(counts), max(2, counts[0]), self._has_checked, True
        largest = max(value.nbytes for node in like.nodes for value in node.outputs) * rows / counts[0]
        if not has_checked and rows > 3 and _MOST_ALIVE * largest < self._memory:
            try:
                full = roles_of(self._studio, batch, like, rows, few)
                if (full.given, full.mixed, full.totals) != (roles.given, roles.mixed, roles.totals):
                    raise Unsupported("what it does with a row depends on the size of the batch")
            except Unsupported as refusal:
                self._size_matters = Unsupported(str(refusal))  # in evaluation too
                raise


def _unsplit(whole: Recording, rows: int) -> Script:
    return Script([rows], {rows: whole}, whole, Roles())


def _shape_of(batch: Any) -> Hashable:
    def described(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype
        return repr(leaf) if isinstance(leaf, bool | int | float | str | None) else object()

    found, structure = pytree.tree_flatten(batch)
    return torch.is_grad_enabled(), str(structure), tuple(map(described, found))
