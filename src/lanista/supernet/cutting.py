"""Naming the segments of a candidate's tensors, so that each finds its own in the bank."""

import collections
from collections.abc import Callable

from torch import nn

from lanista.graph.flow import Segment, Wiring
from lanista.graph.layout import Axis, axes_of
from lanista.supernet.bank import CENTRED, Cut, shape_of
from lanista.supernet.roles import Slot


class Cutter:
    """Segments are known by their order. Where their number varies, they are known by the layer that made them."""

    def __init__(self, by_maker: frozenset[tuple[str, int]]) -> None:
        self._by_maker = by_maker
        self.varying = set(by_maker)
        """The keys and axes whose number of segments has been seen to vary."""
        self._counts: dict[tuple[str, int], int] = {}
        self._seen: dict[str, set[Cut]] = collections.defaultdict(set)
        self._segmented: set[str] = set()
        self._simple: dict[tuple[str, tuple[int, ...]], Cut] = {}

    def cuts(
        self, slots: list[Slot], roles: dict[nn.Module, str], wire: Callable[[], Wiring], is_thorough: bool
    ) -> dict[str, Cut]:
        """`wire` costs a forward pass, so unless `is_thorough` it is left out where it has never mattered."""
        firsts = {slot.key: slot for slot in reversed(slots)}
        known = {} if is_thorough else {key: self._known(slot) for key, slot in firsts.items()}
        if known and all(cut is not None for cut in known.values()):
            return known  # type: ignore[return-value]
        wiring = wire()
        order = {layer: index for index, layer in enumerate(wiring.inputs)}

        def maker(segment: Segment) -> str:
            return roles.get(min(segment.makers, key=order.__getitem__), "") if segment.makers else ""

        cuts = {key: self._cut(slot, wiring, maker) for key, slot in firsts.items()}
        for key, cut in cuts.items():
            self._seen[key].add(cut)
            if cut != self._plain(firsts[key]):
                self._segmented.add(key)
        return cuts

    def _known(self, slot: Slot) -> Cut | None:
        if slot.key not in self._seen:
            return None
        if slot.key not in self._segmented:
            return self._plain(slot)
        only, *others = self._seen[slot.key]
        return None if others or shape_of(only) != _shape(slot) else only

    def _plain(self, slot: Slot) -> Cut:
        if (place := (slot.key, _shape(slot))) not in self._simple:
            axes = axes_of(slot.module, slot.name, place[1], Wiring())
            self._simple[place] = tuple(_named(axis, [""] * len(axis.segments)) for axis in axes)
        return self._simple[place]

    def _cut(self, slot: Slot, wiring: Wiring, maker: Callable[[Segment], str]) -> Cut:
        cut = []
        for index, axis in enumerate(axes_of(slot.module, slot.name, _shape(slot), wiring)):
            place, count = (slot.key, index), len(axis.segments)
            if axis.kind == "inputs" and self._counts.setdefault(place, count) != count:
                self.varying.add(place)
            cut.append(_named(axis, list(map(maker, axis.segments)) if place in self._by_maker else [""] * count))
        return tuple(cut)


def _shape(slot: Slot) -> tuple[int, ...]:
    return tuple(getattr(slot.module, slot.name).shape)


def _named(axis: Axis, makers: list[str]) -> tuple[tuple[str, int], ...]:
    if axis.kind == "centred":
        return ((CENTRED, axis.sizes[0]),)
    return tuple((f"{makers[at]}{makers[:at].count(makers[at])}", size) for at, size in enumerate(axis.sizes))
