"""Finding values: where they belong in a sorted vector, whether they occur, and which occur."""

import math
from typing import Any

from gingham.graph import dtypes
from gingham.graph.sorting import LONGEST_COMPARED_PAIRWISE, Search
from gingham.ops import host, reductions
from gingham.ops.arguments import along
from gingham.ops.creation import full, positions, zeros
from gingham.ops.cumulative import cumsum
from gingham.ops.elementwise import minimum
from gingham.ops.floats import isnan
from gingham.ops.gathering import gather
from gingham.ops.shapes import flip, moveaxis, ravel
from gingham.ops.sorting import argsort, sort, sort_keys
from gingham.ops.updates import put_rows
from gingham.tracing import dispatch
from gingham.tracing.compiled import fused
from gingham.tracing.control import scan
from gingham.tracing.conversion import as_tensor, promoted
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

__all__ = ["digitize", "isin", "nonzero", "searchsorted", "unique"]


@fused
def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    """The int32 index at which each value would go into an ascending vector to keep it sorted.

    Among equal elements, `side` picks the "left" or the "right" end. NaN sorts last.
    """
    known, sought = promoted(sorted_sequence, values)
    if known.ndim != 1:
        raise ValueError(f"searchsorted only supports 1-D sorted sequences, not {known.shape}.")
    return search_rows(known, ravel(sought), side).reshape(sought.shape)


def search_rows(known: Tensor, sought: Tensor, side: str) -> Tensor:
    """`searchsorted` of each row of `sought` in its own row of `known`, which has its dtype."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: the side is 'left' or 'right', not {side!r}.")
    return dispatch.build(Search(side == "right").unpack, sort_keys(known), sort_keys(sought))[0]


@fused
def digitize(x: Any, bins: Any) -> Tensor:
    """The int32 index `i` of each element's bin, with `bins[i - 1] <= x < bins[i]`.

    For falling `bins`, it is `bins[i - 1] > x >= bins[i]`. Beyond the ends it is 0 or `len(bins)`.
    """
    values, edges = promoted(x, bins)
    if edges.ndim != 1:
        raise ValueError(f"digitize needs a vector of bins, not shape {edges.shape}.")
    falls = reductions.any(edges[:1] > edges[-1:])
    found = searchsorted(where(falls, flip(edges), edges), values, "right")
    return where(falls, len(edges) - found, found)


@fused
def isin(x1: Any, x2: Any, invert: bool = False) -> Tensor:
    """True for each element of `x1` that occurs anywhere in `x2`, or the opposite with `invert`."""
    values, members = promoted(x1, x2)
    if members.size <= LONGEST_COMPARED_PAIRWISE:
        found = reductions.any(members.reshape(members.size, *[1] * values.ndim) == values, 0)
    else:
        members = sort(members, None)
        nearest = minimum(searchsorted(members, values), members.size - 1)
        found = gather(members, [nearest]) == values
    return ~found if invert else found


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """The int32 coordinates of the nonzero elements, as a vector for each axis.

    It is a host op, and cannot be compiled, since the result's size depends on the data.
    """
    mask = as_tensor(x, dtypes.BOOL)
    return tuple(host.call_now("nonzero", mask if mask.ndim else ravel(mask)))


@fused
def _groups(items: Tensor) -> tuple[Tensor, Tensor]:
    """Each item's rank among the distinct items of the first axis, and the number of those."""
    count = len(items)
    rows = items.reshape(count, math.prod(items.shape[1:]))
    keys = sort_keys(rows)

    def refine(order: Tensor, column: Tensor) -> tuple[Tensor, None]:
        return gather(order, [argsort(gather(column, [order]))]), None

    here = positions((count,))
    order, _ = scan(refine, here, keys.T, reverse=True)  # stable sorts, by the last column first
    ordered = gather(keys, [order])
    is_new = reductions.any(ordered != gather(ordered, [here - 1]), 1) | (here == 0)
    is_new = is_new | gather(reductions.any(isnan(rows), 1), [order])
    group = put_rows(here, 1, order, cumsum(is_new) - 1, unique=True)
    return group, reductions.sum(is_new)


def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """The distinct elements of `x`, or its distinct slices along `axis`, sorted.

    The flags add, in this order: the index of each one's first occurrence, the indices that rebuild
    `x` from the result, and each one's count. Unlike in NumPy, every NaN is distinct.

    With `size` it can be compiled: the result is cut to that, or padded with `fill_value` (by
    default with its first element).

    >>> [y.tolist() for y in ops.unique([3, 1, 3], return_counts=True, size=3, fill_value=-1)]
    [[1, 3, -1], [1, 2, 0]]
    """
    given = as_tensor(x)
    value, n = along("unique", given, axis)
    items = moveaxis(value, n, 0)
    group, found = _groups(items)
    if size is None:
        size = host.result_size("unique", "size", found)
    values, firsts, counts = _summary(items, group, size, fill_value)
    inverse = group.reshape(given.shape) if axis is None else group
    extras = zip(
        (firsts, inverse, counts), (return_index, return_inverse, return_counts), strict=True
    )
    results = moveaxis(values, 0, n), *[extra for extra, is_wanted in extras if is_wanted]
    return results if len(results) > 1 else results[0]


@fused
def _summary(items: Tensor, group: Tensor, size: int, fill_value: Any) -> tuple[Tensor, ...]:
    """For each of `size` groups: its first item, that item's index, and its number of items."""
    counts = put_rows(zeros(size, dtypes.INT32), 1, group, 1, "add")
    firsts = put_rows(full(size, len(items)), 1, group, positions(group.shape), "min")
    firsts = where(counts > 0, firsts, firsts[:1])
    values = gather(items, [firsts])
    if fill_value is not None:
        is_real = (counts > 0).reshape(size, *[1] * (items.ndim - 1))
        values = where(is_real, values, as_tensor(fill_value, items.dtype))
    return values, firsts, counts
