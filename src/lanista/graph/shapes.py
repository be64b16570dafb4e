"""Which recorded calls may give other shapes on other batches."""

import re

import torch

from lanista.errors import Unsupported
from lanista.graph.graph import Node, Value, leaves

_TAKE_NO_SIZES = frozenset("add radd sub rsub mul rmul div rdiv clamp clamp_min to float gt ge lt le eq ne".split())
_SIZED_BY_OPERANDS = frozenset("repeat_interleave tensor_split split narrow repeat pad".split())
_SIZED_BY_CONTENTS = re.compile("nonzero|argwhere|masked_select|bincount|unique.*|nms|pack_padded_sequence")


def is_sized_by_data(node: Node) -> bool:
    return bool(_SIZED_BY_CONTENTS.fullmatch(node.name)) or (node.name not in ("setitem", "guard") and _may_vary(node))


def check_fixed_shapes(node: Node) -> None:
    if _may_vary(node):
        raise Unsupported(f"the shape of a tensor depends on the data ({node.name})")


def _may_vary(node: Node) -> bool:
    computed = [value for value in node.operands if not value.constant]
    # A computed whole number, like that in x[:, :lengths.max()], may be a size.
    has_number = any(
        not (value.shape or value.dtype.is_floating_point or value.dtype == torch.bool) for value in computed
    )
    if has_number and node.name not in _TAKE_NO_SIZES and not node.updates:
        return True
    if node.name in ("getitem", "setitem"):
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(node.args[1], Value))
    if node.name == "one_hot":
        return node.kwargs.get("num_classes", (*node.args, -1)[1]) < 0
    if node.name == "where":
        return len(node.args) + len(node.kwargs) == 1
    if node.name in _SIZED_BY_OPERANDS:
        return any(value in computed for value in node.operands[1:])
    return node.name in ("arange", "linspace")
