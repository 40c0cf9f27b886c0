"""Resizing: one contraction for each axis, between the pixels and their weights.

A pixel's centre is at its index plus a half. Weights that fall outside the image are left out, and
the others scaled to sum to one.

Resizing 1080 rows to 224 turns each block of 135 into 28 in the same way, so the weights are only
those from a few neighbouring blocks to one. Doubling is thus a three-tap filter, and where blocks
would be long, each new pixel gathers the few that it needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gingham.graph import dtypes
from gingham.ops import reductions
from gingham.ops.arguments import as_floats, axes_of, cut, widened
from gingham.ops.creation import positions
from gingham.ops.elementwise import clip, maximum, sin
from gingham.ops.gathering import gather_on, is_inside, repeat
from gingham.ops.image.batches import as_batch, choice
from gingham.ops.nn.windows import per_axis
from gingham.ops.padding import pad
from gingham.tracing.box import Box
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.layout import as_shape, stack
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

_NEGLIGIBLE_WEIGHT = 1e-4
_GATHER_COST = 16  # multiply-adds of a matrix product, for each pixel that is gathered


class _Kernel(NamedTuple):
    radius: int
    weight: Callable[[Tensor], Tensor]  # of a distance below the radius


def _keys_cubic(d: Tensor) -> Tensor:
    return where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d - 2) ** 2)


def _lanczos(radius: int) -> _Kernel:
    def weight(d: Tensor) -> Tensor:
        angle = math.pi * where(d < 1e-4, 1, d)
        return where(d < 1e-4, 1, radius * sin(angle) * sin(angle / radius) / (angle * angle))

    return _Kernel(radius, weight)


_KERNELS = {
    **dict.fromkeys(("linear", "bilinear", "trilinear", "triangle"), _Kernel(1, lambda d: 1 - d)),
    **dict.fromkeys(("cubic", "bicubic", "tricubic"), _Kernel(2, _keys_cubic)),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
}


@fused
def resize(
    images: Any,
    size: Any,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: Any = 0.0,
    data_format: str = "channels_last",
) -> Tensor:
    """The images resampled to `size`, which is (height, width).

    `interpolation` is "nearest", "bilinear", "bicubic", "lanczos3" or "lanczos5". All but "nearest"
    give floats, and with `antialias` widen their filter when shrinking. Pixel centres lie at
    half-integers. To avoid stretching, either crop the middle first, or pad both sides with
    `fill_value`. The only `fill_mode` is "constant".

    >>> ops.image.resize(ops.reshape([0, 4], (1, 2, 1)), (1, 4)).ravel().tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    x, restore = as_batch("resize", images, data_format)
    kernel = choice("resize", "interpolation", interpolation, {"nearest": None, **_KERNELS})
    choice("resize", "fill_mode", fill_mode, {"constant": None})
    height, width = per_axis("resize", "size", size, 2)
    if 0 in x.shape[1:3]:
        raise ValueError(f"resize: images of {x.shape[1]} by {x.shape[2]} have no pixels.")
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("resize can crop or pad to the aspect ratio, but not both.")
    in_proportion = {1: x.shape[2] * height // width, 2: x.shape[1] * width // height}
    if crop_to_aspect_ratio:
        for axis, wanted in in_proportion.items():
            kept = min(max(wanted, 1), x.shape[axis])
            start = (x.shape[axis] - kept) // 2
            x = cut(x, axis, start, start + kept)
    if pad_to_aspect_ratio:
        margins = [max(0, in_proportion.get(n, 0) - have) // 2 for n, have in enumerate(x.shape)]
        x = pad(x, [(margin, margin) for margin in margins], constant_values=fill_value)

    if kernel is None:
        return restore(_nearest(_nearest(x, 1, height), 2, width))
    x = as_floats(x)
    y = _resized(_resized(widened(x), 1, height, kernel, antialias), 2, width, kernel, antialias)
    return restore(y.astype(x.dtype))


@fused
def scale_and_translate(
    images: Any,
    output_shape: Any,
    scale: Any,
    translation: Any,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> Tensor:
    """The images resampled so that coordinate `p` moves to `p * scale + translation`, as floats.

    `images` may have any layout, and `output_shape` has a size for every axis. `scale` and
    `translation` have a number for each of `spatial_dims`, and may be tensors. `method` is an
    interpolation of `resize` other than "nearest". What comes from outside the image is zero.
    """
    op, x, shape = "scale_and_translate", as_floats(images), as_shape(output_shape)
    kernel = choice(op, "method", method, _KERNELS)
    axes, y = axes_of(op, spatial_dims, x.ndim), widened(x)
    scales, shifts = as_tensor(scale, y.dtype), as_tensor(translation, y.dtype)
    if len(shape) != x.ndim or not scales.shape == shifts.shape == (len(axes),):
        raise ValueError(
            f"{op} needs a size for {x.ndim} axes, and a scale and translation for {len(axes)}; "
            f"it was given {shape}, and shapes {scales.shape} and {shifts.shape}."
        )
    for axis, factor, shift in zip(axes, scales, shifts, strict=True):
        grid = shape[axis], 1, y.shape[axis]
        centres = (positions(grid, 0).astype(y.dtype) + 0.5 - shift) / factor
        stretch = maximum(1 / factor, 1) if antialias else 1
        weights = _weights(kernel, centres, positions(grid, 2), stretch)
        y = _blended(y, axis, where((centres >= 0) & (centres <= grid[2]), weights, 0), 1, 0)
    return y.astype(x.dtype)


def _nearest(x: Tensor, axis: int, size: int) -> Tensor:
    have = x.shape[axis]
    if size % have == 0:
        return repeat(x, size // have, axis)
    if have % size == 0:
        return cut(x, axis, have // size // 2, None, have // size)
    return gather_on(
        x, as_tensor((2 * np.arange(size) + 1) * have // (2 * size), dtypes.INT32), axis
    )


def _resized(x: Tensor, axis: int, size: int, kernel: _Kernel, antialias: bool) -> Tensor:
    if size == x.shape[axis]:
        return x
    blocks = math.gcd(size, x.shape[axis])
    old, new = x.shape[axis] // blocks, size // blocks
    stretch = max(old / new, 1) if antialias else 1
    overhang = kernel.radius * stretch - 0.5 * old / new - 0.5  # in pixels, past the block's edge
    neighbours = min(max(0, math.ceil(overhang / old)), blocks - 1)
    grid = new, 2 * neighbours + 1, old
    taps = math.ceil(2 * kernel.radius * stretch)
    if grid[1] * old > _GATHER_COST * taps:
        return _from_nearby(x, axis, size, kernel, stretch, taps)
    centres = (positions(grid, 0).astype(x.dtype) + 0.5) * (old / new)
    pixels = (positions(grid, 1) - neighbours) * old + positions(grid, 2)
    return _blended(x, axis, _weights(kernel, centres, pixels, stretch), blocks, neighbours)


def _from_nearby(
    x: Tensor, axis: int, size: int, kernel: _Kernel, stretch: float, taps: int
) -> Tensor:
    """`x` resampled along one axis, each new pixel from the `taps` under its filter."""
    have = x.shape[axis]
    centres = (np.arange(size) + 0.5) * (have / size)
    first = np.floor(centres + 0.5 - kernel.radius * stretch)
    pixels = as_tensor(first, dtypes.INT32) + positions((taps, size))
    # From the first tap, a centre is a small number, which float32 holds well.
    weights = _weights(
        kernel, as_tensor(centres - first, x.dtype), positions((taps, size)), stretch
    )
    weights = where(is_inside(pixels, have), weights, 0)
    weights = weights / reductions.sum(weights, 0)

    box = Box()
    *at, k = box.indices(*x.shape[:axis], size, *x.shape[axis + 1 :], taps)
    under = gather_on(x, clip(pixels, 0, have - 1), axis)
    return box.sum(at, (under, [*at[:axis], k, *at[axis:]]), (weights, [k, at[axis]]))


def _weights(kernel: _Kernel, centres: Tensor, pixels: Tensor, stretch: Tensor | float) -> Tensor:
    distance = abs(centres - 0.5 - pixels) / stretch
    return where(distance < kernel.radius, kernel.weight(distance), 0)


def _blended(x: Tensor, axis: int, weights: Tensor, blocks: int, neighbours: int) -> Tensor:
    """`x` resampled along one axis by weights that repeat from block to block, normalised.

    `weights` is (new pixel in its block, neighbouring block, old pixel in that block).
    """
    before, after, (new, _, old) = x.shape[:axis], x.shape[axis + 1 :], weights.shape

    box = Box()
    m, r, j, k = box.indices(blocks, *weights.shape)
    box.require(m + j - neighbours, below=blocks)
    total = box.sum([m, r], (weights, [r, j, k])).reshape(blocks, new, *[1] * len(after))
    counts = abs(total) > _NEGLIGIBLE_WEIGHT
    scales = where(counts, 1 / where(counts, total, 1), 0)
    if weights.shape == (2, 3, 1):
        return _doubled(x, axis, weights[..., 0], scales)

    box = Box()
    outer, (m, r), inner = box.indices(*before), box.indices(blocks, new), box.indices(*after)
    j, k = box.indices(*weights.shape[1:])
    pixels = x.reshape((*before, blocks, old, *after)), [*outer, m + j - neighbours, k, *inner]
    y = box.sum([*outer, m, r, *inner], pixels, (weights, [r, j, k]))
    return (y * scales).reshape((*before, blocks * new, *after))


def _doubled(x: Tensor, axis: int, weights: Tensor, scales: Tensor) -> Tensor:
    """`_blended` as elementwise sums, since two pixels from three are too few for a GEMM's tile."""
    have, padded = x.shape[axis], pad(x, [(int(n == axis),) * 2 for n in range(x.ndim)])
    left, right = cut(padded, axis, 0, have), cut(padded, axis, 2, have + 2)
    halves = [
        (left * weights[r, 0] + x * weights[r, 1] + right * weights[r, 2]) * scales[:, r]
        for r in range(2)
    ]
    return stack(halves, axis + 1).reshape((*x.shape[:axis], 2 * have, *x.shape[axis + 1 :]))
