"""Methods that train a few sampled paths at each step."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lanista.exploration.reinforce import Controller, Reinforce
from lanista.exploration.strategy import Outcome, Strategy
from lanista.space.choose import FixedAnswers
from lanista.space.decisions import Answer, Choices, Decision, choices_of
from lanista.supernet import sampling
from lanista.supernet.calibration import calibrating, live_norms
from lanista.supernet.learner import Batch
from lanista.supernet.net import Candidate
from lanista.supernet.path_learner import PathLearner
from lanista.supernet.settings import SharedWeights
from lanista.training.batches import map_tensors
from lanista.training.scoring import Prediction, score

Judge = Callable[[Choices, Mapping[str, float]], Outcome]
"""How a candidate with these scores fares, by the search's objectives and constraints."""
_BATCHES_PER_LESSON, _FEWEST_LESSONS, _MOST_LESSONS, _LESSONS_PER_BATCH = 2, 24, 400, 8
_MOST_BATCHES_TO_SCORE = 256


class SamplingLearner(PathLearner):
    def __init__(self, *args: Any, settings: SharedWeights) -> None:
        self.divides = settings.sampling in (None, "uniform", "fair")
        super().__init__(*args)
        self._settings = settings

    @functools.cached_property
    def _sampler(self) -> sampling.Sampler:
        net = self.net
        match self._settings.sampling:
            case "fair":
                asked = net.decisions
                return sampling.fair(lambda: map(self.partition.offered, asked.values()))
            case "sandwich":
                return sampling.sandwich(net)
            case "progressive":
                return sampling.progressive(net, self._settings.stages)
        return sampling.uniform

    def paths(self, key: str) -> list[Candidate]:
        def among_own(answer: Answer, decision: Decision) -> Any:
            return answer(self.partition.offered(decision))

        answers = enumerate(self._sampler(key, self.done))
        return [sampling.valid_path(self.net, functools.partial(among_own, one), f"{key} {at}") for at, one in answers]


class ControlledLearner(PathLearner):
    """ENAS (Pham et al. 2018): a controller samples the paths, and learns from validation batches after each epoch."""

    def __init__(self, *args: Any, reinforce: Reinforce, judge: Judge) -> None:
        super().__init__(*args)
        self._judge, self._lessons = judge, []  # type: ignore[var-annotated]
        self._decisions = self.net.decisions
        self.controller = Controller(reinforce, self.seed, self._decisions)

    def paths(self, key: str) -> list[Candidate]:
        return [sampling.valid_path(self.net, self.controller.answer(random.Random(key)), key)]

    def strategy(self, given: Strategy) -> Strategy:
        return self.controller.as_strategy()

    def checkpoint(self) -> dict[str, Any]:
        return super().checkpoint() | {"lessons": self._lessons}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for lesson in state.get("lessons", ()):
            if not lesson["choices"].keys() <= self._decisions.keys():
                self._note(self.net.path(FixedAnswers(lesson["choices"])))
            self._learn(lesson)

    def _end_training_pass(self) -> None:
        """Several paths are judged on each batch, as the controller learns from their ranks."""
        count = min(max(self._batches // _BATCHES_PER_LESSON, _FEWEST_LESSONS), _MOST_LESSONS)
        for first in range(0, count, _LESSONS_PER_BATCH):
            paths = [self.paths(f"{self.seed} {self.steps} lesson {first + at}")[0] for at in range(_LESSONS_PER_BATCH)]
            everyone = self._scores_by_rank(paths[self.group.rank :: self.group.size])
            for at, path in enumerate(paths):
                self._note(path)
                found = everyone[at % self.group.size][at // self.group.size]
                outcome = self._judge(choices_of(path.trace), found) if self.group.rank == 0 else None
                self._learn(dict(vars(self.group.broadcast_object(outcome))))

    def _note(self, path: Candidate) -> None:
        self._decisions.update({decision.name: decision for decision, _ in path.trace})

    def _learn(self, lesson: dict[str, Any]) -> None:
        self._lessons.append(lesson)
        self.controller.learn(Outcome(**lesson))

    def _scores_by_rank(self, mine: list[Candidate]) -> list[Any]:
        """On one batch, or on more if a metric needs them, as the area under a curve needs both classes."""
        predictions: list[list[Prediction]] = [[] for _ in mine]
        count = 0
        while True:
            batches = list(itertools.islice(self._held_out, count or 1))
            count += len(batches)
            for path, found in zip(mine, predictions, strict=True):
                found += (self.net.attempt(functools.partial(self._prediction, path, batch)) for batch in batches)
            try:
                with torch.no_grad():
                    scores = [score(self.task, self.loss_function, found) for found in predictions]
            except Exception:
                if count >= _MOST_BATCHES_TO_SCORE:
                    raise
                scores = None
            if None not in (everyone := self.group.gather_objects(scores)):
                return everyone

    def _prediction(self, path: Candidate, batch: Batch) -> Prediction:
        """Norms use the batch's own statistics."""
        chunk, step = batch
        with torch.no_grad():
            self._active = self.net.activate(path)
            with calibrating(live_norms(self._active)) as expect:
                expect(chunk.size(step))
                result = self.forward(chunk.batch(step, self.placement), with_loss=False)
            loss, outputs, targets = map_tensors(torch.Tensor.detach, result)
            return Prediction(outputs, targets, chunk.size(step), loss)
