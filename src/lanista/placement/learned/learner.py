"""What the learned placers share: sample placements, have them judged, and step towards the faster ones."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from lanista.exploration.policy import logit_gradients
from lanista.placement.problem import UNFIT, Problem
from lanista.placement.search import Search
from lanista.runtime.seeding import private_generators

BATCH, SLOW_BATCH = 16, 4
LATE = 0.5
"""After this share of the training, a failure is more likely a mishap than a lesson, and causes no update."""
_Built = TypeVar("_Built")


@contextlib.contextmanager
def own_torch() -> Iterator[None]:
    """Whatever the caller's settings. These networks are too small to gain from threads."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)


def seeded(build: Callable[[], _Built], seed: int) -> _Built:
    with private_generators(), own_torch():
        torch.default_generator.manual_seed(seed % 2**64)
        return build()


def floats(values: Any) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.float32))


def banning(allowed: np.ndarray) -> Tensor:
    """To add to logits."""
    return floats(np.where(allowed, 0.0, -1e4))


def reinforce(logits: Tensor, taken: np.ndarray, advantages: np.ndarray, entropy: float) -> Tensor:
    """A loss whose gradient is that of the search strategies' learner. Axes: sample, decision, option."""
    chances = logits.detach().double().softmax(-1).numpy()
    return -(logits * floats(logit_gradients(chances, taken, advantages, entropy))).sum() / len(taken)


class Adam:
    """With clipping. The step of `torch.optim.Adam` imports the compiler, which takes longer than many a training."""

    def __init__(self, network: nn.Module, rate: float) -> None:
        self.rate, self._weights = rate, list[Tensor](network.parameters())
        self._means, self._squares = ([torch.zeros_like(weight) for weight in self._weights] for _ in range(2))
        self._steps = [torch.zeros((), dtype=torch.float32) for _ in self._weights]

    def descend(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._weights)
        length = max(1.0, float(nn.utils.get_total_norm(gradients)))
        clipped = [(gradient / length).contiguous() for gradient in gradients]
        settings: dict[str, Any] = {"lr": self.rate, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
        state = self._means, self._squares, list[Tensor](), self._steps
        with torch.no_grad():
            adam(self._weights, clipped, *state, fused=True, amsgrad=False, maximize=False, **settings)


class Costs:
    """Turns one judge's scores into advantages, from the square root of time and a moving average of it."""

    def __init__(self, memory: float) -> None:
        self._memory, self._baseline, self._spread, self._slowest = memory, math.nan, 0.0, 0.0

    def advantages(self, scores: np.ndarray, progress: float) -> np.ndarray:
        has_failed, is_known = scores >= UNFIT, ~np.isnan(scores)
        self._slowest = max(self._slowest, scores[is_known & ~has_failed].max(initial=0.0))
        # A failure costs more than any run has, and more still the more memory it lacked.
        costs = np.sqrt(np.where(has_failed, 2 * (self._slowest or 1.0) * scores / UNFIT, scores))
        counts = is_known & ~(has_failed & (progress > LATE) & (self._slowest > 0))
        if not counts.any():
            return np.zeros(len(scores))
        mean, memory = costs[counts].mean(), 0.0 if math.isnan(self._baseline) else self._memory
        self._baseline = memory * np.nan_to_num(self._baseline) + (1 - memory) * mean
        gains = np.where(counts, self._baseline - costs, 0.0)
        self._spread = memory * self._spread + (1 - memory) * math.sqrt((gains[counts] ** 2).mean())
        return np.clip(gains / (self._spread + 1e-6 * mean + 1e-30), -3, 3)


class Learner(abc.ABC):
    entropy = 0.01
    """The bonus at first."""
    memory = 0.3
    """Of the moving average."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abc.abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A device for each unit, in each of `count` rows."""

    @abc.abstractmethod
    def learn(self, advantages: np.ndarray, entropy: float) -> None:
        """From the latest sample."""

    def rounds(self, search: Search, settles: bool = True) -> Iterator[None]:
        """Unless it `settles`, the bonus for entropy stays, and it goes on exploring."""
        costs = Costs(self.memory)
        while not search.is_over or not search.samples:
            count = int(min(SLOW_BATCH if search.judge else BATCH, search.most_samples - search.samples))
            with own_torch(), torch.no_grad():
                rows = self.sample(count, search.rng)
            advantages = costs.advantages(search.scores(map(self.problem.legal, rows)), search.progress)
            with own_torch():
                self.learn(advantages, self.entropy * max(0.0, 1 - 1.25 * search.progress * settles))
            yield

    def train(self, search: Search) -> None:
        for _ in self.rounds(search):
            pass
