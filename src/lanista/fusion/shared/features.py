"""Computing a prefix's features, and remembering them for each example."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lanista.training.batches import Table, TableChunk, WithFeatures

BUDGET_BYTES = 2 * 2**30
"""For the features of one data set, in one process."""
_PIECE_BYTES = 128 * 2**20

Compute = Callable[[Table, Tensor], list[Tensor]]
"""The features of some rows of a table."""


class FeatureCache:
    """The features of one data set, under any number of prefixes."""

    def __init__(self) -> None:
        self._bytes = 0
        self._by_example: dict[tuple[str, bytes], list[Tensor]] = {}

    def extend(
        self, chunk: TableChunk, key: str, columns: list[int], example_bytes: int, compute: Compute
    ) -> Iterator[TableChunk]:
        """The chunk with features beside each batch, in pieces if they would take too much memory."""
        table, size = chunk.table, example_bytes * len(chunk.table)
        if key not in table.derived:
            if table.is_whole and self._bytes + size <= BUDGET_BYTES:
                table.derived[key] = _joined(compute(table, torch.arange(len(table))), table)
                self._bytes += size
            elif size <= _PIECE_BYTES:
                table.derived[key] = _joined(self._look_up(table, key, columns, example_bytes, compute), table)
        if key in table.derived:
            yield chunk.derived.setdefault(key, TableChunk(table.derived[key], chunk.rows))
            return
        for rows in chunk.rows.split(max(1, _PIECE_BYTES // (example_bytes * chunk.batch_size))):
            piece = Table([column[rows.flatten()] for column in table.columns], table.structure)
            features = self._look_up(piece, key, columns, example_bytes, compute)
            yield TableChunk(_joined(features, piece), torch.arange(len(piece)).view(rows.shape))

    def _look_up(self, table: Table, key: str, columns: list[int], size: int, compute: Compute) -> list[Tensor]:
        """An example is known by its contents, so this is right under any shuffling or augmentation."""
        lines = [table.columns[index].reshape(len(table), -1).contiguous().view(torch.uint8) for index in columns]
        names = [(key, hashlib.blake2b(line.data, digest_size=16).digest()) for line in torch.cat(lines, 1).numpy()]
        missing = {name: row for row, name in enumerate(names) if name not in self._by_example}
        computed = compute(table, torch.tensor(list(missing.values()))) if missing else []
        fresh = {name: [feature[index] for feature in computed] for index, name in enumerate(missing)}
        found = [fresh.get(name) or self._by_example[name] for name in names]
        if self._bytes + size * len(fresh) <= BUDGET_BYTES:
            self._by_example |= fresh
            self._bytes += size * len(fresh)
        return [torch.stack(feature) for feature in zip(*found, strict=True)]


def _joined(features: list[Tensor], table: Table) -> Table:
    return Table(*pytree.tree_flatten(WithFeatures(features, pytree.tree_unflatten(table.columns, table.structure))))


class FastestLinear(TorchFunctionMode):
    """Sends large linear layers to oneDNN if that proves faster, as it does by far on AMD processors."""

    prefers_onednn: bool | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and len(args) == 3 and FastestLinear.prefers_onednn is not False:
            x, weight, _ = args
            is_plain = x.is_cpu and not x.is_nested and x.dtype == weight.dtype == torch.float32 and weight.ndim == 2
            if is_plain and x.numel() * len(weight) > 2**24 and not torch.is_autocast_enabled("cpu"):
                if FastestLinear.prefers_onednn is None:
                    FastestLinear.prefers_onednn = False
                    with contextlib.suppress(AttributeError, RuntimeError):  # PyTorch was built without it
                        FastestLinear.prefers_onednn = _seconds(_onednn_linear, args) < _seconds(func, args)
                if FastestLinear.prefers_onednn:
                    return _onednn_linear(*args)
        return func(*args, **kwargs or {})


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")


def _seconds(function: Callable[..., Any], args: tuple[Any, ...]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times)
