"""Random draws. ONNX leaves the generator open, so the numbers are not ONNX Runtime's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gingham import ops
from gingham.graph.dtypes import Array
from gingham.onnx.errors import UnsupportedError
from gingham.onnx.graphs import Context
from gingham.onnx.operators.table import lowers
from gingham.onnx.values import Value, dtype_of
from gingham.tracing.tensor import Tensor


@lowers("RandomNormal", "RandomNormalLike", folds=False)
def normal(
    like: Value = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    like = np.broadcast_to(np.float32(0), shape) if like is None else like
    kind = dtype_of(dtype) if dtype else like.dtype
    return ops.random.normal(context.seed(seed), like.shape, mean, scale, kind)


@lowers("RandomUniform", "RandomUniformLike", folds=False)
def uniform(
    like: Value = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    like = np.broadcast_to(np.float32(0), shape) if like is None else like
    kind = dtype_of(dtype) if dtype else like.dtype
    return ops.random.uniform(context.seed(seed), like.shape, low, high, kind)


@lowers("Bernoulli", folds=False)
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None, context: Context) -> Tensor:
    return (uniform(x, seed=seed, context=context) < x).astype(
        dtype_of(dtype) if dtype else x.dtype
    )


@lowers("Multinomial", folds=False)
def multinomial(
    logits: Tensor,
    *,
    dtype: int = 6,
    sample_size: int = 1,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    return ops.random.categorical(context.seed(seed), logits, sample_size, dtype_of(dtype))


@lowers("Dropout")
def dropout(
    x: Value,
    ratio: Value = None,
    training_mode: Array | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,  # `limits.py` refuses 0
) -> tuple[Value, Array]:
    if training_mode is not None and training_mode.item():  # a feed, which loading cannot see
        raise UnsupportedError("Dropout's training mode")
    return x, np.broadcast_to(True, x.shape)
