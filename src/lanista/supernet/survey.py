"""Deriving a supernet from a space: building candidates until they show nothing new, and checking that each runs."""

import collections
import contextlib
import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from lanista.errors import Invalid, UsageError
from lanista.exploration.axes import Axis
from lanista.exploration.stepwise import Recorded, draw
from lanista.graph.copying import copy_model
from lanista.graph.layout import EMBEDDING
from lanista.mutation.survey import Survey
from lanista.runtime.seeding import seed_everything
from lanista.space.build import Builder, rehearse
from lanista.space.choose import Choose, FixedAnswers
from lanista.space.decisions import Answer, Decision, choices_of
from lanista.supernet.bank import Bank, shape_of
from lanista.supernet.calibration import NORM
from lanista.supernet.cutting import Cutter
from lanista.supernet.endings import Endings
from lanista.supernet.mixtures import Mixture
from lanista.supernet.net import Candidate, Run, Supernet

# The survey ends after so many candidates in a row that need nothing new. The bank still grows if a later one does.
_QUIET, _MOST_SURVEYED, _MOST_INVALID = 8, 400, 2000
_ADVICE = "A sampling strategy, such as Evolution() with weights=SharedWeights(), can search it."


def derive(
    space: Builder, run: Run, seed: int, device: torch.device, is_channels_last: bool, mixing_for: str | None
) -> Supernet:
    """`mixing_for` names a method that needs one model with all the options."""

    def empty(by_maker: Iterable[tuple[str, int]] = (), apart: Iterable[str] = ()) -> Supernet:
        bank = Bank(device, is_channels_last)
        return Supernet(space, run, seed, bank, Cutter(frozenset(by_maker)), Endings(frozenset(apart)))

    net = empty()
    if (obstacle := _mix(net, is_needed=bool(mixing_for))) is None:
        return net
    _survey(net := empty())  # it raises if no method could share the weights
    if mixing_for:
        raise UsageError(
            f"{mixing_for} weighs the options of choose.layer and choose.inputs, but {obstacle}. {_ADVICE}"
        )
    # What it has learnt may change the keys and the segments of weights, so it starts again.
    if net.endings.ambiguous:
        _survey(net := empty(apart=net.endings.ambiguous))
    if net.cutter.varying:
        _survey(net := empty(net.cutter.varying, net.endings.apart))
    return net


def _mix(net: Supernet, is_needed: bool) -> str | None:
    """Give it a model with all the options, or say why there can be none."""

    def only_answer(decision: Decision) -> Any:
        if decision.values is None or decision.values[1:2]:
            raise _Plain(decision.name)
        return decision.values[0]

    try:
        whole = net.plain(only_answer, is_thorough=True, mixes=True)
    except _Plain as ended:
        return f"choice {ended.args[0]!r} is a plain value"
    except Exception as error:
        return f"the space cannot be built with all its options at once ({error!r})"
    net.whole, mixtures = whole, [one for one in whole.model.modules() if isinstance(one, Mixture)]
    net.switches = {one.switch.decision.name: one.switch for one in mixtures}
    seen: collections.Counter[Any] = collections.Counter()
    for number in range(_MOST_SURVEYED):
        path = net.path(answer := Recorded(_least_seen(seen, f"{net.seed} {number}")))
        news = [decision.name for decision, value in path.trace if (decision.name, repr(value)) not in seen]
        seen.update((decision.name, repr(value)) for decision, value in path.trace)
        for decision, _ in path.trace:
            net.examples.setdefault(decision.name, path.trace)
        try:
            _check(net, path)
            is_compared = number < 2 or any(net.switches[name].has_layers for name in news)
            if is_compared and not _is_faithful(net, path, net.plain(answer)):
                return f"the builder or the step looks into the options, so {choices_of(path.trace)} would differ"
        except Invalid:
            if not is_needed:
                return "the builder rules out some of their combinations"
        except Exception as error:
            return f"a model with all the options does not run ({error})"
        if not news and number > 1:
            break
    return None


def _is_faithful(net: Supernet, path: Candidate, plain: Candidate) -> bool:
    """A builder may look at the layers that it is given, and a step may read `parameters()`. So the rest are NaN."""
    if plain.is_news:
        return False
    expected = _outputs(net, plain)
    others = [net.bank[key] for key in net.bank.entries if key not in plain.cuts]
    values = {weight: weight.data for weight in others if weight.is_floating_point()}
    try:
        for weight in values:
            weight.data = weight.new_full((), torch.nan).expand(weight.shape)
        return _agree(_outputs(net, path), expected)
    finally:
        for weight, data in values.items():
            weight.data = data


class _Plain(BaseException):
    """Ends a build."""


def _survey(net: Supernet) -> None:
    seen: collections.Counter[Any] = collections.Counter()
    sizes: dict[str, int] = {}
    quiet = 0
    for number, candidate in enumerate(_candidates(net, seen)):
        before = len(seen)
        seen.update((decision.name, repr(value)) for decision, value in candidate.trace if _is_short(decision))
        size = size_of(candidate)
        for decision, _ in candidate.trace:
            if size > sizes.get(decision.name, -1):
                sizes[decision.name], net.examples[decision.name] = size, candidate.trace
        quiet = 0 if candidate.is_news or len(seen) > before else quiet + 1
        if not quiet:
            _check(net, candidate)
        if quiet == _QUIET:
            return
        if number == _MOST_SURVEYED:
            raise UsageError(
                f"After {number} candidates, each still has weights of its own, such as "
                f"{list(net.bank.entries.values())[-1].name!r}. Construct each layer in the builder, and do not "
                "initialise one that was made outside it. Or search with weights=InheritedWeights()."
            )


def size_of(candidate: Candidate) -> int:
    return sum(shape_of(cut).numel() for cut in candidate.cuts.values())


def _candidates(net: Supernet, seen: collections.Counter[Any]) -> Iterator[Candidate]:
    """The largest numbers first, so that shared weights start at the scale that suits the widest layers."""
    ends = [functools.partial(_end, position, f"{net.seed}") for position in (1.0, 0.0)]
    invalid = 0
    for answer in itertools.chain(ends, (None for _ in itertools.count())):
        key = f"{net.seed} {seen.total()} {invalid}"
        recorded = Recorded(answer or (functools.partial(draw, key) if invalid else _least_seen(seen, key)))
        try:
            candidate = net.plain(recorded, is_thorough=True)
        except Invalid as error:
            if (invalid := invalid + 1) > _MOST_INVALID:
                raise UsageError(f"{_MOST_INVALID:,} candidates in a row were ruled out ({error}).") from error
        except UsageError:
            raise
        except Exception as error:
            choices = choices_of(recorded.trace)
            raise _broken(net, choices, error) from error
        else:
            invalid = 0
            yield candidate


def _end(position: float, key: str, decision: Decision) -> Any:
    is_numeric = decision.values is None or all(isinstance(one, int | float) for one in decision.values[:99])
    if not is_numeric:
        return draw(key, decision)
    return (max if position else min)(decision.values) if _is_short(decision) else Axis(decision).value(position)  # type: ignore[arg-type]


def _is_short(decision: Decision) -> bool:
    return decision.values is not None and not decision.values[32:]


def _least_seen(seen: collections.Counter[Any], key: str) -> Answer:
    def answer(decision: Decision) -> Any:
        if not _is_short(decision):
            return draw(key, decision)
        rng = random.Random(f"{key} {decision.name}")
        return min(decision.values or (), key=lambda value: ((decision.name, repr(value)) in seen, rng.random()))

    return answer


def _outputs(net: Supernet, candidate: Candidate) -> Any:
    def outputs() -> Any:
        seed_everything(net.seed)
        return net.run(net.activate(candidate).eval())

    with torch.no_grad():
        return net.attempt(outputs)


def _check(net: Supernet, candidate: Candidate) -> None:
    try:
        _outputs(net, candidate)
    except Exception as error:
        raise _broken(net, choices_of(candidate.trace), error) from error
    _refuse_changing_buffers(net, candidate)
    for module, _, path, key in candidate.slots:
        if isinstance(module, EMBEDDING) and module.sparse and net.bank.region(key, candidate.cuts[key]):
            raise UsageError(f"The size of {path!r} varies, and a part of it cannot take sparse=True. Leave that out.")


def _refuse_changing_buffers(net: Supernet, candidate: Candidate) -> None:
    owners = {path: module for path, module in candidate.model.named_modules() if not isinstance(module, NORM)}
    before = {
        (path, name): buffer.clone()
        for path, module in owners.items()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }
    stateful = []
    if before:
        with torch.no_grad(), contextlib.suppress(ValueError):  # batch norm may need more examples
            net.run(spare := copy_model(net.activate(candidate)).train())
            for (path, name), old in before.items():
                if not _agree(old, spare.get_submodule(path)._buffers[name]):
                    stateful.append(f"{path}.{name}".lstrip("."))
    if stateful:
        raise UsageError(
            f"Training changes the buffer {stateful[0]!r}, and only parameters can be shared. Search with fresh "
            "weights, or weights=InheritedWeights()."
        )


def _broken(net: Supernet, choices: dict[str, Any], error: Exception) -> UsageError:
    cause = repr(error)
    with contextlib.suppress(Exception):
        model: nn.Module = rehearse(net.space, Choose(FixedAnswers(choices)), net.seed)
        survey = Survey(model, net.run, False, None, contextlib.nullcontext())
        cause = survey.failure if survey.error else cause
    return UsageError(
        f"The candidate {choices} cannot share weights, as it does not run: {cause} Mend it, or raise lanista.Invalid."
    )


def _agree(first: Any, second: Any) -> bool:
    mine, theirs = ([one for one in pytree.tree_leaves(tree) if torch.is_tensor(one)] for tree in (first, second))
    return len(mine) == len(theirs) and all(
        one.shape == other.shape and torch.allclose(one, other, 1e-3, 1e-5, equal_nan=True)
        for one, other in zip(mine, theirs, strict=True)
    )
