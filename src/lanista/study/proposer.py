"""From a strategy's proposals to trials: learning which decisions each one asks, and dropping repeats."""

import math
from collections.abc import Iterator, Mapping

from lanista.errors import Invalid, UsageError
from lanista.exploration.explored import Explored
from lanista.exploration.strategy import Progress, Proposal, Strategy
from lanista.fusion.backends import plain_learner
from lanista.space.build import build, rehearse
from lanista.space.choose import Choose, FixedAnswers
from lanista.space.decisions import Answer, Decision, choices_of
from lanista.study.problem import Failure, Problem
from lanista.study.trial import Trial
from lanista.training.batches import Chunk
from lanista.training.feed import Feed
from lanista.training.learner import Learner

MOST_DROPPED_IN_A_ROW = 20_000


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
        self.end_reason: str | None = None
        self.first_invalid: Invalid | None = None
        self._problem, self._feed, self._strategy = problem, feed, strategy
        self._budget = math.inf if budget is None else budget
        self._trials = list(trials)
        self._batch: Iterator[Proposal] = iter(())
        self._batch_was_useful = True
        self._dropped_in_a_row = 0
        for trial in trials:
            self.explored.add([(decisions[name], value) for name, value in trial.choices.items()])

    def consider_next(self, wanted: int) -> tuple[Trial, Failure | None] | None:
        """Take one proposal, of the `wanted` that are needed now.

        Returns its trial, with the error of its builder if that raised, or None if it was dropped.
        """
        proposal = self._next_proposal(wanted)
        if proposal is None:
            return None
        answer = _Remembered(FixedAnswers(proposal) if isinstance(proposal, Mapping) else proposal)
        self._dropped_in_a_row += 1
        # A finite strategy may offer its whole list again. Any other may do better next time.
        self._batch_was_useful |= not self._strategy.finite
        if self.explored.contains(answer):
            return None
        choose, failure = Choose(answer), None
        # Read out here, because an error in the data is no fault of this candidate.
        sample = self._feed.sample if self._feed is not None and self._feed.task.step is not None else None
        try:
            self._rehearse(choose, sample)
        except Invalid as invalid:
            self.first_invalid = self.first_invalid or invalid
            self.explored.add(choose.trace)
            return None
        except UsageError:
            raise
        except Exception as error:
            failure = Failure.of(error)
        if not self.explored.add(choose.trace):
            return None
        self._trials.append(Trial(len(self._trials), choices_of(choose.trace)))
        self._batch_was_useful, self._dropped_in_a_row = True, 0
        return self._trials[-1], failure

    def _next_proposal(self, wanted: int) -> Proposal | None:
        if len(self._trials) >= self._budget:
            self.end_reason = "the budget of trials was used"
        elif self.explored.exhausted:
            self.end_reason = "every candidate in the space was tried"
        elif self._dropped_in_a_row >= MOST_DROPPED_IN_A_ROW and not self._strategy.finite:
            self.end_reason = f"{MOST_DROPPED_IN_A_ROW:,} proposals in a row were invalid or repeats"
        while self.end_reason is None:
            proposal = next(self._batch, None)
            if proposal is not None:
                return proposal
            if not self._batch_was_useful:
                self.end_reason = "the strategy had no more candidates"
                break
            count = int(min(wanted, self._budget - len(self._trials)))
            progress = Progress(self._problem.seed, self._trials, self.explored)
            self._batch, self._batch_was_useful = iter(self._strategy.propose(count, progress)), False
        return None

    def _rehearse(self, choose: Choose, sample: Chunk | None) -> None:
        """Run all the user code that may ask for a decision."""
        problem = self._problem
        model = rehearse(problem.space, choose, problem.seed)
        if self._feed is None:
            return
        task = self._feed.task
        if sample is None:
            Learner(model, task, choose, problem.seed, None)
            return
        del model
        own_copy = build(problem.space, choices_of(choose.trace), problem.seed, rehearsed=True)
        plain_learner(own_copy, task, choose, problem.seed, problem.backends.device).rehearse(sample)


class _Remembered:
    """Asks a strategy about each decision only once."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._values: dict[str, object] = {}

    def __call__(self, decision: Decision) -> object:
        if decision.name not in self._values:
            self._values[decision.name] = self._answer(decision)
        return self._values[decision.name]
