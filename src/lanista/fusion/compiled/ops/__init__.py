"""One module for each family of operations, with its lowering and its kernels. Importing registers them."""

from lanista.fusion.compiled.ops import (  # noqa: F401
    activations,
    arithmetic,
    batch_norm,
    compounds,
    convolution,
    dropout,
    einsum,
    embedding,
    group_norm,
    indexing,
    interpolation,
    layer_norm,
    linear,
    losses,
    movement,
    pooling,
    products,
    recurrent,
    reductions,
)
