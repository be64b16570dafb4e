"""The figures of a study. A browser draws only some thousands of points quickly, so large studies are sampled."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanista.report.importance import is_number
from lanista.report.page import BLUE, GREY, ORANGE, RED, figure, label, named_ticks, rows_named, titled
from lanista.study.goal import Goal
from lanista.study.trial import Trial

MOST_POINTS, MOST_CURVES = 1500, 150
_COLOURS = {"stopped": GREY, "broke a constraint": RED, "complete": BLUE}


def sample(trials: Sequence[Trial], most: int) -> Sequence[Trial]:
    return trials if len(trials) <= most else random.Random(0).sample(trials, most)


def progress(trials: Sequence[Trial], scored: Sequence[Trial], goal: Goal) -> Any:
    """The best score so far, against the trial's number or the time spent on all trials up to it."""
    name, records = goal.names[0], list[Trial]()
    for trial in sorted(goal.ranked(trials), key=lambda one: one.number):
        if not records or goal.standing(trial) < goal.standing(records[-1]):
            records.append(trial)
    records = [*sorted(sample(records[:-1], MOST_POINTS), key=lambda one: one.number), *records[-1:]]
    traces = _by_state(scored, lambda trial: trial.number, name)
    best = _points(records + records[-1:], lambda trial: trial.number, name, "best so far", ORANGE)
    best["x"][-1:] = [trials[-1].number] * bool(records)
    traces.append(best | {"mode": "lines", "line": {"shape": "hv", "color": ORANGE, "width": 2.5}})
    # Trials of one cohort overlap, so their own work is summed where it is known.
    spent = list(itertools.accumulate(sum(trial.timings.values()) or trial.seconds for trial in trials))
    axes = {"trial": [one["x"] for one in traces], "seconds of work": [[spent[n] for n in one["x"]] for one in traces]}
    buttons = [
        {"label": by, "method": "update", "args": [{"x": x}, {"xaxis.title.text": by}]} for by, x in axes.items()
    ]
    menu = {
        "type": "buttons",
        "direction": "left",
        "buttons": buttons,
        "x": 1,
        "y": 1.01,
        "xanchor": "right",
        "yanchor": "bottom",
    }
    return figure(traces, xaxis=titled("trial"), yaxis=_scale(name, scored), updatemenus=[menu])


def curves(trials: Sequence[Trial], best: Trial | None, name: str) -> Any:
    traces, shown = list[dict[str, Any]](), sample(trials, MOST_CURVES)
    groups = [(kind, colour, [one for one in shown if _kind(one) == kind]) for kind, colour in _COLOURS.items()]
    groups.append(("winner", ORANGE, [one for one in trials if one is best]))
    for kind, colour, group in groups:
        points = [point for trial in group for point in _curve(trial, name)]
        if points:
            x, y, text = zip(*points, strict=True)
            look = {"line": {"color": colour, "width": 3 if kind == "winner" else 1}, "marker": {"size": 3}}
            look |= {"opacity": 1 if kind == "winner" else 0.55, "mode": "lines+markers" if len(x) < 1000 else "lines"}
            traces.append(
                {"type": "scatter", "x": x, "y": y, "text": text, "name": kind, "hoverinfo": "x+y+text", **look}
            )
    values = [value for trace in traces for value in trace["y"] if value is not None]
    return figure(traces, xaxis=titled("epoch"), yaxis=titled(name, **_spacing(values)))


def pareto(scored: Sequence[Trial], front: Sequence[Trial], across: str, up: str) -> Any:
    def x(trial: Trial) -> float:
        return trial.metrics.get(across, math.nan)

    traces = _by_state(scored, x, up)
    points = _points(sorted(sample(front, MOST_POINTS), key=x), x, up, "Pareto front", ORANGE)
    traces.append(points | {"marker": {"color": ORANGE, "size": 9, "line": {"color": "white", "width": 1}}})
    return figure(traces, xaxis=_scale(across, scored), yaxis=_scale(up, scored))


def shares(importances: dict[str, float], most: int = 12) -> Any:
    names, values = list(importances)[:most], list(importances.values())[:most]
    bars = {"type": "bar", "orientation": "h", "x": values, "marker": {"color": BLUE}, "hoverinfo": "x", "width": 0.65}
    return figure([bars], yaxis=rows_named(names), xaxis={"tickformat": ".0%"})


def against_choice(scored: Sequence[Trial], choice: str, name: str) -> Any:
    asked = sample([trial for trial in scored if choice in trial.choices], MOST_POINTS // 3)
    options = {repr(trial.choices[choice]): trial.choices[choice] for trial in asked}
    are_numbers, dice = all(map(is_number, options.values())), random.Random(0)
    if are_numbers and len(options) > 8:
        axis = titled(choice, **_spacing(list(options.values())))
        traces = _by_state(asked, lambda trial: trial.choices[choice], name)
    else:
        order = sorted(options, key=options.__getitem__ if are_numbers else str)
        axis = titled(choice, **named_ticks([options[key] for key in order]))
        traces = _by_state(
            asked, lambda trial: order.index(repr(trial.choices[choice])) + dice.uniform(-0.2, 0.2), name
        )
    return figure(traces, 250, xaxis=axis, yaxis=_scale(name, scored), showlegend=False)


def _kind(trial: Trial) -> str:
    return "stopped" if trial.state != "complete" else "broke a constraint" if trial.violation else "complete"


def _curve(trial: Any, name: str) -> list[tuple[Any, Any, str]]:
    """At most about 200 epochs, and a gap before the next trial's."""
    epochs = list(enumerate(trial.history, 1))
    kept = epochs[: -1 : 1 + len(epochs) // 200] + epochs[-1:]
    return [*((step, epoch[name], f"trial {trial.number}") for step, epoch in kept if name in epoch), (None, None, "")]


def _by_state(trials: Sequence[Trial], x: Any, name: str) -> list[dict[str, Any]]:
    shown = sample(trials, MOST_POINTS)
    groups = {kind: [trial for trial in shown if _kind(trial) == kind] for kind in _COLOURS}
    return [_points(group, x, name, kind, _COLOURS[kind]) for kind, group in groups.items() if group]


def _points(trials: Sequence[Trial], x: Any, name: str, title: str, colour: str) -> dict[str, Any]:
    def text(trial: Trial) -> str:
        choices = (f"{label(key)} = {label(value)}" for key, value in itertools.islice(trial.choices.items(), 8))
        return "<br>".join([f"<b>trial {trial.number}</b>", *choices])

    return {
        "type": "scatter",
        "mode": "markers",
        "name": title,
        "x": list(map(x, trials)),
        "y": [trial.metrics.get(name) for trial in trials],
        "text": list(map(text, trials)),
        "hoverinfo": "y+text",
        "marker": {"color": colour, "size": 6 if len(trials) < 400 else 4, "opacity": 0.7},
    }


def _scale(name: str, trials: Sequence[Trial]) -> dict[str, Any]:
    return titled(name, **_spacing([trial.metrics.get(name, math.nan) for trial in trials]))


def _spacing(values: Sequence[float]) -> dict[str, Any]:
    """Logarithmic, if most of the values would otherwise be squeezed against the least."""
    finite = np.array([value for value in values if math.isfinite(value)] or [0.0], float)
    if finite.min() <= 0 or finite.max() < max(20 * finite.min(), 5 * np.median(finite)):
        return {}
    decades = math.log10(finite.max()) - math.log10(finite.min())
    return {"type": "log", "tickformat": ",~g", "dtick": "D2" if decades < 2 else math.ceil(decades / 6)}
