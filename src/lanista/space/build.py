"""Building a candidate that cannot change the user's objects or other candidates.

Copying every model would break those whose hooks or lambdas refer to their own layers, and nothing on a
tensor says who made it. So a candidate is built twice: whatever both builds contain came from outside.
"""

import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lanista.graph.contents import is_shareable, share
from lanista.graph.copying import copy_model
from lanista.graph.shortcuts import keep_padding
from lanista.runtime.seeding import seed_everything
from lanista.space.choose import Choose
from lanista.space.decisions import Choices

Builder = Callable[[Choose], Any]

_seen: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def rehearse(builder: Builder, choose: Choose, seed: int) -> Any:
    """Run the builder and remember the parts of its result, which must not be trained."""
    seed_everything(seed)
    built = builder(choose)
    if isinstance(built, nn.Module):
        for part in _parts(built):
            _seen[id(part)] = part
            if isinstance(part, torch.Tensor):
                storage = part.untyped_storage()
                _seen[id(storage)] = storage
    return built


def build(builder: Builder, choices: Choices, seed: int, rehearsed: bool = False) -> Any:
    """The candidate for `choices`. `rehearsed` says that this process has already rehearsed it."""
    if not rehearsed:
        rehearse(builder, Choose.fixed(choices), seed)
    seed_everything(seed)
    built = builder(Choose.fixed(choices))
    if isinstance(built, nn.Module):
        built = _independent(built)
        keep_padding(built)
    return built


def _parts(model: nn.Module) -> Iterable[Any]:
    for module in model.modules():
        yield module
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
                yield tensor


def _independent(model: nn.Module) -> nn.Module:
    parts = list(_parts(model))
    if any(id(part) in _seen for part in parts):
        return copy_model(model)
    storages = [part.untyped_storage() for part in dict.fromkeys(parts) if isinstance(part, torch.Tensor)]
    uses = collections.Counter(map(id, storages))
    for part in dict.fromkeys(parts):
        if isinstance(part, torch.Tensor):
            storage = part.untyped_storage()
            if isinstance(part, nn.Parameter) and is_shareable(part) and uses[id(storage)] == 1:
                share(part, part)
            elif id(storage) in _seen or not storage.resizable():
                # A new Parameter may wrap old memory (Embedding.from_pretrained) or a NumPy array's.
                part.data = part.data.clone()
    return model
