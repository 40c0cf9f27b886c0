"""`tf.keras.backend`, known as `K`. Most of it calls `tf.*`, and so needs no rows of its own."""

from __future__ import annotations

from typing import Any

from keras.src.backend import config

from gingham import ops
from gingham.graph import dtypes
from gingham.ops import nn
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow.table import Static, row


def _numbers(x: Tensor) -> Tensor:
    return x.astype(config.floatx()) if x.dtype == dtypes.BOOL else x


@row("K.mean")
def mean(x: Tensor, axis: Static, keepdims: bool) -> Tensor:
    return ops.mean(x, axis, keepdims).astype(_numbers(x).dtype)


@row("K.var")
def var(x: Tensor, axis: Static, keepdims: bool) -> Tensor:
    return ops.var(_numbers(x), axis, keepdims)


@row("K.std")
def std(x: Tensor, axis: Static, keepdims: bool) -> Tensor:
    return ops.std(_numbers(x), axis, keepdims)


@row("K.dtype")
def dtype(x: Tensor) -> str:
    return x.dtype.name


@row("K.cast_to_floatx")
def cast_to_floatx(x: Tensor) -> Tensor:
    return x.astype(config.floatx())


@row("K.update")
def update(x: Any, new_x: Any) -> Any:
    return x.assign(new_x)


@row("K.update_add")
def update_add(x: Any, increment: Any) -> Any:
    return x.assign_add(increment)


@row("K.update_sub")
def update_sub(x: Any, decrement: Any) -> Any:
    return x.assign_sub(decrement)


@row("K.set_value")
def set_value(x: Any, value: Any) -> None:
    x.assign(value)


@row("K.pool2d", "K.pool3d")
def pool(
    x: Tensor,
    pool_size: Static,
    strides: Static,
    padding: str,
    data_format: str | None,
    pool_mode: str,
) -> Tensor:
    if pool_mode not in ("max", "avg"):
        raise ValueError(f"pool_mode is 'max' or 'avg', not {pool_mode!r}.")
    op = nn.max_pool if pool_mode == "max" else nn.average_pool
    return op(x, pool_size, strides, padding, data_format or config.image_data_format())


@row("K.ctc_batch_cost")
def ctc_batch_cost(
    y_true: Tensor, y_pred: Tensor, input_length: Tensor, label_length: Tensor
) -> Tensor:
    logits, blank = ops.log(y_pred + config.epsilon()), y_pred.shape[-1] - 1
    labelled, given = (ops.ravel(x).astype("int32") for x in (label_length, input_length))
    return nn.ctc_loss(y_true, logits, labelled, given, mask_index=blank)[:, None]
