"""Reading at indices that are computed on the device. Each op finds row numbers for `Gather`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.graph import dtypes
from gingham.graph.affine import strides
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Gather
from gingham.ops.arguments import along, axes_of, cut
from gingham.ops.creation import MOST_POSITIONS, positions
from gingham.ops.elementwise import clip
from gingham.ops.shapes import expand_dims, ravel
from gingham.tracing import dispatch
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.layout import as_shape, broadcast_to, concatenate
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

__all__ = ["repeat", "roll", "take", "take_along_axis", "unravel_index"]


def as_indices(op: str, indices: Any) -> Tensor:
    """Integer indices as int32. One that is too large for int32 stays out of every range."""
    value = as_tensor(indices)
    if dtypes.is_float(value.dtype) and value.size:
        raise TypeError(f"{op} needs integer indices, not {value.dtype}.")
    if not np.can_cast(value.dtype, dtypes.INT32):
        value = clip(value, -MOST_POSITIONS, MOST_POSITIONS)
    return value.astype(dtypes.INT32)


def from_the_front(index: Tensor, size: int) -> Tensor:
    return where(index < 0, index + size, index)


def is_inside(index: Tensor, size: int) -> Tensor:
    return (index >= 0) & (index < size)


def as_table(x: Tensor, axes: int) -> Tensor:
    """`x` as a matrix, with its first `axes` axes flattened into the rows."""
    rows = math.prod(x.shape[:axes])
    if rows > MOST_POSITIONS:
        raise ValueError(f"Shape {x.shape} has too many places to index; split it below 2**31.")
    return x.reshape(rows, math.prod(x.shape[axes:]))


def row_numbers(coordinates: Sequence[Tensor], shape: Shape) -> Tensor:
    first, *others = (i * stride for i, stride in zip(coordinates, strides(shape), strict=True))
    return sum(others, first)


def gather(x: Tensor, coordinates: Sequence[Tensor], run: int = 0) -> Tensor:
    """`x[i, j, ...]` on the leading axes, for int32 coordinates known to be in range.

    `run` promises that a place repeats only within runs of so many, as in `Scatter`.
    """
    count = len(coordinates)
    rows = row_numbers(coordinates, x.shape[:count])
    picked = dispatch.apply(Gather(run), as_table(x, count), rows)
    return picked.reshape(rows.shape + x.shape[count:])


def gather_on(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take` without its checks, for int32 indices known to be in range."""
    shape = x.shape[:axis] + index.shape
    return gather(x, [*[positions(shape, n) for n in range(axis)], index], index.size)


def gather_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`take_along_axis` without its checks, for int32 indices known to be in range."""
    at = [index if n == axis else positions(x.shape, n) for n in range(x.ndim)]
    shape = np.broadcast_shapes(*[x.shape for x in at])
    return gather(x, at, math.prod(shape[axis:]) if shape[:axis] == x.shape[:axis] else 0)


def _or_glaring(inside: Tensor, x: Tensor) -> Tensor:
    """`x` where `inside`, and elsewhere NaN or an extreme integer, so that a bad index shows."""
    low, high = dtypes.extremes(x.dtype)
    return where(inside, x, math.nan if dtypes.is_float(x.dtype) else low or high)


@fused
def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or its elements in flat order if that is None.

    The axes of `indices` replace `axis`. A negative index counts from the end. One that is still
    out of range raises no error: it gives NaN, the lowest signed or highest unsigned integer, or
    True.

    >>> ops.take([10.0, 20.0, 30.0], [0, -1, 3]).tolist()
    [10.0, 30.0, nan]
    """
    value, axis = along("take", x, axis)
    size = value.shape[axis]
    index = from_the_front(as_indices("take", indices), size)
    inside = is_inside(index, size).reshape(index.shape + (1,) * (value.ndim - axis - 1))
    return _or_glaring(inside, gather_on(value, clip(index, 0, size - 1), axis))


@fused
def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The elements of `x` that `indices` picks along `axis`, separately for each row.

    `indices` has the rank of `x`, and broadcasts against it on the other axes. With None for the
    axis, `x` is flattened. Negative and out-of-range indices are as in `take`.

    >>> ops.take_along_axis([[1, 2, 3], [4, 5, 6]], [[2], [0]], axis=1).tolist()
    [[3], [4]]
    """
    value, axis = along("take_along_axis", x, axis)
    index = from_the_front(as_indices("take_along_axis", indices), value.shape[axis])
    pairs = enumerate(zip(value.shape, index.shape, strict=False))
    if index.ndim != value.ndim or any(
        n != axis and a != b and 1 not in (a, b) for n, (a, b) in pairs
    ):
        raise ValueError(
            f"take_along_axis: indices of shape {index.shape} do not fit shape {value.shape} "
            f"along axis {axis}."
        )
    size = value.shape[axis]
    return _or_glaring(is_inside(index, size), gather_along(value, clip(index, 0, size - 1), axis))


@fused
def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """`x` with each element repeated in place along `axis`, or flattened first if that is None.

    `repeats` is one count, or one for each element along the axis. It decides the shape, so inside
    a compiled function it must be a constant.
    """
    value, axis = along("repeat", x, axis)
    before, size, after = value.shape[:axis], value.shape[axis], value.shape[axis + 1 :]
    counts = np.asarray(repeats).ravel()
    if len(counts) not in (1, size) or (counts < 0).any():
        raise ValueError(f"repeat needs one count or {size}, none negative, not {counts}.")
    if len(counts) != 1:
        return gather_on(value, as_tensor(np.repeat(np.arange(size), counts), dtypes.INT32), axis)
    (count,) = as_shape(counts)
    copies = broadcast_to(expand_dims(value, axis + 1), (*before, size, count, *after))
    return copies.reshape((*before, size * count, *after))


@fused
def roll(x: Any, shift: Any, axis: Any = None) -> Tensor:
    """`x` shifted cyclically by `shift` towards the end of `axis`, or in flat order for None.

    Both may be sequences. `shift` may be a tensor that is known only when the program runs.
    """
    value = as_tensor(x)
    if axis is None:
        return roll(ravel(value), shift, 0).reshape(value.shape)
    axes = [axes_of("roll", n, value.ndim)[0] for n in as_shape(axis)]
    is_many = isinstance(shift, Sequence) or len(getattr(shift, "shape", ())) > 0
    shifts = list(shift) if is_many else [shift]
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise ValueError(f"roll: there are {len(shifts)} shifts for {len(axes)} axes.")
    for by, n in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        size = value.shape[n]
        if not isinstance(by, int | np.integer):
            value = gather_on(value, (positions((size,)) - as_indices("roll", by)) % size, n)
        elif size and (edge := -int(by) % size):
            value = concatenate([cut(value, n, edge, None), cut(value, n, 0, edge)], n)
    return value


@fused
def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    """The coordinates in `shape` of row-major flat indices, as a tensor for each axis.

    Unlike in NumPy, a negative index counts from the end, and one out of range is clamped.
    """
    flat, sizes = as_tensor(indices), as_shape(shape)
    total = math.prod(sizes)
    index = flat if flat.dtype.itemsize == 8 else as_indices("unravel_index", flat)
    index = clip(from_the_front(index, total), 0, total - 1)
    axes = zip(sizes, strides(sizes), strict=True)
    return tuple((index // stride % size).astype(flat.dtype) for size, stride in axes)
