"""`Supernet`: every candidate of a space, over one bank of weights.

A candidate is the plain model that the builder gives, with its parameters replaced by regions of the bank. So any
builder works. If all its decisions are layers and inputs, one model holds all the options, and nothing is built again.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from lanista.errors import UsageError, why_uncompiled
from lanista.exploration.stepwise import Recorded
from lanista.graph.flow import wiring_of
from lanista.space.build import Builder, build, rehearse
from lanista.space.choose import Choose
from lanista.space.decisions import Answer, Categorical, Decision, Trace
from lanista.supernet.bank import Bank, Cut
from lanista.supernet.cutting import Cutter
from lanista.supernet.endings import Endings
from lanista.supernet.mixtures import Blend, MixedLayer, Mixer, Mixture, Switch
from lanista.supernet.origins import Origins
from lanista.supernet.provenance import Provenance
from lanista.supernet.roles import Slot, roles_of, slots_of

Result = TypeVar("Result")
Run = Callable[[nn.Module], Any]
"""Gives a model's outputs for a few examples."""
_REMEMBERED, _REMEMBERED_MODULES = 256, 50_000


@dataclass
class Candidate:
    model: nn.Module
    trace: Trace
    roles: dict[nn.Module, str] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)
    cuts: dict[str, Cut] = field(default_factory=dict)
    blends: dict[str, Blend] = field(default_factory=dict)
    """For the model that holds all the options."""
    is_news: bool = False
    """Whether the bank grew for it."""


class Supernet:
    def __init__(self, space: Builder, run: Run, seed: int, bank: Bank, cutter: Cutter, endings: Endings) -> None:
        self.space, self.run, self.seed, self.bank = space, run, seed, bank
        self.cutter, self.endings = cutter, endings
        self.whole: Candidate | None = None
        """The model that holds all the options, if there can be one."""
        self.switches: dict[str, Switch] = {}
        self.examples: dict[str, Trace] = {}
        """For each decision, the largest candidate seen to ask it."""
        self._origins = Origins()
        self._built: dict[str, Candidate] = {}
        self._tree: dict[str, Decision] = {}

    @property
    def suits_kernels(self) -> bool:
        """Whether its paths may be compiled: they are layers and inputs of one model, on a CPU."""
        return bool(self.whole and self.switches) and self.bank.device.type == "cpu"

    @property
    def decisions(self) -> dict[str, Decision]:
        """Those that have been seen, by name."""
        return {decision.name: decision for trace in self.examples.values() for decision, _ in trace}

    def path(self, answer: Answer) -> Candidate:
        """A candidate to train. Raises what the builder does, such as Invalid."""
        if self.whole is not None:
            return self._switched(answer)
        answer, asked = Recorded(answer), ""
        while asked in self._tree:
            asked += repr((decision := self._tree[asked]).accept(answer(decision))) + ","
        if asked in self._built:
            return self._built[asked]
        candidate, asked = self.plain(answer), ""
        if len(self._built) < min(_REMEMBERED, _REMEMBERED_MODULES / len(candidate.roles)):
            for decision, value in candidate.trace:
                self._tree[asked] = decision
                asked += repr(value) + ","
            self._built[asked] = candidate
        return candidate

    def blended(self, blends: dict[str, Blend]) -> Candidate:
        assert self.whole is not None
        return Candidate(self.whole.model, [], blends=blends)

    def plain(self, answer: Answer, is_thorough: bool = False, mixes: bool = False) -> Candidate:
        """Built anew. Unless `is_thorough`, it is taken to hold no kind of surprise that has not been seen."""
        answer = answer if isinstance(answer, Recorded) else Recorded(answer)
        traces: list[Trace] = []
        builder = functools.partial(self._marked, answer, mixes, traces)
        twin = self._twin(builder) if is_thorough else None
        model = build(builder, {}, self.seed, rehearsed=True)
        if not isinstance(model, nn.Module):
            raise UsageError(f"To share weights, the space must build an nn.Module, not {type(model).__name__}.")
        self._materialise(model)
        # The model that holds all the options has one shape for each weight, so its wiring does not matter.
        is_fixed = mixes or self.whole is not None
        wire = functools.cache(
            lambda: wiring_of(model.eval(), None if is_fixed else functools.partial(self.run, model))
        )
        roles = roles_of(model)
        if not is_fixed and (is_thorough or self.endings.apart):
            if not (is_thorough or self.endings.knows(roles)):
                return self.plain(answer, is_thorough=True)
            roles = self.endings.recast(roles, wire())
        slots = slots_of(model, roles)
        if twin is not None:
            self._origins.learn(slots, model, roles, twin)
        self._origins.refuse_new_draws(model, roles)
        slots, is_unsure = self._origins.told_apart(slots)
        if not is_thorough and (is_unsure or any(slot.key not in self.bank.entries for slot in slots)):
            return self.plain(answer, is_thorough=True)  # the new part may be the user's own object
        model.eval()
        cuts = self.cutter.cuts(slots, roles, wire, is_thorough)
        grown = [self.bank.admit(key, path, getattr(module, name), cuts[key]) for module, name, path, key in slots]
        for module, name, _, key in slots:
            module._parameters[name] = self.bank[key]  # to free the memory
        if self.bank.device.type != "cpu":
            model.to(self.bank.device)
        return Candidate(model, traces[-1], roles, slots, cuts, is_news=any(grown))

    def activate(self, candidate: Candidate) -> nn.Module:
        """Its model, good for one pass."""
        for name, blend in candidate.blends.items():
            self.switches[name].blend = blend
        taken: dict[str, Any] = {key: self.bank.take(key, cut) for key, cut in candidate.cuts.items()}
        for module, name, _, key in candidate.slots:
            module._parameters[name] = taken[key]
        return candidate.model

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Channels-last is faster on a CPU, but a model's `view` may not take it."""
        try:
            return work()
        except RuntimeError as error:
            if not (self.bank.is_channels_last and is_about_layout(error)):
                raise
        self.bank.lay_out(is_channels_last=False)
        return work()

    def try_kernels(
        self, make: Callable[[], Result], on_any_rank: Callable[[bool], bool] = bool
    ) -> tuple[Result | None, str | None]:
        """What `make` gives with the weights laid out for the kernels, or else why it failed.

        Weights travel between ranks as they lie, so the old layout comes back only if no rank has kernels.
        """
        was_channels_last, kernels, reason = self.bank.is_channels_last, None, None
        self.bank.lay_out(is_channels_last=False)
        try:
            kernels = make()
        except Exception as error:
            reason = why_uncompiled(error)
        if not on_any_rank(kernels is not None):
            self.bank.lay_out(was_channels_last)
        return kernels, reason

    def _twin(self, builder: Builder) -> Any:
        """The candidate from another seed, unless the builder sets its own."""
        twin = rehearse(builder, Choose.fixed({}), self.seed + 1)
        return twin if torch.initial_seed() == self.seed + 1 else None

    def _materialise(self, model: nn.Module) -> None:
        """Give lazy layers their shapes, by a pass through each option."""

        def lazy() -> list[str]:
            return [path for path, weight in model.named_parameters() if nn.parameter.is_lazy(weight)]

        if not lazy():
            return
        switches = {one.switch for one in model.modules() if isinstance(one, Mixture)}
        for at in range(max((len(one.decision.values) for one in switches), default=1)):
            for switch in switches:
                switch.blend = Blend([at % len(switch.decision.values)])
            with torch.no_grad():
                self.run(model.eval())
        if unused := lazy():
            raise UsageError(f"The lazy weight {unused[0]!r} gets no shape in evaluation. Give its layer its sizes.")

    def _switched(self, answer: Answer) -> Candidate:
        """Only the decisions that the chosen options ask, as in the plain candidate."""
        assert self.whole is not None
        path = Candidate(self.whole.model, [])

        def decide(mixtures: list[Mixture]) -> None:
            for mixture in mixtures:
                decision: Categorical = mixture.switch.decision
                if decision.name not in path.blends:
                    path.trace.append((decision, value := decision.accept(answer(decision))))
                    path.blends[decision.name] = Blend([list(map(repr, decision.values)).index(repr(value))])
                if isinstance(mixture, MixedLayer):
                    decide(self.mixtures_in(mixture.options[path.blends[decision.name].options[0]]))

        decide(self.mixtures_in(self.whole.model))
        return path

    @functools.cached_property
    def mixtures_in(self) -> Callable[[nn.Module], list[Mixture]]:
        """The outermost ones."""

        @functools.cache
        def within(module: nn.Module) -> list[Mixture]:
            if isinstance(module, Mixture):
                return [module]
            return list(dict.fromkeys(one for child in module.children() for one in within(child)))

        return within

    def _marked(self, answer: Answer, mixes: bool, traces: list[Trace], _: Choose) -> Any:
        provenance = Provenance()
        choose = _NotingChoose(answer, provenance, mixes)
        model = provenance.marking(functools.partial(self.space, choose))
        traces.append(choose.trace)
        return model


def is_about_layout(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and any(word in str(error) for word in ("stride", "contiguous"))


class _NotingChoose(Choose):
    def __init__(self, answer: Answer, provenance: Provenance, mixes: bool) -> None:
        super().__init__(answer, Mixer(provenance) if mixes else None)
        self._provenance = provenance

    def _decide(self, decision: Decision) -> Any:
        value = super()._decide(decision)
        self._provenance.latest = repr((decision.name, value))
        return value
