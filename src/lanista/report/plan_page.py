"""The report of a plan: its schedule as a timeline, and the memory of each device."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

from lanista.errors import UsageError
from lanista.markup import table
from lanista.planning.plan import KINDS, Operation, Plan
from lanista.planning.report import headline_of, stage_rows
from lanista.planning.units import in_bytes
from lanista.report.page import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Figure,
    card,
    document,
    drawn,
    figure,
    plotly,
    rows_named,
    titled,
)

_COLOURS = dict(
    zip(KINDS, (BLUE, GREEN, "#8fb4f2", "#86d3b8", "#8e6bd8", "#c3aef0", ORANGE, RED, "#52606d"), strict=True)
)
_MOST_BARS = 6000
_ROWS = ("device {}", "link {}-{}", "host link {}")
_Row = tuple[int, tuple[int, ...], bool]
"""Which of `_ROWS`, its devices, and whether it was measured."""


def plan_page(plan: Plan, measured: Sequence[Operation] = (), title: str = "Plan") -> str:
    facts = [
        ("time per batch", f"{plan.time_per_batch:,.4g} ms"),
        ("gap to the lower bound", f"{plan.gap:.1%}"),
        ("stages", str(len(plan.stages))),
        ("devices", str(len(plan.cluster.devices))),
        ("weights", "stale" if plan.stale_weights else "fresh"),
    ]
    note = "Bars are numbered by batch. Dotted lines end periods. Drag to zoom, and double-click to go back."
    note += " What was measured is under what was predicted." * bool(measured)
    note += f" Only the first {_MOST_BARS:,} operations are drawn." * (
        max(len(plan.operations), len(measured)) > _MOST_BARS
    )
    cards = [
        card("Schedule", note, drawn(_schedule(plan, measured)), wide=True),
        card("Memory per device", "The predicted peak, as a share of what the device has.", drawn(_memory(plan)))
        if plan.usage
        else None,
        card("Stages", None, table(stage_rows(plan), 1000)),
    ]
    if plan.flushed:
        cards.append(
            card(
                "The best plan without stale weights",
                headline_of(plan.flushed),
                drawn(_schedule(plan.flushed)),
                wide=True,
            )
        )
    return document(title, [headline_of(plan), *plan.notes], facts, cards)


def timeline(plan: Plan, measured: Sequence[Operation] | None = None) -> Any:
    """A Plotly figure with a row for each device and link. Each has its `measured` operations in a row under it."""
    for operation in (measured := measured or ()):
        if not (
            isinstance(operation, Operation) and operation.kind in KINDS and 0 <= operation.stage < len(plan.stages)
        ):
            raise UsageError(f"measured must be a list of Operations of this plan's stages, and has {operation!r}.")
    return plotly("graph_objects").Figure(_schedule(plan, measured))


def _schedule(plan: Plan, measured: Sequence[Operation] = ()) -> Figure:
    predicted, periods = _unrolled(plan)
    bars: dict[str, list[tuple[_Row, Operation]]] = collections.defaultdict(list)
    for is_measured, operations in ((False, predicted), (True, measured)):
        for operation in sorted(operations, key=lambda one: one.start)[:_MOST_BARS]:
            bars[operation.kind] += [((*place, is_measured), operation) for place in _places(plan, operation)]
    rows = {row: number for number, row in enumerate(sorted({row for some in bars.values() for row, _ in some}))}
    names = [_ROWS[kind].format(*devices) + " measured" * is_measured for kind, devices, is_measured in rows]
    traces = [_trace(kind, bars[kind], rows) for kind in KINDS if bars[kind]]
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "#52606d", "width": 1, "dash": "dot"}}
    ends = [line | {"x0": plan.period * turn, "x1": plan.period * turn} for turn in range(1, periods + 1)]
    height = 90 + len(rows) * (28 if len(rows) < 40 else 15)
    axes = {"xaxis": titled("ms"), "yaxis": rows_named(names) | {"fixedrange": True}}
    return figure(traces, height, barmode="overlay", shapes=ends, uniformtext={"mode": "hide", "minsize": 9}, **axes)


def _unrolled(plan: Plan) -> tuple[list[Operation], int]:
    """Without a flush, enough periods for the pipeline to fill and then repeat."""
    if not (plan.stale_weights and plan.operations):
        return list(plan.operations), 1
    needed = math.ceil(min(max(one.start + one.duration for one in plan.operations) / plan.period, 1000)) + 2
    periods = max(1, min(needed, _MOST_BARS // len(plan.operations)))
    operations = [
        one._replace(batch=one.batch + turn * plan.batches, start=one.start + turn * plan.period)
        for turn in range(periods)
        for one in plan.operations
    ]
    return [one for one in operations if periods < needed or one.start < periods * plan.period], periods


def _places(plan: Plan, operation: Operation) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Replicas take batches in turn, but all take part in the end of a flushed step."""
    kind, stage, batch, *_ = operation
    here, before = plan.stages[stage].devices, plan.stages[max(stage - 1, 0)].devices
    for device in here if kind in ("reduce", "update") and not plan.stale_weights else [here[batch % len(here)]]:
        if kind in ("send", "return"):
            yield 1, tuple(sorted((before[batch % len(before)], device)))
        else:
            yield 2 if kind in ("offload", "prefetch") else 0, (device,)


def _trace(kind: str, bars: Sequence[tuple[_Row, Operation]], rows: dict[_Row, int]) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "name": kind,
        "y": [rows[row] for row, _ in bars],
        "base": [one.start for _, one in bars],
        "x": [one.duration for _, one in bars],
        "width": [0.6 if row[2] else 0.85 for row, _ in bars],
        "text": [str(one.batch) for _, one in bars] if len(bars) < 500 else None,
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "hoverinfo": "text",
        "hovertext": [
            f"{kind} of stage {one.stage}, batch {one.batch}<br>{one.duration:.4g} ms from {one.start:.5g}"
            for _, one in bars
        ],
        "marker": {"color": _COLOURS[kind], "line": {"color": "white", "width": 0.5}},
    }


def _memory(plan: Plan) -> Figure:
    pairs = list(zip(plan.usage, plan.cluster.devices, strict=False))
    texts = [
        f"{in_bytes(use.memory)} of {in_bytes(one.memory)}, idle {use.idle / plan.period:.0%}" for use, one in pairs
    ]
    bars = {"type": "bar", "orientation": "h", "width": 0.7, "hoverinfo": "skip"}
    colours = [RED if use.memory > device.memory * (1 + 1e-9) else BLUE for use, device in pairs]
    shares = [use.memory / device.memory for use, device in pairs]
    # Left to itself, Plotly would drop the text of an unused device.
    words = {"text": texts, "textposition": ["auto" if share else "outside" for share in shares]}
    traces = [
        bars | {"x": [1] * len(pairs), "marker": {"color": GREY, "opacity": 0.25}},
        bars | words | {"x": shares, "marker": {"color": colours}},
    ]
    axes = {"xaxis": {"tickformat": ".0%"}, "yaxis": rows_named([f"device {number}" for number in range(len(pairs))])}
    return figure(
        traces, 70 + len(pairs) * (34 if len(pairs) < 20 else 20), barmode="overlay", showlegend=False, **axes
    )
