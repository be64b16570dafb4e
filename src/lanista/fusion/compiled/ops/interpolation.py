"""Resizing images. Every mode is a weighted sum along each dimension, whose weights PyTorch itself reveals."""

import functools
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from lanista.errors import Unsupported
from lanista.fusion.compiled.buffers import Buffer, View
from lanista.fusion.compiled.layout import channels_last
from lanista.fusion.compiled.lowering import Lowering, lowers
from lanista.fusion.compiled.ops.pooling import blended
from lanista.fusion.compiled.windows import crossed
from lanista.graph.graph import Value

# A probe has an element for each pair of positions.
_LARGEST_PROBE = 2**22


@lowers("interpolate")
def _interpolate(
    program: Lowering, input: Value, size: Any = None, scale_factor: Any = None, **options: Any
) -> Buffer | View:
    lengths = input.shape[2:]
    pairs = max(old * max(old, new) for old, new in zip(lengths, program.output.shape[2:], strict=True))
    # With antialiasing, what PyTorch does along one dimension depends on the other's size.
    is_plain = input.dtype == torch.float32 and len(program.node.operands) == 1 and not options.get("antialias")
    if not is_plain or pairs > _LARGEST_PROBE:
        raise Unsupported("interpolate has no kernel for these arguments")
    x = channels_last(program, input)
    name, given = ("size", program.output.shape[2:]) if scale_factor is None else ("scale_factor", scale_factor)
    settings = given if isinstance(given, tuple | list) else [given] * len(lengths)
    sources, shares = [], []
    for axis, length in enumerate(lengths):
        # Each channel of the probe is one at a single position of this dimension.
        probe = torch.eye(length, dtype=torch.float32, device="cpu").view(1, length, *_only(axis, lengths))
        options[name] = _only(axis, settings)
        weights = functional.interpolate(probe, **options).view(length, -1).T.numpy()
        taps = np.argsort(weights == 0, kind="stable")[:, : (weights != 0).sum(1).max()]
        shares.append(np.take_along_axis(weights, taps, 1))
        sources.append(np.where(shares[-1] != 0, taps, -1))
    return blended(program, x, input.shape[1], crossed(sources, lengths), functools.reduce(np.kron, shares))


def _only(axis: int, settings: Any) -> list[Any]:
    return [setting if at == axis else 1 for at, setting in enumerate(settings)]
