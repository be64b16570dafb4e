"""PyTorch's calls that have dropout inside them, spelt out in simpler ones.

A mode sees each of them as a single call. Spelt out, their dropout can follow the reference trainer's masks,
and a back end needs no rule for them. Each returns NotImplemented for the rare options that it leaves out.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask whose True means 'may not attend', as numbers to add to the scores."""
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)


def _scaled(query: Tensor, scale: float | None = None) -> Tensor:
    return query * (query.shape[-1] ** -0.5 if scale is None else scale)


def _shares(query: Tensor, key: Tensor, mask: Tensor | None, softmax: Any = torch._safe_softmax) -> Tensor:
    scores = query @ key.transpose(-2, -1)
    return softmax(scores if mask is None else scores + mask, -1)


# These two are single calls to a mode, so that a back end can leave out the masked half of the work.
@wrap_torch_function(lambda *tensors: tensors)
def causal_shares(query: Tensor, key: Tensor) -> Tensor:
    mask = torch.full((query.shape[-2], key.shape[-2]), -math.inf, dtype=query.dtype, device=query.device).triu(1)
    return _shares(query, key, mask)


@wrap_torch_function(lambda *tensors: tensors)
def causal_mix(shares: Tensor, value: Tensor) -> Tensor:
    return shares @ value


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
    return causal_mix(functional.dropout(causal_shares(query, key), dropout_p).to(value.dtype), value)


def scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.is_nested or (is_causal and attn_mask is not None):
        return NotImplemented
    if enable_gqa:
        key, value = (side.repeat_interleave(query.shape[-3] // side.shape[-3], -3) for side in (key, value))
    if is_causal:
        return _causal_attention(_scaled(query, scale), key, value, dropout_p)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = _additive(~attn_mask, query.dtype)
    shares = _shares(_scaled(query, scale), key, attn_mask)
    return functional.dropout(shares, dropout_p).to(value.dtype) @ value


def multi_head(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor | None,
    bias_k: Tensor | None, bias_v: Tensor | None, add_zero_attn: bool, dropout_p: float, out_weight: Tensor,
    out_bias: Tensor | None, training: bool = True, key_padding_mask: Tensor | None = None,
    need_weights: bool = True, attn_mask: Tensor | None = None, average_attn_weights: bool = True,
    is_causal: bool = False, **rare: Any,
) -> Any:  # fmt: skip
    is_rare = (
        add_zero_attn or bias_k is not None or any(given is not None and given is not False for given in rare.values())
    )
    if is_rare or query.ndim != 3 or query.shape[2] != width or (is_causal and attn_mask is None):
        return NotImplemented
    samples = query.shape[1]
    if query is key and key is value:
        projected = functional.linear(query.transpose(0, 1), in_weight, in_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        sides = zip((query, key, value), in_weight.chunk(3), biases, strict=True)
        projected = tuple(functional.linear(side.transpose(0, 1), weight, bias) for side, weight, bias in sides)
    query, key, value = (side.unflatten(2, (heads, -1)).transpose(1, 2) for side in projected)

    def merged(by_head: Tensor) -> Tensor:
        return functional.linear(by_head.transpose(1, 2).flatten(2), out_weight, out_bias).transpose(0, 1)

    if is_causal and key_padding_mask is None and not need_weights:
        return merged(_causal_attention(_scaled(query), key, value, dropout_p * training)), None
    mask = None
    if attn_mask is not None:
        mask = _additive(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (samples, heads)), query.dtype)
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, query.dtype).view(samples, 1, 1, -1)
        mask = padding if mask is None else mask + padding
    shares = _shares(_scaled(query), key, mask, torch.softmax if need_weights else torch._safe_softmax)
    shares = functional.dropout(shares, dropout_p, training)
    weights = (shares.mean(1) if average_attn_weights else shares) if need_weights else None
    return merged(shares.to(value.dtype) @ value), weights


def channel_dropout(rank: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if input.ndim != rank:
        return NotImplemented
    # Ones that belong to the batch, so that each sample gets a mask of its own.
    ones = input[(slice(None),) * 2 + (slice(1),) * (rank - 2)].ne(math.nan).to(input.dtype)
    mask = functional.dropout(ones, p, training)
    return input.mul_(mask) if inplace else input * mask


def stacked_recurrence(
    layer: Any, input: Tensor, start: Any, weights: Any, has_biases: Any, layers: int, p: float, training: bool,
    bidirectional: bool, batch_first: bool,
) -> Any:  # fmt: skip
    each, directions, finals = len(weights) // layers, 1 + bidirectional, []
    input = input if batch_first else input.transpose(0, 1)
    for index in range(layers):
        own = slice(index * directions, (index + 1) * directions)
        states = start[own] if isinstance(start, Tensor) else [state[own] for state in start]
        input = functional.dropout(input, p, training and index > 0)
        own_weights = weights[index * each : (index + 1) * each]
        input, *final = layer(input, states, own_weights, has_biases, 1, 0.0, training, bidirectional, True)
        finals.append(final)
    return input if batch_first else input.transpose(0, 1), *map(torch.cat, zip(*finals, strict=True))


_CHANNEL_DROPOUT = {functional.dropout1d: 3, functional.dropout2d: 4, functional.dropout3d: 5}
_RECURRENT = (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu)
_CAUSAL: tuple[Any, ...] = causal_shares, causal_mix
SPELT_OUT: dict[Any, Any] = {
    **{call: functools.partial(channel_dropout, rank) for call, rank in _CHANNEL_DROPOUT.items()},
    **{call: functools.partial(stacked_recurrence, call) for call in _RECURRENT},
    **{call: call.__wrapped__ for call in _CAUSAL},
    functional.scaled_dot_product_attention: scaled_dot_product,
    functional.multi_head_attention_forward: multi_head,
}


def drops_out(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call to one of the above has dropout. On a GPU they keep PyTorch's fused kernels and masks."""
    if function in _CAUSAL or not (args and args[0].is_cpu):
        return False
    if function in _CHANNEL_DROPOUT:
        return kwargs["training"] and kwargs["p"] > 0
    if function in _RECURRENT:
        # The form for packed sequences has its weights fourth.
        return len(args) == 9 and isinstance(args[3], bool) and args[4] > 1 and args[5] > 0 and args[6]
    if function is functional.multi_head_attention_forward:
        return args[10] > 0 and kwargs.get("training", True)
    return (args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)) > 0
