"""The contraction: matrix products, convolutions, pooling, reductions and every change of layout.

For each point of a box of indices, the operands' elements are multiplied and aggregated into the
output's element. A convolution is `out[n, y, o] += x[n, 2*y + k - 1, c] * w[k, c, o]`, and a
transpose is `out[j, i] += x[i, j]`. A point is skipped if any coordinate is out of range, and an
element that no point reaches holds the aggregation's identity.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gingham.graph import dtypes, scalar
from gingham.graph.affine import Affine, Coordinates, each_index, flat_offset
from gingham.graph.dtypes import Array, Number, Shape
from gingham.graph.node import Node, Primitive, Type, number

Guard = tuple[Affine, int]  # 0 <= expression < size


@dataclass(frozen=True)
class Contraction(Primitive):
    """`out[output] aggregate= a[operands[0]] * b[operands[1]]` over a box of indices."""

    extents: Shape
    shape: Shape
    output: Coordinates
    operands: tuple[Coordinates, ...]  # one, or two for a sum of products
    guards: tuple[Guard, ...] = ()
    aggregate: str = "add"  # or mul, max, min
    # Who gets the gradient of a tie in max or min: the first point, or all in equal shares.
    first_wins: bool = False

    def infer(self, *inputs: Type) -> Type:
        ranks_fit = [len(x.shape) for x in inputs] == [len(at) for at in self.operands]
        most = 2 if self.aggregate == "add" else 1
        if not ranks_fit or len(inputs) > most or inputs[0].dtype != inputs[-1].dtype:
            raise ValueError(f"{self} cannot take {', '.join(map(str, inputs))}.")
        return Type(self.shape, inputs[0].dtype)

    @property
    def reduced(self) -> tuple[int, ...]:
        """The reduction indices: those longer than one that the output does not use."""
        named = {index for axis in self.output for index in axis.indices}
        return tuple(i for i, extent in enumerate(self.extents) if i not in named and extent != 1)

    def ranges(self, shapes: Sequence[Shape]) -> Iterator[Guard]:
        """The guards and bounds checks that fail at some point, given the operands' shapes."""
        pairs = zip((self.output, *self.operands), (self.shape, *shapes), strict=True)
        for axis, size in (*self.guards, *(g for p in pairs for g in zip(*p, strict=True))):
            if not axis.always_within(size, self.extents):
                yield axis, size

    def evaluate(self, *inputs: Array) -> Array:
        dtype = inputs[0].dtype
        wide = dtypes.widened(dtype)
        nothing = scalar.identity(self.aggregate, wide)
        if 0 in self.extents or 0 in self.shape or any(x.size == 0 for x in inputs):
            return np.full(self.shape, nothing, wide).astype(dtype)

        views = [
            _over_box(x.astype(wide, copy=False), at, self.extents, nothing)
            for x, at in zip(inputs, self.operands, strict=True)
        ]
        if self.guards:
            views[0] = np.where(self._satisfied(self.guards), views[0], wide.type(nothing))
        partial = self._aggregate_unnamed(views)
        order = [axis.plain for axis in self.output]
        kept = [i for i in order if i is not None]
        if len(set(kept)) == len(order) and tuple(self.extents[i] for i in kept) == self.shape:
            rest = [i for i in range(len(self.extents)) if i not in kept]
            partial = partial.transpose(kept + rest)
            return np.broadcast_to(partial.reshape(partial.shape[: len(kept)]), self.shape).astype(
                dtype, order="C"
            )
        offsets, inside, partial = np.broadcast_arrays(
            self._values(flat_offset(self.output, self.shape)),
            self._satisfied(tuple(zip(self.output, self.shape, strict=True))),
            partial,
        )
        result = np.full(math.prod(self.shape), nothing, wide)
        self._ufunc.at(result, offsets[inside], partial[inside])
        return result.reshape(self.shape).astype(dtype, copy=False)

    @property
    def _ufunc(self) -> np.ufunc:
        """The NumPy function that aggregates."""
        ufunc = scalar.OPS[self.aggregate].meaning
        assert isinstance(ufunc, np.ufunc)
        return ufunc

    def _aggregate_unnamed(self, views: list[Array]) -> Array:
        """Aggregate over the reduced indices, leaving axes of size one in their place."""
        reduced = self.reduced
        full = [extent if i in reduced else 1 for i, extent in enumerate(self.extents)]
        if any(max(view.shape[i] for view in views) < full[i] for i in reduced):
            views[0] = np.broadcast_to(views[0], np.broadcast_shapes(views[0].shape, tuple(full)))
        if len(views) == 1 and not reduced:
            return views[0]  # as a sum of one term, -0.0 would lose its sign
        if len(views) == 1:
            dtype = views[0].dtype
            # NumPy sums pairwise only along the last axis; the oracle must not drift on others.
            exact = dtypes.FLOAT64 if dtypes.is_float(dtype) else dtype
            return np.asarray(self._ufunc.reduce(views[0], reduced, exact, keepdims=True), dtype)
        a, b = ([i for i, size in enumerate(view.shape) if size > 1] for view in views)
        kept = sorted({*a, *b} - {*reduced})
        total = np.einsum(views[0].squeeze(), a, views[1].squeeze(), b, kept, optimize=True)
        shape = [extent if i in kept else 1 for i, extent in enumerate(self.extents)]
        return np.asarray(total, views[0].dtype).reshape(shape)

    def _values(self, expression: Affine) -> Array:
        """The expression's value at each point of the box, as an array that broadcasts."""
        grid = np.indices(self.extents, sparse=True)
        return np.asarray(sum(c * grid[i] for i, c in expression.terms) + expression.constant)

    def _satisfied(self, guards: Sequence[Guard]) -> Array:
        """Whether all the guards hold at each point of the box."""
        result = np.asarray(True)
        for expression, size in guards:
            values = self._values(expression)
            result = result & (values >= 0) & (values < size)
        return result

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        if self.aggregate != "add":
            return [self._gradient_by_points(node, upstream)]
        gradients = []
        for n, (operand, at) in enumerate(zip(node.inputs, self.operands, strict=True)):
            operands = (self.output, *self.operands[:n], *self.operands[n + 1 :])
            swapped = replace(self, shape=operand.shape, output=at, operands=operands)
            gradients.append(swapped(upstream, *node.inputs[:n], *node.inputs[n + 1 :]))
        return gradients

    def _gradient_by_points(self, node: Node, upstream: Node) -> Node:
        """The gradient of a max, min or product: each point's share, summed into the operand."""
        box, (at,), (operand,) = each_index(len(self.extents)), self.operands, node.inputs

        def spread(x: Node, coordinates: Coordinates = self.output, fill: str = "add") -> Node:
            return Contraction(self.extents, self.extents, box, (coordinates,), (), fill)(x)

        def collect(points: Node, aggregate: str) -> Node:
            return replace(self, operands=(box,), aggregate=aggregate, first_wins=False)(points)

        x = spread(operand, at, self.aggregate)
        if self.aggregate == "mul":
            is_zero = x.call("eq", 0)
            nonzero = x.where(~is_zero, 1)
            zeros_elsewhere = spread(collect(is_zero.astype(dtypes.INT32), "add")) - is_zero.astype(
                dtypes.INT32
            )
            others = spread(upstream * collect(nonzero, "mul")) / nonzero
            shares = others.where(zeros_elsewhere.call("eq", 0), 0)
        elif self.first_wins:
            count = math.prod(self.extents[i] for i in self.reduced)
            window = [box[i] for i in self.reduced]
            offset = flat_offset(window, tuple(self.extents[i] for i in self.reduced))
            rank = Iota(self.extents, offset)()
            winner = collect(rank.where(x.call("eq", spread(node)), count), "min")
            saved = winner.astype(dtypes.UINT8 if count < 256 else dtypes.INT32)
            shares = spread(upstream).where(spread(saved).astype(dtypes.INT32).call("eq", rank), 0)
        else:
            wins = x.call("eq", spread(node))
            ties = collect(wins.astype(dtypes.INT32), "add")
            shares = spread(divided(upstream, ties)).where(wins, 0)
        return Contraction(self.extents, operand.shape, at, (box,), self.guards)(shares)

    def __repr__(self) -> str:
        def access(name: str, at: Coordinates) -> str:
            return f"{name}[{', '.join(map(str, at))}]"

        product = " * ".join(map(access, "ab", self.operands))
        guards = "".join(f", 0 <= {axis} < {size}" for axis, size in self.guards)
        return f"{access('out', self.output)} {self.aggregate}= {product} in {self.extents}{guards}"


@dataclass(frozen=True)
class Iota(Primitive):
    """An int32 tensor in which each element is an affine expression of its coordinates."""

    shape: Shape
    value: Affine

    def infer(self, *inputs: Type) -> Type:
        return Type(self.shape, dtypes.INT32)

    def evaluate(self, *inputs: Array) -> Array:
        grid = np.indices(self.shape, dtypes.INT32, sparse=True)
        start = np.full(self.shape, self.value.constant, dtypes.INT32)
        return np.asarray(sum((c * grid[i] for i, c in self.value.terms), start))


def divided(x: Node, count: Node) -> Node:
    """`x / count` for an integer count, in float32 where a narrow float would round the count."""
    wide = dtypes.widened(x.dtype)
    return (x.astype(wide) / count.astype(wide)).astype(x.dtype)


def _over_box(array: Array, at: Coordinates, extents: Shape, fill: Number) -> Array:
    """A view of `array` with an axis for each index, of size one where it does not matter."""
    bounds = [axis.bounds(extents) for axis in at]
    margins = [
        (max(0, -low), max(0, high + 1 - size))
        for (low, high), size in zip(bounds, array.shape, strict=True)
    ]
    if any(before or after for before, after in margins):
        array = np.pad(array, margins, constant_values=array.dtype.type(fill))
    shifted = [axis + before for axis, (before, _) in zip(at, margins, strict=True)]
    offset = flat_offset(shifted, array.shape)
    steps = [offset.coefficient(i) * array.itemsize for i in range(len(extents))]
    shape = [extent if step else 1 for extent, step in zip(extents, steps, strict=True)]
    return np.lib.stride_tricks.as_strided(array.ravel()[offset.constant :], shape, steps)


def view(x: Node, shape: Shape, at: Sequence[Affine]) -> Node:
    """A strided view of `x`: `out[i0, i1, ...] = x[at]`, and zero where `at` is out of range."""
    return Contraction(shape, shape, each_index(len(shape)), (tuple(at),))(x)


def broadcast_coordinates(at: Coordinates, shape: Shape) -> Coordinates:
    """Where a tensor of `shape` is read when its broadcast is read at `at`."""
    aligned = zip(at[len(at) - len(shape) :], shape, strict=True)
    return tuple(Affine() if size == 1 else axis for axis, size in aligned)


def broadcast(x: Node, shape: Shape) -> Node:
    """`x` repeated to fill `shape`, by NumPy's rules."""
    if x.shape == shape:
        return x
    return view(x, shape, broadcast_coordinates(each_index(len(shape)), x.shape))


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from `shape` by summing."""
    if x.shape == shape:
        return x
    box = each_index(len(x.shape))
    return Contraction(x.shape, shape, broadcast_coordinates(box, shape), (box,))(x)


def full(result: Type, value: Number = 0) -> Node:
    """A tensor of this type with `value` in every element."""
    return broadcast(number(value, result.dtype), result.shape)
