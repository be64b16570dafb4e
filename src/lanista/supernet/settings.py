"""What a user asks of weight sharing. See docs/sharing.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lanista.errors import UsageError, one_of, whole_number
from lanista.exploration.arguments import real_number
from lanista.exploration.strategy import Progress, Proposal, Strategy

SAMPLINGS = ("uniform", "fair", "sandwich", "progressive")
PENALTIES = ("parameters", "flops", "latency")


@dataclass(frozen=True)
class SharedWeights:
    """Train one supernet, and score each candidate with its part of those weights."""

    sampling: Literal["uniform", "fair", "sandwich", "progressive"] | None = None
    stages: Sequence[str] = field(default=("*",), kw_only=True)
    calibration: int = field(default=512, kw_only=True)
    workers: int = field(default=1, kw_only=True)
    retrain: int = field(default=0, kw_only=True)
    trust: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        one_of("sampling", self.sampling, (None, *SAMPLINGS))
        stages = tuple([self.stages] if isinstance(self.stages, str) else self.stages)
        if not stages or not all(isinstance(stage, str) for stage in stages):
            raise UsageError(f"stages must list patterns of choices, such as ['kernel*', 'depth*'], not {self.stages}.")
        if stages != ("*",) and self.sampling != "progressive":
            raise UsageError("stages are for sampling='progressive'.")
        object.__setattr__(self, "stages", stages)
        for name, least in (("calibration", 2), ("workers", 1), ("retrain", 0), ("trust", 0)):
            whole_number(name, getattr(self, name), least)
        if 0 < self.trust < 3:
            raise UsageError(f"trust is the number of candidates to compare, and needs at least 3, not {self.trust}.")


@dataclass(frozen=True, kw_only=True)
class Differentiable(Strategy):
    """Learns the chance of each option by gradient descent, while the supernet trains."""

    learning_rate: float = 3e-3
    warm_up: float = 0.1
    penalty: Mapping[str, float] = field(default_factory=dict)
    exclude: Iterable[object] = ()

    def __post_init__(self) -> None:
        real_number("learning_rate", self.learning_rate)
        if not real_number("warm_up", self.warm_up) < 1:
            raise UsageError(f"warm_up is a share of the training, from 0 to below 1, not {self.warm_up}.")
        if not isinstance(self.penalty, Mapping) or not set(self.penalty) <= set(PENALTIES):
            raise UsageError(f"penalty must weigh some of {PENALTIES}, as in {{'flops': 0.1}}, not {self.penalty!r}.")
        object.__setattr__(self, "penalty", {name: real_number(name, one) for name, one in self.penalty.items()})
        object.__setattr__(self, "exclude", tuple([self.exclude] if isinstance(self.exclude, str) else self.exclude))

    def propose(self, count: int, progress: Progress) -> Iterator[Proposal]:
        raise UsageError(f"{type(self).__name__} trains a supernet, so it needs lanista.search and a Task.")


@dataclass(frozen=True, kw_only=True)
class Darts(Differentiable):
    """DARTS (Liu et al. 2019): each decision is a weighted sum of its options."""

    order: Literal[1, 2] = 1
    gumbel: bool = False
    partial_channels: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("partial_channels", self.partial_channels)
        if self.order not in (1, 2):
            raise UsageError(f"order must be 1 or 2, not {self.order!r}.")


@dataclass(frozen=True, kw_only=True)
class Proxyless(Differentiable):
    """ProxylessNAS (Cai et al. 2019): one option runs at a time, and two when the chances are updated."""
