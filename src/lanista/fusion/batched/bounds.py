"""Keeping indices in range. On a GPU one bad index trips an assertion that ends the whole process.

Looking at an index would wait for the GPU. So it is clamped, and a flag on the device says that it had to be.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lanista.graph.graph import substitute
from lanista.training.batches import Chunk
from lanista.training.learner import Learner, Work

OUT_OF_RANGE = (
    "An index is out of range: a token for its embedding, a label for its loss, a position for its tensor, or "
    "a probability for binary cross-entropy."
)


class _Range(NamedTuple):
    tensor: Any
    low: int
    high: int
    ignored: int | None = None


def _tokens(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[_Range]:
    yield _Range(input, 0, len(weight) - 1)


def _labels(input: Tensor, target: Tensor, *_: Any, ignore_index: int = -100, **__: Any) -> Iterator[_Range]:
    if not target.is_floating_point():
        yield _Range(target, 0, input.shape[min(1, input.ndim - 1)] - 1, ignore_index)


def _probabilities(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Iterator[_Range]:
    yield from (_Range(input, 0, 1), _Range(target, 0, 1))


def _classes(tensor: Tensor, num_classes: int = -1) -> Iterator[_Range]:
    yield _Range(tensor, 0, num_classes - 1 if num_classes > 0 else torch.iinfo(torch.int64).max)


def _positions(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Iterator[_Range]:
    yield _Range(index, 0, (input.shape[dim] if input.ndim else 1) - 1)


def _subscripts(input: Tensor, index: Any, *_: Any) -> Iterator[_Range]:
    def is_mask(part: Any) -> bool:
        return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)

    parts = index if isinstance(index, tuple) else (index,)
    spans = [part.ndim if is_mask(part) else int(part is not None and part is not ...) for part in parts]
    dim = 0
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, Tensor) and not is_mask(part):
            yield _Range(part, -input.shape[dim], input.shape[dim] - 1)
        dim += input.ndim - sum(spans) if part is ... else span


ALONG_A_DIMENSION = ("gather", "index_select", "index_add", "scatter", "scatter_add", "scatter_reduce")
_RANGES: dict[Any, Callable[..., Iterator[_Range]]] = {
    functional.embedding: _tokens,
    functional.embedding_bag: _tokens,
    functional.cross_entropy: _labels,
    functional.nll_loss: _labels,
    functional.binary_cross_entropy: _probabilities,
    functional.one_hot: _classes,
    Tensor.__getitem__: _subscripts,
    Tensor.__setitem__: _subscripts,
    **{
        getattr(owner, name + suffix): _positions
        for owner in (torch, Tensor)
        for name in ALONG_A_DIMENSION
        for suffix in ("", "_")
        if hasattr(owner, name + suffix)
    },
}


def confined_call(function: Any, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
    """The result of a call with its indices clamped, and for each of them whether that changed it."""
    safe: dict[int, Tensor] = {}
    faults = []
    for tensor, low, high, ignored in _RANGES[function](*args, **kwargs) if function in _RANGES else ():
        inside = safe.get(id(tensor), tensor)
        inside = (inside.nan_to_num() if inside.is_floating_point() else inside).clamp(low, high)
        safe[id(tensor)] = inside if ignored is None else torch.where(tensor == ignored, tensor, inside)
        faults.append((safe[id(tensor)] != tensor).any())
    if safe:
        args, kwargs = substitute((args, kwargs), Tensor, lambda tensor: safe.get(id(tensor), tensor))
    return function(*args, **kwargs), faults


class _Confinement(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.fault: Any = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _RANGES:
            return func(*args, **kwargs or {})
        result, faults = confined_call(func, args, kwargs or {})
        for fault in faults:
            self.fault = fault | self.fault
        return result


class ConfinedLearner(Learner):
    """The reference trainer, in which a bad index is an exception on any device."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._confinement, self._is_confined = _Confinement(), False

    def forward(self, batch: Any, with_loss: bool = True) -> tuple[Any, Any, Any]:
        with self._confined():
            return super().forward(batch, with_loss)

    def train(self, chunk: Chunk) -> Work:
        yield from super().train(chunk)
        self._raise_any_fault()

    def scores(self) -> dict[str, float]:
        with self._confined():
            scores = super().scores()
        self._raise_any_fault()
        return scores

    @contextlib.contextmanager
    def _stepping(self, batch: Any, chunk: Chunk) -> Iterator[None]:
        with self._confined(), super()._stepping(batch, chunk):
            yield

    @contextlib.contextmanager
    def _confined(self) -> Iterator[None]:
        """Entered before any other mode, so that those see the user's own calls."""
        was_confined, self._is_confined = self._is_confined, True
        try:
            with contextlib.nullcontext() if was_confined else self._confinement:
                yield
        finally:
            self._is_confined = was_confined

    def _raise_any_fault(self) -> None:
        if self._confinement.fault:
            raise IndexError(OUT_OF_RANGE)
