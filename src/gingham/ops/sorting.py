"""Sorting, as in NumPy: stable, with NaN last and both zeros equal.

The order is worked out on integer keys, and the values are then gathered, which gives the gradient.
"""

import operator
from typing import Any

from gingham.graph import dtypes
from gingham.graph.sorting import Argsort, Smallest
from gingham.ops import reductions
from gingham.ops.arguments import along, axis_of, bitcast, widened
from gingham.ops.floats import isnan, ordinals
from gingham.ops.gathering import gather_along, take_along_axis
from gingham.ops.shapes import moveaxis
from gingham.tracing import dispatch
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

__all__ = ["argsort", "in_top_k", "sort", "top_k"]


def sort_keys(x: Tensor) -> Tensor:
    """Signed integers in the order in which `x` sorts. `~keys` is the opposite order."""
    if x.dtype.kind == "u" and x.dtype.itemsize >= 4:
        signed = bitcast(x, f"int{8 * x.dtype.itemsize}")
        return signed ^ dtypes.extremes(signed.dtype)[0]
    if not dtypes.is_float(x.dtype):
        return x if x.dtype.itemsize >= 4 else x.astype(dtypes.INT32)
    keys = ordinals(widened(x))
    return where(isnan(x), dtypes.extremes(keys.dtype)[1], keys)


@fused
def argsort(x: Any, axis: int | None = -1) -> Tensor:
    """The int32 indices that sort `x` ascending along `axis`, or flattened if that is None.

    The sort is stable, with NaN last.
    """
    value, axis = along("argsort", x, axis)
    (order,) = dispatch.build(Argsort().unpack, sort_keys(moveaxis(value, axis, -1)))
    return moveaxis(order, -1, axis)


@fused
def sort(x: Any, axis: int | None = -1) -> Tensor:
    """`x` in ascending order along `axis`, or flattened if that is None. NaN comes last."""
    value, axis = along("sort", x, axis)
    return gather_along(value, argsort(value, axis), axis)


@fused
def top_k(x: Any, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis, largest first, as (values, int32 indices).

    NaN counts as the largest. Of equal elements, the earlier comes first.
    """
    value, count = as_tensor(x), operator.index(k)
    axis = axis_of("top_k", -1, value.ndim)
    size, keys = value.shape[axis], ~sort_keys(value)
    if not 0 <= count <= size:
        raise ValueError(f"top_k: k={count}, but the last axis of {value.shape} has {size}.")
    (places,) = dispatch.build(Smallest(count).unpack, keys)
    return gather_along(value, places, axis), places


@fused
def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    """Whether each target class is among the `k` best of its row of `predictions`.

    `predictions` is (..., classes), and `targets` is (...). It holds if fewer than `k` classes
    score higher, so ties count in the target's favour. It is false if the target's score is NaN.
    """
    scores = as_tensor(predictions)
    own = take_along_axis(scores, as_tensor(targets)[..., None], -1)
    return (reductions.sum(scores > own, -1) < k) & ~isnan(own[..., 0])
