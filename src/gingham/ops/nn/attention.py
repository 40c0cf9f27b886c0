"""Scaled dot-product attention: two contractions around a softmax."""

import math
from typing import Any

import numpy as np

from gingham.graph import dtypes
from gingham.graph.attention import Attention, Step
from gingham.graph.dtypes import Shape
from gingham.ops.arguments import widened
from gingham.ops.creation import positions
from gingham.ops.elementwise import tanh
from gingham.ops.nn.probabilities import softmax
from gingham.ops.products import einsum
from gingham.tracing import dispatch
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor, promoted
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

_Number = int | float | np.generic


@fused
def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    soft_cap: Any = None,
) -> Tensor:
    """`softmax(scale * query @ key.T + bias) @ value` for each head.

    Operands and result are (batch, length, heads, depth); the result has the length and heads of
    `query` and the depth of `value`. With fewer heads of keys than of queries, each serves a run of
    neighbouring query heads. `scale` defaults to `1 / sqrt(depth)` of the keys. With `soft_cap`,
    the logits become `soft_cap * tanh(logits / soft_cap)` after the bias is added.

    `scale`, `bias` and `mask` broadcast to (batch, heads, queries, keys). A query sees the keys
    where `mask` is true, and with `is_causal` only those up to its own index. A query that may see
    no key gets the mean of the values, never NaN.

    Long sequences do not have their scores stored, unless `scale` differs among keys or `soft_cap`
    is a tensor. Keys that are hidden from a whole block of queries are not read.

    >>> x = ops.zeros((1, 2, 1, 4))  # equal logits, so each query averages the values that it sees
    >>> value = ops.reshape([2.0, 4.0], (1, 2, 1, 1))
    >>> ops.nn.dot_product_attention(x, x, value, is_causal=True).ravel().tolist()
    [2.0, 3.0]
    """
    q, k, v = promoted(query, key, value, to_float=True)
    _check_shapes(q, k, v)
    (batch, queries, heads, depth), (_, keys, groups, width) = q.shape, v.shape
    logits, wide = (batch, heads, queries, keys), dtypes.widened(q.dtype)
    scale = 1 / math.sqrt(depth) if scale is None else scale
    if bias is not None:
        is_narrow = isinstance(bias, Tensor) and bias.dtype == v.dtype
        bias = _fitted("bias", bias if is_narrow else as_tensor(bias, wide), logits)
    lowest, masks = float(np.finfo(wide).min) / 2, []
    if mask is not None:
        masks.append(_fitted("mask", as_tensor(mask, dtypes.BOOL), logits))
    if is_causal:
        masks.append(positions(logits, 3) <= positions(logits, 2))
    fill = -math.inf if bias is None and mask is None else lowest  # causality empties no row

    if not isinstance(scale, _Number) or not isinstance(soft_cap, _Number | None):
        # A step holds only numbers. Written out, it is still fused if it can be recognised.
        scores = _products(q, k) * _fitted("scale", as_tensor(scale, wide), logits)
        scores = scores if bias is None else scores + as_tensor(bias, wide)
        if soft_cap is not None:
            cap = as_tensor(soft_cap, wide)
            scores = cap * tanh(scores / cap)
        for seen in masks:
            scores = where(seen, scores, fill)
        return _mixed(softmax(scores), v)

    steps = [Step("scale", float(scale)), *[Step("bias")] * (bias is not None)]
    if soft_cap is not None:
        steps += [Step("scale", 1 / float(soft_cap)), Step("tanh"), Step("scale", float(soft_cap))]
    steps += [Step("mask", fill)] * len(masks)
    operands = masks if bias is None else [bias, *masks]
    op = Attention("BiGHd", "BjGd", "BjGe", "BGHij", "BiGHe", tuple(steps))
    grouped = [by_key_heads(x, 1, groups) for x in operands]
    mixed, _ = dispatch.build(op.unpack, by_key_heads(q, 2, groups), k, v, *grouped)
    return mixed.reshape(batch, queries, heads, width)


def by_key_heads(x: Tensor, axis: int, groups: int) -> Tensor:
    """`x` with its axis of heads as two: the key heads, and the query heads that share each."""
    heads = x.shape[axis]
    split = (groups, heads // groups) if heads != 1 else (1, 1)
    return x.reshape((*x.shape[:axis], *split, *x.shape[axis + 1 :]))


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    received = f"Received: query.shape={q.shape}, key.shape={k.shape}, value.shape={v.shape}."
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"`dot_product_attention` only supports 4D inputs. {received}")
    alike = k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    if not alike or 0 in (*q.shape[2:], *k.shape[1:]) or q.shape[2] % k.shape[2]:
        raise ValueError(
            "dot_product_attention needs one batch size, a value for each key, keys as deep as "
            f"queries, and a whole number of query heads for each key head. {received}"
        )


def _fitted(name: str, x: Tensor, logits: Shape) -> Tensor:
    """`x` with the four axes of the logits."""
    pairs = zip(x.shape[::-1], logits[::-1], strict=False)
    if x.ndim > len(logits) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(
            f"dot_product_attention: a {name} of shape {x.shape} does not broadcast to "
            f"(batch, heads, queries, keys), which is {logits}."
        )
    return x.reshape((*[1] * (len(logits) - x.ndim), *x.shape))


def _products(q: Tensor, k: Tensor) -> Tensor:
    """Each query with each key, as (batch, heads, queries, keys)."""
    found = einsum("bighd,bjgd->bghij", by_key_heads(widened(q), 2, k.shape[2]), widened(k))
    return found.reshape(q.shape[0], q.shape[2], q.shape[1], k.shape[1])


def _mixed(weights: Tensor, v: Tensor) -> Tensor:
    """The weighted values, as (batch, queries, heads, depth)."""
    batch, heads, queries, _ = weights.shape
    found = einsum("bghij,bjge->bighe", by_key_heads(weights.astype(v.dtype), 1, v.shape[2]), v)
    return found.reshape(batch, queries, heads, v.shape[3])
