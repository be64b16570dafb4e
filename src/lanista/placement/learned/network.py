"""A graph network that places one group after another, trained with PPO.

It transfers because nothing in it belongs to one graph or machine: times are shares of a device's fair load, a group
is described by passing messages along edges, and one head scores each device from that device's state so far.
"""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from lanista.errors import UsageError, whole_number
from lanista.placement.grouping import colocated
from lanista.placement.learned.learner import Adam, Learner, banning, floats, reinforce, seeded
from lanista.placement.learned.sequence import shares
from lanista.placement.placer import problem_of
from lanista.placement.problem import Problem
from lanista.placement.search import Search
from lanista.planning.files import PathLike

_WIDTH, _ROUNDS, _OF_GROUP, _OF_DEVICE = 32, 2, 14, 14
_EPOCHS, _CLIP, _RATE = 3, 0.2, 3e-3
_FORMAT = {"format": "lanista placement network", "version": "1"}


class _Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(_OF_GROUP, _WIDTH)
        self.rounds = nn.ModuleList(nn.Linear(4 * _WIDTH, _WIDTH) for _ in range(_ROUNDS))
        self.device, self.head = nn.Linear(_OF_DEVICE, _WIDTH), nn.Linear(_WIDTH + _OF_DEVICE, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def groups(self, features: Tensor, inputs: Tensor, readers: Tensor) -> Tensor:
        state = self.embed(features).tanh()
        for layer in self.rounds:
            heard = [state, inputs @ state, readers @ state, state.mean(0).expand_as(state)]
            state = state + layer(torch.cat(heard, -1)).tanh() / 2
        return state

    def logits(self, groups: Tensor, devices: Tensor) -> Tensor:
        return 4 * self.head(torch.cat([(groups[..., None, :] + self.device(devices)).relu(), devices], -1))[..., 0]


class GraphNetwork:
    """What the method `graph` starts from. Placing with it trains a copy."""

    def __init__(self, seed: int = 0) -> None:
        self.layers = seeded(_Layers, whole_number("seed", seed, 0))

    def train(self, examples: Iterable[tuple[Any, Any]], samples: int = 2000, seed: int = 0) -> "GraphNetwork":
        """On each in turn, `samples` times. An example is (profile, cluster) or (workload file, objective)."""
        problems, count = [problem_of(example) for example in examples], whole_number("samples", samples)
        if not problems:
            raise UsageError("Training needs at least one example.")
        optimizer, seed = Adam(self.layers, _RATE), whole_number("seed", seed, 0)
        searches = [Search(problem, math.inf, count, seed) for problem in problems]
        lessons = [_Lesson(search.problem, self, optimizer).rounds(search, settles=False) for search in searches]
        for _ in itertools.zip_longest(*lessons):
            # It must end near what suits them all, and not at what suited the last.
            optimizer.rate = _RATE * (1.02 - searches[0].progress)
        return self

    def save(self, path: PathLike) -> None:
        try:
            Path(path).expanduser().write_bytes(safetensors.torch.save(self.layers.state_dict(), _FORMAT))
        except OSError as error:
            raise UsageError(f"{path} cannot be written: {error.strerror}.") from None

    @staticmethod
    def load(path: PathLike) -> "GraphNetwork":
        network = GraphNetwork()
        try:
            network.layers.load_state_dict(safetensors.torch.load(Path(path).expanduser().read_bytes()))
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
        except (safetensors.SafetensorError, RuntimeError):
            raise UsageError(f"{path} was not written by GraphNetwork.save of this version of Lanista.") from None
        return network


class GraphPlacer(Learner):
    entropy, memory, sureness = 0.02, 0.0, (5.0, 0.7)

    def __init__(self, problem: Problem, network: GraphNetwork, optimizer: Adam | None = None) -> None:
        super().__init__(problem)
        self._layers, self._optimizer = network.layers, optimizer or Adam(network.layers, _RATE)
        groups = colocated(problem)
        self._group = np.argsort(problem.flow.contracted(groups).by_urgency())[groups]
        graph, flow = problem.graph.contracted(self._group), problem.flow.contracted(self._group)
        # The unit of time is what the work would take if every device were busy.
        self._graph, unit = graph, 1 / (1 / np.maximum(graph.time.sum(0), 1e-30)).sum()
        self._time, self._bonds, self._reads = graph.time / unit, *np.zeros((2, len(graph), len(graph)))
        self._bonds[graph.bonds[:2]] = graph.bonds[2] / unit
        self._bonds += self._bonds.T
        self._reads[flow.edges[1], flow.edges[0]] = 1
        work, before = graph.work / unit, np.tril(self._bonds).sum(1)
        remaining, self._grain = flow.remaining(work), work + work.mean() + 1e-9
        facts = [work, before, self._bonds.sum(1) - before, graph.size / graph.capacity.min(), remaining]
        facts += [self._reads.sum(0), self._reads.sum(1), work / self._grain, before / self._grain]
        earliest = np.zeros(len(graph))
        for group, inputs in enumerate(self._reads):
            earliest[group] = (inputs * (earliest + work))[:group].max(initial=0.0)
        slack = np.maximum(0.0, remaining.max() - earliest - remaining) / self._grain
        facts += [slack, slack < 1e-6]
        facts += [np.cumsum(shares(work)), remaining.max() / (work.sum() or 1.0), problem.objective == "throughput"]
        features = np.log1p(np.column_stack(np.broadcast_arrays(*facts)))
        self._described = floats(features), floats(shares(self._reads)), floats(shares(self._reads.T))
        self._bans = banning(graph.allowed)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        graph, rows, groups = self._graph, np.arange(count), self._layers.groups(*self._described)
        on = np.zeros((count, len(graph), graph.devices))
        (load, held, free), ends = np.zeros((3, count, graph.devices)), np.zeros((count, len(graph)))
        states = np.zeros((count, len(graph), graph.devices, _OF_DEVICE), np.float32)
        # Samples run from sure to bold, so that what it knows is tried at once, and it still explores.
        self._sureness = floats(np.geomspace(*self.sureness, count))[:, None, None]
        noise = floats(rng.gumbel(size=on.shape)) / self._sureness + self._bans
        for group, (time, grain) in enumerate(zip(self._time, self._grain, strict=True)):
            near, inputs = self._bonds[group] @ on, np.flatnonzero(self._reads[group, :group])
            moved = near.sum(1, keepdims=True) - near
            arrivals = ends[:, inputs, None] + self._bonds[group, inputs, None] * (1 - on[:, inputs])
            end = np.maximum(free, arrivals.max(1, initial=0.0)) + time
            loaded, full = load + time + moved * graph.is_accelerator, (held + graph.size[group]) / graph.capacity
            lags = [(one - one.min(-1, keepdims=True)) / grain for one in (end, end + moved, loaded, moved, time)]
            facts = [*lags, loaded, np.maximum(0, loaded - np.maximum(1, load.max(1, keepdims=True))) / grain, full]
            facts += [full > 1, shares(near), on[:, group - 1], load > 0, graph.is_accelerator, 10 * moved]
            for index, fact in enumerate(facts):
                states[:, group, :, index] = fact
            state = np.log1p(states[:, group], out=states[:, group])
            device = (self._layers.logits(groups[group], torch.from_numpy(state)) + noise[:, group]).argmax(1).numpy()
            on[rows, group, device], ends[:, group] = 1, end[rows, device]
            load += near * graph.is_accelerator
            load[rows, device], free[rows, device] = loaded[rows, device], ends[:, group]
            held[rows, device] += graph.size[group]
        self._states, self._taken = torch.from_numpy(states), on.argmax(2)
        return self._taken[:, self._group]

    def learn(self, advantages: np.ndarray, entropy: float) -> None:
        """PPO's clipped objective is REINFORCE with each advantage times its ratio, or nothing once that is clipped."""
        taken, first = torch.from_numpy(self._taken)[..., None], None
        for _ in range(_EPOCHS):
            logits = (
                self._layers.logits(self._layers.groups(*self._described), self._states) * self._sureness + self._bans
            )
            chosen = logits.detach().log_softmax(-1).gather(-1, taken)[..., 0].numpy()
            first = chosen if first is None else first
            ratios, gains = np.exp(chosen - first), advantages[:, None]
            weights = np.where(np.sign(gains) * (ratios - 1) > _CLIP, 0.0, gains * np.minimum(ratios, 3))
            self._optimizer.descend(reinforce(logits, self._taken, weights, entropy))


class _Lesson(GraphPlacer):
    """One of many graphs. The network must stay unsure enough to explore on the next."""

    entropy, sureness = 0.15, (1.0, 1.0)
