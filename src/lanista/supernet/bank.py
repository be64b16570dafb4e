"""The supernet's weights. Each is as large as any candidate needs, and a candidate takes a region of it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lanista.errors import UsageError
from lanista.graph.copying import copy_marks

CENTRED = "centred"
Cut = tuple[tuple[tuple[str, int], ...], ...]
"""For each axis of a tensor, the name and size of each of its segments."""
Region = tuple[tuple[tuple[int, int], ...], ...]
"""For each axis, the start and length of each run."""


@dataclass
class _Entry:
    name: str
    cut: Cut


class Bank(nn.Module):
    def __init__(self, device: torch.device, is_channels_last: bool) -> None:
        super().__init__()
        self.device, self.is_channels_last = device, is_channels_last
        self.entries: dict[str, _Entry] = {}
        self.on_growth: Callable[[str, Callable[[Tensor], Tensor] | None], None] = lambda key, widen: None
        """Told of a new weight, or of a larger one and how to widen a tensor of its old shape."""
        self._names: set[str] = set()
        self._regions: dict[tuple[str, Cut], Region | None] = {}

    def __getitem__(self, key: str) -> Any:
        return self._parameters[key]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Under the path that each had in the first candidate to use it, which is what an optimizer expects."""
        return ((entry.name, self[key]) for key, entry in self.entries.items())

    def admit(self, key: str, path: str, values: Tensor, cut: Cut) -> bool:
        """Make room for a candidate's tensor, whose values start whatever is new. Returns whether there was any."""
        if (key, cut) in self._regions:
            return False
        entry = self.entries.get(key)
        whole = cut if entry is None else _union(entry.cut, cut)
        if entry is not None and whole == entry.cut:
            return False
        shape = shape_of(whole)
        data = self._placed(values.detach().flatten()[torch.arange(shape.numel()) % values.numel()].view(shape))
        _put(data, _region(whole, cut), values.detach())
        if entry is None:
            self.entries[key] = _Entry(self._free_name(path), whole)
            self._parameters[key] = nn.Parameter(data, values.requires_grad)
            copy_marks(values, self[key])
            self.on_growth(key, None)
            return True
        region, entry.cut = _region(whole, entry.cut), whole
        self[key].data = _put(data, region, self[key].detach())
        self._regions.clear()
        self.on_growth(key, lambda old: _put(torch.zeros_like(data), region, old))
        return True

    def region(self, key: str, cut: Cut) -> Region | None:
        """None stands for all of it."""
        if (key, cut) not in self._regions:
            whole = self.entries[key].cut
            self._regions[key, cut] = None if cut == whole else _region(whole, cut)
        return self._regions[key, cut]

    def take(self, key: str, cut: Cut) -> Tensor:
        """Gradients flow from it to the whole."""
        tensor = self[key]
        for axis, runs in enumerate(self.region(key, cut) or ()):
            if runs != ((0, tensor.shape[axis]),):
                parts = [tensor.narrow(axis, start, length) for start, length in runs]
                tensor = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
        return tensor

    @contextlib.contextmanager
    def updating_only(self, cuts: Mapping[str, set[Cut]], states: Mapping[Any, Any]) -> Iterator[None]:
        """Undo what an optimizer does outside the regions that were used, as it would by momentum or decay."""

        def tensors(weight: Tensor) -> dict[str, Tensor]:
            found = {"": weight.detach(), **states.get(weight, {})}
            return {name: one for name, one in found.items() if isinstance(one, Tensor) and one.shape == weight.shape}

        partial = []
        for key, used in cuts.items():
            regions: list[Any] = [self.region(key, cut) for cut in used]
            if self[key].grad is not None and None not in regions:
                partial.append((self[key], regions, {name: one.clone() for name, one in tensors(self[key]).items()}))
        yield
        for weight, regions, before in partial:
            for name, tensor in tensors(weight).items():
                merged = before[name] if name in before else torch.zeros_like(tensor)
                for block, _ in itertools.chain.from_iterable(map(_blocks, regions)):
                    merged[block] = tensor[block]
                tensor.copy_(merged)

    def lay_out(self, is_channels_last: bool) -> None:
        self.is_channels_last = is_channels_last
        for weight in self.parameters():
            if weight.ndim == 4:
                weight.data = self._placed(weight.data)

    def forget_gradients(self) -> None:
        for weight in self._parameters.values():
            weight.grad = None  # type: ignore[union-attr]

    def layout(self) -> list[Any]:
        return [(key, entry.name, entry.cut, self[key].requires_grad) for key, entry in self.entries.items()]

    def adopt(self, layout: list[Any], weights: Mapping[str, Tensor]) -> None:
        """Grow as an earlier run did."""
        if strangers := [entry.name for key, entry in self.entries.items() if key not in weights]:
            raise UsageError(
                f"The saved supernet has no weight in the role of {strangers[0]!r}, so the code that builds that layer "
                "has changed, perhaps in a library. Undo the change, use another path, or pass overwrite=True."
            )
        for key, name, cut, requires_grad in layout:
            self.admit(key, name, weights[key].detach().requires_grad_(requires_grad), cut)

    def _placed(self, tensor: Tensor) -> Tensor:
        is_image = self.is_channels_last and tensor.ndim == 4
        order = torch.channels_last if is_image else torch.contiguous_format
        return torch.empty_like(tensor, device=self.device, memory_format=order).copy_(tensor)

    def _free_name(self, path: str) -> str:
        owner, dot, last = path.rpartition(".")
        names = itertools.chain([path], (f"{owner}~{count}{dot}{last}" for count in itertools.count(2)))
        self._names.add(name := next(one for one in names if one not in self._names))
        return name


def shape_of(cut: Cut) -> torch.Size:
    return torch.Size(sum(size for _, size in axis) for axis in cut)


def _union(first: Cut, second: Cut) -> Cut:
    axes = []
    for mine, theirs in zip(map(dict, first), second, strict=True):
        axes.append(tuple((mine | {name: max(size, mine.get(name, 0)) for name, size in theirs}).items()))
    return tuple(axes)


def _region(whole: Cut, cut: Cut) -> Region:
    axes = []
    for segments, wanted in zip(whole, cut, strict=True):
        sizes = dict(segments)
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        runs: list[tuple[int, int]] = []
        for name, size in wanted:
            # Measured from the middle tap, so that a kernel keeps its place when the whole grows.
            start = starts[name] + (sizes[name] // 2 - size // 2) * (name == CENTRED)
            if runs and sum(runs[-1]) == start:
                start, size = runs[-1][0], runs.pop()[1] + size
            runs.append((start, size))
        axes.append(tuple(runs))
    return tuple(axes)


def _blocks(region: Region) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Each block's place in the whole, and in the part."""
    axes = []
    for runs in region:
        ends = itertools.accumulate(length for _, length in runs)
        axes.append(
            [(slice(at, at + size), slice(end - size, end)) for (at, size), end in zip(runs, ends, strict=True)]
        )
    for block in itertools.product(*axes):
        yield tuple(pair[0] for pair in block), tuple(pair[1] for pair in block)


def _put(whole: Tensor, region: Region, part: Tensor) -> Tensor:
    for to, source in _blocks(region):
        whole[to] = part[source]
    return whole
