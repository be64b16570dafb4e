"""From a strategy's proposals to trials: dropping repeats, and those that are ruled out."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lanista.errors import Invalid, UsageError
from lanista.exploration.explored import Explored
from lanista.exploration.stepwise import Recorded
from lanista.exploration.strategy import Child, Proposal, Strategy, proposals_of
from lanista.runtime.failures import Failure
from lanista.space.choose import Choose, FixedAnswers
from lanista.space.decisions import Decision, Trace, choices_of
from lanista.study.briefing import Briefing, is_blind
from lanista.study.duplicates.index import Duplicates
from lanista.study.lineage import Lineage
from lanista.study.problem import Problem
from lanista.study.screening import Infeasible, Screening
from lanista.study.trial import Trial
from lanista.training.feed import Feed
from lanista.training.learner import Learner

if TYPE_CHECKING:
    from lanista.study.scout import Scout

MOST_TRIALS = 2_000_000
MOST_DROPPED_IN_A_ROW = 20_000
# Constraints that none of the first candidates meets are taken to be impossible: after this many, or so many seconds.
_MOST_INFEASIBLE, _FEWEST_INFEASIBLE, _SECONDS_OF_INFEASIBLE = 2_000, 50, 10.0


class Proposer:
    def __init__(
        self,
        problem: Problem,
        feed: Feed | None,
        strategy: Strategy,
        budget: int | None,
        trials: list[Trial],
        decisions: dict[str, Decision],
    ) -> None:
        self.explored = Explored()
        self.briefing = Briefing(problem, strategy, self.explored, feed is not None and not feed.in_memory)
        self.end_reason: str | None = None
        self._scout: Scout | None = None
        self.infeasible = 0
        """How many candidates the constraints have ruled out."""
        self._problem, self._strategy = problem, strategy
        self._screening = Screening(problem, feed)
        self.lineage = None if problem.weights is None else Lineage(problem.weights, strategy, self.briefing)
        self._duplicates = None if feed is None or problem.sharing else Duplicates(problem, feed, trials)
        self._budget = math.inf if budget is None else budget
        self._trials = self.briefing.trials
        self._batch: Iterator[Proposal | Child] = iter(())
        self._batch_was_useful, self._batch_end = True, 0
        self._dropped_in_a_row = 0
        self._first_invalid: Invalid | None = None
        self._nearest: Infeasible | None = None
        self._first_infeasible_at = math.inf
        for trial in trials:
            self.explored.add([(decisions[name], value) for name, value in trial.choices.items()])
            self.briefing.add(trial)

    def employ(self, scout: "Scout") -> None:
        self._scout = scout
        if self._duplicates is not None:
            self._duplicates.is_safe = scout.survives

    def is_ready(self) -> bool:
        """Tell the strategy the news. Returns whether it may propose now."""
        # A strategy's view does not change in the middle of a batch, unless it never looks.
        is_midway = len(self._trials) < self._batch_end and not is_blind(self._strategy)
        is_briefed = is_midway or self.briefing.catch_up()
        if self.lineage is not None:
            self.lineage.update()
        if self.end_reason is None:
            self.end_reason = self._reason_to_end()
        return is_briefed and self.end_reason is None

    def consider_next(self, wanted: int) -> tuple[Trial, Failure | None] | None:
        """Once it is ready: take one proposal, of the `wanted` that are needed now."""
        while (proposal := next(self._batch, None)) is None:
            if not self._batch_was_useful:
                self.end_reason = "the strategy had no more candidates"
                return None
            count = int(min(self.briefing.count(wanted), self._budget - len(self._trials)))
            self._batch_end = len(self._trials) + count
            self._batch, self._batch_was_useful = proposals_of(self._strategy, count, self.briefing.progress), False
        # A finite strategy may offer its whole list again. Any other may do better next time.
        self._batch_was_useful |= not self._strategy.finite
        return self.consider(proposal)

    def consider(self, proposal: Proposal | Child) -> tuple[Trial, Failure | None] | None:
        """Returns its trial, with the error of its builder if that raised, or None if it was dropped."""
        proposal, parent = (proposal.proposal, proposal.parent) if isinstance(proposal, Child) else (proposal, None)
        if not (isinstance(proposal, Mapping) or callable(proposal)):
            raise UsageError(f"A proposal must be a dict of choices or a function of a decision, not {proposal!r:.80}.")
        if parent is not None and parent not in range(len(self._trials)):
            raise UsageError(f"A Child names {parent!r} as its parent, which is not the number of a trial so far.")
        answer = Recorded(FixedAnswers(proposal) if isinstance(proposal, Mapping) else proposal)
        self._dropped_in_a_row += 1
        if self.explored.contains(answer):
            return None
        choose, failure, learner = Choose(answer), None, None
        measures: dict[str, float] = {}
        self._screening.load_sample()
        if casualty := self._scout and self._scout.casualty(answer):
            return self._accept(casualty[0], parent, casualty[1], None, {})
        try:
            with self._rehearsing():
                learner, measures = self._screening.examine(choose)
        except Invalid as invalid:
            self._rule_out(invalid)
            self.explored.add(choose.trace)
            return None
        except UsageError:
            raise
        except Exception as error:
            failure = Failure.of(error)
        return self._accept(choose.trace, parent, failure, learner, measures)

    def _rehearsing(self) -> contextlib.AbstractContextManager[None]:
        return self._scout.rehearsing() if self._scout else contextlib.nullcontext()

    def _accept(
        self, trace: Trace, parent: Any, failure: Failure | None, learner: Learner | None, measures: dict[str, float]
    ) -> tuple[Trial, Failure | None] | None:
        if not self.explored.add(trace):
            return None
        trial = Trial(len(self._trials), choices_of(trace), measures=measures)
        trial.parent = None if parent is None else int(parent)
        if self.lineage is not None:
            trial.parent = self.lineage.parent_of(trial.choices, trial.parent)
        elif self._duplicates is not None and learner is not None:
            with self._rehearsing():
                self._duplicates.check(trial, learner)
        self.briefing.add(trial)
        self._batch_was_useful, self._dropped_in_a_row = True, 0
        return trial, failure

    def raise_if_all_ruled_out(self, until: str | None) -> None:
        if self._trials:
            return
        if self._nearest is not None:
            raise UsageError(
                f"None of the {self.infeasible:,} candidates that were built meets the constraints "
                f"({self._nearest.constraints}). The nearest has {self._nearest}. Loosen them, or change the space."
            )
        if (invalid := self._first_invalid) is not None:
            raise UsageError(
                f"Every candidate was ruled out by lanista.Invalid ({invalid}), until {until}."
            ) from invalid

    def _rule_out(self, invalid: Invalid) -> None:
        if not isinstance(invalid, Infeasible):
            self._first_invalid = self._first_invalid or invalid
            return
        self.infeasible += 1
        self._first_infeasible_at = min(self._first_infeasible_at, time.monotonic())
        if self._nearest is None or invalid.violation < self._nearest.violation:
            self._nearest = invalid.with_traceback(None)

    def _reason_to_end(self) -> str | None:
        if len(self._trials) >= self._budget:
            return "the budget of trials was used"
        if len(self._trials) >= MOST_TRIALS:
            return f"a study holds at most {MOST_TRIALS:,} trials"
        if self.explored.exhausted:
            return "every candidate in the space was tried"
        if self._strategy.finite:
            return None
        if self._dropped_in_a_row >= MOST_DROPPED_IN_A_ROW:
            return f"{MOST_DROPPED_IN_A_ROW:,} proposals in a row were invalid or repeats"
        is_slow = time.monotonic() - self._first_infeasible_at > _SECONDS_OF_INFEASIBLE
        most = _FEWEST_INFEASIBLE if is_slow and not self._problem.backends.deterministic else _MOST_INFEASIBLE
        return "no candidate met the constraints" if not self._trials and self.infeasible >= most else None
