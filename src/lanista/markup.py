"""Values as text, JSON and HTML, in which users' names stay text."""

import html
import json
from collections.abc import Iterable, Sequence
from typing import Any

from lanista.errors import printable

NO_MATHS = "tex2jax_ignore mathjax_ignore"
"""The classes that keep a notebook from typesetting what stands between dollars."""


class Html(str):
    """Markup that is ours. Any other string is escaped."""


def is_number(value: Any) -> bool:
    """One that can be drawn and sorted: not a bool, a NaN or an infinity."""
    return type(value) in (int, float) and abs(value) < 1e300


def brief(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    is_count = value.is_integer() and 1e4 <= abs(value) < 1e15
    return format(value, ",.0f" if is_count else ".4g")


def printable_lines(text: str) -> str:
    return text if text.replace("\n", "").isprintable() else "\n".join(map(printable, text.split("\n")))


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    try:
        return json.dumps(value, allow_nan=False, check_circular=False, indent=indent)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def escaped(value: Any) -> Html:
    return value if isinstance(value, Html) else Html(html.escape(printable_lines(brief(value))))


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """Children that are None are left out. Write `class_` for class."""
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>{''.join(escaped(child) for child in children if child is not None)}</{name}>")


def table(rows: Sequence[Iterable[Any]], most: int = 40) -> Html:
    """The first row has the headings."""
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows[1 : most + 1]]
    rest = len(rows) - 1 - most
    caption = tag("caption", f"and {rest:,} more", style="caption-side: bottom") if rest > 0 else None
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in rows[0])))
    return tag("table", caption, head, tag("tbody", *lines), class_=NO_MATHS)
