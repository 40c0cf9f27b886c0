"""Reductions, cumulative sums and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import Array
from gingham.onnx.operators.table import MICROSOFT, lowers
from gingham.onnx.values import integers
from gingham.ops.arguments import as_floats, cut, widened
from gingham.tracing.tensor import Tensor

Reduction = Callable[[Tensor, Any, bool], Tensor]


def _extreme(reduce: Callable[..., Tensor], end: int) -> Reduction:
    def op(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        return reduce(x, axes, keepdims, None if x.size else dtypes.extremes(x.dtype)[end])

    return op


def _mean(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    if dtypes.is_float(x.dtype):
        return ops.mean(x, axes, keepdims)
    total = ops.sum(x, axes, keepdims)
    count = x.size // max(1, total.size)
    return (total - ops.fmod(total, count)) // count


def log_sum_exp(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    """`log(sum(exp(x)))` as two terms: the maximum and the rest, which is accurate even if tiny."""
    top = ops.max(x, axes, keepdims=True, initial=-math.inf)
    others = ops.sum(ops.where(x == top, 0, ops.exp(x - top)), axes, keepdims=True)
    return top, ops.log1p(others + (ops.sum(x == top, axes, keepdims=True) - 1))


def _log_sum_exp(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    total = ops.add(*log_sum_exp(as_floats(x), axes))
    return total if keepdims else ops.sum(total, axes)  # over axes of size one


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": ops.sum,
    "ReduceProd": ops.prod,
    "ReduceMean": _mean,
    "ReduceMax": _extreme(ops.max, 0),
    "ReduceMin": _extreme(ops.min, 1),
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: ops.sqrt(ops.sum(x * x, *how)),
    "ReduceSumSquare": lambda x, *how: ops.sum(x * x, *how),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(x, *how)),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduction(reduce: Reduction) -> Callable[..., Tensor]:
    def op(
        x: Tensor, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        given = [] if axes is None else integers(axes)
        over = given if given or noop_with_empty_axes else None
        return reduce(widened(x), over, bool(keepdims)).astype(x.dtype)

    return op


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def op(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - op(ops.flip(x, axis), axis=axis, keepdims=keepdims)
        return find(x, axis, bool(keepdims)).astype(dtypes.INT64)

    return op


def _cumulative(accumulate: Callable[..., Tensor], identity: int) -> Callable[..., Tensor]:
    def op(x: Tensor, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = normalize_axis_index(int(axis.item()), x.ndim)
        y = ops.flip(x, along) if reverse else x
        if exclusive and x.size:
            y = ops.concatenate(
                [ops.full_like(cut(y, along, 0, 1), identity), cut(y, along, 0, -1)], along
            )
        y = accumulate(y, along).astype(x.dtype)
        return ops.flip(y, along) if reverse else y

    return op


for _name in REDUCTIONS:
    lowers(_name)(reduction(REDUCTIONS[_name]))
lowers("ArgMax")(_position(ops.argmax))
lowers("ArgMin")(_position(ops.argmin))
lowers("CumSum")(_cumulative(ops.cumsum, 0))
lowers("CumProd")(_cumulative(ops.cumprod, 1))


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,  # before opset 7, a promise that `c` need not be broadcast
) -> Tensor:
    y = scaled_product(a, b, alpha=alpha, transA=transA, transB=transB)
    if c is not None and beta:
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


@lowers("FusedMatMul", domain=MICROSOFT)
def scaled_product(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_is_inner: int, is_transposed: int) -> Tensor:
        x = ops.moveaxis(x, 0, -2) if batch_is_inner else x
        return ops.swapaxes(x, -1, -2) if is_transposed and x.ndim > 1 else x

    y: Tensor = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


@lowers("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation.replace(" ", ""), *operands)


@lowers("Det")
def determinant(x: Tensor) -> Tensor:
    y: Tensor = ops.linalg.det(x)
    return y
