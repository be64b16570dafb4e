"""The figures of a study. A browser draws only some thousands of points quickly, so large studies are sampled."""

import itertools
import math
import random
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from lanista.markup import is_number
from lanista.report.page import BLUE, GREEN, GREY, ORANGE, RED, Figure, figure, label, named_ticks, rows_named, titled
from lanista.study.goal import Goal
from lanista.study.trial import Trial

MOST_POINTS, MOST_CURVES = 1500, 150
_COLOURS = {"stopped": GREY, "failed": "#52606d", "unfinished": GREEN, "broke a constraint": RED, "complete": BLUE}


def sample(trials: Sequence[Trial], most: int) -> Sequence[Trial]:
    """With the first few, which are the best if the trials are ranked."""
    few = most // 50
    return trials if len(trials) <= most else [*trials[:few], *random.Random(0).sample(trials[few:], most - few)]


def bound(values: Iterable[float]) -> float:
    """The size above which a value has diverged. Drawn, it would flatten all the others."""
    return 1e6 * max(1.0, statistics.median_low([abs(value) for value in values if is_number(value)] or [0.0]))


def progress(trials: Sequence[Trial], scored: Sequence[Trial], goal: Goal) -> Figure:
    """The best score so far, against the trial's number or the time spent on all trials up to it."""
    name, records = goal.names[0], list[Trial]()
    for trial in sorted(goal.ranked(scored), key=lambda one: one.number):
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
    whole = _counted("", len(trials))
    buttons = [
        {"label": by, "method": "update", "args": [{"x": x}, {"xaxis": whole if by == "trial" else {}}]}
        for by, x in axes.items()
    ]
    # They stand in for the axis's title. Above the figure, they would cover its legend.
    place = {"x": 0.5, "y": 0, "xanchor": "center", "yanchor": "top", "pad": {"t": 26}}
    menu = {"type": "buttons", "direction": "left", "buttons": buttons, **place}
    return figure(traces, xaxis=whole, yaxis=_scale(name, scored), updatemenus=[menu])


def curves(trials: Sequence[Trial], best: Trial | None, name: str) -> Figure:
    traces, shown = list[dict[str, Any]](), sample(trials, MOST_CURVES)
    groups = [(kind, colour, [one for one in shown if _kind(one) == kind]) for kind, colour in _COLOURS.items()]
    groups.append(("winner", ORANGE, [one for one in trials if one is best]))
    most = bound(epoch.get(name, math.nan) for trial in shown for epoch in trial.history[:1])
    for kind, colour, group in groups:
        points = [point for trial in group for point in _curve(trial, name, math.inf if trial is best else most)]
        if points:
            x, y, text = zip(*points, strict=True)
            look = {"line": {"color": colour, "width": 3 if kind == "winner" else 1}, "marker": {"size": 3}}
            look |= {"opacity": 1 if kind == "winner" else 0.55, "mode": "lines+markers" if len(x) < 1000 else "lines"}
            traces.append(
                {"type": "scatter", "x": x, "y": y, "text": text, "name": kind, "hoverinfo": "x+y+text", **look}
            )
    epochs = max(len(trial.history) for trial in trials)
    values = [value for trace in traces for value in trace["y"] if value is not None]
    return figure(traces, xaxis=_counted("epoch", epochs), yaxis=titled(name, **_spacing(values)))


def pareto(scored: Sequence[Trial], front: Sequence[Trial], across: str, up: str) -> Figure:
    def x(trial: Trial) -> float:
        return trial.metrics.get(across, math.nan)

    traces = _by_state(scored, x, up)
    points = _points(sorted(sample(front, MOST_POINTS), key=x), x, up, "Pareto front", ORANGE)
    traces.append(points | {"marker": {"color": ORANGE, "size": 9, "line": {"color": "white", "width": 1}}})
    return figure(traces, xaxis=_scale(across, scored), yaxis=_scale(up, scored))


def shares(named: Sequence[tuple[str, float]], height: int = 320) -> Figure:
    names, values = zip(*named, strict=True)
    bars = {"type": "bar", "orientation": "h", "x": values, "marker": {"color": BLUE}, "hoverinfo": "x", "width": 0.65}
    return figure([bars], height, yaxis=rows_named(names), xaxis={"tickformat": ".0%"})


def history(epochs: Sequence[dict[str, float]], name: str) -> Figure:
    values = [epoch.get(name, math.nan) for epoch in epochs]
    line = {"type": "scatter", "x": list(range(1, len(epochs) + 1)), "y": values, "line": {"color": BLUE}}
    return figure([line], 250, xaxis=_counted("epoch", len(epochs)), yaxis=titled(name, **_spacing(values)))


def against_choice(scored: Sequence[Trial], choice: str, name: str) -> Figure:
    asked = sample([trial for trial in scored if choice in trial.choices], MOST_POINTS // 3)
    options = {repr(trial.choices[choice]): trial.choices[choice] for trial in asked}
    are_numbers, dice = all(map(is_number, options.values())), random.Random(0)
    if are_numbers and (len(options) > 8 or len(options) == len(asked)):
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
    if trial.state == "complete" and trial.violation:
        return "broke a constraint"
    return trial.state if trial.has_ended else "unfinished"


def _curve(trial: Trial, name: str, most: float) -> list[tuple[Any, Any, str]]:
    """At most about 200 epochs, and a gap before the next trial's."""
    epochs = [(step, epoch[name]) for step, epoch in enumerate(trial.history, 1) if name in epoch]
    text = f"trial {trial.number}"
    kept = epochs[: -1 : 1 + len(epochs) // 200] + epochs[-1:]
    return [*((step, value if abs(value) <= most else None, text) for step, value in kept), (None, None, "")]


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


def _counted(text: str, count: int) -> dict[str, Any]:
    """An axis without ticks between whole numbers."""
    return titled(text, **{"dtick": 1} if count < 10 else {})


def _scale(name: str, trials: Sequence[Trial]) -> dict[str, Any]:
    return titled(name, **_spacing([trial.metrics.get(name, math.nan) for trial in trials]))


def _spacing(values: Sequence[float]) -> dict[str, Any]:
    """Logarithmic, if most of the values would otherwise be squeezed against the least."""
    finite = list(filter(is_number, values)) or [0.0]
    least, most = min(finite), max(finite)
    if least <= 0 or most < max(20 * least, 5 * statistics.median(finite)):
        return {}
    decades = math.log10(most) - math.log10(least)
    return {"type": "log", "tickformat": ",~g", "dtick": "D2" if decades < 2 else math.ceil(decades / 6)}
