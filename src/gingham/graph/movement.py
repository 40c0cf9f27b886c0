"""Primitives that move elements in ways that no contraction can.

`Gather` and `Scatter` know only whole rows of a matrix. Every richer kind of indexing is integer
arithmetic on row numbers, which fuses like any other.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gingham.graph import dtypes, scalar
from gingham.graph.affine import Affine, Coordinates
from gingham.graph.contraction import Iota, divided, full, view
from gingham.graph.dtypes import Array, DType, Shape
from gingham.graph.node import Node, Primitive, Type


@dataclass(frozen=True)
class Reshape(Primitive):
    """The same elements, in row-major order, with another shape."""

    shape: Shape

    def infer(self, *inputs: Type) -> Type:
        if math.prod(inputs[0].shape) != math.prod(self.shape):
            raise ValueError(f"reshape: shape {inputs[0].shape} does not fit into {self.shape}.")
        return Type(self.shape, inputs[0].dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        return [Reshape(node.inputs[0].shape)(upstream)]


def alias_root(node: Node) -> Node:
    """The node whose buffer holds this one: a reshape has none of its own."""
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


@dataclass(frozen=True)
class Bitcast(Primitive):
    """The same bits, read as another dtype of the same size."""

    dtype: DType

    def infer(self, *inputs: Type) -> Type:
        (x,) = inputs
        if x.dtype.itemsize != self.dtype.itemsize or dtypes.BOOL in (x.dtype, self.dtype):
            raise TypeError(f"bitcast: {x.dtype} and {self.dtype} are not numbers of one size.")
        return Type(x.shape, self.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].view(self.dtype)


@dataclass(frozen=True)
class Identity(Primitive):
    """A copy of its input as a separate node, to differentiate by or to stop a gradient at."""

    stops_gradient: bool = False
    # Keeps what is computed from it apart from the same work done earlier, which frees memory.
    recomputes: bool = False

    def infer(self, *inputs: Type) -> Type:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        return [None if self.stops_gradient else upstream]


Placement = tuple[tuple[int, int], ...]  # (start, step) on each axis


def placed(placement: Placement) -> Coordinates:
    """The coordinates in the whole of element `i0, i1, ...` of a piece with this placement."""
    return tuple(Affine.of(i) * step + start for i, (start, step) in enumerate(placement))


@dataclass(frozen=True)
class Assemble(Primitive):
    """A concatenation or interleaving: pieces that together cover the result exactly once."""

    shape: Shape
    placements: tuple[Placement, ...]

    def infer(self, *inputs: Type) -> Type:
        assert sum(math.prod(piece.shape) for piece in inputs) == math.prod(self.shape)
        return Type(self.shape, inputs[0].dtype)

    def evaluate(self, *inputs: Array) -> Array:
        result = np.empty(self.shape, inputs[0].dtype)
        for piece, placement in zip(inputs, self.placements, strict=True):
            axes = zip(placement, piece.shape, strict=True)
            result[tuple(slice(at, at + step * size, step) for (at, step), size in axes)] = piece
        return result

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        pieces = zip(node.inputs, self.placements, strict=True)
        return [view(upstream, piece.shape, placed(placement)) for piece, placement in pieces]


def concatenation(shapes: Sequence[Shape], axis: int) -> Assemble:
    """The primitive that joins pieces of these shapes along `axis`."""
    first = shapes[0]
    *starts, total = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    placements = tuple(
        tuple((start if n == axis else 0, 1) for n in range(len(first))) for start in starts
    )
    return Assemble((*first[:axis], total, *first[axis + 1 :]), placements)


@dataclass(frozen=True)
class Gather(Primitive):
    """`out[..., :] = table[rows[...], :]`. A row number out of range gives zeros."""

    run: int = 0  # as in `Scatter`, for the gradient's sake

    def infer(self, *inputs: Type) -> Type:
        table, rows = inputs
        if len(table.shape) != 2 or rows.dtype != dtypes.INT32:
            raise TypeError(f"gather needs a matrix and int32 rows, not {table} and {rows}.")
        return Type((*rows.shape, table.shape[1]), table.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        table, rows = inputs
        inside = (rows >= 0) & (rows < len(table))
        result = np.zeros((*rows.shape, table.shape[1]), table.dtype)
        result[inside] = table[rows[inside]]
        return result

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        table, rows = node.inputs
        updates = Reshape((rows.size, table.shape[1]))(upstream)
        scatter = Scatter("add", self.run)
        return [scatter(full(table.type), Reshape((rows.size,))(rows), updates), None]


@dataclass(frozen=True)
class Scatter(Primitive):
    """`table`, after `table[rows[n], :] = combine(table[rows[n], :], updates[n, :])` in order.

    A row number out of range is dropped. With no `combine`, the last update of a row stays.
    """

    combine: str | None = None  # add, mul, max or min
    # The caller's promise that a row repeats only within runs of this many updates, so that the
    # runs can go in parallel. With 1, no row repeats. 0 promises nothing.
    run: int = 0

    def infer(self, *inputs: Type) -> Type:
        table, rows, updates = inputs
        fits = len(table.shape) == 2 and updates.shape == (*rows.shape, table.shape[1])
        if not fits or len(rows.shape) != 1 or rows.dtype != dtypes.INT32:
            raise ValueError(f"scatter cannot put {updates} at rows {rows} of {table}.")
        if updates.dtype != table.dtype:
            raise TypeError(f"scatter cannot put {updates.dtype} into {table.dtype}.")
        return table

    def evaluate(self, *inputs: Array) -> Array:
        table, rows, updates = inputs
        inside = (rows >= 0) & (rows < len(table))
        result = table.astype(dtypes.widened(table.dtype))
        if self.combine is None:
            result[rows[inside]] = updates[inside]
        else:
            ufunc = scalar.OPS[self.combine].meaning
            assert isinstance(ufunc, np.ufunc)
            ufunc.at(result, rows[inside], updates[inside].astype(result.dtype))
        return result.astype(table.dtype, copy=False)

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        table, rows, updates = node.inputs

        def pick(x: Node) -> Node:
            return Gather(self.run)(x, rows)

        if self.combine == "add":
            return [upstream, None, pick(upstream)]
        if self.combine is None:
            picked = pick(upstream)
            if self.run != 1:
                order = Iota((rows.size, 1), Affine.of(0))()
                last = self(full(Type((table.shape[0], 1), dtypes.INT32)), rows, order)
                picked = picked.where(pick(last).call("eq", order), 0)
            return [self(upstream, rows, full(updates.type)), None, picked]
        if self.combine == "mul":
            return self._product_gradient(node, upstream)
        table_wins, update_wins = table.call("eq", node), updates.call("eq", pick(node))
        one, each = table_wins.astype(dtypes.INT32), update_wins.astype(dtypes.INT32)
        share = divided(upstream, Scatter("add")(one, rows, each))
        return [share.where(table_wins, 0), None, pick(share).where(update_wins, 0)]

    def _product_gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        """The gradients when updates multiply, which stay right where an update is zero."""
        table, rows, updates = node.inputs
        is_zero = updates.call("eq", 0).astype(node.dtype)
        nonzero = updates + is_zero
        zeros = Scatter("add")(full(table.type), rows, is_zero)
        others = Gather()(upstream * self(table, rows, nonzero), rows) / nonzero
        by_update = others.where(Gather()(zeros, rows).call("eq", is_zero), 0)
        return [self(upstream, rows, updates), None, by_update]
