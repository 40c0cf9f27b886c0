"""`tf.nn`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gingham import ops
from gingham.ops import nn
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow.table import Static, row, same, unsupported

_SELU_SLOPE = 1.0507009873554805  # above zero, and for TensorFlow at zero too

same("nn.", {name: getattr(nn, name) for name in ("relu", "elu", "softsign")})


def _format(data_format: str | None) -> str:
    return "channels_first" if (data_format or "").startswith("NC") else "channels_last"


def _spatial(sizes: Static, x: Tensor, data_format: str | None) -> list[int]:
    """One size for each spatial axis, from one for all, for each of those, or for every axis."""
    listed = sizes if isinstance(sizes, list) else [sizes or 1]
    if len(listed) < x.ndim:
        return listed * (x.ndim - 2) if len(listed) == 1 else listed
    batch, *space, channels = listed
    if _format(data_format) == "channels_first":
        batch, channels, *space = listed
    if (batch, channels) != (1, 1):
        raise unsupported("windows", "a batch or channel step, as in sizes", sizes)
    return space


def _padded(x: Tensor, padding: Static) -> tuple[Tensor, str]:
    """`x` with any explicit padding applied, and the kind of padding that is left to do."""
    return (x, padding.lower()) if isinstance(padding, str) else (ops.pad(x, padding), "valid")


@row("nn.relu6")
def relu6(features: Tensor) -> Tensor:
    return ops.where(features >= 6, 6, nn.relu(features))


@row("nn.selu")
def selu(features: Tensor) -> Tensor:
    return ops.where(features == 0, features * _SELU_SLOPE, nn.selu(features))


@row("nn.leaky_relu")
def leaky_relu(features: Tensor, alpha: Any) -> Tensor:
    return ops.where(features > 0, features, features * alpha)


@row("nn.gelu")
def gelu(features: Tensor, approximate: bool) -> Tensor:
    return nn.gelu(features, approximate)


@row("nn.silu")
def silu(features: Tensor, beta: Any) -> Tensor:
    return features * nn.sigmoid(features * beta)


@row("nn.softmax")
def softmax(logits: Tensor, axis: Static) -> Tensor:
    return nn.softmax(logits, -1 if axis is None else axis)


@row("nn.log_softmax")
def log_softmax(logits: Tensor, axis: Static) -> Tensor:
    return nn.log_softmax(logits, -1 if axis is None else axis)


@row("nn.sigmoid_cross_entropy_with_logits")
def sigmoid_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    return weighted_cross_entropy(labels, logits, 1)


@row("nn.weighted_cross_entropy_with_logits")
def weighted_cross_entropy(labels: Tensor, logits: Tensor, pos_weight: Any) -> Tensor:
    return ops.add(labels * pos_weight * nn.softplus(-logits), (1 - labels) * nn.softplus(logits))


@row("nn.softmax_cross_entropy_with_logits")
def softmax_cross_entropy(labels: Tensor, logits: Tensor, axis: Static) -> Tensor:
    return -ops.sum(labels.astype(logits.dtype) * nn.log_softmax(logits, axis), axis)


@row("nn.sparse_softmax_cross_entropy_with_logits")
def sparse_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    return -ops.take_along_axis(nn.log_softmax(logits), labels[..., None], -1)[..., 0]


@row("nn.l2_loss")
def l2_loss(t: Tensor) -> Tensor:
    return ops.sum(t * t) / 2


@row("nn.compute_average_loss")
def average_loss(per_example_loss: Tensor, global_batch_size: Static) -> Tensor:
    return ops.sum(per_example_loss) / (global_batch_size or len(per_example_loss))


@row("nn.moments")
def moments(x: Tensor, axes: Static, keepdims: bool) -> tuple[Tensor, Tensor]:
    return ops.mean(x, axes, bool(keepdims)), ops.var(x, axes, bool(keepdims))


@row("nn.batch_normalization")
def batch_normalization(
    x: Tensor, mean: Any, variance: Any, offset: Any, scale: Any, variance_epsilon: Any
) -> Tensor:
    normal = (x - mean) * ops.rsqrt(ops.add(variance, variance_epsilon))
    return ops.add(normal * (1 if scale is None else scale), 0 if offset is None else offset)


@row("nn.bias_add")
def bias_add(value: Tensor, bias: Tensor, data_format: str | None) -> Tensor:
    after = value.ndim - 2 if _format(data_format) == "channels_first" else 0
    return value + bias.reshape((-1,) + (1,) * after)


@row("nn.embedding_lookup")
def embedding_lookup(params: Tensor, ids: Tensor) -> Tensor:
    return ops.take(params, ids, 0)


def _slide(op: Callable[..., Tensor], x: Tensor, kernel: Tensor, *how: Any) -> Tensor:
    strides, padding, data_format, dilations = how
    x, padding = _padded(x, padding)
    steps, gaps = (_spatial(sizes, x, data_format) for sizes in (strides, dilations))
    return op(x, kernel, steps, padding, _format(data_format), gaps)


@row("nn.conv2d", "nn.conv3d", "nn.convolution")
def conv(
    input: Tensor,
    filters: Tensor,
    strides: Static,
    padding: Static,
    data_format: str,
    dilations: Static,
) -> Tensor:
    return _slide(nn.conv, input, filters, strides, padding, data_format, dilations)


@row("nn.conv1d")
def conv1d(
    input: Tensor,
    filters: Tensor,
    stride: Static,
    padding: Static,
    data_format: str,
    dilations: Static,
) -> Tensor:
    return conv(input, filters, stride, padding, data_format, dilations)


@row("compat.v1.nn.convolution")
def convolution(
    input: Tensor,
    filter: Tensor,
    strides: Static,
    padding: Static,
    data_format: str,
    dilation_rate: Static,
) -> Tensor:
    return conv(input, filter, strides, padding, data_format, dilation_rate)


@row("nn.depthwise_conv2d")
def depthwise_conv(
    input: Tensor,
    filter: Tensor,
    strides: Static,
    padding: Static,
    data_format: str,
    dilations: Static,
) -> Tensor:
    return _slide(nn.depthwise_conv, input, filter, strides, padding, data_format, dilations)


@row("nn.conv2d_transpose")
def conv_transpose(
    input: Tensor,
    filters: Tensor,
    output_shape: Static,
    strides: Static,
    padding: Static,
    data_format: str,
    dilations: Static,
) -> Tensor:
    """It is defined as the gradient of the convolution that gives `input`'s shape."""

    def forward(x: Tensor) -> Tensor:
        return conv(x, filters, strides, padding, data_format, dilations) * input

    shape = [len(input), *output_shape[1:]]
    result: Tensor = ops.value_and_grad(forward)(ops.zeros(shape, input.dtype))[1]
    return result


def _pooling(op: Callable[..., Tensor], *names: str) -> None:
    @row(*names)
    def pool(
        input: Tensor, ksize: Static, strides: Static, padding: Static, data_format: str
    ) -> Tensor:
        if not isinstance(padding, str):
            raise unsupported("pooling", "padding", padding)
        window, steps = (_spatial(sizes, input, data_format) for sizes in (ksize, strides))
        return op(input, window, steps, padding.lower(), _format(data_format))


_pooling(nn.max_pool, *[f"nn.max_pool{rank}" for rank in ("", "1d", "2d", "3d")])
_pooling(nn.average_pool, *[f"nn.avg_pool{rank}" for rank in ("", "1d", "2d", "3d")])


@row("nn.depth_to_space")
def depth_to_space(input: Tensor, block_size: int) -> Tensor:
    n, height, width, _ = input.shape
    blocks = input.reshape((n, height, width, block_size, block_size, -1))
    return ops.swapaxes(blocks, 2, 3).reshape((n, height * block_size, width * block_size, -1))


@row("nn.space_to_depth")
def space_to_depth(input: Tensor, block_size: int) -> Tensor:
    n, height, width = len(input), input.shape[1] // block_size, input.shape[2] // block_size
    blocks = input.reshape((n, height, block_size, width, block_size, input.shape[3]))
    return ops.swapaxes(blocks, 2, 3).reshape((n, height, width, -1))
