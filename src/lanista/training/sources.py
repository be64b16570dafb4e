"""The three kinds of data that a task accepts: a table in memory, a map-style dataset, an iterable."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from lanista.errors import UsageError
from lanista.training.batches import Table, as_tensor


@dataclass
class Examples:
    """A map-style dataset, whose examples are loaded by index and collated."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)


@dataclass
class Batches:
    """An iterable that gives whole batches, in its own order."""

    iterable: Iterable[Any]


@dataclass
class Picks(Batches):
    """A plain loader of tensors in memory. Its iterable gives only the row numbers, in the loader's order."""

    table: Table


Source = Table | Examples | Batches


def as_source(data: Any, name: str) -> Source:
    """Recognise `data`, or say what is wrong with it."""
    if isinstance(data, Iterator):
        raise UsageError(
            f"{name} is a one-shot iterator, which would be empty after one epoch. Pass something that can be "
            "read again: list(it), a DataLoader, or an object whose __iter__ starts afresh."
        )
    if _is_array(data) or isinstance(data, str | bytes):
        raise UsageError(f"{name} is a single {type(data).__name__}. Pass a tuple: (inputs, targets).")
    if _length(data) == 0:
        raise UsageError(f"{name} is empty.")
    if type(data) is TensorDataset:
        return _table(data.tensors, name)
    if type(data) is Subset and isinstance(whole := as_source(data.dataset, name), Table):
        return _table(tuple(column[list(data.indices)] for column in whole.columns), name)
    if isinstance(data, Mapping):
        return _table(dict(data), name)
    if isinstance(data, tuple | list):
        if _is_array(data[0]) or (isinstance(data, tuple) and not _holds_arrays(data[0])):
            return _table(tuple(data), name)
        return Examples(data) if _is_example(data[0]) else Batches(data)
    if _is_plain_loader(data) and isinstance(whole := as_source(data.dataset, name), Table):
        rows: Any = range(len(whole))
        numbers = DataLoader(rows, batch_sampler=data.batch_sampler, generator=data.generator, collate_fn=torch.tensor)
        return Picks(numbers, Table(*pytree.tree_flatten(whole.columns)))
    by_index = isinstance(data, Dataset) or hasattr(data, "__getitems__") or not isinstance(data, Iterable)
    if by_index and not isinstance(data, IterableDataset):
        if hasattr(data, "__getitem__") and isinstance(data, Sized):
            return Examples(data)
        raise UsageError(
            f"{name} must be a tuple of tensors or arrays, a Dataset with a length, a DataLoader or another "
            f"iterable of batches, not {type(data).__name__}."
        )
    return Batches(data)


def batches_in(source: Source, batch_size: int) -> float:
    """In one pass, or infinity if it does not say."""
    return (_length(source.iterable) or math.inf) if isinstance(source, Batches) else len(source) / batch_size


def _is_plain_loader(data: Any) -> bool:
    is_plain = type(data) is DataLoader and data.collate_fn is default_collate
    return is_plain and type(data.dataset) in (TensorDataset, Subset)


def _is_array(data: Any) -> bool:
    return hasattr(data, "__array__") or hasattr(data, "toarray")


def _holds_arrays(item: Any) -> bool:
    return isinstance(item, Mapping) or (isinstance(item, tuple | list) and any(map(_is_array, item[:1])))


def _is_example(item: Any) -> bool:
    """Whether an item of a list is one example. In a batch, the target has a dimension."""
    if isinstance(item, Mapping):
        return "labels" in item and np.isscalar(_scalar(item["labels"]))
    return isinstance(item, tuple | list) and np.isscalar(_scalar(item[-1]))


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.ndim == 0 else value


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # a DataLoader has a length only if its dataset has one
        return None


def _table(parts: tuple[Any, ...] | dict[str, Any], name: str) -> Table:
    keys = list(parts) if isinstance(parts, dict) else range(len(parts))
    named: Any = parts
    columns = [as_tensor(named[key], f"{name}[{key!r}]").cpu() for key in keys]
    lengths = [len(column) if column.ndim else None for column in columns]
    if None in lengths or len(set(lengths)) > 1:
        raise UsageError(f"The parts of {name} must have one row for each example, but have lengths {lengths}.")
    if lengths[0] == 0:
        raise UsageError(f"{name} is empty.")
    shape = dict.fromkeys(keys, 0) if isinstance(parts, dict) else (0,) * len(parts)
    return Table(columns, pytree.tree_structure(shape))
