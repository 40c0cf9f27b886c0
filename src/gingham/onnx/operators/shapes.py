"""Constants, and ops that only rearrange elements. Most suit arrays too, so shapes fold fast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import Array
from gingham.onnx.graphs import NotKnown
from gingham.onnx.operators.table import lowers, one_of
from gingham.onnx.values import (
    LARGEST_FOLDED,
    Operand,
    Value,
    dtype_of,
    integers,
    is_known,
    library,
    tensor,
)
from gingham.ops.arguments import cut
from gingham.ops.creation import MOST_POSITIONS, positions
from gingham.tracing import trace
from gingham.tracing.tensor import Tensor


@lowers("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Array:
    forms: list[tuple[Value, str | None]]
    forms = [(value, None), (sparse_value, None), (value_int, "i8"), (value_ints, "i8")]
    forms += [(value_float, "f4"), (value_floats, "f4")]
    (array,) = (np.asarray(x, dtype) for x, dtype in forms if x is not None)
    return array


@lowers("ConstantOfShape")
def filled(shape: Array, *, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), integers(shape))


@lowers("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Value:
    first, last, step = start.item(), limit.item(), delta.item()
    count = max(0, math.ceil((last - first) / step))
    if count > MOST_POSITIONS:
        raise ValueError(f"A tensor has at most {MOST_POSITIONS:,} elements.")
    wide = dtypes.widened(start.dtype)
    if count > LARGEST_FOLDED:
        if not trace.current():
            raise NotKnown
        return (positions((count,)).astype(wide) * step + first).astype(start.dtype)
    return (np.arange(count, dtype=wide) * step + first).astype(start.dtype)


@lowers("EyeLike")
def eye(x: Value, *, dtype: int = 0, k: int = 0) -> Array:
    rows, columns = x.shape
    return np.eye(rows, columns, k, dtype_of(dtype) if dtype else x.dtype)


@lowers("Identity")
def identity(x: Value) -> Value:
    return x


@lowers("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@lowers("Size")
def size_of(x: Value) -> Array:
    return np.array(x.size, np.int64)


@lowers("Reshape")
def reshape(x: Operand, shape: Array, *, allowzero: int = 0) -> Operand:
    sizes = [size if size or allowzero else x.shape[n] for n, size in enumerate(integers(shape))]
    return x.reshape(sizes)


@lowers("Flatten")
def flatten(x: Operand, *, axis: int = 1) -> Operand:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze")
def squeeze(x: Operand, axes: Array | None = None) -> Operand:
    return library(x).squeeze(x, None if axes is None or not axes.size else (*integers(axes),))


@lowers("Unsqueeze")
def unsqueeze(x: Operand, axes: Array) -> Operand:
    shape = list(x.shape)
    for axis in sorted(normalize_axis_tuple(integers(axes), x.ndim + axes.size)):
        shape.insert(axis, 1)
    return x.reshape(shape)


@lowers("Transpose")
def transpose(x: Operand, *, perm: Sequence[int] | None = None) -> Operand:
    return library(x).transpose(x, perm)


@lowers("Expand")
def expand(x: Operand, shape: Array) -> Operand:
    return library(x).broadcast_to(x, np.broadcast_shapes(x.shape, integers(shape)))


@lowers("Tile", since=6)
def tile(x: Tensor, repeats: Array) -> Tensor:
    return ops.tile(x, integers(repeats))


@lowers("Concat")
def concatenate(*pieces: Operand, axis: int) -> Operand:
    full = [x for x in pieces if x.size or x.ndim == max(y.ndim for y in pieces)]
    return full[0] if len(full) == 1 else library(full[0]).concatenate(full, axis)


def pieces_of(x: Operand, axis: int, sizes: Sequence[int]) -> list[Operand]:
    """`x` cut along an axis into pieces of these sizes."""
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"Pieces of {list(sizes)} do not make up axis {axis}.")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [cut(x, axis, start, stop) for start, stop in edges]


@lowers("Split")
def split(
    x: Operand, split: Array | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Operand, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    size, count = x.shape[axis], num_outputs or outputs
    if split is not None and split.size:
        return tuple(pieces_of(x, axis, integers(split)))
    each = -(-size // count)
    return tuple(cut(x, axis, n * each, (n + 1) * each) for n in range(outputs))


@lowers("Slice")
def sliced(
    x: Operand, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Operand:
    key = [slice(None)] * x.ndim
    along = range(starts.size) if axes is None else integers(axes)
    strides = [1] * starts.size if steps is None else integers(steps)
    for axis, start, end, step in zip(
        along, integers(starts), integers(ends), strides, strict=True
    ):
        if step < 0 and end in (
            2**31 - 1,
            2**63 - 1,
        ):  # ONNX Runtime's "to the end"
            end = -x.shape[axis] - 1
        # Going backwards from before the first element, Python takes nothing and ONNX that one.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@lowers("Pad", since=2)
def pad(
    x: Tensor,
    pads: Array,
    value: Value = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    one_of("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else integers(axes)] = pads.reshape(2, -1).T
    crops, widths = np.maximum(-widths, 0).tolist(), np.maximum(widths, 0)
    kept = tuple(slice(before, -after or None) for before, after in crops)
    if mode != "constant":
        return ops.pad(x[kept], widths, mode)
    is_zero = value is None or (is_known(value) and not value.any())
    y = ops.pad(x, widths, mode, None if is_zero else tensor(value).reshape(()).astype(x.dtype))
    return y[kept] if np.any(crops) else y


@lowers("Trilu")
def triangle(x: Tensor, k: Value = None, *, upper: int = 1) -> Tensor:
    diagonals = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    edge = 0 if k is None else tensor(k).reshape(())
    return ops.where(diagonals >= edge if upper else diagonals <= edge, x, ops.zeros((), x.dtype))


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    forms = {
        "DCR": ((b, b, c // b**2), (0, 3, 4, 1, 5, 2)),
        "CRD": ((c // b**2, b, b), (0, 1, 4, 2, 5, 3)),
    }
    depth, order = one_of("mode", mode, forms)
    return ops.transpose(x.reshape(n, *depth, h, w), order).reshape(n, c // b**2, h * b, w * b)


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, c, h, w), b = x.shape, blocksize
    order = one_of("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(n, c, h // b, b, w // b, b)
    return ops.transpose(blocks, order).reshape(n, c * b * b, h // b, w // b)
