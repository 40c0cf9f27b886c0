"""Softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.lib.array_utils import normalize_axis_index

from gingham import ops
from gingham.graph import dtypes
from gingham.onnx.graphs import Context
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.reductions import log_sum_exp
from gingham.onnx.operators.table import MICROSOFT, lowers, one_of
from gingham.onnx.values import Value, dtype_of
from gingham.ops.arguments import widened
from gingham.ops.creation import positions
from gingham.ops.gathering import gather
from gingham.tracing.box import Box
from gingham.tracing.tensor import Tensor


@lowers("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return ops.nn.softmax(x, axis) if x.size else x


@lowers("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if not x.size:
        return x
    top, rest = log_sum_exp(widened(x), axis)
    return (x - top - rest).astype(x.dtype)


@lowers("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if not x.size:
        return x
    return (ops.argmax(x, axis, keepdims=True) == positions(x.shape, axis)).astype(x.dtype)


def flattening(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The op as it was before opset 13: over all the axes from `axis` on, taken as one."""

    def op(x: Tensor, *, axis: int = 1) -> Tensor:
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(rows).reshape(x.shape)

    return op


lowers("Softmax")(flattening(softmax))
lowers("LogSoftmax")(flattening(log_softmax))
lowers("Hardmax")(flattening(hardmax))


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector along axis 1, shaped to broadcast against `x`."""
    return vector.astype(x.dtype).reshape(vector.shape + (1,) * (x.ndim - 1 - vector.ndim))


def _standardised(x: Tensor, axes: range | list[int], epsilon: float) -> tuple[Tensor, ...]:
    """`x` with zero mean and unit variance over the axes, the mean, and 1 / the deviation."""
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    gain = ops.rsqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * gain, mean, gain


@lowers("BatchNormalization", since=6)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,  # otherwise the parameters have more axes, and broadcast as well
    is_test: int = 1,  # `limits.py` refuses 0
) -> tuple[Tensor, ...]:
    wide, running = widened(x), []
    if training_mode:
        now = ops.nn.moments(wide, [0, *range(2, x.ndim)])
        pairs = zip((mean, variance), now, strict=True)
        running = [(old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs]
        mean, variance = now
    gain = _per_channel(widened(scale) * ops.rsqrt(widened(variance) + epsilon), wide)
    y = (wide - _per_channel(mean, wide)) * gain + _per_channel(bias, wide)
    return y.astype(x.dtype), *running


@lowers("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    unit = _standardised(widened(x), range(2, x.ndim), epsilon)[0]
    return (unit * _per_channel(scale, unit) + _per_channel(bias, unit)).astype(x.dtype)


@lowers("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axes = range(normalize_axis_index(axis, x.ndim), x.ndim)
    unit, *statistics = _standardised(widened(x), axes, epsilon)
    y = unit * scale if bias is None else unit * scale + bias
    return y.astype(x.dtype), *[s.astype(dtype_of(stash_type)) for s in statistics]


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    axes = range(normalize_axis_index(axis, x.ndim), x.ndim)
    return ops.nn.rms_normalization(widened(x), scale, axes, epsilon).astype(scale.dtype)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return x + skip if bias is None else x + skip + bias


@lowers("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _skip_sum(x, skip, bias)
    return *layer_normalization(total, scale, offset, epsilon=epsilon), total


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _skip_sum(x, skip, bias)
    gain = ops.rsqrt(ops.mean(ops.square(widened(total)), -1, keepdims=True) + epsilon)
    return rms_normalization(total, scale, epsilon=epsilon), ops.zeros_like(gain), gain, total


@lowers("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    position_ids: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    context: Context,
) -> tuple[Tensor, ...]:
    def looked_up(table: Tensor, rows: Value) -> Tensor:
        return gather(table, [checked(rows, len(table), context)])

    total = looked_up(words, ids)
    total += places[: ids.shape[1]] if position_ids is None else looked_up(places, position_ids)
    if segments is not None:
        total += looked_up(segments, segment_ids)
    lengths = ops.zeros(ids.shape[:1], dtypes.INT32) if mask is None else ops.sum(mask == 1, 1)
    return layer_normalization(total, scale, offset, epsilon=epsilon)[0], lengths, total


@lowers("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = widened(x)
    total = ops.sum(one_of("p", p, {1: ops.absolute, 2: ops.square})(wide), axis, keepdims=True)
    return ops.divide_no_nan(wide, ops.sqrt(total) if p == 2 else total).astype(x.dtype)


@lowers("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    box = Box()
    n, c, *space = box.indices(*x.shape)
    neighbour = c + box.index(size) - (size - 1) // 2
    energy = box.sum([n, c, *space], (ops.square(widened(x)), [n, neighbour, *space]))
    return (x / (bias + alpha / size * energy) ** beta).astype(x.dtype)
