"""What `lanista report` does and prints."""

from pathlib import Path

from lanista.cli.loading import load_with_space
from lanista.cli.printing import print_json, print_lines
from lanista.errors import UsageError
from lanista.report import write
from lanista.runtime.startup import importing
from lanista.study.study import load


def run_report(path: Path, out: Path | None, space: str | None, inputs: list[str], as_json: bool) -> None:
    if inputs and not space:
        raise UsageError("--input is for drawing the winner's graph, which also needs --space file.py:name.")
    if space:
        load(path)  # so that a wrong path is reported before any of the user's code runs
    subject = load_with_space(path, space) if space else path
    with importing():  # the garbage collector would scan a large study again and again
        file = write(subject, out, example=inputs or None)
    if as_json:
        print_json({"path": str(file), "bytes": file.stat().st_size})
    else:
        print_lines(f"Wrote {file}")
