"""Threads for kernels. User code stays on one thread, because PyTorch's random state is global."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

from lanista.runtime.devices import CPU, free_bytes

Job = Callable[[np.ndarray], None]
"""Work that releases the GIL, and returns early once the first element of its argument is set."""


def _prepare_thread() -> None:
    # Denormal numbers, which the moments of dead units decay to, are very slow on some processors.
    torch.set_flush_denormal(True)
    # Until PyTorch is asked, its limit does not bind a new thread, whose first calls to MKL would take every core.
    torch.get_num_threads()


class KernelThreads:
    def __init__(self, count: int) -> None:
        self.count, self.latest_job_seconds = count, 0.0
        self.busy = 0
        """How many are running a job."""
        self._most_lent = count
        self._budget, self._in_use, self._freed = free_bytes(CPU) // 2, 0, threading.Condition()
        self._stop = np.zeros(1, np.int64)
        self._pool = ThreadPoolExecutor(count, "lanista-kernels", _prepare_thread)

    def submit(self, job: Job, memory: int) -> "Future[None]":
        """`memory` is the bytes that the job allocates. Fewer jobs run at once if they would pass the budget."""
        return self._pool.submit(self._run, job, memory)

    def _run(self, job: Job, memory: int) -> None:
        with self._freed:
            self._freed.wait_for(lambda: not self._in_use or self._in_use + memory <= self._budget)
            self._in_use += memory
            self.busy += 1
        start = time.monotonic()
        try:
            job(self._stop)
        finally:
            self.latest_job_seconds = time.monotonic() - start
            with self._freed:
                self._in_use -= memory
                self.busy -= 1
                self._freed.notify_all()

    @contextlib.contextmanager
    def lending_idle_cores(self) -> Iterator[None]:
        """Let PyTorch use them. Its threads spin while they wait for each other, so a busy core slows them all."""
        own, jobs = torch.get_num_threads(), self.busy
        threads = max(own, min(self._most_lent, self.count - jobs))
        start, spent = time.monotonic(), time.process_time()
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(own)
        seconds = time.monotonic() - start
        if threads > own and seconds > 0.05 and time.process_time() - spent < 0.7 * (threads + jobs) * seconds:
            self._most_lent = threads // 2  # other processes are using them

    def run_here(self, job: Job) -> None:
        job(self._stop)

    def __enter__(self) -> "KernelThreads":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop[0] = 1
        self._pool.shutdown(cancel_futures=True)


def finish(work: Iterable["Future[Any] | None"]) -> None:
    """Run one piece of work to its end."""
    for future in work:
        if future is not None:
            wait([future])


class Interleaver:
    """Runs several pieces of work on this thread, turning to another whenever one waits for a future."""

    def __init__(self) -> None:
        self._waits: dict[Iterator[Any], Future[Any] | None] = {}
        self.seconds_waited = 0.0

    def __len__(self) -> int:
        return len(self._waits)

    @property
    def is_blocked(self) -> bool:
        """Whether all the work is waiting, so that this thread is free for more."""
        return all(future is not None and not future.done() for future in self._waits.values())

    def add(self, work: Iterator[Any]) -> None:
        self._waits[work] = None

    def advance(self, patience: float) -> None:
        """Resume whatever can run, or wait up to `patience` seconds for something to."""
        if self.is_blocked:
            start = time.monotonic()
            wait([future for future in self._waits.values() if future], patience, FIRST_COMPLETED)
            self.seconds_waited += time.monotonic() - start
        for work, future in list(self._waits.items()):
            if future is None or future.done():
                try:
                    self._waits[work] = next(work)
                except StopIteration:
                    del self._waits[work]
