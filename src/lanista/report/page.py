"""The frame of a report, and Plotly's figures within it."""

import html
from collections.abc import Sequence
from importlib import resources
from typing import Any

from lanista.errors import from_extra, printable
from lanista.markup import Html, brief, strict_json, tag

Figure = dict[str, Any]
"""As Plotly's script takes one. Its Python classes would check and copy every point."""

BLUE, ORANGE, GREEN, RED, GREY = "#2f6fde", "#e8820c", "#1a9870", "#d64550", "#aab4c0"
_AXIS = {"gridcolor": "#edf0f4", "zeroline": False, "automargin": True, "title": {"standoff": 8}}
_STYLE = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3e4c59"},
    "margin": {"l": 8, "r": 16, "t": 28, "b": 8},
    "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
    "hovermode": "closest",
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}
# Whatever a study holds, the page can fetch nothing.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
SIGNATURE = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
"""Every report has it near its start."""


def plotly(part: str) -> Any:
    return from_extra(f"plotly.{part}", "report", "A report")


def label(value: Any, most: int = 40) -> str:
    """Plotly reads tags in its text, and a notebook's MathJax reads dollars."""
    text = printable(brief(value))
    text = text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"
    return html.escape(text, quote=False).replace("$", "&#36;")


def titled(text: str, **settings: Any) -> dict[str, Any]:
    """An axis."""
    return {"title": {"text": label(text)}, **settings}


def named_ticks(names: Sequence[Any], **settings: Any) -> dict[str, Any]:
    """An axis with a name at each whole number."""
    return {"tickvals": list(range(len(names))), "ticktext": list(map(label, names)), "showgrid": False, **settings}


def rows_named(names: Sequence[Any]) -> dict[str, Any]:
    """An axis for horizontal bars, from the top down."""
    return named_ticks(names, range=[len(names) - 0.5, -0.5], ticklabelstandoff=6)


def figure(traces: Sequence[dict[str, Any]], height: int = 320, **layout: Any) -> Figure:
    return {"data": list(traces), "layout": {"template": {"layout": _STYLE}, "height": height, **layout}}


def data(content: Any) -> Html:
    """For page.js."""
    return tag("script", Html(strict_json(content).replace("<", "\\u003c")), type="application/json")


def drawn(plot: Figure) -> Html:
    return tag("div", data(plot), class_="figure", style=f"height: {plot['layout']['height']}px")


def card(title: str, note: str | None, *parts: Html | None, wide: bool = False) -> Html:
    intro = tag("p", note, class_="note") if note else None
    return tag("section", tag("h2", title), intro, *parts, class_="wide" if wide else "")


def document(title: str, notes: Sequence[str], facts: Sequence[tuple[str, Any]], cards: Sequence[Html | None]) -> str:
    style, script = (Html((resources.files(__package__) / name).read_text("utf-8")) for name in ("page.css", "page.js"))
    head = Html(f'{SIGNATURE}<meta name="viewport" content="width=device-width, initial-scale=1">')
    tiles = tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in facts))
    header = tag("header", tag("h1", title), *(tag("p", note, class_="note") for note in notes), tiles)
    body = tag(
        "body",
        header,
        tag("main", *cards),
        tag("script", Html(plotly("offline").get_plotlyjs())),
        tag("script", script),
    )
    return "<!doctype html>" + tag("html", tag("head", head, tag("title", title), tag("style", style)), body, lang="en")
