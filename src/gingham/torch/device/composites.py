"""Composite ops that PyTorch would break into many small ones on a device that it does not know."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import functional

from gingham.torch import recurrent

aten = torch.ops.aten


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention as the one op of the ATen table, where its gradient's formula applies."""
    is_whole = (
        not dropout
        and torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` sets it for every device  # type: ignore[no-untyped-call]
        and _fit(q, k, v, enable_gqa)
        and (mask is None or not (mask.requires_grad or is_causal or mask.ndim > 4))
    )
    if not is_whole:
        op, options = aten.scaled_dot_product_attention.default, (mask, dropout, is_causal)
        return recurrent.as_composite(op, q, k, v, *options, scale=scale, enable_gqa=enable_gqa)  # type: ignore[no-any-return]
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(()).where(mask, -math.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu.default
    return fused(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]  # type: ignore[no-any-return]


def _fit(q: Tensor, k: Tensor, v: Tensor, shares_keys: bool) -> bool:
    """Whether the operands are (batch, heads, length, depth), with nothing to broadcast."""
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or not q.numel() or not k.numel():
        return False
    heads_fit = q.shape[1] % k.shape[1] == 0 if shares_keys else q.shape[1] == k.shape[1]
    return heads_fit and q.shape[::3] == k.shape[::3] and q.dtype == k.dtype == v.dtype


def linear(with_formula: Any, keys: Any, x: Tensor, weight: Tensor, bias: Any = None) -> Any:
    """`linear` as one op each way. As a composite it is ten, of which most are views.

    `with_formula` is PyTorch's kernel that notes `linear_backward`, which knows only plain layers.
    """
    is_plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if is_plain and type(x) is Tensor and forward_ad._current_level < 0 and not is_compiling():
        return with_formula.call_boxed(keys, x, weight, bias)
    return recurrent.as_composite(aten.linear.default, x, weight, bias)


def cell(op: OpOverload, x: Tensor, state: Any, *weights: Any) -> Any:
    """A step of `nn.LSTMCell` or `nn.GRUCell`, with its two products as `linear`."""
    is_lstm = isinstance(state, list)
    h, last = state if is_lstm else (state, state)
    x_weight, h_weight, *biases = weights
    if x.ndim != 2 or not h.shape == last.shape == (x.shape[0], h_weight.shape[1]):
        return recurrent.as_composite(op, x, state, *weights)  # it says what is wrong
    products = functional.linear(x, x_weight), functional.linear(h, h_weight)
    if is_lstm:
        return aten._thnn_fused_lstm_cell.default(*products, last, *biases)[:2]
    return aten._thnn_fused_gru_cell.default(*products, last, *biases)[0]


KERNELS: dict[OpOverload, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention,
    **{op: partial(cell, op) for op in (aten.lstm_cell.default, aten.gru_cell.default)},
    **{getattr(aten, kind).input: partial(recurrent.layers, kind) for kind in recurrent.KINDS},
}
