"""The report of a study."""

import base64
import collections
import json
import math
from collections.abc import Sequence
from typing import Any

from lanista.errors import headline
from lanista.markup import Html, table, tag
from lanista.report import study_figures as figures
from lanista.report.importance import LEAST_TRIALS, importances, is_number
from lanista.report.page import card, data, document, drawn
from lanista.study.goal import Goal
from lanista.study.study import Study
from lanista.study.tables import columns_of, heading
from lanista.study.trial import Trial


def study_page(study: Study, example: Any = None) -> str:
    trials, ranked, goal, name = list(study.trials), study.ranked, study.goal, study.goal.names[0]
    scored = [
        one for one in trials if one.state in ("complete", "stopped") and math.isfinite(one.metrics.get(name, math.nan))
    ]
    states, best = collections.Counter(trial.state for trial in trials), ranked[0] if ranked else None
    facts: list[tuple[str, Any]] = (
        [(f"best {name}", best.metrics.get(name)), ("winner", f"trial {best.number}")] if best else []
    )
    facts += [(state, f"{count:,}") for state, count in states.most_common()]
    facts.append(("fused", f"{sum(trial.fused for trial in trials):,} of {len(trials):,}"))
    ending = f"It ended because {study.stop_reason}." if study.stop_reason else "It is running, or was killed."
    cards = [
        card(
            "Best score over time",
            _sampled(len(scored), figures.MOST_POINTS),
            drawn(figures.progress(trials, scored, goal)),
        )
        if scored
        else None,
        _curves(trials, best, name),
        *_fronts(scored, goal.pareto(ranked) if goal.names[1:] else [], goal),
        *_choices(scored, goal),
        _winner(study, best, example) if best else None,
        _fusion(trials),
        _failures(trials),
        _trials(trials, ranked, goal),
    ]
    return document(study.path.name, [f"A search to {goal}. {ending}", *study.notes], facts, cards)


def _sampled(count: int, most: int) -> str | None:
    return f"The best, and a sample of {most:,} of {count:,} trials." if count > most else None


def _curves(trials: Sequence[Trial], best: Trial | None, name: str) -> Html | None:
    """Of the goal's metric if it was reported, or else of the first that was."""
    reported = dict.fromkeys(key for trial in trials for epoch in trial.history[:1] for key in epoch if key != "epoch")
    if not reported or all(len(trial.history) < 2 for trial in trials):
        return None
    name, trained = name if name in reported else next(iter(reported)), [trial for trial in trials if trial.history]
    return card(
        "Learning curves", _sampled(len(trained), figures.MOST_CURVES), drawn(figures.curves(trained, best, name))
    )


def _fronts(scored: Sequence[Trial], front: Sequence[Trial], goal: Goal) -> list[Html]:
    note = f"No other trial beats these {len(front):,} on one metric without losing on another."
    plots = (figures.pareto(scored, front, other, goal.names[0]) for other in goal.names[1:] if front)
    return [card("Pareto front", note, drawn(plot)) for plot in plots]


def _choices(scored: Sequence[Trial], goal: Goal) -> list[Html]:
    title, name = "Which choices matter", goal.names[0]
    if not (shares := importances(figures.sample(scored, figures.MOST_POINTS), goal)):
        return [card(title, f"That takes at least {LEAST_TRIALS} trials whose scores differ.")]
    note = f"Each choice's share in predicting how a trial ranks by {name}."
    plots = (drawn(figures.against_choice(scored, choice, name)) for choice in list(shares)[:4])
    return [
        card(title, note, drawn(figures.shares(shares))),
        card("Score by choice", None, tag("div", *plots, class_="several"), wide=True),
    ]


def _winner(study: Study, best: Trial, example: Any) -> Html:
    lists = [
        table([(kind, "value"), *values.items()], 200)
        for kind, values in (("metric", best.metrics), ("choice", best.choices))
    ]
    parts = tag("div", *lists, class_="scrolling"), tag("div", _graph(study, best, example), class_="scrolling")
    return card(
        f"The winner: trial {best.number}", None, tag("div", *parts, class_="several", style="gap: 24px"), wide=True
    )


def _graph(study: Study, best: Trial, example: Any) -> Html:
    if not study.has_space:
        advice = "Drawing its graph runs your code, so it needs --space file.py:name, or lanista.load(path, space)."
        return tag("p", advice, class_="note")
    from lanista.report.winner import winner_as_svg

    try:
        svg = winner_as_svg(study, best, example)
    except Exception as error:  # the user's model failed, and the rest of the report is still wanted
        return tag("p", f"Its graph could not be drawn. {type(error).__name__}: {error}", class_="note")
    return tag("img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", alt="The winner's graph")


def _fusion(trials: Sequence[Trial]) -> Html | None:
    def how(trial: Trial) -> tuple[str, str]:
        if trial.duplicate_of is not None:
            return "not trained", "it is a duplicate, and took an earlier trial's results"
        path = "in PyTorch" if not trial.fused else "fused in part" if trial.unfused_reason else "fused"
        return path + (f", sharing {trial.shared}" if trial.shared else ""), trial.unfused_reason or ""

    counts = collections.Counter(how(trial) for trial in trials if trial.history or trial.unfused_reason)
    rows = [("trials", "ran", "why"), *((f"{count:,}", *way) for way, count in counts.most_common())]
    return card("What was fused", None, table(rows, 12)) if counts else None


def _failures(trials: Sequence[Trial]) -> Html | None:
    causes = collections.defaultdict(list)
    for trial in trials:
        if trial.error:
            causes[headline(trial.error)].append(trial)
    rows = [
        (f"{len(some):,}", some[0].number, tag("details", tag("summary", cause), tag("pre", some[0].error)))
        for cause, some in sorted(causes.items(), key=lambda pair: -len(pair[1]))
    ]
    return card("Failures", None, table([("trials", "first", "error"), *rows], 12)) if rows else None


def _trials(trials: Sequence[Trial], ranked: Sequence[Trial], goal: Goal) -> Html:
    rest = sorted(set(trials) - set(ranked), key=lambda trial: (trial.state, goal.standing(trial)))
    columns = columns_of([*ranked, *rest], goal)
    del columns["unfused_reason"], columns["shared"]
    errors = [error and (headline(error), error) for error in columns.pop("error")]
    cells = {
        name: [cell if cell is None or is_number(cell) else str(cell) for cell in column]
        for name, column in columns.items()
        if any(column) or name == "number" or "." in name
    }
    cells |= {"error": errors} if any(errors) else {}
    content = json.dumps({"headings": list(map(heading, cells)), "rows": list(zip(*cells.values(), strict=True))})
    return card("Trials", "The best first. Click a heading to sort.", tag("div", data(content), id="trials"), wide=True)
