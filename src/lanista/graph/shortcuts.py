"""Turning off the shortcuts that libraries take after looking at the data, which no graph could follow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import transformer


def keep_padding(model: torch.nn.Module) -> None:
    """Stop PyTorch's encoders from giving zeros there under `no_grad`, as they never do in training."""
    for module in model.modules():
        if isinstance(module, transformer.TransformerEncoder):
            module.use_nested_tensor = False


@contextlib.contextmanager
def without_shortcuts() -> Iterator[None]:
    """PyTorch's transformers neither drop padding nor test whether a mask is causal. They apply it either way."""
    with (
        _replaced(torch.backends.mha, "_is_fastpath_enabled", False),
        _replaced(transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: is_causal is True),
    ):
        yield


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """Other libraries then do the same. Hugging Face's would drop a mask of all ones."""
    with without_shortcuts(), _replaced(torch.compiler, "_is_compiling_flag", True):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
