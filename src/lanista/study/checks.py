"""What a stored study must hold, so that damage is found on opening it and not by whatever uses it later.

Each check raises a ValueError, which the store words for the user.
"""

import operator
import typing
from typing import Any

from lanista.space.decisions import Categorical, Continuous, Decision
from lanista.study.trial import State, Trial

_NONE = type(None)
_REQUIRED = {"maximize": list, "minimize": list, "seed": int, "fingerprint": dict, "drifting": list, "notes": list}
_OPTIONAL = {"one_shot": dict, "inputs": list, "suspects": dict, "has_killers": bool}
_TYPES: dict[str, set[type]] = {
    "number": {int},
    "state": {str},
    **{name: {dict} for name in ("choices", "metrics", "timings", "measures")},
    **{name: {list} for name in ("history", "signature")},
    **{name: {bool} for name in ("fused", "has_weights")},
    **{name: {str, _NONE} for name in ("unfused_reason", "shared", "error")},
    **{name: {int, float} for name in ("seconds", "violation")},
    **{name: {int, _NONE} for name in ("parent", "duplicate_of")},
    "reprieved_at": {int},
    "borrowed": {dict, _NONE},
    "_restore": {_NONE},
}


def check_facts(facts: dict[str, Any], trials: int) -> None:
    for name, kind in (_REQUIRED | _OPTIONAL).items():
        _require(type(facts[name]) is kind if name in facts else name in _OPTIONAL, f"its fact {name!r}")
    _require(type(facts.get("stop_reason", 0)) in (str, _NONE), "its fact 'stop_reason'")
    names = facts["maximize"] + facts["minimize"]
    _require(_is_text([*names, *facts["drifting"], *facts["notes"], *facts["fingerprint"].values()]), "a fact")
    _require(0 < len(names) == len(set(names)) and facts["seed"] >= 0, "its direction or seed")
    suspects = facts.get("suspects", {}).items()
    _require(all(0 <= int(number) < trials and type(points) is int for number, points in suspects), "a suspect")


def check_decision(name: str, decision: Decision) -> Decision:
    if isinstance(decision, Categorical):
        is_sound = type(decision.values) is tuple and len(decision.values) > 0
    else:
        kind = float if isinstance(decision, Continuous) else int
        is_sound = type(decision.low) is type(decision.high) is kind and decision.low <= decision.high
    _require(is_sound and decision.name == name, f"its decision {name!r}")
    return decision


def check_trials(trials: list[Trial], first: int, decisions: dict[str, Decision]) -> None:
    """Some that should be numbered from `first`. A column at a time is quick, if they fit in the processor's cache."""

    def column(name: str) -> Any:
        return map(operator.attrgetter(name), trials)

    for name, kinds in _TYPES.items():
        _require(set(map(type, column(name))) <= kinds, f"a trial's {name}")
    _require(list(column("number")) == list(range(first, first + len(trials))), "one of its trials")
    _require(set(column("state")) <= set(typing.get_args(State)) - {"pending"}, "a trial's state")
    _require(set().union(*column("choices")) <= decisions.keys(), "one of its decisions")
    for name in ("metrics", "timings", "measures"):
        _require(_are_numbers(value for entry in column(name) for value in entry.values()), f"a trial's {name}")
    epochs = (epoch for history in column("history") for epoch in history)
    _require(_are_numbers(value for epoch in epochs for value in epoch.values()), "a trial's history")
    _require(_are_numbers([*column("seconds"), *column("violation")]), "a trial's seconds or violation")
    _require(_is_text(key for keys in column("signature") for key in keys), "a trial's signature")
    for trial in trials:
        if trial.parent is not None or trial.duplicate_of is not None or trial.borrowed:
            earlier = (number for number in (trial.parent, trial.duplicate_of) if number is not None)
            _require(all(0 <= number < trial.number for number in earlier), f"the origin of trial {trial.number}")
            _require(trial.duplicate_of is not None or not trial.borrowed, f"the origin of trial {trial.number}")
        if trial.reprieved_at or trial.state == "stopped":
            _require(bool(trial.history) and trial.reprieved_at >= 0, f"the history of trial {trial.number}")


def _is_text(values: Any) -> bool:
    return set(map(type, values)) <= {str}


def _are_numbers(values: Any) -> bool:
    try:
        sum(values, 0.0)
    except (TypeError, OverflowError):
        return False
    return True


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} is missing or damaged")
