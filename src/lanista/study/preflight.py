"""`preflight`: what a space asks, how large it is, and which candidates fail, without training any."""

import functools
import math
import random
import traceback
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lanista.errors import Invalid, UsageError, whole_number
from lanista.exploration.explored import Explored
from lanista.mutation.space import Example, Space
from lanista.runtime.seeding import private_generators
from lanista.space.build import Builder, build, rehearse
from lanista.space.choose import Choose
from lanista.space.decisions import Answer, Choices, Decision, Trace, choices_of
from lanista.study.arguments import checked_space
from lanista.study.candidates import tried_on
from lanista.training.feed import Feed
from lanista.training.learner import Learner
from lanista.training.measures import count_parameters
from lanista.training.task import Task


@dataclass
class Preflight:
    """See docs/spaces.md."""

    decisions: dict[str, Decision] = field(default_factory=dict)
    size: int = 0
    is_exact: bool = False
    built: int = 0
    invalid: int = 0
    failures: list[tuple[Choices, str]] = field(default_factory=list)
    parameters: tuple[int, int] | None = None

    @property
    def floats(self) -> list[str]:
        return [name for name, decision in self.decisions.items() if decision.values is None]

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "decisions": {name: str(decision) for name, decision in self.decisions.items()},
            "floats": self.floats,
            "failures": [{"choices": choices, "error": error} for choices, error in self.failures],
        }

    def __str__(self) -> str:
        size = f"{self.size:,}" if self.size < 10**9 else f"10^{math.log10(self.size):.1f}"
        lines = [f"{size if self.is_exact else f'About {size}'} candidates"]
        lines[0] += f", each with any {', '.join(self.floats)}." if self.floats else "."
        lines += [f"  {name}: {decision!s:.100}" for name, decision in self.decisions.items()]
        lines.append(f"Tried: {self.built} work, {self.invalid} are invalid, {len(self.failures)} fail.")
        lines += ["Parameters: {:,} to {:,}.".format(*self.parameters)] if self.parameters else []
        return "\n".join(lines + [f"  {choices}: {error}" for choices, error in self.failures])


def preflight(
    space: Builder, task: Task | None = None, *, example: Any = None, samples: int = 32, seed: int = 0
) -> Preflight:
    """Build up to `samples` candidates, or all if there are no more. With a task or an example, run each once."""
    if task is not None and not isinstance(task, Task):
        raise UsageError(f"The second argument must be a Task, not {task!r:.60}.")
    samples, rng = whole_number("samples", samples), random.Random(whole_number("seed", seed, 0))
    with private_generators():
        trier = _Trier(checked_space(space), task, example, seed)
        report, explored = trier.report, trier.explored
        # Knuth's estimate: the mean, over random paths down a tree, of the product of the numbers of branches.
        estimates: list[int] = []
        while len(estimates) < samples and not explored.exhausted:
            estimates.append(trier.leaves_like(_drawing(rng)))
        report.size = sum(estimates) // len(estimates)
        while report.size <= 2 * samples and len(trier.tried) < samples and not (explored.exhausted or report.floats):
            before = len(trier.tried)
            trier.leaves_like(explored.first_unexplored(lambda decision: decision.values or [decision.sample(rng)]))
            if len(trier.tried) == before:
                break
    if explored.exhausted:
        report.size, report.is_exact = report.built + len(report.failures), True
    return report


def _drawing(rng: random.Random) -> Answer:
    seed = rng.random()
    return lambda decision: decision.sample(random.Random(f"{seed} {decision.name}"))


class _Trier:
    def __init__(self, space: Builder, task: Task | None, example: Any, seed: int) -> None:
        self._space, self._task, self._seed = space, task, seed
        self._example = None if example is None else Example(example)
        self._sample = None if task is None else Feed(task, seed).sample
        self.explored = Explored()
        self.report = Preflight(self.explored.decisions)
        self.tried: list[tuple[Trace, int]] = []
        """Each candidate, with the size of the space that it suggests."""

    def leaves_like(self, answer: Answer) -> int:
        """Try a candidate. Returns the size that the space would have if all were like it."""
        remembered: dict[str, Any] = {}

        def once(decision: Decision) -> Any:
            if decision.name not in remembered:
                remembered[decision.name] = answer(decision)
            return remembered[decision.name]

        if self.explored.contains(once):
            return next(size for trace, size in self.tried if choices_of(trace) == remembered)
        choose, report, is_valid = Choose(once), self.report, True
        try:
            self._run(choose)
            report.built += 1
        except Invalid:
            report.invalid, is_valid = report.invalid + 1, False
        except UsageError:
            raise
        except Exception as error:
            report.failures.append((choices_of(choose.trace), "".join(traceback.format_exception_only(error)).strip()))
        self.explored.add(choose.trace)
        size = is_valid * math.prod(_count(decision) for decision, _ in choose.trace)
        self.tried.append((choose.trace, size))
        return size

    def _run(self, choose: Choose) -> None:
        space, task, sample = self._space, self._task, self._sample
        builder = space
        if isinstance(space, Space):
            builder = tried_on(space, task, sample, choose) if sample else functools.partial(space, run=self._example)
        rehearse(builder, choose, self._seed)
        model = build(space, choices_of(choose.trace), self._seed, rehearsed=True)
        if task is not None and sample is not None:
            Learner(model, task, choose, self._seed, None).rehearse(sample)
        elif self._example is not None:
            with torch.no_grad():
                self._example(model.eval())
        if isinstance(model, nn.Module) and (count := count_parameters(model)) is not None:
            counts = (*(self.report.parameters or ()), int(count))
            self.report.parameters = min(counts), max(counts)


def _count(decision: Decision) -> int:
    values = decision.values
    return values.stop - values.start if isinstance(values, range) else len(values or [0])
