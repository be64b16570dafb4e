"""`place`: profile a model, and choose a device for each of its operations."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from lanista import placement
from lanista.errors import UsageError
from lanista.fusion.backends import Backends
from lanista.parallel.planned.modes import on_devices
from lanista.parallel.planned.trials import judging
from lanista.planning import Cluster, Plan, Profile
from lanista.planning.files import PathLike
from lanista.runtime.devices import device_for
from lanista.study.splitting import cluster_of, subject_of
from lanista.training.task import Task


def place(
    model: nn.Module,
    task: Any,
    cluster: Cluster | PathLike,
    *,
    meta: bool | None = None,
    flops: float | None = None,
    choices: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """The plan with the shortest step on a whole batch. The other options are those of `placement.place`.

    With `judge="measured"`, the best few placements are run on the devices.
    """
    cluster, subject = cluster_of(cluster), subject_of(model, task, choices, meta, flops)
    search = functools.partial(_placed, subject.profile(sharing=len(cluster.devices)), cluster, options)
    if options.get("judge") != "measured":
        return search(options.get("judge"))
    if not isinstance(task, Task) or options.get("workers", 1) != 1:
        raise UsageError("The judge measured runs one placement at a time, and needs a Task to run it with.")
    work = functools.partial(judging, search, subject.step)
    return on_devices(cluster, work, Backends(True, False, device_for(model, None)))


def _placed(profile: Profile, cluster: Cluster, options: dict[str, Any], judge: Any) -> Plan:
    return placement.place(profile, cluster, **options | {"judge": judge})
