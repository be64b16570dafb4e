"""Building a candidate that shares nothing trainable with the user's objects or with other candidates.

Copying every model would break those whose hooks or lambdas refer to their own layers, and nothing on a
tensor says who made it. So a candidate is built twice: whatever both builds contain came from outside.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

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
    return _independent(built) if isinstance(built, nn.Module) else built


def _parts(model: nn.Module) -> Iterable[Any]:
    for module in model.modules():
        yield module
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
                yield tensor


def _independent(model: nn.Module) -> nn.Module:
    parts = list(_parts(model))
    frozen = {id(part): part for part in parts if type(part) is nn.Parameter and not part.requires_grad}
    if any(id(part) in _seen for part in parts):
        # Frozen weights are never written, so the copy may point at the same memory.
        return copy.deepcopy(model, {key: nn.Parameter(part.data, False) for key, part in frozen.items()})
    for part in parts:
        if isinstance(part, torch.Tensor) and id(part) not in frozen:
            # A new Parameter may wrap old memory (Embedding.from_pretrained) or a NumPy array's.
            storage = part.untyped_storage()
            if id(storage) in _seen or not storage.resizable():
                part.data = part.data.clone()
    return model
