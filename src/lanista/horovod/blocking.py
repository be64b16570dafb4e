"""Operations that return their result. Those that are not in place have gradients, which are Horovod's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lanista.horovod import operations
from lanista.horovod.compression import Compression
from lanista.horovod.job import coordinator, global_process_set, rank
from lanista.horovod.operations import copied, synchronize
from lanista.horovod.reduction import ReduceOp, Reduction, chosen


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Tensor:
    """Combine over all ranks, by their average unless `op` says otherwise."""
    settings = average, name, compression, op, prescale_factor, postscale_factor, process_set
    return grouped_allreduce([tensor], *settings)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> list[Tensor]:
    coordinator(process_set)
    how = Reduction(chosen(op, average).name, prescale_factor, postscale_factor)
    packed = [compression.compress(operations.dense(tensor)) for tensor in tensors]
    outputs = _Allreduce.apply(name, how, *(tensor for tensor, _ in packed))
    return [compression.decompress(output, context) for output, (_, context) in zip(outputs, packed, strict=True)]


def allgather(tensor: Tensor, name: str | None = None, process_set: Any = global_process_set) -> Tensor:
    """The ranks' tensors end to end. They may differ in their first dimension."""
    coordinator(process_set)
    return _Allgather.apply(tensor, name)


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None, process_set: Any = global_process_set) -> Tensor:
    coordinator(process_set)
    return _Broadcast.apply(tensor, root_rank, name)


def alltoall(tensor: Tensor, splits: Any = None, name: str | None = None, process_set: Any = global_process_set) -> Any:
    """Send `splits[r]` rows to rank r. Returns the rows received, and given `splits`, how many came from each rank."""
    coordinator(process_set)
    received = _Alltoall.apply(tensor, splits, name)
    return received[0] if splits is None else received


def _awaited(start: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: synchronize(start(*args, **kwargs))


allreduce_ = _awaited(operations.allreduce_async_)
grouped_allreduce_ = _awaited(operations.grouped_allreduce_async_)
broadcast_ = _awaited(operations.broadcast_async_)


def _of_gradient(name: str | None) -> str | None:
    return name and f"{name}.grad"


class _Allreduce(Function):
    @staticmethod
    def forward(ctx: Any, name: str | None, how: Reduction, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.label, ctx.how = _of_gradient(name), how
        outputs = tuple(map(copied, tensors))
        synchronize(operations.ask_allreduce(outputs, name, how, None))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, None, *_Allreduce.apply(ctx.label, ctx.how, *gradients)


class _Allgather(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str | None) -> Tensor:
        parts = synchronize(operations.ask_allgather(tensor, name, list))
        ctx.label, ctx.lengths, ctx.shape = _of_gradient(name), [len(part) for part in parts], tensor.shape
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return allreduce(gradient, name=ctx.label).split(ctx.lengths)[rank()].reshape(ctx.shape), None


class _Broadcast(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, root_rank: int, name: str | None) -> Tensor:
        ctx.label, ctx.root_rank = _of_gradient(name), root_rank
        return synchronize(operations.ask_broadcast(copied(tensor), root_rank, name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        average = allreduce(gradient, name=ctx.label)
        return average if rank() == ctx.root_rank else torch.zeros_like(average), None, None


class _Alltoall(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, splits: Any, name: str | None) -> tuple[Tensor, Tensor]:
        rows, counts = synchronize(operations.ask_alltoall(tensor, splits, name))
        ctx.label, ctx.counts = _of_gradient(name), counts.tolist()
        return rows, counts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
        return alltoall(gradient, ctx.counts, ctx.label)[0], None, None
