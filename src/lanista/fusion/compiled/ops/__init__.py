"""One module for each family of operations, with its lowering and its kernels. Importing registers them."""

from lanista.fusion.compiled.ops import (
    activations,
    arithmetic,
    dropout,
    embedding,
    linear,
    losses,
    movement,
    norms,
    reductions,
)

__all__ = [
    "activations",
    "arithmetic",
    "dropout",
    "embedding",
    "linear",
    "losses",
    "movement",
    "norms",
    "reductions",
]
