"""`grid_sample` and its gradients. Each corner is one gather of whole pixels, channels last."""

import functools
import itertools
from typing import Any

from gingham import ops
from gingham.ops.creation import positions
from gingham.ops.image.sampling import sample
from gingham.torch.aten.table import lowers
from gingham.torch.values import Value, channels_last, gradients, in_memory
from gingham.tracing.tensor import Tensor

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    order, sizes = channels_last(x.ndim), x.shape[2:]
    image, batch = x.widened().in_order(order), positions(grid.shape[:-1], 0)
    units = ops.unstack(grid.widened().logical, axis=-1)[::-1]
    places = [
        (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        for unit, size in zip(units, sizes, strict=True)
    ]

    def read(at: Any, mode: int) -> Tensor:
        at = [_bounded(*pair, padding, align_corners) for pair in zip(at, sizes, strict=True)]
        at = at if mode == _LINEAR else [*map(ops.round, at)]
        return sample("grid_sample", image, [batch], at, mode == _LINEAR, "constant", 0)

    if mode != _CUBIC:  # stored, since a reader in another order would gather single elements
        return Value(in_memory(read(places, mode)), order)
    terms = []
    for corner in itertools.product(*map(_cubic_taps, places)):
        at, weights = zip(*corner, strict=True)
        terms.append(read(at, _NEAREST) * functools.reduce(ops.multiply, weights)[..., None])
    return Value(functools.reduce(ops.add, terms), order)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(upstream: Value, x: Value, grid: Value, *options: Any) -> list[Value]:
    return gradients(lambda *xs: grid_sample(*xs, *options[:3]), upstream, x, grid)


def _bounded(place: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """The place moved inside the image, unless zeros surround it. It has no gradient at an edge."""
    if padding == _ZEROS:
        return place
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span:
        folded = abs(place - low) % (2 * span)
        place = ops.where(folded < span, folded, 2 * span - folded) + low
    return ops.where(place > 0, ops.where(place < size - 1, place, size - 1), 0)


def _cubic_taps(place: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The four pixels around a place, each with its weight in Keys's cubic convolution."""
    a, first = _CUBIC_SLOPE, ops.floor(place)
    t = place - first
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [a * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
    return [(first + n, weight) for n, weight in enumerate([far[0], *near, far[1]], start=-1)]
