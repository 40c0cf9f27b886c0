"""Moments, and batch, layer and RMS normalisation, computed in at least float32.

Each states its gradient, so that the backward pass is two sums over the same elements and one
elementwise pass, whatever steps the forward pass took for accuracy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.graph import dtypes
from gingham.graph.dtypes import Shape
from gingham.ops import reductions
from gingham.ops.arguments import as_floats, axes_of, axis_of, cut, widened
from gingham.ops.elementwise import minimum, rsqrt
from gingham.ops.floats import isfinite
from gingham.ops.nn.support import in_float32, with_gradient
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor, promoted
from gingham.tracing.differentiate import stop_gradient
from gingham.tracing.operators import elementwise, where
from gingham.tracing.tensor import Tensor

_PILOT_SHARE = 16
_SHORTEST_PILOT = 16  # of a row: a shorter one would be read element by element


@fused
def moments(
    x: Any, axes: int | Sequence[int] | None, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """(mean, population variance) over `axes`. In float16 the variance saturates at 65504.

    Both come from one pass over deviations from a pilot: the mean of a sixteenth of the elements.
    That lies within four standard deviations of the true mean whatever the data, so at most four
    bits cancel, where `mean(x * x) - mean(x) ** 2` can lose them all.
    """
    value = as_floats(x)
    wide = widened(value)
    over = axes_of("moments", axes, wide.ndim)
    sample = wide
    # The batch is cut if it can be, and no axis to length one, so that all sizes share a program.
    thinned = [axis for axis in over if wide.shape[axis] > 1][:2]
    thinned = thinned[:1] if thinned and wide.shape[thinned[0]] >= _PILOT_SHARE // 2 else thinned
    for axis in thinned:
        share = _PILOT_SHARE if len(thinned) == 1 else math.isqrt(_PILOT_SHARE)
        least = min(wide.shape[axis], _SHORTEST_PILOT) if len(over) == 1 else 2
        sample = cut(sample, axis, 0, max(least, -(-wide.shape[axis] // share)))
    pilot = stop_gradient(_mean(sample, over))
    pilot = where(isfinite(pilot), pilot, 0)  # or an infinite mean would come out as NaN
    deviations = wide - pilot
    drift = _mean(deviations, over)
    mean = pilot + drift
    variance = with_gradient(
        elementwise("relu", _mean(deviations * deviations, over) - drift * drift),
        lambda g: (wide - mean) * (g * (2 / max(1, _count(wide, over)))),
        wide,
    )
    if value.dtype == dtypes.FLOAT16:
        variance = minimum(variance, float(np.finfo(np.float16).max))
    shape = mean.shape if keepdims else [n for a, n in enumerate(wide.shape) if a not in over]
    return mean.reshape(shape).astype(value.dtype), variance.reshape(shape).astype(value.dtype)


@fused
def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, with vectors along `axis`.

    It computes no statistics: take them from `moments`, or from moving averages.
    """
    value = as_tensor(x)
    given = [v for v in (mean, variance, offset, scale) if v is not None]
    dtype = promoted(value, *given, to_float=True)[0].dtype
    wide = value.astype(dtypes.widened(dtype))
    axis = axis_of("batch_normalization", axis, wide.ndim)
    others = [n for n in range(wide.ndim) if n != axis]

    def vector(name: str, v: Any) -> Tensor:
        return _along("batch_normalization", name, v, wide, (axis,))

    centre = vector("mean", mean)
    gain = rsqrt(vector("variance", variance) + epsilon)
    gain = gain if scale is None else gain * vector("scale", scale)
    shift = as_tensor(0, wide.dtype) if offset is None else vector("offset", offset)

    def backward(g: Tensor) -> tuple[Tensor, ...]:
        total = reductions.sum(g, others, keepdims=True)
        return (
            g * gain,
            -gain * total,
            reductions.sum(g * (wide - centre), others, keepdims=True),
            total,
        )

    y = (wide - centre) * gain
    y = y if offset is None else y + shift
    return with_gradient(y, backward, wide, centre, gain, shift).astype(dtype)


@in_float32
def layer_normalization(
    x: Tensor,
    gamma: Any = None,
    beta: Any = None,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-7,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta`, with the moments taken over `axis`.

    `axis` is one axis or several. `gamma` and `beta` are optional, and have the shape of those
    axes.
    """
    over = tuple(sorted(axes_of("layer_normalization", axis, x.ndim)))
    centred = x - _mean(x, over)
    gain = rsqrt(_mean(centred * centred, over) + epsilon)
    unit = centred * gain
    y = with_gradient(unit, lambda g: gain * (g - _mean(g, over) - unit * _mean(g * unit, over)), x)
    y = y if gamma is None else y * _along("layer_normalization", "gamma", gamma, x, over)
    return y if beta is None else y + _along("layer_normalization", "beta", beta, x, over)


@in_float32
def rms_normalization(
    x: Tensor, scale: Any = None, axis: int | Sequence[int] = -1, epsilon: float = 1e-7
) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean taken over `axis`.

    `scale` is optional. It broadcasts against `x` from the last axis, whatever `axis` is.
    """
    x = x if x.ndim else x.reshape(1)
    over = axes_of("rms_normalization", axis, x.ndim)
    gain = rsqrt(_mean(x * x, over) + epsilon)
    unit = x * gain
    y = with_gradient(unit, lambda g: gain * (g - unit * _mean(g * unit, over)), x)
    return y if scale is None else y * as_tensor(scale, x.dtype)


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Tensor, axes: Shape) -> Tensor:
    return reductions.mean(x, axes, keepdims=True)


def _along(op: str, name: str, weights: Any, x: Tensor, axes: Shape) -> Tensor:
    """Weights with an element for each index on `axes`, reshaped to broadcast against `x`."""
    value = as_tensor(weights, x.dtype)
    if value.size == 1:
        return value.reshape(())
    if value.ndim == x.ndim or (value.ndim > 1 and axes == (x.ndim - 1,)):
        return value
    if value.size != _count(x, axes):
        raise ValueError(
            f"{op}: `{name}` of shape {value.shape} does not fit axes {axes} of shape {x.shape}."
        )
    return value.reshape([size if n in axes else 1 for n, size in enumerate(x.shape)])
