"""The table of all trials, as the data from which page.js builds it."""

import itertools
from collections.abc import Sequence
from typing import Any

from lanista.errors import headline
from lanista.markup import Html, is_number, printable_lines, tag
from lanista.report.page import card, data
from lanista.study.goal import Goal
from lanista.study.tables import columns_of, heading
from lanista.study.trial import Trial


def trial_table(trials: Sequence[Trial], ranked: Sequence[Trial], front: Sequence[Trial], goal: Goal) -> Html:
    listed = [*ranked, *sorted(set(trials) - set(ranked), key=lambda trial: (trial.state, goal.standing(trial)))]
    columns, marks = columns_of(listed, goal, "None"), dict.fromkeys(front, "Pareto")
    del columns["unfused_reason"], columns["shared"]
    errors = [error and (_cell(headline(error)), _cell(error)) for error in columns.pop("error")]
    columns = {"number": [], "state": [], "front": list(map(marks.get, listed))} | columns
    cells = {name: list(map(_cell, column)) for name, column in columns.items() if _is_wanted(name, column)}
    cells |= {"error": errors} if any(errors) else {}
    # A metric, a choice and a column of ours may have one name.
    groups = itertools.groupby(name.partition(".")[0] if "." in name else "" for name in cells)
    content = {
        "groups": [(group, len(list(names))) for group, names in groups],
        "headings": [_cell(heading(name)) for name in cells],
        "rows": list(zip(*cells.values(), strict=True)),
    }
    return card("Trials", "The best first. Click a heading to sort.", tag("div", data(content), id="trials"), wide=True)


def _is_wanted(name: str, column: Sequence[Any]) -> bool:
    """Ours are left out where they say nothing. Trial 0 can be a parent."""
    is_origin = name in ("parent", "duplicate_of")
    return "." in name or name == "number" or any(column) or (is_origin and 0 in column)


def _cell(value: Any) -> Any:
    return value if value is None or is_number(value) else printable_lines(str(value))
