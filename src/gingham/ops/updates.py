"""Writing at places that are computed on the device, and windows whose offsets are.

Each op works out row numbers for `Scatter`, which applies updates in order and drops those that
are out of range.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham.graph.dtypes import Shape
from gingham.graph.movement import Scatter
from gingham.ops.creation import positions, zeros
from gingham.ops.elementwise import clip
from gingham.ops.gathering import (
    as_indices,
    as_table,
    from_the_front,
    gather,
    is_inside,
    row_numbers,
)
from gingham.ops.shapes import unstack
from gingham.tracing import dispatch
from gingham.tracing.box import Box
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.layout import as_shape, broadcast_to
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

__all__ = ["scatter", "scatter_update", "slice", "slice_update"]

REDUCTIONS = (None, "add", "mul", "max", "min")


def put_rows(
    x: Tensor, axes: int, rows: Tensor, updates: Any, how: str | None = None, unique: bool = False
) -> Tensor:
    """`x` with `updates` scattered to `rows`, which are flat indices into its first `axes` axes.

    `how` is as in `Scatter`, and `unique` promises that no row repeats.
    """
    table = as_table(x, axes)
    spread = broadcast_to(as_tensor(updates, x.dtype), rows.shape + x.shape[axes:])
    operands = table, rows.reshape(rows.size), spread.reshape(rows.size, table.shape[1])
    return dispatch.apply(Scatter(how, int(unique)), *operands).reshape(x.shape)


def rows_inside(coordinates: Sequence[Tensor], shape: Shape) -> Tensor:
    """The row numbers of these coordinates, and -1 where one is out of range."""
    rows = row_numbers(coordinates, shape)
    for index, size in zip(coordinates, shape, strict=True):
        rows = where(is_inside(index, size), rows, -1)
    return rows


@fused
def scatter_update(x: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    """A copy of `x` with `updates` written at `indices`, or combined with what is there.

    `indices` is (..., n), with coordinates on the first n axes of `x`. `updates` broadcasts to
    `(..., *x.shape[n:])`. A negative index counts from the end, and an update out of range is
    dropped. `reduction` is "add", "mul", "max" or "min"; with none, the last update of an element
    stays.

    >>> ops.scatter_update([[1, 2], [3, 4]], [[0, 1], [1, 0]], [20, 30]).tolist()
    [[1, 20], [30, 4]]
    >>> ops.scatter_update([[1, 2], [3, 4]], [[1], [1]], 10, "add").tolist()
    [[1, 2], [23, 24]]
    """
    value, places = as_tensor(x), as_indices("scatter", indices)
    if reduction not in REDUCTIONS:
        raise ValueError(f"scatter: Unsupported reduction {reduction!r}; use one of {REDUCTIONS}.")
    if not places.ndim or not 0 < places.shape[-1] <= value.ndim:
        raise ValueError(f"scatter: indices of shape {places.shape} do not fit {value.shape}.")
    sizes = value.shape[: places.shape[-1]]
    at = list(map(from_the_front, unstack(places, axis=-1), sizes))
    return put_rows(value, len(sizes), rows_inside(at, sizes), updates, reduction)


@fused
def scatter(indices: Any, values: Any, shape: Any) -> Tensor:
    """A tensor of zeros of `shape`, with `values` added at `indices`, as in `scatter_update`.

    >>> ops.scatter([[0], [2], [2]], [1, 2, 3], (4,)).tolist()
    [1, 0, 5, 0]
    """
    updates = as_tensor(values)
    return scatter_update(zeros(shape, updates.dtype), indices, updates, "add")


def _offsets(op: str, x: Tensor, start_indices: Any, window: Shape) -> list[int | Tensor]:
    """A window's start on each axis, made non-negative and clamped so that the window fits."""
    given = start_indices if isinstance(start_indices, Sequence | np.ndarray) else None
    starts = unstack(start_indices) if given is None else list(given)
    fits = all(0 <= part <= size for part, size in zip(window, x.shape, strict=False))
    if not fits or not len(starts) == len(window) == x.ndim:
        raise ValueError(
            f"{op}: a window of shape {window} with {len(starts)} offsets does not fit {x.shape}."
        )

    def offset(start: Any, part: int, size: int) -> int | Tensor:
        if part == size:
            return 0
        if isinstance(start, int | np.integer):
            return min(max(int(start) + size * int(start < 0), 0), size - part)
        return clip(from_the_front(as_indices(op, start).reshape(()), size), 0, size - part)

    return list(map(offset, starts, window, x.shape))


def _window(x: Tensor, offsets: Sequence[int | Tensor], window: Shape) -> list[Tensor]:
    """The window's coordinates on as few leading axes as will do, so that rows are long."""
    axes = max([n + 1 for n in range(x.ndim) if window[n] != x.shape[n]], default=1)
    # A number goes in as data, so that a Python loop over offsets compiles one program.
    data = [as_tensor(np.int32(at)) if isinstance(at, int) else at for at in offsets]
    return [positions(window[:axes], n) + data[n] for n in range(axes)]


@fused
def slice(x: Any, start_indices: Any, shape: Any) -> Tensor:
    """The block of `x` that has `shape` and starts at `start_indices`, which may be tensors.

    A negative start counts from the end. A block that would stick out is moved back inside. A size
    of -1 takes the rest of the axis, and needs a constant start.

    >>> ops.slice([0, 1, 2, 3, 4], [4], [2]).tolist()
    [3, 4]
    """
    value, window = as_tensor(x), as_shape(shape)
    if -1 in window and len(window) == len(start_indices) == value.ndim:
        axes = zip(window, start_indices, value.shape, strict=True)
        window = tuple(len(range(size)[at:]) if part == -1 else part for part, at, size in axes)
    offsets = _offsets("slice", value, start_indices, window)
    constants = [at for at in offsets if isinstance(at, int)]
    if len(constants) < len(offsets):
        return gather(value, _window(value, offsets, window), run=1)
    box = Box()
    output = box.indices(*window)
    return box.sum(output, (value, [i + at for i, at in zip(output, constants, strict=True)]))


@fused
def slice_update(x: Any, start_indices: Any, updates: Any) -> Tensor:
    """A copy of `x` with the block that starts at `start_indices` replaced by `updates`.

    `updates` has the rank of `x`. The starts may be tensors, and are read as in `slice`.
    """
    value = as_tensor(x)
    new = as_tensor(updates, value.dtype)
    offsets = _offsets("slice_update", value, start_indices, new.shape)
    if new.shape == value.shape:
        return new.reshape(new.shape)
    at = _window(value, offsets, new.shape)
    return put_rows(value, len(at), row_numbers(at, value.shape[: len(at)]), new, unique=True)
