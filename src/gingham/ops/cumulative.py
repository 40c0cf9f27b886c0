"""Running totals and differences along an axis."""

from collections.abc import Callable, Sequence
from typing import Any

from gingham.graph import dtypes
from gingham.graph.cumulative import Cumulative
from gingham.graph.movement import Assemble
from gingham.ops import reductions
from gingham.ops.arguments import along, as_floats, axis_of, cut, widened
from gingham.ops.shapes import flip, moveaxis
from gingham.tracing import dispatch, trees
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor

__all__ = ["associative_scan", "cumprod", "cumsum", "diff", "trapezoid"]


def _in_words(x: Tensor) -> Tensor:
    """`x` in a dtype of at least 32 bits."""
    is_short_integer = not dtypes.is_float(x.dtype) and x.dtype.itemsize < 4
    return x.astype(dtypes.INT32) if is_short_integer else widened(x)


def _scanned(how: str, x: Tensor, axis: int) -> Tensor:
    if x.dtype == dtypes.BOOL:
        how = {"add": "max", "mul": "min"}[how]
    return dispatch.build(Cumulative(how, axis - x.ndim).unpack, _in_words(x))[0].astype(x.dtype)


def _running(op: str, how: str, x: Any, axis: int | None, dtype: Any) -> Tensor:
    value, axis = along(op, as_tensor(x, dtype), axis)
    if dtype is None and value.dtype == dtypes.BOOL:
        value = value.astype(dtypes.INT32)
    return _scanned(how, value, axis)


@fused
def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor if that is None.

    Booleans give int32. Unlike in NumPy, short integers keep their dtype: give `dtype` for more
    room.
    """
    return _running("cumsum", "add", x, axis, dtype)


@fused
def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or of the flattened tensor. Dtypes are as in `cumsum`."""
    return _running("cumprod", "mul", x, axis, dtype)


@fused
def logcumsumexp(x: Any, axis: int | None = None) -> Tensor:
    """`log(cumsum(exp(x)))` along `axis`, or of the flattened tensor, computed without overflow."""
    return _scanned("logaddexp", *along("logcumsumexp", as_floats(x), axis))


def _running_extreme(how: str, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    op, wide = Cumulative(how, axis - x.ndim), _in_words(x)
    (extremes,) = dispatch.build(op.unpack, wide)
    (places,) = dispatch.build(lambda *nodes: [op.sources(*nodes)], wide, extremes)
    return extremes.astype(x.dtype), places


@fused
def cummax(x: Any, axis: int | None = None) -> tuple[Tensor, Tensor]:
    """The running maximum along `axis`, as (values, int32 indices).

    NaN always wins, and so does the later of two equal elements.
    """
    return _running_extreme("max", *along("cummax", x, axis))


@fused
def cummin(x: Any, axis: int | None = None) -> tuple[Tensor, Tensor]:
    """The running minimum along `axis`, as (values, int32 indices). Ties are as in `cummax`."""
    return _running_extreme("min", *along("cummin", x, axis))


@fused
def associative_scan(
    f: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """The inclusive prefix scan of `elems` along `axis`: `[a, f(a, b), f(f(a, b), c), ...]`.

    `f` must be associative. It is given many pairs at a time, stacked along `axis`. `elems` may be
    a nested structure of tensors. With `reverse`, the scan starts from the end.

    >>> ops.associative_scan(ops.maximum, np.int32([2, 1, 5, 3])).tolist()
    [2, 2, 5, 5]
    """
    sequences, structure = trees.tensors(elems)
    axes = [axis_of("associative_scan", axis, x.ndim) for x in sequences]
    if len({x.shape[n] for x, n in zip(sequences, axes, strict=True)}) != 1:
        raise ValueError(
            "Array inputs to associative_scan must have the same first dimension (the one that is "
            f"scanned), not shapes {[x.shape for x in sequences]}."
        )

    def each(xs: Sequence[Tensor], start: int, stop: int | None, step: int) -> list[Tensor]:
        return [cut(x, n, start, stop, step) for x, n in zip(xs, axes, strict=True)]

    def join(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        return trees.tensors(f(structure.unflatten(earlier), structure.unflatten(later)))[0]

    def prefixes(xs: list[Tensor]) -> list[Tensor]:
        """The scan of `xs`: odd elements by scanning adjacent pairs, even ones by one more `f`."""
        size = xs[0].shape[axes[0]]
        if size < 2:
            return xs
        odd = prefixes(join(each(xs, 0, -1, 2), each(xs, 1, None, 2)))
        rest = [join(each(odd, 0, (size - 1) // 2, 1), each(xs, 2, None, 2))] if size > 2 else []
        return list(map(_interleaved, axes, each(xs, 0, 1, 1), odd, *rest))

    def oriented(xs: list[Tensor]) -> list[Tensor]:
        return list(map(flip, xs, axes)) if reverse else xs

    return structure.unflatten(oriented(prefixes(oriented(sequences))))


def _interleaved(axis: int, *pieces: Tensor) -> Tensor:
    """The pieces merged along an axis: piece `n` goes to indices `n`, `n + 2`, ..."""
    model = pieces[1]
    shape = list(model.shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    placements = tuple(
        tuple((start, 2) if n == axis else (0, 1) for n in range(model.ndim))
        for start in range(len(pieces))
    )
    alike = [piece.astype(model.dtype) for piece in pieces]
    return dispatch.apply(Assemble(tuple(shape), placements), *alike)


@fused
def diff(a: Any, n: int = 1, axis: int = -1) -> Tensor:
    """Each element minus the one before it along `axis`, taken `n` times. Booleans use `!=`."""
    value = as_tensor(a)
    if n < 0:
        raise ValueError(f"diff: the order must be non-negative, not {n}.")
    axis = axis_of("diff", axis, value.ndim)
    for _ in range(min(n, value.shape[axis])):
        later, earlier = cut(value, axis, 1, None), cut(value, axis, None, -1)
        value = later != earlier if value.dtype == dtypes.BOOL else later - earlier
    return value


@fused
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral of `y` along `axis` by the trapezoidal rule.

    The samples lie at `x`, which is a vector or has the shape of `y`, or else `dx` apart.
    """
    heights = moveaxis(as_floats(y), axis, -1)
    if x is not None:
        places = as_tensor(x)
        dx = diff(as_floats(places if places.ndim == 1 else moveaxis(places, axis, -1)))
    return reductions.sum((heights[..., 1:] + heights[..., :-1]) * 0.5 * dx, -1)
