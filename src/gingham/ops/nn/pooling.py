"""Maximum and average pooling, of any rank. Padding takes no part in either.

Where a window has several maxima, the first gets the whole gradient.
"""

from typing import Any

from gingham.graph import scalar
from gingham.ops.creation import positions
from gingham.ops.elementwise import maximum, minimum
from gingham.ops.gathering import gather_on
from gingham.ops.nn.support import in_float32
from gingham.ops.nn.windows import DataFormat, Sizes, Slide, per_axis, slides, window_indices
from gingham.tracing.box import Box
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor


def max_pool(
    inputs: Any,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str = "channels_last",
) -> Tensor:
    """The maximum of each window of `pool_size`, over any number of spatial axes.

    `inputs` is (batch, *space, channels), or (batch, channels, *space) with "channels_first".
    `strides` defaults to `pool_size`. `padding` is "valid" or "same" as in `conv`, but the padding
    is never the maximum. Of equal maxima, the first gets the whole gradient.

    >>> x = ops.reshape([1, 3, 2, 0, -5], (1, 5, 1))
    >>> ops.nn.max_pool(x, 2, padding="same").ravel().tolist()
    [3, 2, -5]
    """
    x, order = as_tensor(inputs), DataFormat.named(data_format)
    return _pool("max", x, order, _slides("max_pool", x, order, pool_size, strides, padding))


@in_float32
def average_pool(
    x: Tensor,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str = "channels_last",
) -> Tensor:
    """The mean of each window, not counting padding. The arguments are as in `max_pool`.

    >>> x = ops.reshape([1, 3, 2, 0, -5], (1, 5, 1))
    >>> ops.nn.average_pool(x, 2, padding="same").ravel().tolist()
    [2.0, 1.0, -5.0]
    """
    order = DataFormat.named(data_format)
    along = _slides("average_pool", x, order, pool_size, strides, padding)
    total = _pool("add", x, order, along)
    count: Tensor | int = 1
    for axis, slide in zip(_spatial_axes(x, order), along, strict=True):
        count = count * _taps_inside(slide, axis, x.ndim)
    return total / count


@fused
def adaptive_max_pool(
    inputs: Any, output_size: Sizes, data_format: str = "channels_last"
) -> Tensor:
    """The maximum of each window, with windows chosen to give the spatial shape `output_size`.

    On an axis of size n with m outputs, window `i` runs from `floor(i * n / m)` up to but not
    including `ceil((i + 1) * n / m)`, so windows may overlap. Layouts are as in `max_pool`.
    """
    x = as_tensor(inputs)
    for axis, count in _parts("adaptive_max_pool", x, output_size, data_format):
        x = _pool_parts("max", x, axis, count)
    return x


@in_float32
def adaptive_average_pool(
    x: Tensor, output_size: Sizes, data_format: str = "channels_last"
) -> Tensor:
    """The mean of each window, with windows chosen as in `adaptive_max_pool`.

    >>> ops.nn.adaptive_average_pool(ops.reshape([1, 3, 7], (1, 3, 1)), 2).ravel().tolist()
    [2.0, 5.0]
    """
    for axis, count in _parts("adaptive_average_pool", x, output_size, data_format):
        size, part = x.shape[axis], positions((count,) * x.ndim, axis)
        lengths = ((part + 1) * size + count - 1) // count - part * size // count
        x = _pool_parts("add", x, axis, count) / (lengths if size % count else size // count)
    return x


def _slides(
    op: str, x: Tensor, order: DataFormat, window: Sizes, strides: Sizes | None, padding: str
) -> list[Slide]:
    steps = window if strides is None else strides
    return slides(op, order.split(op, x.shape).space, window, steps, padding)


def _pool(how: str, x: Tensor, order: DataFormat, along: list[Slide]) -> Tensor:
    batch, _, channels = order.split("pooling", x.shape)
    box = Box()
    n, *y, c = box.indices(batch, *[slide.positions for slide in along], channels)
    _, under = window_indices(box, along, y)
    read = x, order.join(n, under, c)
    return box.aggregate(how, order.join(n, y, c), read, first_wins=how == "max")


def _taps_inside(slide: Slide, axis: int, rank: int) -> Tensor | int:
    if not slide.margin and (slide.positions - 1) * slide.stride + slide.taps <= slide.size:
        return slide.taps
    start = positions((slide.positions,) * rank, axis) * slide.stride - slide.margin
    return minimum(start + slide.taps, slide.size) - maximum(start, 0)


def _spatial_axes(x: Tensor, order: DataFormat) -> range:
    return range(2, x.ndim) if order.channels_first else range(1, x.ndim - 1)


def _parts(op: str, x: Tensor, output_size: Sizes, data_format: str) -> list[tuple[int, int]]:
    """Each spatial axis with its output size. The last is first, so that the first maximum wins."""
    order = DataFormat.named(data_format)
    counts = per_axis(op, "output_size", output_size, len(order.split(op, x.shape).space))
    return list(zip(_spatial_axes(x, order), counts, strict=True))[::-1]


def _pool_parts(how: str, x: Tensor, axis: int, count: int) -> Tensor:
    """`x` pooled along one axis into `count` equal intervals, each over the elements it touches."""
    size, box = x.shape[axis], Box()
    at = box.indices(*x.shape[:axis], count, *x.shape[axis + 1 :])
    if size % count == 0:
        element = at[axis] * (size // count) + box.index(size // count)
        read = x, [*at[:axis], element, *at[axis + 1 :]]
    else:  # no stride fits the windows, so they are gathered
        grid = count, size // count + 2
        part = positions(grid, 0)
        under = part * size // count + positions(grid, 1)
        is_inside = (under * count < (part + 1) * size)[(..., *[None] * (x.ndim - axis - 1))]
        windows = gather_on(x, minimum(under, size - 1), axis)
        windows = where(is_inside, windows, scalar.identity(how, x.dtype))
        read = windows, [*at[: axis + 1], box.index(grid[1]), *at[axis + 1 :]]
    return box.aggregate(how, at, read, first_wins=how == "max")
