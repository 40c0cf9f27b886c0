"""Graph -> Graph: a few rows of a computed table are computed from a few rows of its operands.

A gather needs its table in memory. If that is a cast, a product with a scale or a transpose of a
much larger tensor, the gather goes first:

    gather(cast(weights) * scale, rows)   ->   cast(gather(weights, rows)) * scale
"""

from __future__ import annotations

import math
from collections import defaultdict

from gingham.graph.affine import Affine, each_index, flat_offset, strides
from gingham.graph.contraction import Contraction, Iota, broadcast
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Bitcast, Gather, Reshape, alias_root
from gingham.graph.node import Cast, Elementwise, Graph, Node, copy_node
from gingham.graph.sizes import typical

LEAST_SAVING = 4  # the table's elements for each one that is gathered
SMALLEST_TABLE = 1 << 12  # elements
MOST_DEPTH = 32  # of the ops that a gather moves through


def sink_gathers(graph: Graph) -> Graph:
    """The graph with each small gather moved ahead of the ops that make its table."""
    # For each value, how many of its elements are needed, counted once for each reader.
    needed: dict[Node, int] = defaultdict(int, {y: typical(y.size) for y in graph.outputs})
    depths: dict[Node, int] = defaultdict(int)
    skipped: set[Node] = set()
    for node in reversed(graph.nodes):
        size = typical(node.size)
        is_sparse = size >= max(SMALLEST_TABLE, LEAST_SAVING * needed[node])
        if is_sparse and _is_transparent(node) and depths[node] < MOST_DEPTH:
            skipped.add(node)
        for n, x in enumerate(node.inputs):
            if node in skipped:
                needed[x] += needed[node]
                depths[x] = max(depths[x], depths[node] + 1)
            else:
                needed[x] += size if isinstance(node.op, Gather) and n == 0 else typical(x.size)
    if all(isinstance(x.op, Reshape) for x in skipped):
        return graph
    sinking = _Sinking()

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Gather) and alias_root(inputs[0]) in sinking.skipped:
            table, rows = inputs
            inside = Reshape((*rows.shape, 1))((rows >= 0) & (rows < _integer(table.shape[0])))
            return sinking.gathered(table, rows, table.shape[1]).where(inside, 0)
        new = copy_node(node, inputs)
        sinking.skipped.update([new] if node in skipped else [])
        return new

    return graph.rewrite(rule)


def _is_transparent(node: Node) -> bool:
    """Whether each of its elements comes from one element of each operand."""
    c = node.op
    if not isinstance(c, Contraction):
        return isinstance(c, Reshape | Elementwise | Cast | Bitcast)
    is_view = len(node.inputs) == 1 and c.extents == c.shape
    return is_view and not any(c.ranges([node.inputs[0].shape]))


def _integer(value: int) -> Node:
    """An int32 scalar, whose value may be a size."""
    return Iota((), Affine((), value))()


class _Sinking:
    def __init__(self) -> None:
        self.skipped: set[Node] = set()  # values that are not to be computed in full
        self._done: dict[tuple[Node, Node, int], Node] = {}

    def gathered(self, x: Node, rows: Node, width: int) -> Node:
        """These rows of `x`, seen as a table of this width. One out of range may hold anything."""
        key = alias_root(x), rows, width
        if key not in self._done:
            self._done[key] = self._rows_of(*key)
        return self._done[key]

    def _rows_of(self, x: Node, rows: Node, width: int) -> Node:
        if x not in self.skipped:
            return Gather()(Reshape((x.size // width, width))(x), rows)
        if isinstance(x.op, Contraction):
            return self._through_view(x, rows, width)

        def operand(y: Node) -> Node:
            if y.size == 1:
                return Reshape(())(y)
            if y.size == x.size:
                return self.gathered(y, rows, width)
            return self._through_view(broadcast(y, x.shape), rows, width)

        return x.op(*map(operand, x.inputs))

    def _through_view(self, view: Node, rows: Node, width: int) -> Node:
        assert isinstance(view.op, Contraction)
        (source,), shape, count = view.inputs, view.shape, len(rows.shape)
        offset = flat_offset(view.op.operands[0], source.shape)
        axes = range(len(shape) + 1)
        split = next((n for n in axes if math.prod(shape[n:]) == width), None)
        if split is None:  # a row is no box of the view, so take the elements one at a time
            column = Iota((width,), Affine.of(0))()
            places = Reshape((*rows.shape, 1))(rows) * _integer(width) + column
            return Reshape(places.shape)(self._through_view(view, places, 1))

        inner = shape[split:]
        within = Affine(tuple((i - split, c) for i, c in offset.terms if i >= split))
        outer = Affine(tuple(term for term in offset.terms if term[0] < split), offset.constant)
        steps = (source.size, outer.constant, *[c for _, c in outer.terms])
        in_order = flat_offset(each_index(len(inner)), inner)
        is_whole = within.terms == tuple(term for term in in_order.terms if inner[term[0]] != 1)
        if is_whole and all(step % width == 0 for step in steps):
            return self.gathered(source, _evaluated(outer, rows, shape[:split], width), width)
        starts = Reshape((*rows.shape, *[1] * len(inner)))(
            _evaluated(outer, rows, shape[:split], 1)
        )
        elements = self.gathered(source, starts + Iota(inner, within)(), 1)
        return Reshape((*elements.shape[:count], width))(elements)


def _evaluated(offset: Affine, flat: Node, shape: Shape, unit: int) -> Node:
    """`offset // unit`, at the coordinates in `shape` of each flat position."""
    total = broadcast(_integer(offset.constant // unit), flat.shape)
    for axis, step in offset.terms:
        stride = strides(shape)[axis]
        at = flat if stride == 1 else flat.call("floordiv", _integer(stride))
        at = at if axis == 0 else at.call("mod", _integer(shape[axis]))
        total = total + at * _integer(step // unit)
    return total
