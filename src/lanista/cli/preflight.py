"""What `lanista preflight` does and prints."""

import contextlib
import sys

from lanista.cli.loading import load_object
from lanista.cli.printing import print_json, print_lines
from lanista.study.preflight import preflight


def run_preflight(space: str, task: str | None, samples: int, as_json: bool) -> int:
    """Returns the exit status."""
    builder, problem = load_object(space), None if task is None else load_object(task)
    with contextlib.redirect_stdout(sys.stderr):  # a builder may print
        report = preflight(builder, problem, samples=samples)
    if as_json:
        print_json(report.as_dict())
    else:
        print_lines(*str(report).splitlines())
    return int(bool(report.failures))
