"""Resizing, and sampling at computed places."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import Array
from gingham.onnx.graphs import Context
from gingham.onnx.operators.convolution import channels_first, channels_last
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.table import lowers, one_of
from gingham.onnx.values import Operand, Value, integers, library, tensor
from gingham.ops.arguments import as_floats, widened
from gingham.ops.creation import MOST_POSITIONS, positions
from gingham.ops.gathering import gather, gather_on, is_inside
from gingham.tracing.tensor import Tensor

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _linear(distance: Operand) -> Operand:
    return library(distance).maximum(1 - abs(distance), 0)


def _cubic(distance: Operand, a: float = -0.75) -> Operand:
    """The weight of a sample at this distance, by Keys's cubic kernel."""
    d, where = abs(distance), library(distance).where
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d <= 1, near, where(d < 2, far, 0))


def _sources(transform: str, size: int, count: int, scale: Any, region: Sequence[float]) -> Array:
    """Where along an axis of `size` each of `count` outputs lies. In float32, as others do it."""
    at, (start, end) = np.arange(count, dtype=np.float32), region
    width = float(scale) * size  # which need not be whole
    centred = (at + 0.5) / scale - 0.5
    spread = at * (size - 1) / (count - 1) if count > 1 else at
    places = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - count / width),
        "pytorch_half_pixel": centred if count > 1 else at,
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": spread,
        "asymmetric": at / scale,
        "tf_crop_and_resize": start * (size - 1)
        + (end - start) * (spread if count > 1 else at + (size - 1) / 2),
    }
    found: Array = one_of("coordinate_transformation_mode", transform, places)
    return found


def _picked(x: Tensor, rows: Array, axis: int) -> Tensor:
    """The slices of `x` at known places, which are clamped. Plain repetition is only a view."""
    size = x.shape[axis]
    rows = np.clip(rows, 0, size - 1).astype(np.int32)
    if np.array_equal(rows, np.arange(size).repeat(times := len(rows) // size)):
        return ops.repeat(x, times, axis)
    return gather_on(x, tensor(rows), axis)


def _interpolated(
    x: Tensor,
    axis: int,
    places: Array,
    kernel: Callable[[Array], Array],
    reach: int,
    stretch: float,
    inside_only: int,
) -> Tensor:
    """`x` at fractional places along an axis, by a kernel of radius `reach`, stretched."""
    radius = math.ceil(reach * stretch)
    rows = np.floor(places) + np.arange(1 - radius, radius + 1)[:, None]
    weights = kernel((rows - places) / stretch)
    if inside_only:
        weights = weights * ((rows >= 0) & (rows < x.shape[axis]))
    weights = (
        (weights / weights.sum(0)).astype(x.dtype).reshape(*rows.shape, *[1] * (x.ndim - 1 - axis))
    )
    terms = [
        _picked(x, at, axis) * tensor(weight) for at, weight in zip(rows, weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _new_sizes(
    old: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> tuple[list[int], Array]:
    """The size and the scale of each axis that is resized."""
    if sizes is None or not sizes.size:
        if scales is None or scales.size != len(old) or not (scales > 0).all():
            raise ValueError("It needs a size, or a positive scale, for each axis.")
        scales = scales.astype(np.float32)
        return integers(scales * np.array(old, np.float32)), scales
    scales = sizes.astype(np.float32) / np.array(old, np.float32)
    if common := one_of(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    ):
        scales = np.full(len(old), common(scales))
        return integers(scales * old + 0.5), scales
    return integers(sizes), scales


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    along = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    old, crops = (
        [x.shape[axis] for axis in along],
        coordinate_transformation_mode == "tf_crop_and_resize",
    )
    new, factors = _new_sizes(old, scales, sizes, keep_aspect_ratio_policy)
    if max(new) > MOST_POSITIONS >> 4:
        raise ValueError(f"It cannot make an axis of {max(new):,}.")
    has_region = crops and roi is not None and roi.size
    regions = (
        roi.reshape(2, -1).T.tolist() if roi is not None and has_region else [[0, 1]] * len(old)
    )
    changes = zip(along, old, new, factors, regions, strict=True)
    changed = [c for c in changes if c[1] != c[2] or c[3] != 1 or c[4] != [0, 1]]
    kernels = {
        "nearest": None,
        "linear": (_linear, 1),
        "cubic": (functools.partial(_cubic, a=cubic_coeff_a), 2),
    }
    kernel = one_of("mode", mode, kernels)

    is_image = x.ndim > 2 and all(axis > 1 for axis, *_ in changed)  # then gather whole pixels
    y = channels_last(x) if is_image else x
    y, is_outside = widened(as_floats(y)) if kernel else y, np.array(False)
    for axis, size, count, scale, region in changed:
        places = _sources(coordinate_transformation_mode, size, count, scale, region)
        axis -= is_image
        if kernel:
            stretch = max(1.0, 1 / float(scale)) if antialias else 1.0
            y = _interpolated(y, axis, places, kernel[0], kernel[1], stretch, exclude_outside)
        else:
            y = _picked(y, one_of("nearest_mode", nearest_mode, _ROUNDINGS)(places), axis)
        if crops:
            is_outside = is_outside | ((places < 0) | (places > size - 1)).reshape(
                -1, *[1] * (x.ndim - 1 - axis)
            )
    y = ops.where(tensor(is_outside), extrapolation_value, y) if is_outside.any() else y
    return (channels_first(y) if is_image else y).astype(x.dtype)


@lowers("Resize", since=10)
@lowers("Upsample", since=7)
def upsample(x: Tensor, scales: Array, *, mode: str = "nearest") -> Tensor:
    scaled = functools.partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    shrunk = scaled(x, None, np.minimum(scales, 1), nearest_mode="ceil")
    return scaled(shrunk, None, np.maximum(scales, 1), nearest_mode="floor")


def _reflected(x: Tensor, low: float, high: float) -> Tensor:
    """`x` folded back and forth into [low, high]."""
    if high <= low:
        return ops.full_like(x, low)
    return ops.subtract(high, abs((x - low) % (2 * (high - low)) - (high - low)))


def _sampled(
    image: Tensor, batch: Tensor, taps: Sequence[Sequence[tuple[Tensor, Tensor]]]
) -> Tensor:
    """The weighted sum of a channels-last image's pixels. Each axis has (int32 place, weight)s."""
    terms = list[Tensor]()
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        terms.append(
            gather(image, [batch, *places]) * functools.reduce(ops.multiply, weights)[..., None]
        )
    return sum(terms[1:], terms[0])


@lowers("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    kernels = {
        "nearest": (None, [0]),
        "linear": (_linear, [0, 1]),
        "cubic": (_cubic, [-1, 0, 1, 2]),
    }
    kernel, offsets = one_of("mode", mode.removeprefix("bi"), kernels)
    one_of("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    taps = []
    for size, unit in zip(x.shape[2:], ops.unstack(widened(grid), axis=-1)[::-1], strict=True):
        low, high = (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)
        place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        along = []
        for offset in offsets:
            at = ops.floor(place) + offset if kernel else ops.round(place)
            weight = kernel(at - place) if kernel else ops.ones_like(at)
            if padding_mode == "zeros":
                weight = ops.where(is_inside(at, size), weight, 0)
            at = _reflected(at, low, high) if padding_mode == "reflection" else at
            along.append((ops.clip(at, 0, size - 1).astype(dtypes.INT32), weight))
        taps.append(along)
    y = _sampled(channels_last(widened(x)), positions(grid.shape[:-1], 0), taps)
    return channels_first(y).astype(x.dtype)


@lowers("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Value,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    mode: str = "avg",  # `limits.py` refuses the other, and a `sampling_ratio` of 0
    coordinate_transformation_mode: str = "half_pixel",
    context: Context,
) -> Tensor:
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = one_of("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    left, top, right, bottom = (
        edge.reshape(-1, 1, 1)
        for edge in ops.unstack(widened(regions) * spatial_scale - shift, axis=1)
    )
    grid, taps = (1, output_height * sampling_ratio, output_width * sampling_ratio), []
    for axis, start, end in (1, top, bottom), (2, left, right):
        size, extent = x.shape[axis + 1], end - start if shift else ops.maximum(end - start, 1)
        place = start + (positions(grid, axis) + 0.5) * (extent / grid[axis])
        is_near, place = (place >= -1) & (place <= size), ops.clip(place, 0, size - 1)
        neighbours = ops.floor(place), ops.floor(place) + 1
        taps.append(
            [
                (ops.minimum(at, size - 1).astype(dtypes.INT32), _linear(at - place) * is_near)
                for at in neighbours
            ]
        )
    batch = checked(images, len(x), context).reshape(-1, 1, 1)
    samples = _sampled(channels_last(widened(x)), batch, taps)
    return channels_first(ops.nn.average_pool(samples, sampling_ratio)).astype(x.dtype)


lowers("RoiAlign", since=10)(
    functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)
