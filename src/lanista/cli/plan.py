"""What `lanista plan` does and prints. It imports no PyTorch."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lanista import planning
from lanista.errors import UsageError
from lanista.planning import Cluster, Profile, files


def cluster_from(file: Path | None, devices: int | None, memory: Any, bandwidth: Any, host_bandwidth: Any) -> Cluster:
    if file is not None:
        if devices or memory or bandwidth or host_bandwidth:
            raise UsageError("--cluster describes the devices, so leave out --devices, --memory and the bandwidths.")
        return Cluster.load(file)
    if devices is None or memory is None:
        raise UsageError("Describe the devices, as in --devices 4 --memory 16GB --bandwidth 10GB/s, or give --cluster.")
    return Cluster.uniform(devices, memory, bandwidth, host_bandwidth or bandwidth)


@contextlib.contextmanager
def printing_any_shortfall(as_json: bool) -> Iterator[None]:
    try:
        yield
    except planning.NoFit as error:
        if as_json:
            print(files.as_json({"error": str(error), **vars(error)}))
        raise


def run_plan(
    file: Path, cluster: Cluster, out: Path | None, as_json: bool, schedule: str | None, **options: Any
) -> None:
    profile = Profile.load(file)
    with printing_any_shortfall(as_json):
        plan = planning.solve(profile, cluster, schedule="periodic" if schedule is None else schedule, **options)
    plan = dataclasses.replace(plan, allows_staleness=plan.allows_staleness and schedule is not None)
    print(files.as_json(plan.as_dict()) if as_json else plan)
    if out is not None:
        plan.save(out)
