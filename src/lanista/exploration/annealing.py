"""Simulated annealing: walk from neighbour to neighbour, taking a step for the worse ever more rarely.

How much worse is measured by rank among the latest trials, so one temperature suits costs of any scale.
"""

import functools
import math
import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from lanista.errors import whole_number
from lanista.exploration.arguments import real_number
from lanista.exploration.mutation import children
from lanista.exploration.replay import Replay
from lanista.exploration.standing import has_costs, standing
from lanista.exploration.stepwise import Stepwise, Turn, count_settled, kept
from lanista.exploration.strategy import Outcome, Progress
from lanista.space.decisions import Answer

WINDOW = 24


@dataclass
class _Walk:
    current: Outcome | None = None
    recent: tuple[Outcome, ...] = ()
    steps: int = 0


class Annealing(Stepwise):
    """Start from the best of `warmup` random trials, and try neighbours of the current one.

    A neighbour that ranks behind it by a share `d` of the latest trials takes its place with probability
    `exp(-d / T)`. `T` starts at `temperature`, and is multiplied by `cooling` after each trial.
    """

    def __init__(self, temperature: float = 0.06, cooling: float = 0.995, warmup: int = 8) -> None:
        self.temperature = real_number("temperature", temperature)
        self.cooling = real_number("cooling", cooling, most=1)
        self.warmup = whole_number("warmup", warmup)

    def attempts(self, turn: Turn) -> Iterable[Answer]:
        walk = self._walk(turn.progress, turn.outcomes)
        return children(turn, walk.current) if walk.current and walk.steps >= self.warmup else ()

    def parents(self, progress: Progress) -> Collection[int]:
        # When the first running trial ends, the walk may take another way through all that came after it.
        outcomes = progress.outcomes
        settled = count_settled(outcomes)
        current = self._walk(progress, outcomes[:settled], "settled").current
        return {*range(settled, len(outcomes)), *([current.number] if current else [])}

    def _walk(self, progress: Progress, outcomes: Sequence[Outcome], purpose: str = "latest") -> _Walk:
        step = functools.partial(self._step, progress.seed)
        return kept(progress, (self, purpose), lambda: Replay(_Walk(), step)).after(outcomes)

    def _step(self, seed: int, walk: _Walk, outcome: Outcome) -> None:
        if not has_costs(outcome):
            return
        current = walk.current or outcome
        *_, old, new = standing([*(other for other in walk.recent if other is not current), current, outcome])
        temperature = self.temperature * self.cooling**walk.steps if walk.steps >= self.warmup else 0
        tolerance = -temperature * math.log(1 - random.Random(f"{seed} {outcome.number} accept").random())
        walk.current = outcome if new - old <= tolerance else current
        walk.recent, walk.steps = (*walk.recent, outcome)[-WINDOW:], walk.steps + 1
