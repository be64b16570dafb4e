"""`Trial`: one candidate and what became of it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from lanista.errors import LanistaError

State = Literal["pending", "running", "paused", "complete", "stopped", "failed"]


@dataclass(eq=False)
class Trial:
    """See docs/studies.md for the meaning of each field."""

    number: int
    choices: dict[str, Any]
    state: State = "pending"
    metrics: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list, repr=False)
    fused: bool = False
    unfused_reason: str | None = field(default=None, repr=False)
    shared: str | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)
    seconds: float = field(default=0.0, repr=False)
    timings: dict[str, float] = field(default_factory=dict, repr=False)
    has_weights: bool = field(default=False, repr=False)
    violation: float = field(default=0.0, repr=False)
    parent: int | None = field(default=None, repr=False)
    duplicate_of: int | None = field(default=None, repr=False)
    measures: dict[str, float] = field(default_factory=dict, repr=False)
    reprieved_at: int = field(default=0, repr=False)
    """The epoch at which it was stopped, if it was later trained to the end after all."""
    signature: list[str] = field(default_factory=list, repr=False)
    """The cheap keys by which a duplicate of it would be found."""
    borrowed: dict[str, str] | None = field(default=None, repr=False)
    """For a duplicate that is not an exact copy: the original's name for each tensor that it uses."""
    _restore: Callable[["Trial"], Any] | None = field(default=None, repr=False)

    @property
    def has_ended(self) -> bool:
        return self.state in ("complete", "stopped", "failed")

    def _repr_html_(self) -> str:
        from lanista.study.tables import trial_html

        return trial_html(self)

    def model(self) -> Any:
        """The trained candidate, newly built: a plain module on the CPU, in evaluation mode."""
        if self.state != "complete" or self._restore is None:
            cause = f"\n{self.error}" if self.error else ""
            raise LanistaError(f"Trial {self.number} is {self.state}, so it has no trained model.{cause}")
        return self._restore(self)

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(_PUBLIC, _values_of(self), strict=False))


_PUBLIC = [one.name for one in fields(Trial) if not one.name.startswith("_")]
_values_of = operator.attrgetter(*_PUBLIC)
