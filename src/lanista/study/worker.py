"""A worker process of a search: it trains what its `Desk` in the search's process hands out."""

import dataclasses
import importlib
import math
import time
from pathlib import Path
from typing import Any

from lanista.runtime import payloads
from lanista.runtime.cores import core_count
from lanista.runtime.devices import borrowed
from lanista.runtime.failures import Failure
from lanista.runtime.threads import KernelThreads
from lanista.study.problem import Outlook, Problem, Report, Ticket
from lanista.study.runner import Runner
from lanista.training.tensor_files import Packed

_SECONDS_FRESH = 1.0


class _Line:
    """A worker's office. Each call costs the one driver time, so news that can wait is left for the next."""

    def __init__(self, desk: Any, problem: Problem) -> None:
        self._desk, self._has_stopper = desk, problem.stopper is not None
        self._outlook, self._heard_at = Outlook(0, False, math.inf), -math.inf

    def claim(self) -> Ticket | None:
        ticket, outlook = self._desk.claim()
        self._hear(outlook)
        return ticket and dataclasses.replace(ticket, read=self._read)

    def report(self, report: Report) -> Outlook:
        packed = report.tensors
        if report.state == "running" and packed is None and not self._has_stopper and self._is_fresh:
            return self._outlook
        lean = dataclasses.replace(report, tensors=packed and Packed(packed.data))
        outlook = self._desk.report(lean, list(packed.frozen) if packed else [])
        return self._hear(outlook or self._desk.report(report, []))

    def outlook(self) -> Outlook:
        return self._outlook if self._is_fresh else self._hear(self._desk.outlook())

    @property
    def _is_fresh(self) -> bool:
        return time.monotonic() - self._heard_at < _SECONDS_FRESH

    def _hear(self, outlook: Outlook) -> Outlook:
        self._outlook, self._heard_at = outlook, time.monotonic()
        return outlook

    def _read(self, file: Path) -> bytes:
        content = self._desk.read(file)
        if isinstance(content, OSError):
            raise content
        return content


def _keep_warming_up_off_the_clock(desk: Any, problem: Problem) -> None:
    importlib.import_module("torch._dynamo")  # an optimizer's first step would
    if not problem.backends.fuse:
        return
    from numba.core import event

    class Compiling(event.Listener):
        depth = 0

        def on_start(self, _: Any) -> None:
            self.depth += 1
            if self.depth == 1:
                desk.note_compiling(True)

        def on_end(self, _: Any) -> None:
            self.depth -= 1
            if not self.depth:
                desk.note_compiling(False)

    importlib.import_module("lanista.fusion.compiled.learner")
    event.register("numba:compiler_lock", Compiling())


def work(desk: Any, payload: Path, cores: int | None, threads_each: int | None, device: Any) -> None:
    """A worker's life. `cores` is how many the search uses on its machine: by default, all."""
    try:
        problem: Problem = payloads.read_payload(payload)
    except Exception as error:
        desk.cannot_start(repr(error))
        return
    problem = dataclasses.replace(problem, backends=dataclasses.replace(problem.backends, device=device))
    try:
        feed = problem.new_feed()
        if feed is not None and desk.has_time_limit():
            _keep_warming_up_off_the_clock(desk, problem)
        with borrowed(device), KernelThreads(1) as threads:
            runner = Runner(problem, feed, _Line(desk, problem), threads, cores or core_count())
            runner.cores_per_trial = runner.cores_per_trial or threads_each
            while True:
                if not runner.advance(kernel_threads=1):
                    desk.idle()
    except Exception as error:  # of the data, say: a candidate's own errors never get this far
        desk.abort(Failure.of(error))
