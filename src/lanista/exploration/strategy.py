"""The interface between the search loop and a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lanista.exploration.explored import Explored
from lanista.space.decisions import Answer

Proposal = Mapping[str, Any] | Answer
"""A dict of choices, or a function that answers each decision as the builder asks it."""


@dataclass(frozen=True)
class Progress:
    """All that a strategy sees of a search. `trials` and `explored` grow as proposals are accepted."""

    seed: int
    trials: Sequence[Any]
    explored: Explored


class Strategy(ABC):
    """Decides which candidates to try. The search loop owns the budget and drops repeats."""

    finite: ClassVar[bool] = False
    """Whether the proposals end by themselves, so that no budget is needed."""

    @abstractmethod
    def propose(self, count: int, progress: Progress) -> Iterable[Proposal]:
        """Proposals for up to `count` more trials. Proposing nothing ends the search.

        They are taken one at a time, so a generator sees each one accepted or dropped before its next.
        """
