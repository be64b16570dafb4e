"""A study as text or JSON."""

import collections
import json
import math
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lanista.errors import headline, printable
from lanista.markup import brief
from lanista.study.store import weights_file
from lanista.study.study import Study
from lanista.study.trial import Trial

_TRIALS_AT_ONCE = 200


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


def print_json(content: dict[str, Any]) -> None:
    for index, (key, value) in enumerate(content.items()):
        print("," if index else "{", f" {json.dumps(key)}: ", sep="\n", end="")
        if isinstance(value, list) and value and isinstance(value[0], Trial):
            _print_trials(value)
        else:
            print(_json(value, indent=1).replace("\n", "\n "), end="")
    print("\n}" if content else "{}")


def _print_trials(trials: list[Trial]) -> None:
    """A line for each, and many in a call: Python indents JSON ten times as slowly as it writes it."""
    for start in range(0, len(trials), _TRIALS_AT_ONCE):
        text = _json([trial.as_dict() for trial in trials[start : start + _TRIALS_AT_ONCE]])
        # No string holds this, as its quotes would be escaped.
        lines = text[1:-1].replace(', {"number": ', ',\n  {"number": ')
        print("," if start else "[", lines, sep="\n  ", end="")
    print("\n ]", end="")


def _json(value: Any, indent: int | None = None) -> str:
    try:
        return json.dumps(value, allow_nan=False, check_circular=False, indent=indent)
    except ValueError:  # JSON has no NaN or infinity
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def print_study(study: Study, top: int) -> None:
    console, ranked = Console(highlight=False), study.goal.ranked(study.trials, top)

    def say(line: str) -> None:
        console.print(_text(line), soft_wrap=True)

    say(f"{study.path}: {study.goal}")
    ending = f"It ended because {study.stop_reason}." if study.stop_reason else "It is running, or was killed."
    say(f"Trials: {study.summary}. {ending}")
    if ranked:
        console.print(_leaderboard(study, ranked))
    if broken := sum(trial.state == "complete" and trial.violation > 0 for trial in study.trials):
        say(f"Complete, but not ranked because they broke a constraint: {broken}.")
    if duplicates := sum(trial.duplicate_of is not None for trial in study.trials):
        say(f"Duplicates, which took an earlier trial's results: {duplicates}.")
    if stopped := [len(trial.history) for trial in study.trials if trial.state == "stopped"]:
        counts = sorted(collections.Counter(stopped).items())
        listed = ", ".join(f"{count} after epoch {epoch}" for epoch, count in counts[:6])
        say(f"Stopped: {listed}{', ...' if counts[6:] else '.'}")
    say(f"Fused: {sum(trial.fused for trial in study.trials)} of {len(study.trials)}.")
    for line in _counted("shared frozen layers", (trial.shared for trial in study.trials)):
        say(line)
    for line in _counted("in PyTorch", (trial.unfused_reason for trial in study.trials)):
        say(line)
    for line in _counted("failed", (trial.error and headline(trial.error) for trial in study.trials)):
        say(line)
    timings: Any = collections.Counter()
    for trial in study.trials:
        for activity, seconds in trial.timings.items():
            timings[activity] += seconds
    if timings:
        say("Seconds, over all cores: " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in timings.most_common()))
    for note in study.notes:
        say(note)
    for best in ranked[:1]:
        if best.has_weights:
            say(f"The winner is trial {best.number}. Its weights are in {weights_file(study.path, best.number)}")


def _leaderboard(study: Study, trials: list[Trial]) -> Table:
    names = list(dict.fromkeys([*study.goal.names, *(name for trial in trials for name in trial.metrics)]))
    front = study.pareto if len(study.goal.names) > 1 else []
    table = Table(box=None, pad_edge=False, caption="* on the Pareto front" if front else None)
    for heading in ("trial", *names):
        table.add_column(_text(heading), justify="right", no_wrap=True)
    table.add_column("choices", overflow="fold")
    for trial in trials:
        scores = (brief(trial.metrics.get(name, math.nan)) for name in names)
        choices = " ".join(f"{name}={brief(value)}" for name, value in trial.choices.items())
        table.add_row(*map(_text, (f"{'*' * (trial in front)}{trial.number}", *scores, choices)))
    return table


def _counted(what: str, causes: Iterable[str | None]) -> list[str]:
    counts = collections.Counter(filter(None, causes)).most_common()
    lines = [f"  {count} {what}: {cause}" for cause, count in counts[:5]]
    return lines + ([f"  and {len(counts) - 5} other causes; see --json"] if counts[5:] else [])


def _text(line: str) -> Text:
    """Users' names are neither markup nor terminal commands."""
    return Text(printable(line))
