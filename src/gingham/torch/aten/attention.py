"""Softmax, the loss that follows it, and attention."""

import math
from collections.abc import Callable
from typing import Any

from gingham import ops
from gingham.graph.attention import Attention, AttentionGradient, Step
from gingham.graph.softmax import Softmax, SoftmaxGradient
from gingham.ops.creation import positions
from gingham.ops.gathering import as_indices, gather
from gingham.ops.nn.attention import by_key_heads
from gingham.torch.aten.table import lowers
from gingham.torch.values import Value, pointwise
from gingham.tracing import dispatch
from gingham.tracing.tensor import Tensor

_MEAN = 1  # PyTorch's number for that reduction of a loss


def _safe_softmax(x: Tensor, axis: int) -> Tensor:
    """A softmax that gives zeros, not NaN, for a row that is all minus infinity."""
    return dispatch.build(Softmax((axis - x.ndim,), is_safe=True).unpack, x)[0]


def _along(formula: Callable[[Tensor, int], Tensor]) -> Callable[..., Value]:
    def row(x: Value, axis: int, *_: Any) -> Value:
        x = x.at_least_1d().widened()
        return x.with_physical(formula(x.physical, x.physical_axis(axis))) if x.size else x

    return row


lowers("_softmax")(_along(ops.nn.softmax))
lowers("_log_softmax")(_along(ops.nn.log_softmax))
lowers("_safe_softmax")(_along(_safe_softmax))


@lowers("_softmax_backward_data")
def softmax_backward(upstream: Value, result: Value, axis: int, _: Any) -> Value:
    """As a composite, by which attention's gradient is recognised."""
    g, y = upstream.at_least_1d().widened(), result.at_least_1d().widened()
    op = SoftmaxGradient(Softmax((y.physical_axis(axis) - y.ndim,)))
    return y.with_physical(
        dispatch.build(op.unpack, y.physical, g.in_order(y.order).astype(y.dtype))[0]
    )


@lowers("native_dropout_backward")
def dropout_backward(upstream: Value, kept: Value, scale: float) -> Value:
    """In the form that dropout itself has, so that attention's gradient is recognised."""
    return pointwise(lambda g, mask: g * mask * scale, upstream.widened(), kept)


@lowers("nll_loss_backward")
def nll_loss_backward(upstream: Value, x: Value, target: Value, *options: Any) -> Tensor:
    """The gradient of `nll_loss`, as a comparison: unlike a scatter, it fuses with softmax's."""
    weight, reduction, ignored, total_weight = options
    labels, g = as_indices("nll_loss", target.logical), upstream.widened().logical
    g = g / total_weight.logical if reduction == _MEAN else g
    g = g if weight is None else g * gather(weight.logical, [labels])
    column = (*x.shape[:-1], 1)
    slopes = ops.where(target.logical == ignored, 0, -g).reshape(column)
    return ops.where(labels.reshape(column) == positions(x.shape, -1), slopes, 0)


def _by_key_heads(x: Value, groups: int) -> Value:
    """`x` with its heads as two axes: the key heads, and the query heads that share each."""
    return x.widened().view([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])


def _composite(
    q: Value, k: Value, v: Value, is_causal: bool, mask: Value | None, scale: float | None
) -> tuple[Attention, list[Value], list[Tensor]]:
    """Attention on (batch, heads, length, depth) in any physical order, and its inputs."""
    groups, logits = k.shape[1], (*q.shape[:3], k.shape[2])
    steps = [Step("scale", 1 / math.sqrt(max(1, q.shape[3])) if scale is None else scale)]
    operands = []
    if mask is not None:
        steps.append(Step("bias"))
        operands.append(mask.in_order(range(4)))
    if is_causal:
        steps.append(Step("mask", -math.inf))
        operands.append(positions(logits, 3) <= positions(logits, 2))
    values = [_by_key_heads(q, groups), k.widened(), v.widened()]
    pairs = zip(values, ("BGHid", "BGjd", "BGje"), strict=True)
    query, key, value = ("".join(x.to_physical(axes)) for x, axes in pairs)
    op = Attention(query, key, value, "BGHij", "BiGHe", tuple(steps), is_safe=True)
    return (
        op,
        values,
        [*[x.physical for x in values], *[by_key_heads(x, 1, groups) for x in operands]],
    )


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(q: Value, k: Value, v: Value, _dropout: float, *options: Any) -> tuple[Value, Tensor]:
    op, _, inputs = _composite(q, k, v, *options)
    mixed, statistics = dispatch.build(op.unpack, *inputs)
    batch, heads, queries, _ = q.shape
    logsumexp = (statistics[0] + ops.log(statistics[1])).reshape(batch, heads, queries)
    return Value(mixed.reshape(batch, queries, heads, v.shape[3]), (0, 2, 1, 3)), logsumexp


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(upstream: Value, q: Value, k: Value, v: Value, *rest: Any) -> list[Value]:
    result, logsumexp, _dropout, is_causal, mask, scale = rest
    op, values, inputs = _composite(q, k, v, is_causal, mask, scale)
    saved = [_by_key_heads(x, k.shape[1]).in_order((0, 3, 1, 2, 4)) for x in (upstream, result)]
    if mask is None:
        peaks = _by_key_heads(logsumexp, k.shape[1]).logical  # so high that the total is one
        statistics = ops.stack([peaks, ops.ones_like(peaks)])
    else:  # a logsumexp near -1e9 has lost its total. This call merges with the forward one
        _, statistics = dispatch.build(op.unpack, *inputs)
    found = dispatch.build(AttentionGradient(op, (0, 1, 2)).unpack, *inputs, *saved, statistics)
    by_query, by_key, by_value = (x.with_physical(y) for x, y in zip(values, found, strict=True))
    return [by_query.view(q.shape), by_key, by_value]
