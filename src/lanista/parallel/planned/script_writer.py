"""`ScriptWriter`: finding out how each new kind of batch can be split, and remembering that while it holds."""

import collections
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lanista.errors import Unsupported
from lanista.graph.contents import stamp
from lanista.parallel.planned.recording import Recording
from lanista.parallel.planned.rows import Roles, roles_of
from lanista.parallel.planned.scripts import Part, Script
from lanista.parallel.planned.studio import Stateful, Studio
from lanista.parallel.shards import evenly, rows_of

_MOST_SHAPES, _MOST_PATHS = 128, 8
_MOST_ALIVE = 12
"""How many of its largest tensors a pass without gradients may be expected to hold, with room for the weights."""


class ScriptWriter:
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
            return studio.record(rows_of(batch, slice(count), sum(counts)), key, like.answers if like else ())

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
