"""Making, reshaping, joining and indexing tensors.

`tf.shape` gives a tensor of TensorFlow's, since our shapes are always known. Arithmetic on sizes
is then done once, while a step is traced, and is no part of the step.
"""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as tf

from gingham import ops
from gingham.graph.dtypes import DType
from gingham.graph.movement import Identity
from gingham.ops import nn
from gingham.tracing import dispatch
from gingham.tracing.conversion import as_tensor, promoted
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow.table import Static, row, same

same("", {"stop_gradient": ops.stop_gradient})


def _listed(sizes: Static) -> list[int]:
    return list(sizes) if isinstance(sizes, list) else [sizes]


@row("is_tensor")
def is_tensor(x: Any) -> bool:
    return not isinstance(x, list | tuple)


@row("shape")
def shape(input: Tensor, out_type: Any) -> Any:
    return tf.constant(list(input.shape), out_type or tf.int32)


@row("size")
def size(input: Tensor, out_type: Any) -> Any:
    return tf.constant(input.size, out_type or tf.int32)


@row("rank")
def rank(input: Tensor) -> Any:
    return tf.constant(input.ndim)


@row("convert_to_tensor")
def convert_to_tensor(value: Any, dtype: DType | None, dtype_hint: Any) -> Tensor:
    return as_tensor(value, dtype)


@row("constant")
def constant(value: Any, dtype: DType | None, shape: Static) -> Tensor:
    x = ops.stop_gradient(as_tensor(value, dtype))
    if shape is None:
        return x
    return ops.broadcast_to(x.reshape(()), shape) if x.size == 1 else x.reshape(shape)


@row("cast")
def cast(x: Tensor, dtype: DType) -> Tensor:
    return x.astype(dtype)


@row("identity")
def identity(input: Tensor) -> Tensor:
    return dispatch.apply(Identity(), input)


@row("ensure_shape")
def ensure_shape(x: Tensor, shape: Any) -> Tensor:
    tf.TensorShape(list(x.shape)).assert_is_compatible_with(shape)
    return x


@row("zeros")
def zeros(shape: Static, dtype: DType) -> Tensor:
    return ops.zeros(_listed(shape), dtype)


@row("ones")
def ones(shape: Static, dtype: DType) -> Tensor:
    return ops.ones(_listed(shape), dtype)


@row("zeros_like")
def zeros_like(input: Tensor, dtype: DType | None) -> Tensor:
    return ops.zeros_like(input, dtype)


@row("ones_like")
def ones_like(input: Tensor, dtype: DType | None) -> Tensor:
    return ops.ones_like(input, dtype)


@row("fill")
def fill(dims: Static, value: Tensor) -> Tensor:
    return ops.broadcast_to(value, _listed(dims))


@row("range")
def arange(start: Static, limit: Static, delta: Static, dtype: DType | None) -> Tensor:
    return ops.arange(start, limit, delta, dtype)


@row("linspace")
def linspace(start: Any, stop: Any, num: Static, axis: Static) -> Any:
    first, last = promoted(start, stop)
    return ops.linspace(first, last, num, axis=axis)


@row("meshgrid")
def meshgrid(args: Any, indexing: str | None) -> list[Tensor]:
    return list(ops.meshgrid(*args, indexing=indexing or "xy"))


@row("one_hot")
def one_hot(
    indices: Tensor, depth: Static, on_value: Any, off_value: Any, axis: Static, dtype: DType | None
) -> Tensor:
    given = [x for x in (on_value, off_value) if x is not None]
    result = dtype or (promoted(*given)[0].dtype if given else "float32")
    on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
    is_hot = nn.one_hot(indices, depth, -1 if axis is None else axis, "bool")
    return ops.where(is_hot, as_tensor(on, result), as_tensor(off, result))


@row("sequence_mask")
def sequence_mask(lengths: Tensor, maxlen: Static, dtype: DType) -> Tensor:
    longest = int(ops.max(lengths)) if maxlen is None else maxlen
    return (ops.arange(longest) < lengths[..., None]).astype(dtype)


@row("reshape")
def reshape(tensor: Tensor, shape: Static) -> Tensor:
    return ops.reshape(tensor, _listed(shape))


@row("expand_dims")
def expand_dims(input: Tensor, axis: Static) -> Tensor:
    return ops.expand_dims(input, _listed(axis)[0])


@row("squeeze")
def squeeze(input: Tensor, axis: Static) -> Tensor:
    return ops.squeeze(input, None if axis == [] else axis)


@row("transpose")
def transpose(a: Tensor, perm: Static, conjugate: bool) -> Tensor:
    return ops.transpose(a, perm)


@row("broadcast_to")
def broadcast_to(input: Tensor, shape: Static) -> Tensor:
    return ops.broadcast_to(input, shape)


@row("concat")
def concat(values: Any, axis: Static) -> Tensor:
    is_many = isinstance(values, list | tuple)
    return ops.concatenate(promoted(*values), axis) if is_many else as_tensor(values)


@row("stack")
def stack(values: Any, axis: Static) -> Tensor:
    return ops.stack(promoted(*values), axis)


@row("unstack")
def unstack(value: Tensor, num: Static, axis: Static) -> list[Tensor]:
    return list(ops.unstack(value, num, axis))


@row("split")
def split(value: Tensor, num_or_size_splits: Static, axis: Static, num: Any) -> list[Tensor]:
    if not isinstance(sizes := num_or_size_splits, list):
        return list(ops.split(value, sizes, axis))
    sizes = [value.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes]
    if sum(sizes) != value.shape[axis]:
        raise ValueError(f"tf.split: sizes {sizes} do not add up to axis {axis} of {value.shape}.")
    return list(ops.split(value, list(itertools.accumulate(sizes))[:-1], axis))


@row("tile")
def tile(input: Tensor, multiples: Static) -> Tensor:
    return ops.tile(input, multiples)


@row("repeat")
def repeat(input: Tensor, repeats: Static, axis: Static) -> Tensor:
    return ops.repeat(input, repeats, axis)


@row("reverse")
def reverse(tensor: Tensor, axis: Static) -> Tensor:
    return ops.flip(tensor, axis)


@row("roll")
def roll(input: Tensor, shift: Any, axis: Static) -> Tensor:
    return ops.roll(input, shift, axis)


@row("pad", "compat.v1.pad")
def pad(tensor: Tensor, paddings: Static, mode: str, constant_values: Any) -> Tensor:
    is_zero = isinstance(constant_values, int | float) and not constant_values
    return ops.pad(tensor, paddings, mode.lower(), None if is_zero else constant_values)


@row("slice")
def block(input_: Tensor, begin: Any, size: Static) -> Tensor:
    return ops.slice(input_, [x if isinstance(x, Tensor) else int(x) for x in begin], size)


@row("where")
def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    if x is None and y is None:
        return ops.stack(list(ops.nonzero(condition)), axis=-1).astype("int64")
    return ops.where(condition, x, y)


@row("boolean_mask")
def boolean_mask(tensor: Tensor, mask: Tensor, axis: Static) -> Tensor:
    return tensor[(*[slice(None)] * (axis or 0), mask.astype("bool"))]


@row("gather", "compat.v1.gather")
def gather(params: Tensor, indices: Tensor, axis: Static, batch_dims: int) -> Tensor:
    batch_dims += indices.ndim * (batch_dims < 0)
    axis = batch_dims if axis is None else axis % params.ndim
    if not batch_dims:
        return ops.take(params, indices, axis)
    rows = ops.moveaxis(params, axis, batch_dims)
    picked = gather_nd(rows, indices[..., None], batch_dims)
    between = range(indices.ndim, indices.ndim + axis - batch_dims)
    return ops.moveaxis(picked, list(between), list(range(batch_dims, axis)))


@row("gather_nd")
def gather_nd(params: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    batch = [
        ops.arange(n).reshape((n,) + (1,) * (indices.ndim - axis - 2))
        for axis, n in enumerate(indices.shape[:batch_dims])
    ]
    return params[(*batch, *ops.unstack(indices, axis=-1))]


@row("scatter_nd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Static) -> Tensor:
    return ops.scatter_update(ops.zeros(shape, updates.dtype), indices, updates, "add")


@row("tensor_scatter_nd_update")
def scatter_update(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return ops.scatter_update(tensor, indices, updates.astype(tensor.dtype))


@row("tensor_scatter_nd_add")
def scatter_add(tensor: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return ops.scatter_update(tensor, indices, updates.astype(tensor.dtype), "add")
