"""Copying a parent's weights into a child so that, where the child is wider or deeper, it computes the same.

As in Net2Net (Chen et al. 2016), but a new unit keeps its fresh incoming weights and gets zeros for its outgoing ones.
That needs no noise to break a symmetry, and holds through residual sums. A new layer starts as the identity, and a new
residual branch as nearly nothing.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lanista.graph.flow import CONVOLUTION, Segment, Wiring, is_transposed, mixes, wiring_of
from lanista.graph.layout import EMBEDDING, Axis, axes_of, output_axis
from lanista.graph.undoing import keeping_modes
from lanista.study.transfer.roles import Pairs, paired

Forward = Callable[[], Any]
Segments = tuple[Segment, ...]
Runs = list[tuple[int, int, int]]
"""Along one axis: where each run of inherited entries starts in the child and in the parent, and its length."""

_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Not zero, from which a ReLU would never pass a gradient.
_NEARLY_NOTHING = 1e-6
_FEWEST_VALUES_FOR_STATISTICS = 16


def inherit(child: nn.Module, parent: nn.Module, forward_of: Callable[[nn.Module], Forward] | None) -> None:
    """`forward_of` gives a pass over some data. Frozen weights stay as they were built."""
    with keeping_modes(child):
        child.eval(), parent.eval()
        forward = forward_of(child) if forward_of else None
        mine, theirs = wiring_of(child, forward), wiring_of(parent, forward_of(parent) if forward_of else None)
        pairs = paired(child, parent, mine, theirs)
        with torch.no_grad():
            for layer in pairs:
                _Copy(layer, pairs, mine, theirs).run()
            if pairs and forward is not None:
                _start_new_layers(pairs, mine, forward)


class _Copy:
    """From one layer of the parent to its counterpart."""

    def __init__(self, layer: nn.Module, pairs: Pairs, mine: Wiring, theirs: Wiring) -> None:
        self._layer, self._source, self._pairs = layer, pairs[layer], pairs
        self._wirings = mine, theirs

    def run(self) -> None:
        layer = self._layer
        weights = dict(layer.named_parameters(recurse=False))
        if any(map(nn.parameter.is_lazy, (*weights.values(), *self._source.parameters(False)))):
            return
        # Other buffers, such as masks, may follow from the child's own choices.
        tensors = {name: buffer for name in _STATISTICS if (buffer := layer._buffers.get(name)) is not None}
        tensors |= {name: weight for name, weight in weights.items() if weight.requires_grad}
        for name, target in tensors.items():
            source = getattr(self._source, name, None)
            if isinstance(source, Tensor) and source.ndim == target.ndim:
                self._copy(name, target, source.to(target.device, target.dtype))
            elif name == "bias":
                target.zero_()

    def _copy(self, name: str, target: Tensor, source: Tensor) -> None:
        layer, rows = self._layer, output_axis(self._layer, target.shape)
        mine = axes_of(layer, name, target.shape, self._wirings[0])
        axes = list(map(self._runs, mine, axes_of(self._source, name, source.shape, self._wirings[1])))
        if target.ndim > 1 and not isinstance(layer, EMBEDDING) and (mixes(layer) or isinstance(layer, CONVOLUTION)):
            for start, _, length in axes[rows]:
                target.narrow(rows, start, length).zero_()
        for block in itertools.product(*axes):
            to = tuple(slice(start, start + length) for start, _, length in block)
            target[to] = source[tuple(slice(start, start + length) for _, start, length in block)]

    def _runs(self, mine: Axis, theirs: Axis) -> Runs:
        size, old = sum(mine.sizes), sum(theirs.sizes)
        if mine.kind == "centred":
            return [(max(size - old, 0) // 2, max(old - size, 0) // 2, min(size, old))]
        if mine.kind == theirs.kind == "inputs":
            return self._inputs(mine.segments, theirs.segments)
        if len(mine.segments) != len(theirs.segments):
            return [(0, 0, min(size, old))]
        return [_run(mine.segments, theirs.segments, index, index) for index in range(len(mine.segments))]

    def _inputs(self, mine: Segments, theirs: Segments) -> Runs:
        """Each segment of a concatenated input follows the parent's segment that the same layers made."""

        def kinship(indices: tuple[int, int]) -> tuple[bool, float]:
            new, old = mine[indices[0]], theirs[indices[1]]
            makers, upstream = ({self._pairs.get(one, one) for one in part} for part in (new.makers, new.upstream))
            return makers == old.makers, len(upstream & old.upstream) / (len(upstream | old.upstream) or 1)

        matches: dict[int, int] = {}
        for i, j in sorted(itertools.product(range(len(mine)), range(len(theirs))), key=kinship, reverse=True):
            if i not in matches and j not in matches.values() and (any(kinship((i, j))) or len(mine) == len(theirs)):
                matches[i] = j
        return [_run(mine, theirs, i, j) for i, j in matches.items()]


def _run(mine: Segments, theirs: Segments, i: int, j: int) -> tuple[int, int, int]:
    start, old_start = (sum(segment.size for segment in before) for before in (mine[:i], theirs[:j]))
    return start, old_start, min(mine[i].size, theirs[j].size)


def _start_new_layers(pairs: Pairs, wiring: Wiring, forward: Forward) -> None:
    trained = (layer for layer in wiring.inputs if all(weight.requires_grad for weight in layer.parameters(False)))
    new = {layer for layer in trained if layer not in pairs}
    in_line = new - wiring.heads
    for kind, *flows in wiring.joins:
        side, trunk = sorted(flows, key=lambda flow: len(flow.upstream), reverse=True)
        for one, other in ((side, trunk), (trunk, side)):
            branch = one.upstream - other.upstream
            if branch and branch <= new and one.latest in branch:
                in_line -= branch
                for weight in one.latest.parameters(False) if kind == "add" else ():
                    weight.mul_(_NEARLY_NOTHING)
                break
    for layer in in_line:
        _as_identity(layer)
    hooks = [layer.register_forward_pre_hook(_undo_norm) for layer in in_line if isinstance(layer, _BATCH_NORM)]
    try:
        if hooks:
            forward()
    finally:
        for hook in hooks:
            hook.remove()


def _as_identity(layer: nn.Module) -> None:
    """Any further outputs stay fresh."""
    if not isinstance(layer, nn.Linear | CONVOLUTION) or is_transposed(layer):
        return
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    if groups > 1 and mixes(layer) and weight.shape[0] != weight.shape[1] * groups:
        return
    outputs = torch.arange(min(weight.shape[0], weight.shape[1] * groups))
    weight[outputs] = 0
    centres: Any = outputs, outputs % weight.shape[1], *(size // 2 for size in weight.shape[2:])
    weight[centres] = 1
    if layer.bias is not None:
        layer.bias[outputs] = 0


def _undo_norm(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    """Make a new batch norm the identity in training too, for batches like this one."""
    values = inputs[0].transpose(0, 1).flatten(1).to(norm.weight.dtype)
    if values.shape[1] >= _FEWEST_VALUES_FOR_STATISTICS and norm.track_running_stats:
        norm.running_mean.copy_(values.mean(1)), norm.running_var.copy_(values.var(1))
        norm.bias.copy_(norm.running_mean), norm.weight.copy_((norm.running_var + norm.eps).sqrt())
