"""Convolution and pooling. Each works with channels last; `layouts.py` cancels the transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.affine import strides as row_major
from gingham.graph.dtypes import Array
from gingham.onnx.errors import UnsupportedError
from gingham.onnx.graphs import Context
from gingham.onnx.operators.indexing import checked
from gingham.onnx.operators.table import lowers, one_of
from gingham.onnx.values import Value, integers, tensor
from gingham.ops.arguments import widened
from gingham.ops.creation import positions
from gingham.ops.nn.windows import Slide, span, window_indices
from gingham.ops.updates import put_rows
from gingham.tracing.box import Box
from gingham.tracing.tensor import Tensor

Sizes = Sequence[int]
_PADS_EVENLY = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def channels_last(x: Tensor) -> Tensor:
    return ops.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return ops.moveaxis(x, -1, 1)


def _per_axis(window: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes) -> list[Any]:
    """Each axis's taps, stride, dilation, and padding before and after."""
    rank = len(window)
    steps, gaps, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if min(*window, *steps, *gaps) < 1:
        raise ValueError("Its window, strides and dilations must be positive.")
    return list(zip(window, steps, gaps, pads[:rank], pads[rank:], strict=True))


def slides(
    space: Sizes,
    window: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    """How a window slides along each spatial axis."""
    found = []
    axes = _per_axis(window, strides, dilations, () if auto_pad == "VALID" else pads)
    for size, (taps, stride, gap, before, after) in zip(space, axes, strict=True):
        reach = span(taps, gap)
        if one_of("auto_pad", auto_pad or "NOTSET", _PADS_EVENLY):
            count = -(-size // stride)
            before = (max(0, (count - 1) * stride + reach - size) + (auto_pad == "SAME_LOWER")) // 2
        else:
            count = (size + before + after - reach + (stride - 1) * bool(ceil_mode)) // stride + 1
            if ceil_mode and (count - 1) * stride >= size + before:  # it would start in the padding
                count -= 1
        if count < 0:
            raise ValueError(f"A window of {reach} does not fit an axis of {size}.")
        found.append(Slide(size, count, taps, stride, gap, before))
    return found


def convolve(x: Tensor, kernel: Tensor, group: int, along: Sequence[Slide]) -> Tensor:
    """The convolution of ONNX's layouts, with the channels of the result last."""
    (batch, channels, *space), (filters, depth, *window) = x.shape, kernel.shape
    if channels != depth * group or filters % group:
        raise ValueError(f"The channels do not fit the kernel in {group} groups.")
    groups, counts = [group] * (group > 1), [slide.positions for slide in along]
    image = channels_last(x).reshape(batch, *space, *groups, depth)
    weights = ops.moveaxis(kernel, (1, 0), (-2, -1)).reshape(
        *window, depth, *groups, filters // group
    )
    box = Box()
    n, *y = box.indices(batch, *counts)
    *g, o = box.indices(*groups, filters // group)
    k, under = window_indices(box, along, y)
    c = box.index(depth)
    total = box.sum([n, *y, *g, o], (image, [n, *under, *g, c]), (weights, [*k, c, *g, o]))
    return total.reshape(batch, *counts, filters)


@lowers("Conv")
def conv(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    along = slides(x.shape[2:], kernel.shape[2:], strides, dilations, pads, auto_pad)
    y = convolve(x, kernel, group, along)
    return channels_first(y if bias is None else y + bias)


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    output_padding: Sizes = (),
    output_shape: Sizes = (),
) -> Tensor:
    (batch, channels, *space), (_, width, *window) = x.shape, kernel.shape
    along = []
    for axis, (taps, stride, gap, before, after) in enumerate(
        _per_axis(window, strides, dilations, pads)
    ):
        full = (
            (space[axis] - 1) * stride
            + span(taps, gap)
            + (output_padding or [0] * len(space))[axis]
        )
        size = full - before - after
        if output_shape or one_of("auto_pad", auto_pad or "NOTSET", _PADS_EVENLY):
            size = output_shape[axis - len(space)] if output_shape else space[axis] * stride
            before = (max(0, full - size) + (auto_pad != "SAME_UPPER")) // 2
        along.append(Slide(size, space[axis], taps, stride, gap, before))

    sizes, groups = [slide.size for slide in along], [group] * (group > 1)
    image = channels_last(x).reshape(batch, *space, *groups, channels // group)
    weights = ops.moveaxis(kernel, (0, 1), (-2, -1)).reshape(
        *window, *groups, channels // group, width
    )
    box = Box()
    n, *y = box.indices(batch, *space)
    *g, o = box.indices(*groups, width)
    k, under = window_indices(box, along, y)
    c = box.index(channels // group)
    factors = (image, [n, *y, *g, c]), (weights, [*k, *g, c, o])
    total = box.sum([n, *under, *g, o], *factors, shape=[batch, *sizes, *groups, width])
    total = total.reshape(batch, *sizes, group * width)
    return channels_first(total if bias is None else total + bias)


def _pool(how: str, x: Tensor, along: Sequence[Slide]) -> Tensor:
    box = Box()
    n, *y, c = box.indices(x.shape[0], *[slide.positions for slide in along], x.shape[1])
    _, under = window_indices(box, along, y)
    return channels_first(box.aggregate(how, [n, *y, c], (channels_last(x), [n, *under, c])))


def _windows(x: Tensor, along: Sequence[Slide]) -> Tensor:
    """(batch, channels, *positions, *taps): each window's elements, with zeros for padding."""
    box = Box()
    n, c, *y = box.indices(*x.shape[:2], *[slide.positions for slide in along])
    k, under = window_indices(box, along, y)
    return box.sum([n, c, *y, *k], (x, [n, c, *under]))


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    along = slides(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _pool("max", x, along)
    if outputs < 2:
        return (y,)
    space = x.shape[2:]
    steps = [
        *row_major(x.shape)[:2],
        *(row_major(space[::-1])[::-1] if storage_order else row_major(space)),
    ]
    flat = sum(positions(x.shape, axis) * step for axis, step in enumerate(steps))
    # Numbered from 1, since padding reads as 0.
    numbers = _windows(ops.broadcast_to(flat + 1, x.shape), along).reshape(
        *y.shape, math.prod(kernel_shape)
    )
    wins = (_windows(x, along).reshape(numbers.shape) == y[..., None]) & (numbers > 0)
    first = ops.take_along_axis(numbers, ops.argmax(wins, -1, keepdims=True), -1)
    return y, (first[..., 0] - 1).astype(dtypes.INT64)


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    along = slides(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total, counts = _pool("add", widened(x), along), np.ones((), np.int64)
    for axis, slide in enumerate(along):
        starts = np.arange(slide.positions)[:, None] * slide.stride - slide.margin
        under = starts + np.arange(slide.taps) * slide.dilation
        low, high = 0, slide.size
        if count_include_pad:  # but not what `ceil_mode` adds beyond it, as in PyTorch
            after = pads[len(along) + axis] if pads else 0
            low = -slide.margin
            high = under.max(initial=0) + 1 if _PADS_EVENLY.get(auto_pad) else slide.size + after
            if slide.dilation > 1 and (under >= high).any():  # ONNX and ONNX Runtime differ here
                raise UnsupportedError("dilations together with ceil_mode and count_include_pad")
        counts = counts[..., None] * ((under >= low) & (under < high)).sum(1)
    return (total / tensor(counts.astype(total.dtype))).astype(x.dtype)


@lowers("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Tensor:
    along = slides(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return ops.power(_pool("add", ops.power(abs(widened(x)), p), along), 1 / p).astype(x.dtype)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ops.mean(x, range(2, x.ndim), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ops.max(x, range(2, x.ndim), keepdims=True)


@lowers("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return lp_pool(x, kernel_shape=x.shape[2:], p=p)


@lowers("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Value,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    pads: Sizes = (),
    context: Context,
) -> Tensor:
    axes = zip(x.shape[2:], _per_axis(kernel_shape, strides, (), pads), strict=True)
    shape = [*x.shape[:2], *[(n - 1) * step + taps - a - b for n, (taps, step, _, a, b) in axes]]
    shape = shape if output_shape is None else integers(output_shape)
    rows = checked(indices, math.prod(shape), context)
    return put_rows(ops.zeros(shape, x.dtype), len(shape), rows, x)


@lowers("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Array,
    block_shape: Array,
    *,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    space, window = integers(image_shape), integers(block_shape)
    along = slides(space, window, strides, dilations, pads)
    lead, counts = (len(x), x.shape[1] // math.prod(window)), [slide.positions for slide in along]
    box = Box()
    n, c, *y = box.indices(*lead, *counts)
    k, under = window_indices(box, along, y)
    blocks = x.reshape(*lead, *window, *counts)
    return box.sum([n, c, *under], (blocks, [n, c, *k, *y]), shape=[*lead, *space])
