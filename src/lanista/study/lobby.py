"""Where trials wait between epochs, with their models in memory: for the stopper's verdict, or for company.

A few survivors would each pay for a pass over streamed data, or for a GPU's launches. So they wait for the next
cohort to reach their epoch, and go on with it. They go on alone as soon as there is nothing else to do.
"""

from collections.abc import Callable, Hashable

from lanista.fusion.backends import wants_company
from lanista.study.problem import Outlook
from lanista.study.replay import is_free_to_reread
from lanista.study.trainee import Trainee
from lanista.training.feed import Feed

_MOST_TRAINEES = 64
_MOST_WEIGHT_BYTES = 256 * 2**20


class Lobby:
    def __init__(self, feed: Feed | None, outlook: Callable[[], Outlook]) -> None:
        self.trainees: list[Trainee] = []
        self._feed, self._outlook = feed, outlook
        self._largest_cohort = 0

    @property
    def is_full(self) -> bool:
        if len(self.trainees) >= _MOST_TRAINEES:
            return True
        return sum(trainee.learner.weight_bytes for trainee in self.trainees) >= _MOST_WEIGHT_BYTES

    def regroup(self, cohort: list[Trainee]) -> list[Trainee]:
        """Who takes the next epoch together. All of `cohort` have reported, so each is judged among the others."""
        if not cohort or not (self.trainees or any(trainee.awaits_verdict for trainee in cohort)):
            return cohort
        self._largest_cohort = max(self._largest_cohort, len(cohort))
        self.trainees += cohort
        group = self._cleared().get(self._kind(cohort[0]), [])
        return [] if self._is_worth_waiting(group) else self._take(group)

    def release(self, is_idle: bool) -> list[Trainee]:
        """A group that should go on now, if there is one. The least trained go first, to catch up with the rest."""
        groups = sorted(self._cleared().values(), key=lambda group: len(group[0].learner.history))
        for group in groups:
            if not self._is_worth_waiting(group):
                return self._take(group)
        if not (is_idle and groups):
            return []
        for trainee in groups[0]:
            trainee.has_waited = True
        return self._take(groups[0])

    def _cleared(self) -> dict[Hashable, list[Trainee]]:
        """Hear the verdicts that are due. Returns those that may go on, by the batches that they read next."""
        self.trainees = [trainee for trainee in self.trainees if trainee.stays()]
        groups: dict[Hashable, list[Trainee]] = {}
        for trainee in self.trainees:
            if not trainee.awaits_verdict:
                groups.setdefault(self._kind(trainee), []).append(trainee)
        return groups

    def _kind(self, trainee: Trainee) -> Hashable:
        assert self._feed is not None
        return self._feed.batching_of(trainee.learner.batch_size), len(trainee.learner.history)

    def _is_worth_waiting(self, group: list[Trainee]) -> bool:
        if not group or 2 * len(group) >= self._largest_cohort or any(trainee.has_waited for trainee in group):
            return False
        gains = wants_company(group[0].learner) or not is_free_to_reread(self._feed)
        return gains and not self.is_full and self._outlook().is_unhurried

    def _take(self, group: list[Trainee]) -> list[Trainee]:
        self.trainees = [trainee for trainee in self.trainees if trainee not in group]
        return group
