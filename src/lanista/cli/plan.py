"""What `lanista plan` does and prints. It imports no PyTorch."""

import dataclasses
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


def run_plan(
    file: Path, cluster: Cluster, out: Path | None, as_json: bool, schedule: str | None, **options: Any
) -> None:
    profile = Profile.load(file)
    try:
        plan = planning.solve(profile, cluster, schedule="periodic" if schedule is None else schedule, **options)
    except planning.NoFit as error:
        if as_json:
            print(files.as_json({"error": str(error), **vars(error)}))
        raise
    plan = dataclasses.replace(plan, allows_staleness=plan.allows_staleness and schedule is not None)
    print(files.as_json(plan.as_dict()) if as_json else plan)
    if out is not None:
        plan.save(out)
