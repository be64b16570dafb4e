"""Plans and profiles as text."""

import collections
import textwrap
from collections.abc import Sequence

from lanista.errors import printable
from lanista.markup import table, tag
from lanista.planning.plan import Plan
from lanista.planning.profile import Profile
from lanista.planning.units import in_bytes

_MOST_ROWS = 40


def describe_plan(plan: Plan) -> str:
    tables = text_table(stage_rows(plan), ">>><<<>>"), text_table(_usage_rows(plan), ">>>>")
    return "\n\n".join([headline_of(plan), *tables, *map(_paragraph, plan.notes), *_alternative(plan)])


def plan_as_html(plan: Plan) -> str:
    tables, notes = (table(stage_rows(plan)), table(_usage_rows(plan))), [*plan.notes, *_alternative(plan)]
    return tag("div", tag("p", headline_of(plan)), *tables, *(tag("p", note) for note in notes))


def stage_rows(plan: Plan) -> list[Sequence[str]]:
    stages: list[Sequence[str]] = [
        ("stage", "device", "nodes", "from", "to", "activations", "forward ms", "backward ms")
    ]
    times = collections.defaultdict(float, {(step.kind, step.stage): step.duration for step in plan.operations})
    for index, (nodes, devices, recompute, offload) in enumerate(plan.stages):
        where = f"{devices[0]}-{devices[-1]}" if len(devices) > 1 else str(devices[0])
        mode = "recomputed" if recompute else "offloaded" if offload else "kept"
        passes = times["forward", index], times["backward", index] + times["weight", index]
        ends = (nodes[0], nodes[-1]) if nodes else ("", "")
        stages.append((str(index), where, str(len(nodes)), *ends, mode, *(f"{t:.2f}" for t in passes)))
    return stages


def _usage_rows(plan: Plan) -> Sequence[Sequence[str]]:
    usage = [("device", "memory", "of", "idle")]
    for index, (device, (memory, idle)) in enumerate(zip(plan.cluster.devices, plan.usage, strict=False)):
        usage.append((str(index), in_bytes(memory), in_bytes(device.memory), f"{idle / plan.period:.0%}"))
    return usage


def _alternative(plan: Plan) -> list[str]:
    if plan.flushed:
        return [f"The best plan without stale weights (--schedule flush):\n{headline_of(plan.flushed)}"]
    return ["No plan without stale weights was found that fits."] * plan.stale_weights


def headline_of(plan: Plan) -> str:
    size = f" of {plan.batch_size}" if plan.batch_size else ""
    if plan.stale_weights:
        unit, how = "batch", f"with stale weights ({plan.updates})"
    elif plan.schedule == "placed":
        unit, how = "batch", f"in {len(plan.stages)} stage{'s' * (len(plan.stages) > 1)}"
    else:
        unit, how = "micro-batch", f"flushed after every {plan.batches}, so a step takes {plan.period:.2f} ms"
    return (
        f"{plan.time_per_batch:.2f} ms per {unit}{size}: {printable(plan.schedule)}, {how}.\n"
        f"The lower bound is {plan.lower_bound:.2f} ms, a gap of {plan.gap:.1%}."
    )


def describe_profile(profile: Profile, top: int = 20) -> str:
    """Its slowest nodes, in their order, and its totals."""
    slowest = {node.name for node in sorted(profile.nodes, key=lambda node: -node.forward - node.backward)[:top]}
    rows: list[Sequence[str]] = [("node", "forward ms", "backward ms", "weights", "optimizer", "output", "saved")]
    fields = "forward backward weights state output kept".split()
    entries = [
        (node.name, [getattr(node, field) for field in fields]) for node in profile.nodes if node.name in slowest
    ]
    for name, values in [*entries, (f"all {len(profile.nodes)}", list(map(profile.total, fields)))]:
        rows.append((name, *(f"{time:.3f}" for time in values[:2]), *map(in_bytes, values[2:])))
    return "\n\n".join([text_table(rows, "<>>>>>>", top + 2), *map(_paragraph, profile.notes)])


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 100)


def text_table(rows: Sequence[Sequence[str]], sides: str, most: int = _MOST_ROWS) -> str:
    shown = [[printable(cell) for cell in row] for row in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join(f"{c:{side}{width}}" for c, side, width in zip(row, sides, widths, strict=True)) for row in shown
    ]
    return "\n".join(lines + [f"and {len(rows) - most} more, which --json lists"] * (len(rows) > most))
