"""The placer of Mirhoseini et al. (2017): an LSTM reads the groups, and an attentional LSTM names their devices."""

import re

import numpy as np
import torch
from torch import Tensor, nn

from lanista.placement.graph import Graph, sums
from lanista.placement.grouping import colocated
from lanista.placement.learned.learner import Adam, Learner, banning, floats, reinforce
from lanista.placement.problem import Problem

WIDTH, _MOST_KINDS = 48, 48


def kinds_of(problem: Problem) -> np.ndarray:
    """For each unit, how many of its operations are of each type. A name stands for its type without its numbers."""
    names = [re.sub(r"\d+", "", kind) for kind in problem.operations.kinds]
    _, kinds, counts = np.unique(names, return_inverse=True, return_counts=True)
    kinds = np.minimum(np.argsort(np.argsort(-counts))[kinds], _MOST_KINDS - 1)
    return sums(problem.unit, np.eye(kinds.max() + 1)[kinds], len(problem.graph))


def sizes_of(graph: Graph) -> np.ndarray:
    """The logarithms of each node's output, memory and time, standardised. A profile has sizes, and no shapes."""
    columns = np.column_stack([np.bincount(graph.source, graph.price, len(graph)), graph.size, graph.work])
    logs = np.log(columns + 0.01 * columns.mean(0) + 1e-30)
    return (logs - logs.mean(0)) / (logs.std(0) + 1e-6)


def shares(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1e-30)


class Translator(nn.Module):
    """From a sequence of groups to a sequence of devices. The decoder reads its last answer and the next group."""

    def __init__(self, features: int, devices: int) -> None:
        super().__init__()
        self.embed, self.answers = nn.Linear(features, WIDTH), nn.Embedding(devices + 1, WIDTH)
        self.encoder, self.decoder = (nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(2))
        self.keys, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(3 * WIDTH, devices)
        nn.init.normal_(self.answers.weight, std=0.5)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _encoded(self, features: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]:
        embedded = self.embed(features)
        memory, state = self.encoder(embedded)
        own, keys = (one.expand(count, -1, -1) for one in (embedded + memory, self.keys(memory).mT))
        return own, keys, memory.expand(count, -1, -1), tuple(one.expand(-1, count, -1).contiguous() for one in state)

    def _logits(self, hidden: Tensor, own: Tensor, keys: Tensor, memory: Tensor) -> Tensor:
        return self.head(torch.cat([hidden, (hidden @ keys).softmax(-1) @ memory, own], -1))

    def forward(self, features: Tensor, taken: np.ndarray) -> Tensor:
        """The logits behind each of the answers `taken`. `features` has a row for each sample, or one for all."""
        own, keys, memory, state = self._encoded(features, len(taken))
        previous = torch.from_numpy(np.pad(taken[:, :-1] + 1, ((0, 0), (1, 0))))
        return self._logits(self.decoder(own + self.answers(previous), state)[0], own, keys, memory)

    def sample(self, features: Tensor, bans: Tensor, count: int, rng: np.random.Generator) -> np.ndarray:
        own, keys, memory, state = self._encoded(features, count)
        noise = floats(rng.gumbel(size=(count, own.shape[1], self.head.out_features))) + bans
        state, taken, previous = tuple(one[0] for one in state), [], self.answers.weight[0]
        for group, luck in zip(own.unbind(1), noise.unbind(1), strict=True):
            state = torch.lstm_cell(group + previous, state, *self.decoder.all_weights[0])
            taken.append((self._logits(state[0][:, None], group[:, None], keys, memory)[:, 0] + luck).argmax(1))
            previous = self.answers.weight[taken[-1] + 1]
        return torch.stack(taken, 1).numpy()


class SequencePlacer(Learner):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._group = colocated(problem)
        graph = problem.graph.contracted(self._group)
        adjacency = np.zeros((len(graph), len(graph)))
        adjacency[graph.edges[:2]] = 1
        kinds = shares(sums(self._group, kinds_of(problem), len(graph)))
        self._features = floats(np.hstack([kinds, sizes_of(graph), adjacency, adjacency.T]))[None]
        self._bans, self._network = banning(graph.allowed), Translator(self._features.shape[-1], graph.devices)
        self._optimizer = Adam(self._network, 3e-3)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        self._taken = self._network.sample(self._features, self._bans, count, rng)
        return self._taken[:, self._group]

    def learn(self, advantages: np.ndarray, entropy: float) -> None:
        logits = self._network(self._features, self._taken) + self._bans
        self._optimizer.descend(reinforce(logits, self._taken, advantages[:, None], entropy))
