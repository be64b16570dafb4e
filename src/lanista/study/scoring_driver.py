"""The search loop for trials that need no training of their own."""

import itertools
import math
import time
from typing import Any

from lanista.study import briefing
from lanista.study.driver import Driver
from lanista.study.problem import Report, Ticket
from lanista.supernet.scoring import Scored, Scorer
from lanista.training import saving, tensor_files

_LARGEST_COHORT, _COHORT_BYTES = 512, 2**30


class ScoringDriver(Driver):
    def __init__(self, *args: Any, scorer: Scorer) -> None:
        super().__init__(*args)
        self._scorer = scorer
        self._seconds_each: float | None = None

    def _work(self, total: int | None) -> None:
        ledger = self._ledger
        self._scorer.compile((total or math.inf) - ledger.finished, self._cores)
        while ledger.fatal is None:
            self._announce()
            size = self._cohort_size()
            self._fill_queue(size)
            if tickets := list(itertools.islice(iter(ledger.claim, None), size)):
                start = time.monotonic()
                results = self._scorer.score([ticket.choices for ticket in tickets])
                seconds = (time.monotonic() - start) / len(tickets)
                for ticket, result in zip(tickets, results, strict=True):
                    ledger.report(self._report(ticket, result, seconds))
                self._seconds_each = seconds
            elif not self._wait():
                break
        if self._scorer.untrained is not None:
            ledger.study.notes.append(
                f"Some trials, such as {self._scorer.untrained}, were scored with weights that are still as they were "
                "drawn, because no step of training took them. Train for longer."
            )

    def _cohort_size(self) -> int:
        """Large cohorts have more layers in common, but a strategy learns nothing until one ends."""
        size = briefing.batch_size(self._ledger.finished, briefing.SMALLEST_BATCH)
        if self._seconds_each:
            size = size if self._proposer.briefing.learns else _LARGEST_COHORT
            size = int(min(size, self._ledger.outlook().grace_left / 2 / self._seconds_each))
        return max(1, min(size, _COHORT_BYTES // self._scorer.bytes_each))

    def _report(self, ticket: Ticket, result: Scored, seconds: float) -> Report:
        report = Report(ticket.number, "complete", seconds=seconds, timings={"scoring": seconds})
        report.fused, report.unfused_reason = self._scorer.reason is None, self._scorer.reason
        if isinstance(result, Exception):
            return report.failed(result)
        (model, scores), problem = result, self._problem
        report.metrics, report.violation, error = problem.criteria.assess(scores | ticket.measures, problem.goal)
        if error:
            return report.failed(error)
        report.history = [{"epoch": 1, **report.metrics}]
        report.tensors = tensor_files.Deferred(lambda: saving.model_state(model()))
        return report
