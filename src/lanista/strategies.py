"""The strategies that `search` takes, and the base class for your own."""

from lanista.exploration.basic import Grid, Manual, Random
from lanista.exploration.strategy import Strategy

__all__ = ["Grid", "Manual", "Random", "Strategy"]
