"""The report of a study."""

import base64
import collections
import warnings
from collections.abc import Sequence
from typing import Any

from lanista.errors import headline
from lanista.markup import Html, brief, is_number, table, tag
from lanista.report import study_figures as figures
from lanista.report.importance import LEAST_TRIALS, importances
from lanista.report.page import card, document, drawn
from lanista.report.supernet import supernet_cards
from lanista.report.trial_table import trial_table
from lanista.study.goal import Goal
from lanista.study.study import Study
from lanista.study.trial import Trial


def study_page(study: Study, example: Any = None) -> str:
    trials, ranked, goal, name = list(study.trials), study.ranked, study.goal, study.goal.names[0]
    judged = [one for one in trials if one.state in ("complete", "stopped") and name in one.metrics]
    judged.sort(key=goal.standing)
    most, front = figures.bound(one.metrics[name] for one in judged), goal.pareto(ranked) if goal.names[1:] else []
    scored = [one for one in judged if is_number(one.metrics[name]) and goal.costs(one.metrics)[0] <= most]
    states, best = collections.Counter(trial.state for trial in trials), ranked[0] if ranked else None
    facts: list[tuple[str, Any]] = (
        [(f"best {name}", best.metrics.get(name)), ("winner", f"trial {best.number}")] if best else []
    )
    facts += [(state, f"{count:,}") for state, count in states.most_common()]
    facts.append(("fused", f"{sum(trial.fused for trial in trials):,} of {len(trials):,}"))
    note = _sampled(len(scored), figures.MOST_POINTS)
    if hidden := len(judged) - len(scored):
        note += f" Not drawn, because the score is infinite or has diverged: {hidden:,}."
    cards = [
        card("Best score over time", note, drawn(figures.progress(trials, scored, goal))) if scored else None,
        _curves(trials, best, name),
        *_fronts(scored, front, goal),
        *_choices(judged, scored, goal),
        *supernet_cards(study),
        _winner(study, best, example) if best else None,
        _fusion(trials),
        _failures(trials),
        trial_table(trials, ranked, front, goal),
    ]
    return document(study.path.name, [f"A search to {goal}. {study.ending}", *study.notes], facts, cards)


def _sampled(count: int, most: int) -> str:
    return f"The best, and a sample of {most:,} of {count:,} trials." if count > most else ""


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
    these = f"these {len(front):,}" if front[1:] else "this one"
    note = f"No other trial beats {these} on one metric without losing on another."
    plots = (figures.pareto(scored, front, other, goal.names[0]) for other in goal.names[1:] if front)
    return [card("Pareto front", note, drawn(plot)) for plot in plots]


def _choices(judged: Sequence[Trial], scored: Sequence[Trial], goal: Goal) -> list[Html]:
    title, name = "Which choices matter", goal.names[0]
    if len(judged) < LEAST_TRIALS:
        return [card(title, f"That takes at least {LEAST_TRIALS} trials with a score.")]
    if not (shares := importances(figures.sample(judged, figures.MOST_POINTS), goal)):
        return [card(title, f"So far, the choices do not predict how a trial ranks by {name}.")]
    note = f"Each choice's share in predicting how a trial ranks by {name}."
    plots = (drawn(figures.against_choice(scored, choice, name)) for choice in list(shares)[:4])
    return [
        card(title, note, drawn(figures.shares(list(shares.items())[:12]))),
        card("Score by choice", None, tag("div", *plots, class_="several"), wide=True),
    ]


def _winner(study: Study, best: Trial, example: Any) -> Html:
    lists = [
        table([(kind, "value"), *((name, brief(value)) for name, value in values.items())], 200)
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
        failure = f"The winner's graph could not be drawn. {type(error).__name__}: {error}"
        if example is not None:
            warnings.warn(failure, stacklevel=5)
        return tag("p", failure, class_="note")
    return tag("img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", alt="The winner's graph")


def _fusion(trials: Sequence[Trial]) -> Html | None:
    def how(trial: Trial) -> tuple[str, str]:
        if trial.duplicate_of is not None:
            return "not trained", "it is a duplicate, and took an earlier trial's results"
        path = "in PyTorch" if not trial.fused else "fused in part" if trial.unfused_reason else "fused"
        return path + (f", sharing {trial.shared}" if trial.shared else ""), trial.unfused_reason or ""

    counts = collections.Counter(how(trial) for trial in trials if trial.history or trial.unfused_reason)
    rows = [
        ("trials", "ran", "why" * any(why for _, why in counts)),
        *((f"{count:,}", *way) for way, count in counts.most_common()),
    ]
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
