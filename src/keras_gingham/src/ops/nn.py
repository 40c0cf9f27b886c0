"""`keras.ops.nn`."""

from collections.abc import Callable
from typing import Any

from keras.src.backend import config

from gingham.graph import dtypes
from gingham.ops import nn
from gingham.tracing.tensor import Tensor
from keras_gingham.src.ops.conversion import as_dtype, convert_to_tensor
from keras_gingham.src.ops.entries import entry

celu = entry(nn.celu)
elu = entry(nn.elu)
gelu = entry(nn.gelu)
glu = entry(nn.glu)
hard_shrink = entry(nn.hard_shrink)
hard_sigmoid = entry(nn.hard_sigmoid)
hard_silu = entry(nn.hard_silu)
hard_tanh = entry(nn.hard_tanh)
leaky_relu = entry(nn.leaky_relu)
log_sigmoid = entry(nn.log_sigmoid)
log_softmax = entry(nn.log_softmax)
relu = entry(nn.relu)
relu6 = entry(nn.relu6)
selu = entry(nn.selu)
sigmoid = entry(nn.sigmoid)
silu = entry(nn.silu)
soft_shrink = entry(nn.soft_shrink)
softmax = entry(nn.softmax)
softplus = entry(nn.softplus)
softsign = entry(nn.softsign)
sparse_plus = entry(nn.sparse_plus)
sparse_sigmoid = entry(nn.sparse_sigmoid)
sparsemax = entry(nn.sparsemax)
squareplus = entry(nn.squareplus)
tanh = entry(nn.tanh)
tanh_shrink = entry(nn.tanh_shrink)
threshold = entry(nn.threshold)

adaptive_average_pool = entry(nn.adaptive_average_pool)
adaptive_max_pool = entry(nn.adaptive_max_pool)
average_pool = entry(nn.average_pool)
max_pool = entry(nn.max_pool)
depth_to_space = entry(nn.depth_to_space)
space_to_depth = entry(nn.space_to_depth)
fold = entry(nn.fold)
unfold = entry(nn.unfold)

conv_transpose = entry(nn.conv_transpose)
depthwise_conv = entry(nn.depthwise_conv)
separable_conv = entry(nn.separable_conv)

batch_normalization = entry(nn.batch_normalization)
layer_normalization = entry(nn.layer_normalization)
rms_normalization = entry(nn.rms_normalization)
psnr = entry(nn.psnr)
ctc_decode = entry(nn.ctc_decode)
ctc_loss = entry(nn.ctc_loss)


@entry
def conv(inputs: Any, kernel: Any, *args: Any, **options: Any) -> Tensor:
    """In the kernel's precision, as on JAX."""
    weights = convert_to_tensor(kernel)
    x = convert_to_tensor(inputs, weights.dtype if dtypes.is_float(weights.dtype) else None)
    return nn.conv(x, weights, *args, **options)


def _crossentropy(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return entry(lambda *args, **options: op(*args, **options, epsilon=config.epsilon()))


binary_crossentropy = _crossentropy(nn.binary_crossentropy)
categorical_crossentropy = _crossentropy(nn.categorical_crossentropy)
sparse_categorical_crossentropy = _crossentropy(nn.sparse_categorical_crossentropy)


def _encoding(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def encode(
        x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
    ) -> Tensor:
        return op(convert_to_tensor(x, sparse=sparse), num_classes, axis, as_dtype(dtype))

    return encode


one_hot = _encoding(nn.one_hot)
multi_hot = _encoding(nn.multi_hot)


def moments(
    x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False
) -> tuple[Tensor, Tensor]:
    """Under `DataParallel` they are always those of the whole batch."""
    return nn.moments(convert_to_tensor(x), axes, keepdims)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    q, k, v = map(convert_to_tensor, (query, key, value))
    return nn.dot_product_attention(q, k, v, bias, mask, scale, is_causal, attn_logits_soft_cap)
