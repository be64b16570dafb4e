"""Changing a few choices of a candidate. Decisions that the change brings to life are drawn at random."""

import math
import random
from collections.abc import Iterator
from typing import Any

from lanista.exploration.axes import Axes, Axis
from lanista.exploration.stepwise import Turn, completed
from lanista.exploration.strategy import Child, Outcome
from lanista.space.decisions import Answer, Trace, choices_of

MOST_ATTEMPTS = 60
# After this many mutants that were not new, one more choice is changed at once.
ATTEMPTS_PER_DISTANCE = 15


def children(turn: Turn, parent: Outcome) -> Iterator[Child]:
    decisions = turn.progress.explored.decisions
    trace = [(decisions[name], value) for name, value in parent.choices.items()]
    return (Child(mutant, parent.number) for mutant in mutants(turn, trace))


def mutants(turn: Turn, trace: Trace) -> Iterator[Answer]:
    """Candidates that differ from `trace` in one choice at first, and then in more."""
    choices = choices_of(trace)
    axes = [axis for axis in map(Axes.of(turn.progress), (decision for decision, _ in trace)) if axis.levels != 1]
    rng = random.Random(turn.key("mutants"))
    for attempt in range(MOST_ATTEMPTS):
        changed = rng.sample(axes, min(1 + attempt // ATTEMPTS_PER_DISTANCE, len(axes)))
        changes = {axis.decision.name: _other(axis, choices[axis.decision.name], rng) for axis in changed}
        yield completed(choices | changes, turn.key(f"mutant {attempt}"))


def _other(axis: Axis, value: Any, rng: random.Random) -> Any:
    position, steps = axis.position(value), axis.levels - 1
    if not axis.ordered:
        return axis.value((round(position * steps) + rng.randint(1, steps)) % axis.levels / steps)
    # Steps come in all sizes, so that the same move explores at first and polishes later.
    step = rng.gauss(0, 0.5 * 0.1 ** rng.random())
    if axis.levels:
        step = math.copysign(math.ceil(abs(step) * steps) / steps, step)
    if position == (step > 0):
        step = -step
    return axis.value(min(max(position + step, 0), 1))
