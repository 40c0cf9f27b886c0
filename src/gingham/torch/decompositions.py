"""The ops that PyTorch rewrites as simpler ones before we see them: its core set, and more."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from gingham.torch.aten import table

aten = torch.ops.aten

_ALSO_PYTORCHS = """
    _batch_norm_no_update _batch_norm_with_update_functional addmv
    batch_norm_backward bucketize dist linalg_vector_norm narrow_copy
    native_batch_norm permute_copy unbind_copy upsample_nearest2d_backward view_copy
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions and ours, for the ops that have no row in the ATen table."""
    extra = get_decompositions([getattr(aten, name) for name in _ALSO_PYTORCHS.split()])
    own = {
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
    }
    every = {**core_aten_decompositions(), **extra, **own}
    return {op: rule for op, rule in every.items() if op not in table.OPS}


def _weight_norm_backward(
    upstream: Tensor, v: Tensor, g: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    """The gradients of `g * v / norms`, where each norm is over all axes of `v` but `axis`."""
    products, others = upstream * v, [n for n in range(v.ndim) if n != axis]
    along = (products.sum(others, keepdim=True) if others else products) / norms
    return (g / norms * (upstream - v * along / norms)).to(v.dtype), along.to(g.dtype)


# Without gradients, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` are each one op.


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = (
        torch.unflatten(functional.linear(*operands), -1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:  # of type 1, it marks each sequence's padding
        hidden = mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden.to(torch.bool), -torch.inf)
    weights = scores.softmax(-1)
    mixed = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return mixed, query.new_empty(0)
    return mixed, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norms_first, epsilon) = rest[:4], rest[4:7]
    norm_1, norm_2, dense_1, dense_2 = (rest[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments: Any = (width, heads, *projections, mask, False, False, mask_type)
        return _multi_head_attention(x, x, x, *arguments)[0]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *dense_1)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *dense_2)

    for block, (scale, shift) in (attend, norm_1), (feed, norm_2):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x
