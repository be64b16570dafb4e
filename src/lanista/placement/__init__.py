"""Which device runs each operation of a graph. See docs/placement.md. Only `learned` imports PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lanista.placement.placement import Placement
from lanista.placement.placer import place, place_profile, place_workload
from lanista.placement.solving import METHODS

if TYPE_CHECKING:
    from lanista.placement.learned.network import GraphNetwork

__all__ = ["METHODS", "GraphNetwork", "Placement", "place", "place_profile", "place_workload"]


def __getattr__(name: str) -> Any:
    if name != "GraphNetwork":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.learned.network").GraphNetwork
