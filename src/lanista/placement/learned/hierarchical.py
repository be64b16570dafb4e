"""The placer of Mirhoseini et al. (2018): a grouper that is learnt with the placer takes the place of the rules."""

import numpy as np
import torch
from torch import nn

from lanista.placement.graph import sums
from lanista.placement.learned.learner import Adam, Learner, floats, reinforce
from lanista.placement.learned.sequence import WIDTH, Translator, kinds_of, shares, sizes_of
from lanista.placement.problem import Problem

GROUPS = 32


def _described(problem: Problem) -> np.ndarray:
    """Each unit's place in the order and the weights that it shares, each averaged with its neighbours'.

    A one-hot list of neighbours, as the paper has, would grow with the graph.
    """
    graph, rng = problem.graph, np.random.default_rng(0)
    phases = np.linspace(0, np.pi, len(graph))[:, None] * [1, 2, 4, 8]
    codes = np.zeros((len(graph), 8))
    for tie in problem.ties:
        codes[tie.users] = 2 * rng.standard_normal(8)
    own = np.hstack([np.sin(phases), np.cos(phases), codes])
    starts, near, bonds = graph.neighbours
    nodes = np.repeat(np.arange(len(graph)), np.diff(starts))
    weights = (bonds + 1e-30) / sums(nodes, bonds + 1e-30, len(graph))[nodes]
    for _ in range(4):
        own = (own + sums(nodes, own[near] * weights[:, None], len(graph))) / 2
    return own


class HierarchicalPlacer(Learner):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        graph, self._count = problem.graph, min(GROUPS, len(problem.graph))
        own, surroundings = np.hstack([shares(kinds_of(problem)), sizes_of(graph)]), _described(problem)
        self._features = floats(np.hstack([own / 10, surroundings]))
        self._loads = floats(np.column_stack([shares(one) * self._count for one in (graph.work, graph.size)]))
        self._own, inputs = floats(np.hstack([own, surroundings])), self._features.shape[1]
        self._grouper = nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, self._count))
        self._placer = Translator(inputs + 2 + 2 * self._count, graph.devices)
        self._optimizers = Adam(self._grouper, 1e-3), Adam(self._placer, 3e-3)

    def _group_logits(self) -> torch.Tensor:
        # Sharp, so that like operations start in one group: were each in its own, every placement would be as bad.
        return 30 * self._grouper(self._features)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        bounds = self._group_logits().softmax(-1).cumsum(-1)[:, :-1].contiguous()
        self._groups = torch.searchsorted(bounds, floats(rng.random((len(bounds), count)))).T.numpy()
        members = nn.functional.one_hot(torch.from_numpy(self._groups), self._count).float().mT
        left, right, _ = self.problem.graph.bonds
        adjacency = np.zeros((count, self._count, self._count))
        adjacency[np.arange(count)[:, None], self._groups[:, left], self._groups[:, right]] = 1
        means = members @ self._own / members.sum(-1, keepdim=True).clamp(min=1)
        own = torch.eye(self._count).expand(count, -1, -1)
        self._described = torch.cat([means, (members @ self._loads).log1p(), floats(adjacency), own], -1)
        self._taken = self._placer.sample(self._described, torch.zeros(()), count, rng)
        return np.take_along_axis(self._taken, self._groups, 1)

    def learn(self, advantages: np.ndarray, entropy: float) -> None:
        grouper, placer = self._optimizers
        placer.descend(reinforce(self._placer(self._described, self._taken), self._taken, advantages[:, None], entropy))
        grouper.descend(reinforce(self._group_logits()[None], self._groups, advantages[:, None], 0.0))
