"""Gathers and scatters. An index out of range fails the run, as it does in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import Array
from gingham.onnx.graphs import Context
from gingham.onnx.operators.table import lowers, one_of
from gingham.onnx.values import LARGEST_FOLDED, Operand, Value, is_known, tensor
from gingham.ops import gathering
from gingham.ops.creation import positions
from gingham.ops.updates import put_rows
from gingham.tracing.tensor import Tensor

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


def checked(indices: Value, size: int, context: Context) -> Tensor:
    """Indices into an axis of `size`, as int32 that count from the front."""
    inside = (indices >= -size) & (indices < size)
    context.require(inside, f"An index is out of range for an axis of {size}.")
    if is_known(indices) and indices.size <= LARGEST_FOLDED:
        return tensor(np.asarray(np.where(indices < 0, indices + size, indices), np.int32))
    return gathering.from_the_front(tensor(indices).astype(dtypes.INT32), size)


@lowers("Gather")
def gather(x: Operand, indices: Value, *, axis: int = 0, context: Context) -> Operand:
    axis = normalize_axis_index(axis, x.ndim)
    if is_known(x):
        return np.take(x, indices, axis)
    if is_known(indices) and not indices.ndim:
        return x[(*[slice(None)] * axis, int(indices))]
    return gathering.gather_on(x, checked(indices, x.shape[axis], context), axis)


def _elements(x: Tensor, indices: Value, axis: int, context: Context) -> list[Tensor]:
    """The coordinates in `x` of each element that `indices` picks along an axis."""
    axis = normalize_axis_index(axis, x.ndim)
    pairs = enumerate(zip(indices.shape, x.shape, strict=True))
    if any(n != axis and have > most for n, (have, most) in pairs):
        raise ValueError("The indices are larger than the data.")
    picked = checked(indices, x.shape[axis], context)
    return [picked if n == axis else positions(indices.shape, n) for n in range(x.ndim)]


@lowers("GatherElements")
def gather_elements(x: Tensor, indices: Value, *, axis: int = 0, context: Context) -> Tensor:
    return gathering.gather(x, _elements(x, indices, axis, context))


def _tuples(indices: Value, sizes: Sequence[int], context: Context) -> list[Tensor]:
    return [checked(indices[..., n], sizes[n], context) for n in range(indices.shape[-1])]


@lowers("GatherND")
def gather_nd(x: Tensor, indices: Value, *, batch_dims: int = 0, context: Context) -> Tensor:
    batch = [positions(indices.shape[:-1], n) for n in range(batch_dims)]
    return gathering.gather(x, [*batch, *_tuples(indices, x.shape[batch_dims:], context)])


def _scatter(x: Tensor, at: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    how = one_of("reduction", reduction, _REDUCTIONS)
    lead = updates.shape[: updates.ndim - (x.ndim - len(at))]
    rows = gathering.row_numbers(at, x.shape[: len(at)]) if at else ops.zeros((), dtypes.INT32)
    rows = ops.broadcast_to(rows, lead)
    if reduction != "mean":
        return put_rows(x, len(at), rows, updates, how)
    is_float = dtypes.is_float(x.dtype)
    wide = dtypes.widened(x.dtype) if is_float else np.dtype(f"{x.dtype.kind}8")
    sums = put_rows(x.astype(wide), len(at), rows, updates, how)
    counts = put_rows(ops.ones(x.shape, wide), len(at), rows, 1, how)
    return (sums / counts if is_float else sums // counts).astype(x.dtype)


@lowers("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor,
    indices: Value,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
    context: Context,
) -> Tensor:
    return _scatter(x, _elements(x, indices, axis, context), updates, reduction)


@lowers("ScatterND")
def scatter_nd(
    x: Tensor, indices: Value, updates: Tensor, *, reduction: str = "none", context: Context
) -> Tensor:
    return _scatter(x, _tuples(indices, x.shape, context), updates, reduction)


def written_at(cache: Tensor, update: Tensor, places: Tensor, axis: int) -> Tensor:
    """The cache with `update[b, ..., s]` at `places[b, s]` along `axis`."""
    lead = update.shape[: axis + 1]
    along = places.reshape(len(places), *[1] * (axis - 1), lead[-1])
    rows = gathering.row_numbers(
        [*[positions(lead, n) for n in range(axis)], along], cache.shape[: axis + 1]
    )
    return put_rows(cache, axis + 1, ops.broadcast_to(rows, lead), update, unique=True)


@lowers("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Value = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    context: Context,
) -> Tensor:
    axis = normalize_axis_index(axis, cache.ndim)
    size, count = cache.shape[axis], update.shape[axis]
    starts = np.zeros(len(cache), np.int32) if starts is None else starts
    if not one_of("mode", mode, {"linear": False, "circular": True}):
        context.require((starts >= 0) & (starts + count <= size), "The cache is full.")
    places = tensor(starts).astype(dtypes.INT32)[:, None] + positions((count,))
    return written_at(cache, update, places % size, axis)


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Array, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = int(depth.item()), normalize_axis_index(axis, indices.ndim + 1)
    places = indices.astype(dtypes.INT32) if dtypes.is_float(indices.dtype) else indices
    places = gathering.from_the_front(gathering.as_indices("OneHot", places), count)
    is_hot = ops.expand_dims(places, axis) == positions((count,) * (indices.ndim + 1), axis)
    return ops.where(is_hot, values[1], values[0])


def reversed_in_time(x: Tensor, lengths: Tensor) -> Tensor:
    """(time, batch, ...) with the first `lengths[b]` steps of each sequence in reverse."""
    time, ends = positions(x.shape[:2], 0), lengths.astype(dtypes.INT32)
    return gathering.gather(
        x, [ops.where(time < ends, ends - 1 - time, time), positions(x.shape[:2], 1)]
    )


@lowers("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    axes = time_axis, batch_axis
    return ops.moveaxis(reversed_in_time(ops.moveaxis(x, axes, (0, 1)), lengths), (0, 1), axes)


@lowers("TopK")
def top_k(
    x: Tensor, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    rows = ops.moveaxis(x, axis, -1)
    keys = rows if largest else -rows if dtypes.is_float(x.dtype) else ~rows
    places = ops.top_k(keys, int(k.item()))[1]
    values = gathering.gather_along(rows, places, x.ndim - 1)
    return ops.moveaxis(values, -1, axis), ops.moveaxis(places, -1, axis).astype(dtypes.INT64)
