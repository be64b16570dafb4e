"""What `lanista place` does and prints. Only the learned methods import PyTorch."""

from pathlib import Path
from typing import Any

from lanista.cli.plan import cluster_from, printing_any_shortfall
from lanista.errors import UsageError
from lanista.placement import Placement, place_profile, place_workload
from lanista.placement.workload import is_workload
from lanista.planning import Profile, files

Machine = tuple[Path | None, int | None, str | None, str | None]
"""The options --cluster, --devices, --memory and --bandwidth."""


def run_place(
    file: Path,
    objective: str | None,
    machine: Machine,
    out: Path | None,
    picture: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    if picture is not None and picture.suffix.lower() != ".svg":
        raise UsageError(f"The picture is an SVG file, so name it {picture.stem}.svg.")
    with printing_any_shortfall(as_json):
        found = _place(file, objective, machine, {key: value for key, value in options.items() if value is not None})
    print(files.as_json(found.as_dict()) if as_json else found.plan or found)
    if out is not None:
        files.write(out, files.as_json((found.plan or found).as_dict()))
    if picture is not None:
        found.draw(picture)


def _place(file: Path, objective: str | None, machine: Machine, options: dict[str, Any]) -> Placement:
    cluster, devices, memory, bandwidth = machine
    if not is_workload(files.Source(file)):
        return place_profile(Profile.load(file), cluster_from(*machine, None), judge=objective, **options)
    if cluster or bandwidth:
        raise UsageError("A workload has its own costs of transfer. Only --devices and --memory change its machine.")
    return place_workload(file, objective or "throughput", accelerators=devices, memory=memory, **options)
