"""`DataParallel`: every rank holds the model and takes a part of each batch, and the gradients are summed."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from lanista.errors import one_of, whole_number
from lanista.fusion.backends import Backends
from lanista.parallel.mode import Parallel
from lanista.parallel.rank_learner import RankLearner
from lanista.runtime.collectives.group import ALGORITHMS, Group
from lanista.space.choose import Choose
from lanista.training.task import Task

_COMPRESSIONS = {None: None, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class DataParallel(Parallel):
    """See docs/parallel.md."""

    accumulate: int = field(default=1, kw_only=True)
    algorithm: Literal["auto", "shared", "two-level", "backend", "ring"] = field(default="auto", kw_only=True)
    compression: Literal["float16", "bfloat16"] | None = field(default=None, kw_only=True)
    bucket_bytes: int = field(default=2**23, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("accumulate", self.accumulate)
        whole_number("bucket_bytes", self.bucket_bytes)
        one_of("algorithm", self.algorithm, ["auto", *ALGORITHMS])
        one_of("compression", self.compression, list(_COMPRESSIONS))

    @property
    def needs_network(self) -> bool:
        return self.algorithm in ("backend", "ring")

    def learner(
        self, group: Group, model: nn.Module, task: Task, choose: Choose, seed: int, backends: Backends
    ) -> RankLearner:
        from lanista.parallel.summing import SummingLearner  # it loads Numba

        if self.algorithm != "auto":
            group.use(self.algorithm)
        return SummingLearner(
            group,
            model,
            task,
            choose,
            seed,
            backends,
            accumulate=self.accumulate,
            bucket_bytes=self.bucket_bytes,
            compression=_COMPRESSIONS[self.compression],
            measures=self.algorithm == "auto" and not backends.deterministic,
        )
