"""Methods that learn a logit for each option by gradient descent: on a validation batch, before each training step."""

import functools
import itertools
import math
import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lanista.errors import UsageError, suggest
from lanista.exploration.strategy import Strategy
from lanista.runtime.startup import without_loading_dynamo
from lanista.space.decisions import label
from lanista.supernet.learner import Batch, SupernetLearner
from lanista.supernet.likeliest import Likeliest
from lanista.supernet.mixtures import Blend
from lanista.supernet.net import Candidate
from lanista.supernet.probing import expected_cost, probe
from lanista.supernet.settings import Darts, Differentiable

Blends = dict[str, Blend]
_HOTTEST, _COLDEST, _NUDGE = 5.0, 0.2, 0.01


class GradientLearner(SupernetLearner):
    def __init__(self, *args: Any, method: Differentiable, partial_channels: int = 1) -> None:
        super().__init__(*args)
        self._method, switches = method, self.net.switches
        if not switches:
            raise UsageError(f"{type(method).__name__} needs a choose.layer or choose.inputs with several options.")
        labels = [value for switch in switches.values() for value in switch.decision.values]
        for excluded in map(label, method.exclude):
            if excluded not in labels:
                raise UsageError(
                    f"exclude names {excluded!r}, which no choice offers.{suggest(str(excluded), map(str, labels))}"
                )
        sizes = [len(switch.decision.values) for switch in switches.values()]
        self.logits = torch.zeros(
            sum(sizes), dtype=self.placement.dtype, device=self.placement.device, requires_grad=True
        )
        ends = itertools.accumulate(sizes)
        self._spans = {name: slice(end - size, end) for name, size, end in zip(switches, sizes, ends, strict=True)}
        with without_loading_dynamo():
            self._architect = torch.optim.Adam([self.logits], method.learning_rate, (0.5, 0.999), weight_decay=1e-3)
        self._costs = self.net.attempt(functools.partial(probe, self.net, list(method.penalty), partial_channels))
        self._set_costs(self.group.broadcast_object(list(self._costs.values())))  # ranks would time differently

    @abstractmethod
    def _logits_gradient(self, key: str, batch: Batch, held_out: Batch) -> Tensor: ...

    def chances(self) -> dict[str, Tensor]:
        return {name: self.logits[span].softmax(0) for name, span in self._spans.items()}

    def representative(self) -> Candidate:
        return self.net.path(self.strategy().likeliest)

    def strategy(self, given: Strategy | None = None) -> Likeliest:
        chances = {name: shares.tolist() for name, shares in self.chances().items()}
        return Likeliest(chances, list(map(label, self._method.exclude)))

    def checkpoint(self) -> dict[str, Any]:
        own = {"logits": self.logits, "architect": self._architect.state_dict(), "costs": list(self._costs.values())}
        return super().checkpoint() | own

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.logits.detach().copy_(state["logits"])
        self._architect.load_state_dict(state["architect"])
        self._set_costs(state["costs"])

    def _set_costs(self, costs: list[dict[str, list[float]]]) -> None:
        self._costs = dict(zip(self._costs, costs, strict=True))
        with torch.no_grad():
            even = {name: torch.full_like(shares, 1 / len(shares)) for name, shares in self.chances().items()}
            usual = {name: float(expected_cost(self.net, self._costs, name, even)) for name in self._method.penalty}
        self._prices = {name: self._method.penalty[name] / cost for name, cost in usual.items() if cost}

    def _before_round(self, batches: list[Batch]) -> None:
        if self.done < self._method.warm_up:
            return
        rank, held_out = self.group.rank, list(itertools.islice(self._held_out, len(batches)))
        gradient = torch.zeros_like(self.logits)
        if rank < len(batches):
            work = functools.partial(self._logits_gradient, self._round_key, batches[rank], held_out[rank])
            gradient = self.net.attempt(work)
        self.logits.grad = self.group.all_reduce(gradient) / len(batches)
        if self._prices:
            chances = self.chances()
            costs = (
                price * expected_cost(self.net, self._costs, name, chances) for name, price in self._prices.items()
            )
            self.logits.grad += _gradients(sum(costs), [self.logits])[0]
        self._step_logits()

    @property
    def _round_key(self) -> str:
        return f"{self.seed} {self.steps} logits"

    def _step_logits(self) -> None:
        self._architect.step()

    def _gradients_on(self, batch: Batch, blends: Blends, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Of `inputs` alone, which spares the work for every other weight."""
        with self._passing(batch) as loss_of:
            return _gradients(loss_of(self.net.blended(blends)), inputs)


class DartsLearner(GradientLearner):
    _method: Darts

    def __init__(self, *args: Any, method: Darts) -> None:
        super().__init__(*args, method=method, partial_channels=method.partial_channels)

    def paths(self, key: str) -> list[Candidate]:
        with torch.no_grad():
            return [self.net.blended(self._blends(key))]

    def _blends(self, key: str) -> Blends:
        logits = self.logits
        if self._method.gumbel:
            rng = random.Random(key)
            noise = logits.new_tensor([-math.log(rng.expovariate(1) + 1e-20) for _ in range(len(logits))])
            logits = (logits + noise) / (_HOTTEST * (_COLDEST / _HOTTEST) ** self.done)
        return {name: Blend(range(at.stop - at.start), logits[at].softmax(0)) for name, at in self._spans.items()}

    def _logits_gradient(self, key: str, batch: Batch, held_out: Batch) -> Tensor:
        def gradients(data: Batch, inputs: Sequence[Tensor]) -> list[Tensor]:
            return self._gradients_on(data, self._blends(f"{key} {self.group.rank}"), inputs)

        if self._method.order == 1:
            return gradients(held_out, [self.logits])[0]
        # The validation loss after one step of SGD. Its second derivative is taken by finite differences.
        members = [(one, group) for group in self.optimizer.param_groups for one in group["params"]]
        weights, originals = [one for one, _ in members], [one.detach().clone() for one, _ in members]

        def move(steps: Sequence[Tensor], scale: float) -> None:
            for weight, original, step in zip(weights, originals, steps, strict=True):
                torch.add(original, step, alpha=scale, out=weight.detach())

        try:
            move(
                [self._sgd_step(*pair, slope) for pair, slope in zip(members, gradients(batch, weights), strict=True)],
                -1,
            )
            direct, *slopes = gradients(held_out, [self.logits, *weights])
            slopes = [slope * group["lr"] for slope, (_, group) in zip(slopes, members, strict=True)]
            nudge = _NUDGE / max(float(torch.nn.utils.get_total_norm(slopes)), 1e-12)
            ahead, behind = (move(slopes, sign * nudge) or gradients(batch, [self.logits])[0] for sign in (1, -1))  # type: ignore[func-returns-value]
        finally:
            move(originals, 0)
        return direct - (ahead - behind) / (2 * nudge)

    def _sgd_step(self, weight: Tensor, group: dict[str, Any], slope: Tensor) -> Tensor:
        step = slope + group.get("weight_decay", 0) * weight.detach()
        if (velocity := self.optimizer.state.get(weight, {}).get("momentum_buffer")) is not None:
            step += group["momentum"] * velocity
        return step * group["lr"]


class ProxylessLearner(GradientLearner):
    def paths(self, key: str) -> list[Candidate]:
        rng, chances = random.Random(key), self.chances().items()
        return [self.net.blended({name: Blend(_drawn(rng, shares.tolist(), 1)) for name, shares in chances})]

    def _pairs(self) -> dict[str, list[int]]:
        """The two options of each decision that compete in this round, on every rank."""
        rng = random.Random(self._round_key)
        return {name: _drawn(rng, shares.tolist(), 2) for name, shares in self.chances().items()}

    def _logits_gradient(self, key: str, batch: Batch, held_out: Batch) -> Tensor:
        rng, blends = random.Random(f"{key} {self.group.rank}"), {}
        for name, pair in self._pairs().items():
            shares = self.logits[self._spans[name]][pair].softmax(0)
            (open_gate,) = _drawn(rng, shares.tolist(), 1)
            gates = shares.new_tensor([open_gate == 0, open_gate == 1]) + _as_zero(shares)
            blends[name] = Blend(pair, gates, pair[open_gate])
        return self._gradients_on(held_out, blends, [self.logits])[0]

    def _step_logits(self) -> None:
        """Only the pairs move, and each keeps its total chance."""
        pairs, logits = self._pairs(), self.logits.detach()
        places = torch.tensor([[self._spans[name].start + index for index in pair] for name, pair in pairs.items()])
        before = logits.clone()
        super()._step_logits()
        moved = logits[places] - logits[places].logsumexp(1, True) + before[places].logsumexp(1, True)
        logits.copy_(before)[places] = moved


def _gradients(loss: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    if not loss.requires_grad:
        return [torch.zeros_like(one) for one in inputs]
    # Given a tensor, it would leave the dropout mode before recomputing checkpointed blocks.
    edge, seed = torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss)
    return list(torch.autograd.grad([edge], list(inputs), [seed], materialize_grads=True))


def _as_zero(tensor: Tensor) -> Tensor:
    """Nothing, with the gradient of `tensor`."""
    return tensor - tensor.detach()


def _drawn(rng: random.Random, chances: list[float], count: int) -> list[int]:
    """Without replacement."""
    return sorted(range(len(chances)), key=lambda index: rng.expovariate(1) / (chances[index] + 1e-300))[:count]
