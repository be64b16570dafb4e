"""`place`: profile a model, and choose a device for each of its operations."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from lanista import placement
from lanista.planning import Cluster, Plan
from lanista.planning.files import PathLike
from lanista.study.splitting import profile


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
    """The plan with the shortest step on a whole batch. The other options are those of `placement.place`."""
    cluster = Cluster.load(cluster) if isinstance(cluster, str | os.PathLike) else cluster
    return placement.place(profile(model, task, meta=meta, flops=flops, choices=choices), cluster, **options)
