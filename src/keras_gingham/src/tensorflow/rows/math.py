"""`tf.math`, and the part of `tf.experimental.numpy` that means the same as our ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import DType
from gingham.ops import nn
from gingham.tracing.conversion import promoted
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow.table import Static, row, same, unsupported

_SAME = "add subtract multiply negative square sqrt rsqrt exp expm1 log log1p sin cos tan sinh cosh"
_SAME += " tanh erf erfc erfinv floor ceil round sign reciprocal equal not_equal less less_equal"
_SAME += " greater greater_equal logical_and logical_or logical_not logical_xor divide_no_nan"
_RENAMED = {"pow": "power", "floordiv": "floor_divide", "floormod": "mod"}
_RENAMED |= {"is_nan": "isnan", "is_inf": "isinf", "is_finite": "isfinite", "rint": "round"}
_RENAMED |= {f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_NUMPY = "add subtract multiply square sqrt exp log sin cos tanh matmul dot"

same("math.", {name: getattr(ops, name) for name in _SAME.split()})
same("math.", {name: getattr(ops, ours) for name, ours in _RENAMED.items()})
same("math.", {name: getattr(nn, name) for name in ("sigmoid", "softplus", "log_sigmoid")})
same("experimental.numpy.", {name: getattr(ops, name) for name in _NUMPY.split()})


@row("math.abs")
def absolute(x: Tensor) -> Tensor:
    return ops.where(x == 0, 0, abs(x))  # the slope at zero is zero


@row("math.maximum")
def maximum(x: Any, y: Any) -> Tensor:
    a, b = promoted(x, y)
    return ops.where((a >= b) | (a != a), a, b)  # in a tie, `x` gets the whole gradient


@row("math.minimum")
def minimum(x: Any, y: Any) -> Tensor:
    a, b = promoted(x, y)
    return ops.where((a <= b) | (a != a), a, b)


same("experimental.numpy.", {"absolute": absolute, "maximum": maximum, "minimum": minimum})


@row("clip_by_value")
def clip_by_value(t: Tensor, clip_value_min: Any, clip_value_max: Any) -> Tensor:
    return maximum(minimum(t, clip_value_max), clip_value_min).astype(t.dtype)


@row("math.divide", "math.truediv")
def divide(x: Any, y: Any) -> Tensor:
    a, b = promoted(x, y)
    is_wide_integer = dtypes.is_integer(a.dtype) and a.dtype.itemsize > 2
    return a.astype("float64") / b.astype("float64") if is_wide_integer else a / b


@row("math.squared_difference")
def squared_difference(x: Any, y: Any) -> Tensor:
    return ops.square(ops.subtract(x, y))


@row("math.scalar_mul")
def scalar_mul(scalar: Any, x: Tensor) -> Tensor:
    return ops.multiply(x, scalar)


@row("math.multiply_no_nan")
def multiply_no_nan(x: Any, y: Any) -> Tensor:
    return ops.where(ops.equal(y, 0), 0, ops.multiply(x, y))


@row("math.xlogy")
def xlogy(x: Any, y: Any) -> Tensor:
    is_zero = ops.equal(x, 0)
    return ops.where(is_zero, 0, ops.log(ops.where(is_zero, 1, y)) * x)


@row("math.add_n")
def add_n(inputs: Any) -> Tensor:
    first, *rest = promoted(*inputs)
    return sum(rest, first)


def _reduction(name: str, op: Callable[..., Tensor]) -> None:
    @row(f"math.reduce_{name}")
    def reduce(input_tensor: Tensor, axis: Static, keepdims: bool) -> Tensor:
        return op(input_tensor, axis, bool(keepdims)).astype(input_tensor.dtype)


def _numpy_reduction(name: str, op: Callable[..., Tensor]) -> None:
    @row(f"experimental.numpy.{name}")
    def reduce(a: Tensor, axis: Static, keepdims: bool) -> Tensor:
        return op(a, axis, bool(keepdims))


for _name in ("sum", "mean", "prod", "max", "min", "all", "any", "std", "logsumexp"):
    _reduction(_name, getattr(ops, _name))
_reduction("variance", ops.var)
_reduction("euclidean_norm", lambda x, *how: ops.sqrt(ops.sum(x * x, *how)))
for _name in ("sum", "mean", "max", "min"):
    _numpy_reduction(_name, getattr(ops, _name))


@row("math.count_nonzero")
def count_nonzero(input: Tensor, axis: Static, keepdims: bool, dtype: DType) -> Tensor:
    return ops.sum(input != 0, axis, bool(keepdims)).astype(dtype)


@row("math.argmax")
def argmax(input: Tensor, axis: Static, output_type: DType) -> Tensor:
    return ops.argmax(input, axis or 0).astype(output_type)


@row("math.argmin")
def argmin(input: Tensor, axis: Static, output_type: DType) -> Tensor:
    return ops.argmin(input, axis or 0).astype(output_type)


def _running(name: str, op: Callable[..., Tensor], start: int) -> None:
    @row(f"math.{name}")
    def run(x: Tensor, axis: Static, exclusive: bool, reverse: bool) -> Tensor:
        terms = ops.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        if exclusive:
            terms = ops.concatenate([ops.full_like(terms[:1], start), terms[:-1]])
        return ops.moveaxis(op(terms, 0)[:: -1 if reverse else 1], 0, axis).astype(x.dtype)


_running("cumsum", ops.cumsum, 0)
_running("cumprod", ops.cumprod, 1)


@row("math.l2_normalize")
def l2_normalize(x: Tensor, axis: Static, epsilon: float) -> Tensor:
    return x * ops.rsqrt(maximum(ops.sum(x * x, axis, keepdims=True), epsilon))


@row("math.unsorted_segment_sum")
def segment_sum(data: Tensor, segment_ids: Tensor, num_segments: Static) -> Tensor:
    return ops.segment_sum(data, segment_ids, num_segments)


@row("math.unsorted_segment_mean")
def segment_mean(data: Tensor, segment_ids: Tensor, num_segments: Static) -> Tensor:
    ones = ops.ones(segment_ids.shape + (1,) * (data.ndim - segment_ids.ndim), data.dtype)
    counts = ops.maximum(ops.segment_sum(ones, segment_ids, num_segments), 1)
    return ops.segment_sum(data, segment_ids, num_segments) / counts


@row("math.unsorted_segment_max")
def segment_max(data: Tensor, segment_ids: Tensor, num_segments: Static) -> Tensor:
    return ops.nan_to_num(ops.segment_max(data, segment_ids, num_segments), float("nan"))


@row("math.unsorted_segment_min")
def segment_min(data: Tensor, segment_ids: Tensor, num_segments: Static) -> Tensor:
    return ops.nan_to_num(ops.segment_min(data, segment_ids, num_segments), float("nan"))


@row("math.confusion_matrix")
def confusion_matrix(
    labels: Tensor, predictions: Tensor, num_classes: Static, weights: Tensor | None, dtype: DType
) -> Tensor:
    pairs = ops.stack([labels.astype("int32"), predictions.astype("int32")], axis=-1)
    size = int(ops.max(pairs)) + 1 if num_classes is None else num_classes
    counts = ops.ones(labels.shape, dtype) if weights is None else weights.astype(dtype)
    return ops.scatter_update(ops.zeros((size, size), dtype), pairs, counts, "add")


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@row("math.top_k")
def top_k(input: Tensor, k: Static, sorted: bool, index_type: DType | None) -> Any:
    values, indices = ops.top_k(input, k)
    return TopK(values, indices.astype(index_type or "int32"))


@row("math.in_top_k", "compat.v1.math.in_top_k")
def in_top_k(targets: Tensor, predictions: Tensor, k: Static) -> Tensor:
    return ops.in_top_k(targets, predictions, k)


@row("sort")
def sort(values: Tensor, axis: Static, direction: str) -> Tensor:
    return ops.take_along_axis(values, argsort(values, axis, direction, True), axis)


@row("argsort")
def argsort(values: Tensor, axis: Static, direction: str, stable: bool) -> Tensor:
    if direction not in ("ASCENDING", "DESCENDING"):
        raise unsupported("tf.argsort", "direction", direction)
    negated = -values if dtypes.is_float(values.dtype) else ~values
    return ops.argsort(values if direction == "ASCENDING" else negated, axis)
