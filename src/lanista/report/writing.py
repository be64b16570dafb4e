"""From a study or a plan, or the path of either, to a file."""

import contextlib
import csv
import io
import os
import re
from pathlib import Path
from typing import Any

from lanista.errors import StorageError, UsageError
from lanista.planning.plan import Plan, read_measured
from lanista.report.page import SIGNATURE
from lanista.report.plan_page import plan_page
from lanista.report.study_page import study_page
from lanista.study import store
from lanista.study.folder import PathLike, absolute, write_whole
from lanista.study.study import Study, load
from lanista.study.tables import columns_of


def write(subject: Study | Plan | PathLike, out: PathLike | None = None, *, example: Any = None) -> Path:
    """Write one HTML file that opens offline, or a study's trials as .csv. `example` is for the winner's graph."""
    if isinstance(subject, Plan):
        return _saved(_named(out, "plan.html", ".html"), plan_page(subject))
    if not isinstance(subject, Study):
        if not isinstance(subject, str | os.PathLike):
            raise UsageError(f"A report is of a Study, a Plan or the path of one, not of {subject!r:.80}.")
        path = absolute(subject)
        if not os.path.exists(path):
            raise UsageError(f"There is no {path}. Give the folder of a study, or the JSON file of a plan.")
        if path.is_file() and path.name != store.DATABASE:
            file, plan = _named(out, path.with_suffix(".html"), ".html"), _plan_in(path)
            if file == path:
                raise UsageError(f"The report would replace the plan {path}. Give it another name.")
            return _saved(file, plan_page(plan, read_measured(path, plan), path.name))
        subject = load(path)
    file = _named(out, subject.path / "report.html", ".html", ".csv")
    return _saved(file, _as_csv(subject) if file.suffix.lower() == ".csv" else study_page(subject, example))


def _plan_in(path: Path) -> Plan:
    """Other files of ours are easily given by mistake."""
    start = _start_of(path)
    if '"format": "lanista profile"' in start:
        raise UsageError(f"{path} is a profile. Make a plan of it first, with `lanista plan` or `lanista place`.")
    if re.match(r'\s*{\s*"objective":', start):
        raise UsageError(
            f"{path} is a placement, which has no schedule. `lanista place` draws one with --picture, and for a "
            "profile writes a plan with -o."
        )
    return Plan.load(path)


def _start_of(file: Path) -> str:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return opened.read(1000).decode(errors="replace")
    return ""


def _named(out: PathLike | None, default: PathLike, *endings: str) -> Path:
    """A name that the user did not give may replace only an earlier report."""
    if (file := absolute(out or default)).suffix.lower() not in endings:
        raise UsageError(f"The name of this report must end in {' or '.join(endings)}, which {file.name!r} does not.")
    if not out and (start := _start_of(file)) and SIGNATURE not in start:
        raise UsageError(f"{file} exists, and is not a report. Name the file to write, with -o or out.")
    return file


def _saved(file: Path, text: str) -> Path:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_dir():
            raise UsageError(f"{file} is a folder. Give the name of a file.")
        write_whole(file, text.encode(errors="backslashreplace"))
    except OSError as error:
        cause = error.__context__ if isinstance(error, StorageError) else error  # which is worded for a search
        raise UsageError(f"{file} cannot be written: {getattr(cause, 'strerror', cause)}. Name another file.") from None
    return file


def _as_csv(study: Study) -> str:
    def text(cell: Any) -> Any:
        """A spreadsheet would take it for a formula."""
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]|[\t\r]", cell) else cell

    columns, output = columns_of(study.trials, study.goal), io.StringIO()
    csv.writer(output).writerows([list(columns), *(map(text, row) for row in zip(*columns.values(), strict=True))])
    return output.getvalue()
