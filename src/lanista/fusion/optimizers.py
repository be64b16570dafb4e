"""Reading the user's optimizer, for back ends that take its steps for it."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lanista.errors import Unsupported
from lanista.graph.bytecode import is_library_module, summarise
from lanista.graph.reachable import PythonState

GROUP_WIDTH = 5
_FLAGS = ("amsgrad", "nesterov", "maximize", "decoupled_weight_decay", "differentiable", "centered", "momentum_decay")


class Kind(NamedTuple):
    moments: tuple[str, ...]
    """What it may keep for each weight, in the weight's shape."""
    rates: tuple[str, str] | None = None
    """The two settings that it has in place of betas."""
    counters: tuple[str, ...] = ("step",)


_ADAM = Kind(("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
KINDS: dict[type, Kind] = {
    SGD: Kind(("momentum_buffer",), ("momentum", "dampening"), counters=()),
    Adam: _ADAM,
    AdamW: _ADAM,
    NAdam: Kind(("exp_avg", "exp_avg_sq"), counters=("step", "mu_product")),
    RAdam: Kind(("exp_avg", "exp_avg_sq")),
    Adamax: Kind(("exp_avg", "exp_inf")),
    RMSprop: Kind(("square_avg", "grad_avg", "momentum_buffer"), ("alpha", "momentum")),
    Adagrad: Kind(("sum",), ("lr_decay", "lr_decay")),
    Adadelta: Kind(("square_avg", "acc_delta"), ("rho", "rho")),
}
_ONLY_WITH = {"max_exp_avg_sq": "amsgrad", "momentum_buffer": "momentum", "grad_avg": "centered"}


def obstacle(optimizer: Any, kinds: Container[type] = KINDS) -> str | None:
    """Why a back end that knows these `kinds` cannot stand in for this optimizer, if it cannot."""
    if type(optimizer) not in kinds:
        return f"the optimizer {type(optimizer).__name__} has no fast path"
    return "the optimizer's step has a hook or a wrapper" if is_hooked(optimizer) else None


def is_hooked(optimizer: Any) -> bool:
    hooks = (getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post"))
    wrapped = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    return wrapped or any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))


def moments_of(optimizer: Any, group: dict[str, Any]) -> list[str]:
    """What it keeps for each weight of a parameter group."""
    return [name for name in KINDS[type(optimizer)].moments if name not in _ONLY_WITH or group[_ONLY_WITH[name]]]


def start_state(optimizer: Any, trained: Container[torch.Tensor]) -> None:
    """Give the `trained` weights the state from which a step does what PyTorch's first would."""
    kind = type(optimizer)
    counters = {name: float(name == "mu_product") for name in KINDS[kind].counters}
    start = optimizer.defaults["initial_accumulator_value"] if kind is Adagrad else 0
    for group in optimizer.param_groups:
        moments = moments_of(optimizer, group)
        for weight in filter(trained.__contains__, group["params"] if moments else ()):
            if state := optimizer.state[weight]:
                continue
            if group.get("dampening"):
                raise Unsupported("the first step with dampening is not like the others")
            device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
            state |= {name: torch.full_like(weight, start) for name in moments}
            state |= {name: torch.tensor(first, dtype=torch.float32, device=device) for name, first in counters.items()}


def structure(optimizer: Any) -> list[Any]:
    """What a captured step takes for granted about an optimizer."""
    groups = [
        (*map(id, group["params"]), *map(group.get, _FLAGS), bool(group.get("momentum")))
        for group in optimizer.param_groups
    ]
    return [*groups, *(id(part) for state in optimizer.state.values() for part in state.values())]


def settings(optimizer: Any) -> list[float]:
    """For each group: rate, decay, the two betas or what stands for them, and epsilon."""
    row, names = list[float](), KINDS[type(optimizer)].rates
    for group in optimizer.param_groups:
        rates = [group[name] for name in names] if names else group["betas"]
        row += map(float, (group["lr"], group["weight_decay"], *rates, group.get("eps", 0.0)))
    return row


def only_sets_rates(scheduler: Any, model_state: Callable[[], PythonState]) -> bool:
    """Whether a scheduler's steps cannot affect the forward pass, so that they may be taken ahead of it."""
    if not is_library_module(getattr(scheduler.step, "__module__", "")):
        return False
    optimizer = getattr(scheduler, "optimizer", None)
    own = [value for value in vars(scheduler).values() if value is not optimizer]
    functions = PythonState(own, getattr(type(scheduler), "get_lr", None)).functions
    if any(summarise(function.__code__).may_write for function in functions):
        return False
    is_read = model_state().reaches({id(scheduler), id(optimizer or scheduler)})
    return not is_read and all(only_sets_rates(inner, model_state) for inner in getattr(scheduler, "_schedulers", ()))
