"""Finding out what each call does with the rows of a batch, and so how the batch can be split.

Two graphs run side by side: one on some rows, and one on the last of them. Each call gets fresh noise, so that no
earlier layer can hide its effect. A call is then one of these:

- Row by row, or without rows: each micro-batch makes it.
- Given: it mixes rows or draws random numbers, but needs no weights. It is made beforehand on the whole batch.
- A total: a sum, a mean or one of PyTorch's losses. A micro-batch's share of it is scaled so that the shares' mean is
  the total. That carries over to whatever is affine in totals, so a backward pass need not wait for other forwards.
- Mixed: anything else. It is made on the gathered results of all micro-batches, as the totals then are.
"""

from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lanista.errors import Unsupported
from lanista.graph.composites import SPELT_OUT
from lanista.graph.custom import CustomCall
from lanista.graph.graph import Node, Value, leaves, needed_for
from lanista.parallel.planned.calls import Axis, Scene, call
from lanista.parallel.planned.recording import Name, Recording
from lanista.parallel.planned.studio import Studio, inputs_of
from lanista.parallel.shards import has_only_tensors_and_numbers, length_of, rows_of
from lanista.parallel.split_batch import LOSSES
from lanista.training.losses import CLASS_LOSSES

_LINEAR = frozenset(
    "add radd sub rsub neg sum mean stack cat to float double view reshape flatten squeeze unsqueeze getitem clone "
    "contiguous detach".split()
)
_MANY = 2**20


@dataclass
class Roles:
    """Nodes are known by name."""

    axes: dict[Name, Axis] = field(default_factory=dict)
    given: set[str] = field(default_factory=set)
    totals: set[str] = field(default_factory=set)
    mixed: set[str] = field(default_factory=set)
    affine: set[str] = field(default_factory=set)
    splits_norms: bool = False

    @property
    def gathered(self) -> set[str]:
        return self.mixed and self.mixed | self.totals | self.affine


def roles_of(studio: Studio, batch: Any, like: Recording, many: int = 3, few: int = 2) -> Roles:
    """Raises Unsupported if the batch, which gave a graph `like` this, must be taken whole."""
    length = length_of(batch)
    if not has_only_tensors_and_numbers(batch):
        raise Unsupported("the batch holds more than tensors and numbers")
    if like.volatility:
        raise Unsupported(like.volatility)
    batches = [rows_of(batch, torch.arange(first, many) % length, length) for first in (0, many - few)]
    try:
        larger, smaller = (studio.record(part, 0, like.answers) for part in batches)
    except Exception as error:
        raise Unsupported(f"on {few} or {many} rows the pass raises {error!r}") from error
    if not like.signature == larger.signature == smaller.signature or len(larger.nodes) != len(smaller.nodes):
        raise Unsupported("the calls that it makes depend on the number of rows")
    with studio.standing_in(), torch.no_grad():
        return _Comparison(larger, smaller, _Sizes(many, few), *(inputs_of(part) for part in batches)).roles


class _Sizes(NamedTuple):
    """The rows of the two batches. The smaller is the end of the larger."""

    many: int
    few: int

    def end_of(self, tensor: Tensor, axis: Axis | None) -> Tensor:
        return tensor if axis is None else axis.part(tensor, self.many - self.few, self.few, self.many)

    def growing(self, first: Value, second: Value) -> int | None:
        """The one axis that is in proportion to the rows, if all others are the same."""
        dims = [dim for dim, sizes in enumerate(zip(first.shape, second.shape, strict=False)) if sizes[0] != sizes[1]]
        is_single = len(first.shape) == len(second.shape) and len(dims) == 1
        return dims[0] if is_single and self.few * first.shape[dims[0]] == self.many * second.shape[dims[0]] else None

    def agree(self, whole: Tensor, part: Tensor, axis: Axis | None) -> bool:
        expected = self.end_of(whole, axis)
        if not part.is_floating_point():
            return expected.equal(part)
        expected, found = (tensor.double().nan_to_num(7.0, 8.0, 9.0).clamp(-1e4, 1e4) for tensor in (expected, part))
        return bool((expected - found).norm() <= torch.finfo(part.dtype).eps ** 0.6 * expected.norm())


class _Comparison:
    def __init__(self, larger: Recording, smaller: Recording, sizes: _Sizes, *inputs: list[Tensor]) -> None:
        self.roles, self._larger, self._smaller, self._sizes = Roles(), larger, smaller, sizes
        self._tensors: dict[Value, Tensor] = {}
        self._by_row: set[Value] = set()
        self._uncuttable: set[Value] = set()
        self._sums: set[Value] = set()
        for first, second, many, few in zip(larger.graph.inputs, smaller.graph.inputs, *inputs, strict=True):
            self._tensors |= {first: many.to(larger.device), second: few.to(larger.device)}
            if first.shape != second.shape:
                self._mark(first, Axis(0))
        needed = set(needed_for(larger.graph.outputs, larger.nodes, larger.writes))
        pairs = [(first, second) for first, second in zip(larger.nodes, smaller.nodes, strict=True) if first in needed]
        last_use = {value: pair for pair in pairs for node in pair for value in (*node.outputs, *node.operands)}
        for pair in pairs:
            self._classify(*pair)
            for value in (value for node in pair for value in (*node.operands, *node.outputs)):
                if last_use[value] is pair:
                    self._tensors.pop(value, None)
        if not self._uncuttable.isdisjoint(larger.graph.outputs) or any(
            first.constant and first.shape != second.shape
            for first, second in zip(larger.graph.outputs, smaller.graph.outputs, strict=True)
        ):
            self.roles.mixed.add("")

    def _classify(self, node: Node, twin: Node) -> None:
        larger, name = self._larger, self._larger.name_of(node)
        for first, second in zip(node.operands, twin.operands, strict=False):
            if first.constant and second.constant and not first.tensor.equal(second.tensor):  # type: ignore[union-attr, arg-type]
                self._by_row.add(first)
        has_rows, has_sums = (not group.isdisjoint(node.operands) for group in (self._by_row, self._sums))
        if has_rows and self._depends_on_batch(node, twin):
            raise Unsupported(f"rows affect each other in {name}")
        if larger.writes(node):
            if not node.is_normalising_by_batch and not self._counts_batches(node):
                raise Unsupported(f"{name} changes a buffer")
            if node.updates:
                return
        if self._uncuttable.isdisjoint(node.operands) and node not in larger.draws:
            if has_sums:
                if not has_rows and self._is_affine(node) and self._goes_by_row(node, twin, has_rows):
                    self._sums.update(node.outputs)
                    return self.roles.affine.add(name)
            elif self._goes_by_row(node, twin, has_rows):
                return
            elif larger.needs_weights(node) and self._is_total(node, twin):
                self._sums.update(node.outputs)
                self._renew(node.outputs[0], twin.outputs[0], None, None)
                return self.roles.totals.add(name)
        self._give_up_on(node, twin)

    def _depends_on_batch(self, node: Node, twin: Node) -> bool:
        """In a way that a forward pass on three rows does not show, as in x[:8]."""
        if node.name in ("embedding", "embedding_bag"):
            return bool(node.kwargs.get("scale_grad_by_freq"))
        if node.name not in ("getitem", "setitem") or not _is_plain_index(node.args[1]):
            return False
        axis, shape = self._axis_of(node.args[0]), node.args[0].shape
        if axis is None or repr(node.args[1]) != repr(twin.args[1]):
            return False
        many = [size * _MANY if dim == axis.dim else size for dim, size in enumerate(shape)]
        taken = [torch.empty(()).expand(one)[node.args[1]].numel() for one in (twin.args[0].shape, shape, many)]
        return self._sizes.many * taken[0] == self._sizes.few * taken[1] and taken[2] != _MANY * taken[1]

    def _give_up_on(self, node: Node, twin: Node) -> None:
        larger, name = self._larger, self._larger.name_of(node)
        if larger.needs_weights(node):
            weights = (larger.stored(value) for value in node.operands)
            if larger.writes(node) or any(isinstance(one, nn.Parameter) and one.ndim > 1 for one in weights):
                causes = (larger.name_of(one) for one in larger.nodes if larger.name_of(one) in self.roles.mixed)
                raise Unsupported(f"rows affect each other in {next(causes, name)}")
            self.roles.mixed.add(name)
            return self._uncuttable.update(node.outputs)
        self.roles.given.add(name)
        try:
            results: list[Any] = self._run(larger, node)
        except Exception:  # an operand has no value here, or noise does not suit the call
            results = [None] * len(node.outputs)
        if len(node.outputs) != len(twin.outputs):
            return self._uncuttable.update(node.outputs)
        for first, second, result in zip(node.outputs, twin.outputs, results, strict=True):
            dim = self._sizes.growing(first, second)
            if dim is None and first.shape != second.shape:
                self._uncuttable.add(first)
                self._tensors |= {} if result is None else {first: result}
            else:
                self._renew(first, second, None if dim is None else Axis(dim), result)

    def _goes_by_row(self, node: Node, twin: Node, has_rows: bool) -> bool:
        """Whether the call gives the same for a row in either batch. If so, its outputs are renewed."""
        if len(node.outputs) != len(twin.outputs) or len(node.operands) != len(twin.operands):
            return False
        if node.name == "dropout":
            axis = self._axis_of(node.operands[0])
            dim = self._sizes.growing(node.outputs[0], twin.outputs[0])
            self._renew(node.outputs[0], twin.outputs[0], axis or (None if dim is None else Axis(dim)), None)
            return True
        is_norm = node.is_normalising_by_batch and (node.name == "batch_norm" or self._larger.writes(node))
        self.roles.splits_norms |= is_norm and has_rows
        is_trusted = is_norm or (node.function in SPELT_OUT and self._larger.device.type != "cpu")
        try:
            many, few = self._run(self._larger, node), self._run(self._smaller, twin)
        except Exception:
            return False
        axes = []
        for first, second, whole, part in zip(node.outputs, twin.outputs, many, few, strict=True):
            dim = self._sizes.growing(first, second)
            if dim is None and (has_rows or first.shape != second.shape):
                return False
            options = [None] if dim is None else [Axis(dim), Axis(dim, True)]
            found = [axis for axis in options if is_trusted or self._sizes.agree(whole, part, axis)]
            if not found:
                return False
            axes.append(found[0])
        if not (self._tells_rows_apart(node, twin, axes) and self._returns_by_row(node, twin, axes)):
            return False
        for renewal in zip(node.outputs, twin.outputs, axes, many, strict=True):
            self._renew(*renewal)
        return True

    def _tells_rows_apart(self, node: Node, twin: Node, axes: list[Axis | None]) -> bool:
        """Whole numbers cannot be noise, and labels that happen to be equal would hide a shuffle."""
        first, second = (one.operands[0] if one.operands else None for one in (node, twin))
        axis = self._axis_of(first)
        if axis is None or first is None or second is None or first.dtype.is_floating_point:
            return True
        own = self._tensors[first], self._tensors[second]
        counts = [self._sizes.many - self._sizes.few, self._sizes.few]
        zeros, ones = torch.zeros_like(own[1]), torch.ones_like(axis.part(own[0], 0, counts[0], sum(counts)))
        self._tensors |= {first: axis.joined([ones, zeros], counts), second: zeros}
        try:
            many = None
            many = self._run(self._larger, node)
            return all(map(self._sizes.agree, many, self._run(self._smaller, twin), axes))
        except Exception:
            return many is None
        finally:
            self._tensors |= {first: own[0], second: own[1]}

    def _returns_by_row(self, node: Node, twin: Node, axes: list[Axis | None]) -> bool:
        """A custom function's backward pass may mix rows that its forward pass keeps apart."""
        rows = [
            (a, b) for a, b in zip(node.operands, twin.operands, strict=True) if a in self._by_row and a.requires_grad
        ]
        if not (isinstance(node.function, CustomCall) and rows):
            return True
        noise = [torch.rand(value.shape, device=self._larger.device) for value in node.outputs]
        gradients = []
        for side, (recording, one) in enumerate([(self._larger, node), (self._smaller, twin)]):
            sources = [self._tensors[pair[side]].detach().requires_grad_() for pair in rows]
            self._tensors |= {pair[side]: source for pair, source in zip(rows, sources, strict=True)}
            with torch.enable_grad():
                seeds = map(self._sizes.end_of, noise, axes) if side else noise
                total: Any = sum((y * seed).sum() for y, seed in zip(self._run(recording, one), seeds, strict=True))
                if not total.requires_grad:
                    return True
                gradients.append(torch.autograd.grad(total, sources, materialize_grads=True))
        return all(
            map(self._sizes.agree, *gradients, (self.roles.axes[self._larger.names[first]] for first, _ in rows))
        )

    def _is_affine(self, node: Node) -> bool:
        places = [place for place, value in enumerate(node.operands) if value in self._sums]
        if not all(value.dtype.is_floating_point for value in node.outputs):
            return False
        if node.name in ("mul", "rmul"):
            return len(places) == 1
        return node.name in _LINEAR or (node.name == "div" and places == [0] and not node.kwargs)

    def _is_total(self, node: Node, twin: Node) -> bool:
        axes = [self._axis_of(value) for value in node.operands]
        if len(node.outputs) != 1 or node.outputs[0].shape != twin.outputs[0].shape or not axes[0]:
            return False
        if node.function in LOSSES:
            is_weighted = node.kwargs.get("weight") is not None and node.name in ("mse_loss", "l1_loss")
            needs_counts = node.name in CLASS_LOSSES and not node.operands[1].dtype.is_floating_point
            return (
                node.kwargs.get("reduction") in ("mean", "sum")
                and axes[0] == axes[1]
                and not (is_weighted or (needs_counts and not self._larger.weighted.isdisjoint(node.operands[1:])))
            )
        return node.name in ("sum", "mean") and node.operands[0].dtype.is_floating_point

    def _axis_of(self, value: Any) -> Axis | None:
        """Of a value in the larger graph, if it has rows."""
        name = self._larger.names.get(value)
        return None if name is None else self.roles.axes.get(name)

    def _counts_batches(self, node: Node) -> bool:
        return self._larger.graph.weights.get(node.operands[0], "").endswith("num_batches_tracked")

    def _run(self, recording: Recording, node: Node) -> list[Tensor]:
        def read(value: Value) -> Any:
            return self._tensors[value] if value.tensor is None else value.tensor

        return call(recording, node, read, Scene(0))

    def _renew(self, first: Value, second: Value, axis: Axis | None, result: Tensor | None) -> None:
        if result is None or first.dtype.is_floating_point:
            device = "cpu" if first in self._larger.on_host else self._larger.device
            result = torch.rand(first.shape, device=device).mul_(0.8).add_(0.1).to(first.dtype)
        self._tensors |= {first: result, second: self._sizes.end_of(result, axis)}
        if axis is not None:
            self._mark(first, axis)

    def _mark(self, value: Value, axis: Axis) -> None:
        self._by_row.add(value)
        self.roles.axes[self._larger.names[value]] = axis


def _is_plain_index(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(part, slice | int | EllipsisType | None) for part in parts) and not leaves(index, Value)
