"""Weighted means, order statistics and distances."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gingham.graph.dtypes import Shape
from gingham.ops import reductions
from gingham.ops.arguments import as_floats, axes_of, on_floats, widened
from gingham.ops.elementwise import ceil, floor, round, sqrt
from gingham.ops.floats import isnan
from gingham.ops.gathering import gather_along
from gingham.ops.shapes import moveaxis
from gingham.ops.sorting import argsort
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor, promoted
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

__all__ = ["average", "cdist", "median", "percentile", "quantile"]

# method: (the value below, the value above, how far the quantile lies between them) -> it
_METHODS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "linear": lambda low, high, way: where(way == 0, low, low * (1 - way) + high * way),
    "lower": lambda low, high, way: low,
    "higher": lambda low, high, way: high,
    "midpoint": lambda low, high, way: low / 2 + high / 2,
    "nearest": lambda low, high, way: where(way <= 0.5, low, high),
}


@fused
def average(x: Any, axis: Any = None, weights: Any = None) -> Tensor:
    """The mean over `axis`, weighted by `weights` if they are given.

    `weights` has the shape of `x`, or of the axes that are averaged.
    """
    if weights is None:
        return reductions.mean(x, axis)
    value, given = promoted(x, weights, to_float=True)
    axes, shares = axes_of("average", axis, value.ndim), widened(given)
    if shares.shape != value.shape:
        if axis is None or shares.shape != tuple(value.shape[n] for n in axes):
            raise ValueError(
                f"average: weights of shape {shares.shape} do not fit axis {axis} of {value.shape}."
            )
        spaced = shares.reshape(shares.shape + (1,) * (value.ndim - len(axes)))
        shares = moveaxis(spaced, range(len(axes)), axes)
    return (reductions.sum(value * shares, axes) / reductions.sum(shares, axes)).astype(value.dtype)


@fused
def quantile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The quantiles `q`, from 0 to 1, of `x` over `axis`, as floats. The axes of `q` come first.

    Between two elements, `method` is "linear", "lower", "higher", "midpoint" or "nearest". Halfway,
    "nearest" takes the lower one, where NumPy takes the even index. The result is NaN where the
    data has a NaN, or `q` is out of range.
    """
    value, rows, share, shape = _slices("quantile", x, q, axis, method, keepdims)
    place = _snapped(share * (rows.shape[1] - 1))
    is_defined = (share >= 0) & (share <= 1) & ~reductions.any(isnan(rows), 1, keepdims=True)
    result = where(is_defined, _order_statistics(rows, place, method), math.nan)
    return result.T.reshape(shape).astype(value.dtype)


def _order_statistics(rows: Tensor, places: Tensor, method: str) -> Tensor:
    """What each row would hold at `places`, which may be fractions, if it were sorted."""
    order = argsort(rows)
    ranks = (to(places).astype(np.int32) for to in (floor, ceil))
    low, high = (gather_along(rows, gather_along(order, rank, 1), 1) for rank in ranks)
    return _METHODS[method](low, high, places - floor(places))


def _snapped(place: Tensor) -> Tensor:
    """The place, made whole if only rounding keeps it from being so: 0.53 * 100 is 52.999996."""
    slack = 2 * float(np.finfo(place.dtype).eps)
    return where(abs(place - round(place)) <= slack * place, round(place), place)


def _slices(
    op: str, x: Any, q: Any, axis: Any, method: str, keepdims: bool
) -> tuple[Tensor, Tensor, Tensor, Shape]:
    """A quantile's inputs: `x` as floats, its slices as rows, `q` as a row, the result's shape."""
    if method not in _METHODS:
        raise ValueError(f"{op}: the method is one of {', '.join(_METHODS)}; not {method!r}.")
    value = as_floats(x)
    axes = axes_of(op, axis, value.ndim)
    size = math.prod(value.shape[n] for n in axes)
    if not size:
        raise ValueError(f"{op}: axis {axis} of shape {value.shape} is empty.")
    rows = moveaxis(widened(value), axes, range(-len(axes), 0)).reshape(value.size // size, size)
    share = as_tensor(q, rows.dtype)
    kept = [1 if n in axes else s for n, s in enumerate(value.shape) if keepdims or n not in axes]
    return value, rows, share.reshape(1, share.size), (*share.shape, *kept)


@fused
def percentile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The percentiles `q`, from 0 to 100, of `x` over `axis`: `quantile` at `q / 100`."""
    value = as_floats(x)
    return quantile(value, as_tensor(q, widened(value).dtype) / 100, axis, method, keepdims)


def median(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The middle value over `axis`, or the mean of the middle two. NaN if the data has a NaN."""
    return quantile(x, 0.5, axis, "midpoint", keepdims)


# Keras can compose the next four, but counts in the tensor's own dtype: bfloat16 skips 257.


@fused
def nanmean(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The mean of the elements that are not NaN."""
    value = as_floats(x)
    return _mean_where(~isnan(value), widened(value), axis, keepdims).astype(value.dtype)


@fused
def nanvar(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The variance of the elements that are not NaN."""
    value = as_floats(x)
    wide, is_present = widened(value), ~isnan(value)
    centred = where(is_present, wide - _mean_where(is_present, wide, axis, keepdims=True), 0)
    return _mean_where(is_present, centred**2, axis, keepdims).astype(value.dtype)


def _mean_where(is_present: Tensor, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    total = reductions.sum(where(is_present, x, 0), axis, keepdims)
    return total / reductions.sum(is_present, axis, keepdims)


@fused
def nanquantile(
    x: Any, q: Any, axis: Any = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile` of the elements that are not NaN. "nearest" rounds a tie to the even index."""
    value, rows, share, shape = _slices("nanquantile", x, q, axis, method, keepdims)
    count = reductions.sum(~isnan(rows), 1, keepdims=True)
    place = _snapped(share * (count - 1))  # NaN is sorted last
    result = _order_statistics(rows, round(place) if method == "nearest" else place, method)
    is_defined = (share >= 0) & (share <= 1) & (count > 0)
    return where(is_defined, result, math.nan).T.reshape(shape).astype(value.dtype)


@on_floats
def cov(x: Tensor, /) -> Tensor:
    """The sample covariance of each pair of rows. That of a single row is a scalar."""
    if x.ndim > 2:
        raise ValueError(f"cov takes at most 2 dimensions, not shape {x.shape}.")
    rows = x if x.ndim == 2 else x.reshape(1, x.size)
    centred = rows - reductions.mean(rows, 1, keepdims=True)
    result = centred @ centred.T / (rows.shape[1] - 1)
    return result.reshape(()) if len(rows) == 1 else result


@on_floats
def cdist(x: Tensor, y: Tensor, /) -> Tensor:
    """The Euclidean distance from each row of `x` to each row of `y`.

    Shapes (..., m, d) and (..., n, d) give (..., m, n). At a distance of zero the gradient is zero.
    """
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"cdist needs matrices with equally long rows, not {x.shape} and {y.shape}."
        )
    squares = reductions.sum((x[..., :, None, :] - y[..., None, :, :]) ** 2, -1)
    return where(squares == 0, 0, sqrt(where(squares == 0, 1, squares)))
