"""`Cumulative`: the composite for running sums, products, extremes and linear recurrences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gingham.graph import dtypes, scalar, sizes
from gingham.graph.affine import each_index, flat_offset
from gingham.graph.axes import Stacked, extent, positions, reshaped, window
from gingham.graph.contraction import Iota, full
from gingham.graph.dtypes import Array, DType, Number
from gingham.graph.movement import Scatter
from gingham.graph.node import Node, Type

F = TypeVar("F", bound=scalar.Formula)

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logaddexp": np.logaddexp,
}


@dataclass(frozen=True)
class Cumulative(Stacked):
    """The inclusive prefix scan along `axis`, from its end if `reverse`. Dtypes have 32 or 64 bits.

    `how` is add, mul, max, min or logaddexp; or else linear, which takes `a` and `b`, and gives the
    running product of `a`, and `y[i] = a[i] * y[i - 1] + b[i]`.
    """

    how: str
    axis: int  # negative
    reverse: bool = False

    @property
    def core_rank(self) -> int:
        return -self.axis

    def identity(self, dtype: DType) -> Sequence[Number]:
        if self.how == "linear":
            return 1, 0
        return [scalar.identity("max" if self.how == "logaddexp" else self.how, dtype)]

    def combine(self, earlier: Sequence[F], later: Sequence[F]) -> Sequence[F]:
        """The total of two neighbouring stretches, given that of each."""
        x, y = earlier[-1], later[-1]
        if self.how == "linear":
            return earlier[0] * later[0], x * later[0] + y
        if self.how == "logaddexp":
            gap = (x - y).call("abs").where(x.call("ne", y), 0)  # equal infinities have none
            return [x.call("max", y) + (-gap).call("exp").call("log1p")]
        return [x.call(self.how, y)]

    def results(self, *inputs: Type) -> Sequence[Type]:
        return inputs

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        if self.how not in _UFUNCS:
            return super().evaluate(*inputs)
        (x,), turned = inputs, self.axis if self.reverse else ()
        exact = dtypes.FLOAT64 if dtypes.is_float(x.dtype) else x.dtype  # the oracle must not drift
        totals = _UFUNCS[self.how].accumulate(np.flip(x, turned), self.axis, exact)
        return [np.flip(totals, turned).astype(x.dtype, order="C")]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        """Hillis and Steele's scan: each pass makes an element cover twice as many inputs."""
        totals: Sequence[Node] = inputs
        length, stretch = inputs[0].shape[self.axis], 1
        here = positions(length, self.axis)
        while not sizes.is_always_below(length, stretch + 1):
            joined = self.combine([self._earlier(x, stretch) for x in totals], totals)
            has_earlier = here < extent(length - stretch) if self.reverse else here >= stretch
            totals = [x.where(has_earlier, y) for x, y in zip(joined, totals, strict=True)]
            stretch *= 2
        return totals

    def _earlier(self, x: Node, steps: int, fill: str = "add") -> Node:
        """What the scan meets so many steps before each element of `x`."""
        return window(x, self.axis, x.shape[self.axis], steps if self.reverse else -steps, fill)

    def sources(self, x: Node, extremes: Node) -> Node:
        """Where each running maximum or minimum of `x` came from: of equals, the last one met."""
        is_record = x.call("eq", extremes) | x.call("ne", x)
        latest = replace(self, how="min" if self.reverse else "max")
        places = positions(x.shape[self.axis], self.axis)
        return latest.unpack(places.where(is_record, *latest.identity(places.dtype)))[0]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        """One scan the other way. That of a product divides by nothing, so zeros do no harm."""
        x, g, back = node.inputs[0], upstream[0], replace(self, reverse=not self.reverse)
        if g is None or self.how == "linear":
            return super().gradients(node, upstream, wanted)
        if self.how == "add":
            return back.unpack(g)
        y, linear = self.results_of(node)[0], replace(back, how="linear")
        if self.how in ("max", "min"):
            return [self._sent(g, self.sources(x, y))]
        if self.how == "mul":
            return [self._earlier(y, 1, "mul") * linear.unpack(back._earlier(x, 1), g)[1]]

        def share(part: Node, whole: Node) -> Node:
            return (part - whole).where(part.call("ne", -math.inf), -math.inf).call("exp")

        return [share(x, y) * linear.unpack(share(y, back._earlier(y, 1, "min")), g)[1]]

    def _sent(self, x: Node, places: Node) -> Node:
        """The sum of the elements of `x` that name each place along the axis."""
        offset = flat_offset(each_index(len(x.shape)), x.shape)
        stride = math.prod(x.shape[self.axis :][1:])
        moves = (places - positions(x.shape[self.axis], self.axis)) * extent(stride)
        rows, column = reshaped(Iota(x.shape, offset)() + moves, x.size), reshaped(x, x.size, 1)
        return reshaped(Scatter("add")(full(column.type), rows, column), *x.shape)
