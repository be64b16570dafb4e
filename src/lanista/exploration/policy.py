"""A recurrent controller that learns by policy gradient (REINFORCE) to answer a series of named questions.

It knows nothing of spaces or trials, so it serves architectures and shared weights alike. It is
written in NumPy with its own gradients: steps this small are mostly overhead in PyTorch, and its random state is
the user's. With `h` the memory and `e` the embedding of the last answer:

    logits = head[name] @ [h, 1]        gate, new = squashed halves of (cell @ h + e)        h += gate * (new - h)
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lanista.exploration.numerics import generator_for

Key = tuple[str, str]


class Action(NamedTuple):
    """Answer number `taken`, of `options`, to the question `name`. One name always has the same options."""

    name: str
    options: int
    taken: int


def logit_gradients(chances: np.ndarray, taken: ArrayLike, advantage: ArrayLike, entropy: float) -> np.ndarray:
    """REINFORCE, for any network: the gradient at the logits of `advantage` times the log-probability of `taken`, plus
    `entropy` times the entropy. The last axis of `chances` holds the options, and any others are a batch.
    """
    surprise, weight = -np.log(np.maximum(chances, 1e-300)), np.asarray(advantage)[..., None]
    gradients = chances * (entropy * (surprise - np.vecdot(chances, surprise)[..., None]) - weight)
    return gradients + weight * (np.arange(chances.shape[-1]) == np.asarray(taken)[..., None])


class Policy:
    """Weights for a question appear when it is first asked, and depend on the seed and its name alone."""

    LONGEST_STEP = 5.0

    def __init__(self, seed: int, size: int = 16) -> None:
        self.seed, self.size = seed, size
        self.weights: dict[Key, np.ndarray] = {}

    def __copy__(self) -> "Policy":
        # Learning replaces arrays and never writes into them, so a copy may share them.
        other = Policy(self.seed, self.size)
        other.weights = dict(self.weights)
        return other

    def start(self) -> "Episode":
        return Episode(self)

    def learn(
        self, episodes: Sequence[Sequence[Action]], advantages: Sequence[float], rate: float, entropy: float
    ) -> None:
        """One step of gradient ascent. An advantage is an episode's reward less a baseline, and best near ±1."""
        total: dict[Key, np.ndarray] = defaultdict(lambda: np.zeros(()))
        for actions, advantage in zip(episodes, advantages, strict=True):
            episode = self.start()
            for action in actions:
                episode.chances(action.name, action.options)
                episode.take(action)
            for key, gradient in episode.gradients(advantage, entropy).items():
                total[key] = total[key] + gradient / len(episodes)
        for key, gradient in total.items():
            length = float(np.linalg.norm(gradient))
            self.weights[key] = self.weights[key] + gradient * (rate / max(1, length / self.LONGEST_STEP))

    def weight(self, key: Key, shape: tuple[int, int], scale: float) -> np.ndarray:
        if key not in self.weights:
            self.weights[key] = scale * generator_for(f"{self.seed} {key}").standard_normal(shape)
        return self.weights[key]


class Episode:
    """One pass of the controller through its questions."""

    def __init__(self, policy: Policy) -> None:
        self.actions: list[Action] = []
        self._policy = policy
        self._cell = policy.weight(("cell", ""), (2 * policy.size, policy.size), policy.size**-0.5)
        self._memory = np.zeros(policy.size)
        self._tape: list[tuple[np.ndarray, ...]] = []

    def sample(self, name: str, options: int, rng: random.Random, temperature: float = 1.0) -> int:
        """Answer a question. A higher `temperature` evens the chances out."""
        bounds = np.cumsum(self.chances(name, options) ** (1 / temperature))
        taken = min(int(bounds.searchsorted(rng.random() * bounds[-1])), options - 1)
        self.take(Action(name, options, taken))
        return taken

    def chances(self, name: str, options: int) -> np.ndarray:
        """The probability of each answer to the next question. `take` gives the answer."""
        head = self._policy.weight(("head", name), (options, self._policy.size + 1), 0.0)
        logits = head[:, :-1] @ self._memory + head[:, -1]
        odds = np.exp(logits - logits.max())
        self._chances = odds / odds.sum()
        return self._chances

    def take(self, action: Action) -> None:
        size, memory = self._policy.size, self._memory
        embeddings = self._policy.weight(("embedding", action.name), (action.options, 2 * size), 0.4)
        squashed = np.tanh(self._cell @ memory + embeddings[action.taken])
        gate, new = (1 + squashed[:size]) / 2, squashed[size:]
        self.actions.append(action)
        self._tape.append((memory, self._chances, gate, new))
        self._memory = memory + gate * (new - memory)

    def gradients(self, advantage: float, entropy: float) -> dict[Key, np.ndarray]:
        """Of `advantage` times the log-probability of the actions, plus `entropy` times that of each question."""
        weights = self._policy.weights
        keys = [("cell", ""), *((kind, action.name) for action in self.actions for kind in ("head", "embedding"))]
        result = {key: np.zeros_like(weights[key]) for key in keys}
        d_memory = np.zeros_like(self._memory)
        for action, (memory, chances, gate, new) in zip(self.actions[::-1], self._tape[::-1], strict=True):
            d_inner = np.concatenate(
                [d_memory * (new - memory) * 2 * gate * (1 - gate), d_memory * gate * (1 - new**2)]
            )
            result["embedding", action.name][action.taken] += d_inner
            result["cell", ""] += d_inner[:, None] * memory
            d_logits = logit_gradients(chances, action.taken, advantage, entropy)
            result["head", action.name][:, :-1] += d_logits[:, None] * memory
            result["head", action.name][:, -1] += d_logits
            d_memory = d_memory * (1 - gate) + d_inner @ self._cell + d_logits @ weights["head", action.name][:, :-1]
        return result
