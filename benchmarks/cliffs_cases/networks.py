"""The layers of networks, and images. Arrays are channels-last, which PyTorch sees as a view."""

import jax
import jax.numpy as jnp
import torch.nn.functional as F
from jax import lax

from cliffs_cases.case import RNG, Case, distinct, floats, integers
from gingham import ops


def channels_first(function):
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def jax_conv(x, w, stride=1, padding="SAME", groups=1):
    layout = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NWC", "WIO", "NWC")
    strides = (stride,) * (x.ndim - 2)
    return lax.conv_general_dilated(x, w, strides, padding, None, None, layout, groups)


def strided(stride: int) -> Case:
    return Case(
        f"conv, stride {stride}",
        lambda s: [floats(4, 100 * stride * s, 8), floats(2 * stride, 8, 64)],
        lambda x, w: ops.nn.conv(x, w, stride),
        None,  # its input gradient multiplies the zeros between the samples
        channels_first(lambda x, w: F.conv1d(x, w.permute(2, 1, 0), stride=stride)),
    )


def transposed(stride: int) -> Case:
    return Case(
        f"conv_transpose, stride {stride}",
        lambda s: [floats(1, 100 * s, 64), floats(2 * stride, 32, 64)],
        lambda x, w: ops.nn.conv_transpose(x, w, stride),
        None,
        channels_first(lambda x, w: F.conv_transpose1d(x, w.permute(2, 1, 0), stride=stride)),
    )


def attention(is_causal: bool) -> Case:
    def in_torch(*xs):
        heads = [x.transpose(1, 2) for x in xs]
        return F.scaled_dot_product_attention(*heads, is_causal=is_causal).transpose(1, 2)

    return Case(
        "causal " * is_causal + "attention",
        lambda s: [floats(1, 128 * s, 4, 64) for _ in "qkv"],
        lambda *xs: ops.nn.dot_product_attention(*xs, is_causal=is_causal),
        lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=is_causal),
        in_torch,
        growth=100,
    )


def images(s):
    return [floats(2 * s, 56, 56, 32)]


def sample_images(x, places):
    """PyTorch's `grid_sample` of one image, whose channels come first."""
    rows, columns = ((places[..., n] + 1) * (x.shape[2 - n] - 1) / 2 for n in (1, 0))
    return ops.stack([ops.image.map_coordinates(plane, [rows, columns], 1) for plane in x])


FAMILIES = {
    "convolutions": [
        Case(
            "conv 3 x 3",
            lambda s: [floats(2 * s, 28, 28, 64), floats(3, 3, 64, 64)],
            lambda x, w: ops.nn.conv(x, w, padding="same"),
            jax_conv,
            channels_first(lambda x, w: F.conv2d(x, w.permute(3, 2, 0, 1), padding=1)),
        ),
        Case(
            "depthwise 3 x 3",
            lambda s: [*images(s), floats(3, 3, 32, 1)],
            lambda x, w: ops.nn.depthwise_conv(x, w, padding="same"),
            None,  # a hundred times slower than PyTorch's
            channels_first(lambda x, w: F.conv2d(x, w.permute(2, 3, 0, 1), padding=1, groups=32)),
        ),
        strided(32),
        transposed(16),
        transposed(17),
    ],
    "layers": [
        Case(
            "max pooling",
            lambda s: [distinct(2 * s, 56, 56, 32)],
            lambda x: ops.nn.max_pool(x, 3, 2),
            lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "VALID"),
            channels_first(lambda x: F.max_pool2d(x, 3, 2)),
        ),
        Case(
            "softmax",
            lambda s: [floats(256 * s, 512)],
            ops.nn.softmax,
            jax.nn.softmax,
            lambda x: x.softmax(-1),
        ),
        Case(
            "layer norm",
            lambda s: [floats(256 * s, 512), floats(512), floats(512)],
            ops.nn.layer_normalization,
            lambda x, a, b: jax.nn.standardize(x) * a + b,
            lambda x, a, b: F.layer_norm(x, (512,), a, b),
        ),
        Case(
            "gelu",
            lambda s: [floats(256 * s, 512)],
            ops.nn.gelu,
            jax.nn.gelu,
            lambda x: F.gelu(x, approximate="tanh"),
        ),
        Case(
            "cross-entropy",
            lambda s: [floats(64, 2000 * s), integers(2000, 64)],
            lambda x, y: ops.nn.sparse_categorical_crossentropy(y, x, from_logits=True),
            lambda x, y: -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1)[:, 0],
            lambda x, y: F.cross_entropy(x, y, reduction="none"),
        ),
        attention(False),
        attention(True),
    ],
    "images": [
        Case(
            "bilinear resize",
            lambda s: [floats(2 * s, 96, 96, 3)],
            lambda x: ops.image.resize(x, (224, 224)),
            lambda x: jax.image.resize(x, (len(x), 224, 224, 3), "bilinear"),
            channels_first(lambda x: F.interpolate(x, (224, 224), mode="bilinear")),
        ),
        Case(
            "bilinear sampling",
            lambda s: [floats(3, 128, 128), RNG.uniform(-1, 1, (128 * s, 128, 2)).astype("f4")],
            sample_images,
            None,
            lambda x, places: F.grid_sample(x[None], places[None], align_corners=True)[0],
        ),
    ],
}
