"""Values as people read them, and HTML in which users' names stay text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from lanista.errors import printable


class Html(str):
    """Markup that is ours. Any other string is escaped."""


def brief(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    is_count = value.is_integer() and 1e4 <= abs(value) < 1e15
    return format(value, ",.0f" if is_count else ".4g")


def escaped(value: Any) -> Html:
    if isinstance(value, Html):
        return value
    return Html(html.escape("\n".join(map(printable, brief(value).split("\n")))))


def tag(name: str, *children: Any, **attributes: Any) -> Html:
    """Children that are None are left out. Write `class_` for class."""
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>{''.join(escaped(child) for child in children if child is not None)}</{name}>")


def table(rows: Sequence[Iterable[Any]], most: int = 40) -> Html:
    """The first row has the headings."""
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows[1 : most + 1]]
    rest = len(rows) - 1 - most
    caption = tag("caption", f"and {rest:,} more", style="caption-side: bottom") if rest > 0 else None
    return tag("table", caption, tag("thead", tag("tr", *(tag("th", cell) for cell in rows[0]))), tag("tbody", *lines))
