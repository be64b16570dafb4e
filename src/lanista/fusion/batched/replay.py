"""CUDA graphs on streams. A step of a small model is hundreds of kernels that each take less time to run than
to launch, and that each fill a corner of the GPU. A graph launches them all at once, and streams overlap them.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class Lane:
    """A stream, and the memory that its graphs share, since they take turns."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.latest: torch.cuda.CUDAGraph | None = None
        """Keeps that memory, for the graphs of the next cohort."""


class Replay:
    """A function of tensors as a CUDA graph. Its results last until the lane runs anything else."""

    def __init__(self, function: Callable[..., list[Tensor]], example: Sequence[Tensor], lane: Lane) -> None:
        self.lane = lane
        self._inputs = [torch.empty_like(tensor) for tensor in example]
        self._graph = torch.cuda.CUDAGraph()
        default = generator_of(lane.stream.device)
        self.generator = default.clone_state()
        """What the graph draws from. Graphs that run side by side cannot share one."""
        with torch.cuda.stream(lane.stream), _capturing(default, self.generator):
            self._graph.capture_begin(lane.latest.pool() if lane.latest else None, capture_error_mode="thread_local")
            try:
                self._results = function(*self._inputs)
            finally:
                self._graph.capture_end()
        lane.latest = self._graph

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph.replay()
        return self._results


@contextlib.contextmanager
def _capturing(default: Any, generator: torch.Generator) -> Iterator[None]:
    state, was_collecting = default.graphsafe_get_state(), gc.isenabled()
    gc.disable()  # freeing another graph would spoil the capture
    default.graphsafe_set_state(generator)
    # cuBLAS then takes its scratch space from the lane's memory, where nothing else can free or reuse it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        default.graphsafe_set_state(state)
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def side_by_side(lanes: Sequence[Lane]) -> Iterator[None]:
    """The lanes start after all earlier work, and all later work waits for them."""
    for lane in lanes:
        lane.stream.wait_stream(torch.cuda.current_stream())
    try:
        yield
    finally:
        for lane in lanes:
            torch.cuda.current_stream().wait_stream(lane.stream)


@contextlib.contextmanager
def without_waiting(device: torch.device) -> Iterator[None]:
    """A call that waits for the GPU, as no graph can, is an exception."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
