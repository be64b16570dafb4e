"""The strategy that follows a differentiable search: candidates by the chances that it learnt."""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

from lanista.exploration.stepwise import Stepwise, Turn
from lanista.space.decisions import Answer, Decision

_ATTEMPTS = 200


class Likeliest(Stepwise):
    """The likeliest candidate, and then others by their chances."""

    def __init__(self, chances: dict[str, list[float]], excluded: list[Any]) -> None:
        self.chances, self._excluded = chances, excluded

    def likeliest(self, decision: Decision) -> Any:
        options = self._options(decision)
        return max(options, key=lambda option: option[1])[0]

    def attempts(self, turn: Turn) -> Iterator[Answer]:
        yield self.likeliest
        for attempt in range(_ATTEMPTS):
            # The first attempts stay close to the likeliest.
            yield functools.partial(self._sampled, turn.key(attempt), 0.05 * 1.05**attempt)

    def _sampled(self, key: str, temperature: float, decision: Decision) -> Any:
        rng = random.Random(f"{key} {decision.name}")

        def luck(option: tuple[Any, float]) -> float:
            return math.log(option[1] + 1e-300) - temperature * math.log(rng.expovariate(1) + 1e-20)

        return max(self._options(decision), key=luck)[0]

    def _options(self, decision: Decision) -> list[tuple[Any, float]]:
        options = list(zip(decision.values or (), self.chances.get(decision.name, [1.0]), strict=True))
        return [option for option in options if option[0] not in self._excluded] or options
