"""From scores to probabilities, and from labels to indicator vectors."""

from typing import Any

from gingham.graph import dtypes
from gingham.graph.softmax import Softmax
from gingham.ops import reductions
from gingham.ops.arguments import axes_of, axis_of
from gingham.ops.creation import positions, zeros
from gingham.ops.elementwise import exp, log
from gingham.ops.gathering import as_indices, is_inside
from gingham.ops.nn.support import in_float32, with_gradient
from gingham.ops.updates import put_rows
from gingham.tracing import dispatch
from gingham.tracing.compiled import fused
from gingham.tracing.control import while_loop
from gingham.tracing.conversion import as_tensor
from gingham.tracing.differentiate import stop_gradient
from gingham.tracing.operators import elementwise, where
from gingham.tracing.tensor import Tensor


def exponentials(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """The terms of a stable softmax: `x - max(x)`, its exponential, and the sum of that."""
    shifted = x - stop_gradient(reductions.max(x, axis, keepdims=True))
    powers = exp(shifted)
    return shifted, powers, reductions.sum(powers, axis, keepdims=True)


@in_float32
def softmax(x: Tensor, axis: int | None = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, or over all axes if that is None, without overflow."""
    axes = tuple(n - x.ndim for n in axes_of("softmax", axis, x.ndim))
    return dispatch.build(Softmax(axes).unpack, x)[0]


@in_float32
def log_softmax(x: Tensor, axis: int | None = -1) -> Tensor:
    """`log(softmax(x, axis))`, accurate even where the probability underflows."""
    shifted, _, total = exponentials(x, axis)
    y = shifted - log(total)
    return with_gradient(y, lambda g: g - exp(y) * reductions.sum(g, axis, keepdims=True), x)


@in_float32
def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    """The probabilities along `axis` that are nearest to `x`. Unlike softmax's, some may be zero.

    They are `relu(x - level)`, at the level that makes them sum to one. Michelot's method finds it
    with no sort: fit the level to the scores still in play, drop those under it, and repeat until
    none drops.
    """
    shifted = x - stop_gradient(reductions.max(x, axis, keepdims=True))
    scores = stop_gradient(shifted)

    def level(values: Tensor, playing: Tensor) -> Tensor:
        total = reductions.sum(where(playing, values, 0), axis, keepdims=True)
        return (total - 1) / reductions.sum(playing, axis, keepdims=True)

    def drop(state: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        remaining = state[1] & (scores > level(scores, state[1]))
        return reductions.any(remaining != state[1]), remaining

    _, support = while_loop(lambda state: state[0], drop, (True, scores > -1))
    return elementwise("relu", shifted - level(shifted, support))


@fused
def one_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = "float32") -> Tensor:
    """A one at each label's class and zeros elsewhere, on a new axis of `num_classes` at `axis`.

    A label out of range, such as -1, gives all zeros.
    """
    labels = as_tensor(x)
    if num_classes < 0:
        raise ValueError(f"one_hot: num_classes cannot be {num_classes}.")
    if labels.dtype in dtypes.NARROW_FLOATS:  # they cannot count the classes
        labels = labels.astype(dtypes.FLOAT32)
    axis = axis_of("one_hot", axis, labels.ndim + 1)
    column = labels.reshape((*labels.shape[:axis], 1, *labels.shape[axis:]))
    return (column == positions((num_classes,) * column.ndim, axis)).astype(dtype)


@fused
def multi_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = "float32") -> Tensor:
    """Ones for the classes that occur in a vector of labels, or in each row of a batch of them.

    The result is (num_classes,) or (batch, num_classes). Leave `axis` last: it is passed to
    `one_hot`, whose axis 1 (0 for a vector of labels) is then reduced, whichever axis that has
    become.
    """
    labels = as_tensor(x)
    is_last = axis in (-1, labels.ndim)
    if is_last and labels.ndim in (1, 2) and dtypes.is_integer(labels.dtype) and num_classes > 0:
        at, empty = as_indices("multi_hot", labels), zeros((*labels.shape[:-1], num_classes), dtype)
        starts = positions(at.shape, 0) * num_classes if at.ndim == 2 else 0
        rows = where(is_inside(at, num_classes), starts + at, -1)
        return put_rows(empty, at.ndim, rows, 1)
    hits = one_hot(labels, num_classes, axis, dtypes.BOOL)
    return reductions.any(hits, int(labels.ndim > 1)).astype(dtype)
