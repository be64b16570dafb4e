"""Trials as tables: for pandas, for notebooks and for reports."""

from collections.abc import Sequence
from typing import Any

from lanista.errors import from_extra
from lanista.markup import NO_MATHS, Html, brief, table, tag
from lanista.study.goal import Goal
from lanista.study.trial import Trial

Columns = dict[str, list[Any]]
_FIELDS = "seconds violation fused shared unfused_reason parent duplicate_of error".split()


def columns_of(trials: Sequence[Trial], goal: Goal, none: str | None = None) -> Columns:
    """None stands for what a trial lacks, and `none` for an option that is None.

    Prefixes keep users' names apart from each other and from ours.
    """

    def chosen(name: str) -> list[Any]:
        return [none if one.choices.get(name, 0) is None else one.choices.get(name) for one in trials]

    metrics = dict.fromkeys([*goal.names, *(name for trial in trials for name in trial.metrics)])
    choices = dict.fromkeys(name for trial in trials for name in trial.choices)
    return {
        "number": [trial.number for trial in trials],
        "state": [trial.state for trial in trials],
        **{f"metrics.{name}": [trial.metrics.get(name) for trial in trials] for name in metrics},
        **{f"choices.{name}": chosen(name) for name in choices},
        "epochs": [len(trial.history) for trial in trials],
        **{name: [getattr(trial, name) for trial in trials] for name in _FIELDS},
    }


def heading(column: str) -> str:
    """Without its prefix."""
    return column.split(".", 1)[-1]


def as_dataframe(trials: Sequence[Trial], goal: Goal) -> Any:
    pandas, columns = from_extra("pandas", "pandas", "to_dataframe"), columns_of(trials, goal)
    kinds = {name: float for name in columns if name.startswith("metrics.")}
    return pandas.DataFrame(columns).astype(kinds | {"parent": "Int64", "duplicate_of": "Int64"}).set_index("number")


def leaderboard(trials: Sequence[Trial], goal: Goal) -> Html:
    columns = columns_of(trials, goal, "None")
    columns = {name: cells for name, cells in columns.items() if "." in name or name == "number"}
    return table([list(map(heading, columns)), *zip(*columns.values(), strict=True)])


def leaderboard_html(title: str, ranked: Sequence[Trial], goal: Goal, top: int = 10) -> Html:
    return tag("div", tag("p", title), leaderboard(ranked[:top], goal) if ranked else None, class_=NO_MATHS)


def trial_html(trial: Trial) -> Html:
    epochs = f" after epoch {len(trial.history)}" if trial.history else ""
    parts = [table([list(values), map(brief, values.values())]) for values in (trial.metrics, trial.choices) if values]
    error = tag("pre", trial.error) if trial.error else None
    state = tag("p", tag("b", f"Trial {trial.number}"), f" is {trial.state}{epochs}.")
    return tag("div", state, *parts, error, class_=NO_MATHS)
