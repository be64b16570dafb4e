"""What `lanista report` does and prints."""

from pathlib import Path

from lanista.cli.export import load_with_space
from lanista.cli.show import print_json
from lanista.errors import printable
from lanista.report import write


def run_report(path: Path, out: Path | None, space: str | None, inputs: list[str], as_json: bool) -> None:
    file = write(load_with_space(path, space) if space else path, out, example=inputs or None)
    if as_json:
        print_json({"path": str(file), "bytes": file.stat().st_size})
    else:
        print(printable(f"Wrote {file}"))
