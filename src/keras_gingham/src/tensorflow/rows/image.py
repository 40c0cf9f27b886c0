"""`tf.image`. An image is (height, width, channels), and may have a batch axis before those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import FLOAT32, DType
from gingham.ops import image as pictures
from gingham.ops import nn
from gingham.ops.nn.windows import slides
from gingham.tracing.box import Box
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow.rows.math import maximum
from keras_gingham.src.tensorflow.table import Static, row, same, unsupported

_EACH_IMAGE = (-3, -2, -1)

same("image.", {name: getattr(pictures, name) for name in ("rgb_to_hsv", "hsv_to_rgb")})


@row("image.resize")
def resize(
    images: Tensor, size: Static, method: str, preserve_aspect_ratio: bool, antialias: bool
) -> Tensor:
    height, width = before = images.shape[-3:-1]
    if preserve_aspect_ratio:
        scale = min(size[0] / height, size[1] / width)
        size = [round(height * scale), round(width * scale)]
    if method == "nearest":
        return pictures.resize(images, size, method)
    if method == "area":
        rows, columns = map(_overlaps, size, before)
        return ops.einsum("...hwc,yh,xw->...yxc", images.astype(FLOAT32), rows, columns)
    if method not in ("bilinear", "bicubic", "lanczos3", "lanczos5"):
        raise unsupported("tf.image.resize", "method", method)
    return pictures.resize(images.astype(FLOAT32), size, method, antialias)


def _overlaps(new: int, old: int) -> dtypes.Array:
    """How much of each new pixel along an axis is covered by each old one."""
    edges, pixels = np.arange(new + 1)[:, None] * old / new, np.arange(old)
    covered = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return np.asarray(covered.clip(0) * new / old, FLOAT32)


@row("image.flip_left_right")
def flip_left_right(image: Tensor) -> Tensor:
    return ops.flip(image, -2)


@row("image.flip_up_down")
def flip_up_down(image: Tensor) -> Tensor:
    return ops.flip(image, -3)


@row("image.transpose")
def transpose(image: Tensor) -> Tensor:
    return ops.swapaxes(image, -3, -2)


@row("image.rot90")
def rot90(image: Tensor, k: Static) -> Tensor:
    return ops.rot90(image, k, (image.ndim - 3, image.ndim - 2))


@row("image.crop_to_bounding_box")
def crop(
    image: Tensor,
    offset_height: Any,
    offset_width: Any,
    target_height: Static,
    target_width: Static,
) -> Tensor:
    corner = [x if isinstance(x, Tensor) else int(x) for x in (offset_height, offset_width)]
    shape = [*image.shape[:-3], target_height, target_width, image.shape[-1]]
    for at, size, whole in zip(corner, shape[-3:], image.shape[-3:], strict=False):
        if isinstance(at, int) and not 0 <= at <= whole - size:
            raise ValueError(f"A box of {shape[-3:-1]} at {corner} is not inside {image.shape}.")
    return ops.slice(image, [*[0] * (image.ndim - 3), *corner, 0], shape)


@row("image.pad_to_bounding_box")
def pad(
    image: Tensor,
    offset_height: Static,
    offset_width: Static,
    target_height: Static,
    target_width: Static,
) -> Tensor:
    rows = offset_height, target_height - image.shape[-3] - offset_height
    columns = offset_width, target_width - image.shape[-2] - offset_width
    return ops.pad(image, [*[(0, 0)] * (image.ndim - 3), rows, columns, (0, 0)])


@row("image.resize_with_crop_or_pad")
def crop_or_pad(image: Tensor, target_height: Static, target_width: Static) -> Tensor:
    axes = list(zip(image.shape[-3:-1], (target_height, target_width), strict=True))
    middle = crop(image, *[max(old - new, 0) // 2 for old, new in axes], *map(min, axes))
    top, left = (max(new - old, 0) // 2 for old, new in axes)
    return pad(middle, top, left, target_height, target_width)


@row("image.central_crop")
def central_crop(image: Tensor, central_fraction: Static) -> Tensor:
    height, width = image.shape[-3:-1]
    top, left = (int((size - size * central_fraction) / 2) for size in (height, width))
    return crop(image, top, left, height - 2 * top, width - 2 * left)


@row("image.extract_patches")
def extract_patches(
    images: Tensor, sizes: Static, strides: Static, rates: Static, padding: str
) -> Tensor:
    space = images.shape[1:3]
    down, across = slides(
        "extract_patches", space, sizes[1:3], strides[1:3], padding.lower(), rates[1:3]
    )
    box = Box()
    n, y, x = box.indices(len(images), down.positions, across.positions)
    i, j, c = box.indices(down.taps, across.taps, images.shape[3])
    patches = box.sum(
        [n, y, x, i, j, c], (images, [n, down.element(y, i), across.element(x, j), c])
    )
    return patches.reshape((*patches.shape[:3], -1))


@row("image.convert_image_dtype")
def convert(image: Tensor, dtype: DType, saturate: bool = False) -> Tensor:
    """Floats run from 0 to 1, and integers up to their dtype's largest."""
    if dtype == image.dtype or (dtypes.is_float(dtype) and dtypes.is_float(image.dtype)):
        return image.astype(dtype)
    old, new = (dtypes.extremes(x)[1] for x in (image.dtype, dtype))
    if dtypes.is_float(dtype):
        return image.astype(dtype) * (1 / old)
    if dtypes.is_float(image.dtype):
        return (image * (new + 0.5)).astype(dtype)
    if old > new:
        return (image // ((old + 1) // (new + 1))).astype(dtype)
    return image.astype(dtype) * ((new + 1) // (old + 1))


def _as_floats(image: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` of the image as floats, converted back to its dtype."""
    if dtypes.is_float(image.dtype):
        return change(image)
    return convert(change(convert(image, FLOAT32)), image.dtype)


@row("image.rgb_to_grayscale")
def rgb_to_grayscale(images: Tensor) -> Tensor:
    weights = np.array([0.2989, 0.5870, 0.1140], FLOAT32)
    return _as_floats(images, lambda x: ops.sum(x * weights, -1, keepdims=True).astype(x.dtype))


@row("image.grayscale_to_rgb")
def grayscale_to_rgb(images: Tensor) -> Tensor:
    return ops.repeat(images, 3, -1)


@row("image.adjust_brightness")
def adjust_brightness(image: Tensor, delta: Any) -> Tensor:
    return _as_floats(image, lambda x: x + delta)


@row("image.adjust_contrast")
def adjust_contrast(images: Tensor, contrast_factor: Any) -> Tensor:
    def change(x: Tensor) -> Tensor:
        mean = ops.mean(x, (-3, -2), keepdims=True)
        return ops.multiply(x - mean, contrast_factor) + mean

    return _as_floats(images, change)


def _in_hsv(image: Tensor, turn: Any, factor: Any) -> Tensor:
    def change(x: Tensor) -> Tensor:
        hue, saturation, value = ops.unstack(pictures.rgb_to_hsv(x), axis=-1)
        changed = [(hue + turn) % 1.0, ops.clip(saturation * factor, 0, 1), value]
        return pictures.hsv_to_rgb(ops.stack(changed, -1))

    return _as_floats(image, change)


@row("image.adjust_hue")
def adjust_hue(image: Tensor, delta: Any) -> Tensor:
    return _in_hsv(image, delta, 1)


@row("image.adjust_saturation")
def adjust_saturation(image: Tensor, saturation_factor: Any) -> Tensor:
    return _in_hsv(image, 0, saturation_factor)


@row("image.per_image_standardization")
def standardize(image: Tensor) -> Tensor:
    x = image.astype(FLOAT32)
    least = float(np.prod(x.shape[-3:])) ** -0.5
    return (x - ops.mean(x, _EACH_IMAGE, True)) / maximum(ops.std(x, _EACH_IMAGE, True), least)


def _steps(images: Tensor) -> tuple[Tensor, Tensor]:
    return ops.diff(images, axis=-3), ops.diff(images, axis=-2)


@row("image.image_gradients")
def image_gradients(image: Tensor) -> tuple[Tensor, ...]:
    return tuple(pad(step, 0, 0, *image.shape[1:3]) for step in _steps(image))


@row("image.total_variation")
def total_variation(images: Tensor) -> Tensor:
    down, across = (ops.sum(abs(step), _EACH_IMAGE) for step in _steps(images))
    return down + across


@row("image.sobel_edges")
def sobel_edges(image: Tensor) -> Tensor:
    down = np.outer([-1, 0, 1], [1, 2, 1])
    kernel = np.tile(np.stack([down, down.T], -1)[:, :, None], (1, 1, image.shape[3], 1))
    framed = ops.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    return nn.depthwise_conv(framed, kernel.astype(image.dtype)).reshape((*image.shape, 2))


def _comparable(a: Tensor, b: Tensor, largest: Tensor) -> list[Tensor]:
    return [convert(x, FLOAT32) for x in (a, b, largest.astype(a.dtype))]


@row("image.psnr")
def psnr(a: Tensor, b: Tensor, max_val: Tensor) -> Tensor:
    x, y, largest = _comparable(a, b, max_val)
    return 20 * ops.log10(largest) - 10 * ops.log10(ops.mean((x - y) ** 2, _EACH_IMAGE))


@row("image.ssim")
def ssim(
    img1: Tensor,
    img2: Tensor,
    max_val: Tensor,
    filter_size: int,
    filter_sigma: float,
    k1: float,
    k2: float,
) -> Tensor:
    x, y, largest = _comparable(img1, img2, max_val)
    bell = np.exp(-0.5 * ((np.arange(filter_size) - (filter_size - 1) / 2) / filter_sigma) ** 2)
    window = np.outer(bell, bell)[:, :, None, None] / bell.sum() ** 2
    kernel = np.tile(window, (1, 1, x.shape[-1], 1)).astype(FLOAT32)

    def local_mean(z: Tensor) -> Tensor:
        means = nn.depthwise_conv(z.reshape((-1, *z.shape[-3:])), kernel)
        return means.reshape((*z.shape[:-3], *means.shape[1:]))

    a, b, c1, c2 = local_mean(x), local_mean(y), (k1 * largest) ** 2, (k2 * largest) ** 2
    luminance = (2 * a * b + c1) / (a * a + b * b + c1)
    covariance, variances = local_mean(x * y) - a * b, local_mean(x * x + y * y) - (a * a + b * b)
    return ops.mean(luminance * (2 * covariance + c2) / (variances + c2), _EACH_IMAGE)
