"""`pad`. Zeros are a view; the other modes read each new place from an old one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gingham.ops.arguments import cut
from gingham.ops.creation import positions
from gingham.ops.elementwise import minimum
from gingham.ops.gathering import gather_on
from gingham.ops.shapes import flip
from gingham.tracing.box import Box
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.layout import broadcast_to, concatenate
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

__all__ = ["pad"]

# mode: (place, which may be out of range; size of the axis) -> the place to read
_SOURCES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "wrap": lambda i, size: i % size,
    "reflect": lambda i, size: minimum(i % (2 * size - 2), -i % (2 * size - 2)),
    "symmetric": lambda i, size: minimum(i % (2 * size), (-1 - i) % (2 * size)),
}


@fused
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    """`x` extended at both ends of each axis.

    `pad_width` is one width, one pair (before, after), or a pair for each axis. `constant_values`
    has the same forms, and defaults to zero. After `a b c`, the other modes go on with `c c`
    ("edge"), `a b` ("wrap"), `b a` ("reflect") or `c b` ("symmetric").

    >>> ops.pad([1, 2, 3], (1, 2), "reflect").tolist()
    [2, 1, 2, 3, 2, 1]
    """
    value, given = as_tensor(x), np.asarray(pad_width)
    if not value.ndim:
        return value
    if given.dtype.kind not in "iu" or (given < 0).any() or not _is_pairs(given.shape, value.ndim):
        raise ValueError(
            f"pad: {pad_width} is not a pair of widths for each axis of {value.shape}."
        )
    widths = np.broadcast_to(given, (value.ndim, 2)).tolist()
    if mode == "constant":
        padded = _with_zeros(value, widths)
        return padded if constant_values is None else _filled(padded, widths, constant_values)
    if mode != "edge" and mode not in _SOURCES:
        raise ValueError(f"pad: the mode is constant, edge, {', '.join(_SOURCES)}; not {mode!r}.")
    if constant_values is not None:
        raise ValueError(
            "pad: Argument `constant_values` can only be provided when `mode == 'constant'`, "
            f"not {mode!r}."
        )
    for axis, (before, after) in enumerate(widths):
        if before or after:
            size = value.shape[axis]
            if not size:
                raise ValueError(f"pad: axis {axis} is empty, so only a constant can extend it.")
            value = _extended(value, axis, before, after, mode)
    return value


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """`x` padded along one axis: with slices of it, unless it is too short and must repeat."""
    size, skipped = x.shape[axis], int(mode == "reflect")
    if mode == "edge":
        ends = (before, cut(x, axis, 0, 1)), (after, cut(x, axis, size - 1, None))
        head, tail = (broadcast_to(y, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n, y in ends)
    elif max(before, after) > size - skipped:
        places = positions((before + size + after,)) - before
        return gather_on(x, _SOURCES[mode](places, size), axis)
    elif mode == "wrap":
        head, tail = cut(x, axis, size - before, None), cut(x, axis, 0, after)
    else:
        head = flip(cut(x, axis, skipped, skipped + before), axis)
        tail = flip(cut(x, axis, size - skipped - after, size - skipped), axis)
    return concatenate([head, x, tail], axis)


def _is_pairs(shape: tuple[int, ...], rank: int) -> bool:
    return shape in ((), (1,), (2,), (1, 1), (1, 2), (rank, 1), (rank, 2))


def _with_zeros(x: Tensor, widths: list[list[int]]) -> Tensor:
    box = Box()
    output = [box.index(size + sum(pair)) for size, pair in zip(x.shape, widths, strict=True)]
    return box.sum(output, (x, [i - pair[0] for i, pair in zip(output, widths, strict=True)]))


def _filled(padded: Tensor, widths: list[list[int]], constant_values: Any) -> Tensor:
    if type(constant_values) in (int, float) and constant_values == 0:
        return padded
    fill = as_tensor(constant_values, padded.dtype)
    if not _is_pairs(fill.shape, padded.ndim):
        raise ValueError(f"pad: constant_values of shape {fill.shape} is not a pair for each axis.")
    fill = fill.reshape((1, 1, *fill.shape)[-2:])
    for axis, (before, after) in enumerate(widths):
        at, pair = positions(padded.shape, axis), fill[axis % len(fill)]
        if before:
            padded = where(at < before, pair[0], padded)
        if after:
            padded = where(at >= padded.shape[axis] - after, pair[-1], padded)
    return padded
