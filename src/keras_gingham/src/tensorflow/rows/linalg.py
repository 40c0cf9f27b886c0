"""`tf.linalg`, with the products and norms that have names outside it."""

from __future__ import annotations

import math
from typing import Any

from gingham import ops
from gingham.ops import linalg
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow.table import Static, row, same, unsupported

same("linalg.", {name: getattr(linalg, name) for name in ("det", "inv", "cholesky", "solve")})
same("linalg.", {"cross": ops.cross})


@row("linalg.matrix_transpose")
def matrix_transpose(a: Tensor) -> Tensor:
    return ops.swapaxes(a, -1, -2)


@row("linalg.matmul")
def matmul(
    a: Any, b: Any, transpose_a: bool, transpose_b: bool, adjoint_a: bool, adjoint_b: bool
) -> Tensor:
    left = ops.swapaxes(a, -1, -2) if transpose_a or adjoint_a else a
    return ops.matmul(left, ops.swapaxes(b, -1, -2) if transpose_b or adjoint_b else b)


@row("linalg.matvec")
def matvec(a: Tensor, b: Tensor, transpose_a: bool, adjoint_a: bool) -> Tensor:
    return matmul(a, b[..., None], transpose_a, False, adjoint_a, False)[..., 0]


@row("einsum")
def einsum(equation: str, inputs: Any) -> Tensor:
    return ops.einsum(equation.replace(" ", ""), *inputs)


@row("tensordot")
def tensordot(a: Any, b: Any, axes: Static) -> Tensor:
    return ops.tensordot(a, b, axes)


@row("linalg.trace")
def trace(x: Tensor) -> Tensor:
    return ops.trace(x, axis1=-2, axis2=-1)


@row("linalg.diag_part")
def diag_part(input: Tensor) -> Tensor:
    return ops.diagonal(input, axis1=-2, axis2=-1)


@row("linalg.diag")
def diag(diagonal: Tensor) -> Tensor:
    return ops.where(ops.eye(diagonal.shape[-1], dtype="bool"), diagonal[..., None], 0)


@row("linalg.set_diag")
def set_diag(input: Tensor, diagonal: Tensor) -> Tensor:
    rows, columns = input.shape[-2:]
    spread = diagonal[..., None] if rows <= columns else diagonal[..., None, :]
    return ops.where(ops.eye(rows, columns, dtype="bool"), spread, input)


@row("linalg.band_part")
def band_part(input: Tensor, num_lower: Static, num_upper: Static) -> Tensor:
    upper = input if num_lower < 0 else ops.triu(input, -num_lower)
    return upper if num_upper < 0 else ops.tril(upper, num_upper)


@row("norm")
def norm(tensor: Tensor, ord: Any, axis: Static, keepdims: bool | None) -> Tensor:
    if isinstance(axis, list) and len(axis) == 2 and ord not in ("euclidean", "fro"):
        return linalg.norm(tensor, ord, tuple(axis), bool(keepdims))
    if ord in ("euclidean", "fro", 2):
        return ops.sqrt(ops.sum(tensor * tensor, axis, bool(keepdims)))
    if ord == math.inf:
        return ops.max(abs(tensor), axis, bool(keepdims))
    if isinstance(ord, str) or ord <= 0:
        raise unsupported("tf.norm", "ord", ord)
    return ops.power(ops.sum(abs(tensor) ** ord, axis, bool(keepdims)), 1 / ord)


@row("linalg.normalize")
def normalize(tensor: Tensor, ord: Any, axis: Static) -> tuple[Tensor, Tensor]:
    length = norm(tensor, ord, axis, keepdims=True)
    return tensor / length, length


@row("linalg.global_norm")
def global_norm(t_list: Any) -> Tensor:
    return ops.sqrt(sum(ops.sum(ops.square(x)) for x in t_list if x is not None))


@row("clip_by_norm")
def clip_by_norm(t: Tensor, clip_norm: Any, axes: Static) -> Tensor:
    squares = ops.sum(t * t, axes, keepdims=True)
    length = ops.where(squares > 0, ops.sqrt(ops.where(squares > 0, squares, 1)), 0)
    return ops.divide(t * clip_norm, ops.maximum(length, clip_norm))


@row("clip_by_global_norm")
def clip_by_global_norm(t_list: Any, clip_norm: Any, use_norm: Any) -> tuple[list[Any], Tensor]:
    length = global_norm(t_list) if use_norm is None else as_tensor(use_norm)
    scale = clip_norm / ops.maximum(length, clip_norm) + (length - length)  # NaN if it is infinite
    return [None if x is None else scale * x for x in t_list], length
