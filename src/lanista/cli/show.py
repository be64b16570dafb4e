"""What `lanista show` prints."""

import collections
import itertools
import math
from collections.abc import Iterable
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lanista.cli.printing import print_lines
from lanista.errors import headline, printable
from lanista.markup import brief
from lanista.study.store import weights_file
from lanista.study.study import Study
from lanista.study.trial import Trial

_LEAST_WIDTH_OF_CHOICES = 30


def study_as_dict(study: Study) -> dict[str, Any]:
    """For `print_json`."""
    front = study.pareto
    return {
        "path": str(study.path),
        "maximize": study.goal.maximize,
        "minimize": study.goal.minimize,
        "stop_reason": study.stop_reason,
        "notes": study.notes,
        "one_shot": study.one_shot,
        "best": front[0].as_dict() if front else None,
        "pareto": [trial.number for trial in front],
        "trials": study.trials,
    }


def print_study(study: Study, top: int) -> None:
    ranked = study.goal.ranked(study.trials, top)
    print_lines(f"{study.path}: {study.goal}")
    print_lines(f"Trials: {study.summary}. {study.ending}")
    if ranked:
        _print_leaderboard(study, ranked)
    if broken := sum(trial.state == "complete" and trial.violation > 0 for trial in study.trials):
        print_lines(f"Complete, but not ranked because they broke a constraint: {broken}.")
    if duplicates := sum(trial.duplicate_of is not None for trial in study.trials):
        print_lines(f"Duplicates, which took an earlier trial's results: {duplicates}.")
    if stopped := [len(trial.history) for trial in study.trials if trial.state == "stopped"]:
        counts = sorted(collections.Counter(stopped).items())
        listed = ", ".join(f"{count} after epoch {epoch}" for epoch, count in counts[:6])
        print_lines(f"Stopped: {listed}{', ...' if counts[6:] else '.'}")
    print_lines(f"Fused: {sum(trial.fused for trial in study.trials)} of {len(study.trials)}.")
    _print_counts("shared frozen layers", (trial.shared for trial in study.trials))
    _print_counts("in PyTorch", (trial.unfused_reason for trial in study.trials))
    _print_counts("failed", (trial.error and headline(trial.error) for trial in study.trials))
    timings: Any = collections.Counter()
    for trial in study.trials:
        for activity, seconds in trial.timings.items():
            timings[activity] += seconds
    if timings:
        spent = ", ".join(f"{name} {seconds:.1f}" for name, seconds in timings.most_common())
        print_lines(f"Seconds, over all cores: {spent}")
    for note in study.notes:
        print_lines(note)
    for best in ranked[:1]:
        if best.has_weights:
            print_lines(
                f"The winner is trial {best.number}. Its weights are in {weights_file(study.path, best.number)}"
            )


def _print_leaderboard(study: Study, trials: list[Trial]) -> None:
    """Left to itself, rich would cut the numbers short and drop the choices to fit many metrics."""
    console, front = Console(highlight=False), study.pareto if len(study.goal.names) > 1 else []
    names = dict.fromkeys([*study.goal.names, *(name for trial in trials for name in trial.metrics)])
    columns = [["trial", *(f"{'*' * (trial in front)}{trial.number}" for trial in trials)]]
    columns += [[printable(name), *(brief(trial.metrics.get(name, math.nan)) for trial in trials)] for name in names]
    widths = itertools.accumulate(2 + max(map(cell_len, column)) for column in columns)
    needs = [width + _LEAST_WIDTH_OF_CHOICES for width in widths]
    console.width = max(console.width, needs[len(study.goal.names)])
    shown = [column for column, need in zip(columns, needs, strict=True) if need <= console.width]
    table = Table(box=None, pad_edge=False)
    for column in shown:
        table.add_column(_text(column[0]), justify="right", no_wrap=True)
    table.add_column("choices", overflow="fold")
    for row, trial in enumerate(trials, 1):
        choices = " ".join(f"{name}={brief(value)}" for name, value in trial.choices.items())
        table.add_row(*(_text(column[row]) for column in shown), _text(choices))
    console.print(table)
    if front:
        print_lines("* on the Pareto front")
    if left_out := [column[0] for column in columns[len(shown) :]]:
        print_lines(f"No room for {', '.join(left_out)}; see --json.")


def _print_counts(what: str, causes: Iterable[str | None]) -> None:
    counts = collections.Counter(filter(None, causes)).most_common()
    for cause, count in counts[:5]:
        print_lines(f"  {count} {what}: {cause}")
    if counts[5:]:
        print_lines(f"  and {len(counts) - 5} other causes; see --json")


def _text(line: str) -> Text:
    """Users' names are neither markup nor terminal commands."""
    return Text(printable(line))
