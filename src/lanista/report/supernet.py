"""What a search with shared weights adds to a report. Its trials are only scored, so they have no curves."""

from collections.abc import Collection, Iterator
from typing import Any

from lanista.errors import LanistaError
from lanista.markup import Html, tag
from lanista.report import study_figures as figures
from lanista.report.page import card, drawn
from lanista.study.study import Study
from lanista.study.tables import leaderboard

_MOST_OPTIONS = 200


def supernet_cards(study: Study) -> Iterator[Html]:
    history, chances = study.one_shot.get("history"), study.one_shot.get("chances")
    if isinstance(history, list) and _are_tables(history):
        names = [name for name in ("train_loss", *study.goal.names) if name in history[-1]]
        plots = (drawn(figures.history(history, name)) for name in dict.fromkeys(names))
        note = "Its training. The validation scores are of one path through it."
        yield card("The supernet", note, tag("div", *plots, class_="several"), wide=True)
    if isinstance(chances, dict) and _are_tables(chances.values()):
        bars = [(f"{name}: {option}", chance) for name, some in chances.items() for option, chance in some.items()]
        note = "The chance that each option has earned." + f" The first {_MOST_OPTIONS}." * (len(bars) > _MOST_OPTIONS)
        plot = figures.shares(bars := bars[:_MOST_OPTIONS], 60 + 22 * len(bars))
        yield card("Learned chances", note, tag("div", drawn(plot), class_="scrolling"))
    try:
        alone = study.retrained.ranked
    except LanistaError:  # none was
        return
    if alone:
        note = "The best of those that were then trained alone. Their own study is in the folder retrained."
        yield card("Retrained", note, leaderboard(alone[:10], study.goal))


def _are_tables(some: Collection[Any]) -> bool:
    """Of numbers by name. The store does not look inside these facts."""
    are_dicts = bool(some) and all(isinstance(one, dict) and one for one in some)
    return are_dicts and all(isinstance(value, int | float) for one in some for value in one.values())
