"""Graph -> Graph: transposes sink past the ops that do not care about the order of axes.

ONNX puts channels first, and kernels want them last, so each convolution stands between two
transposes. Here the second is carried down through activations, sums, pooling and concatenation,
until it cancels with the next convolution's first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from gingham.graph.affine import Affine, each_index
from gingham.graph.contraction import Contraction, view
from gingham.graph.movement import Assemble, Reshape
from gingham.graph.node import Cast, Elementwise, Graph, Node, copy_node, origin

T = TypeVar("T")
Order = tuple[int, ...]


class Laid(NamedTuple):
    """A value whose axis `order[n]` is axis `n` of `node`."""

    node: Node
    order: Order

    @staticmethod
    def plain(node: Node) -> Laid:
        return Laid(node, tuple(range(len(node.shape))))

    @property
    def is_plain(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    def in_order(self, order: Order) -> Node:
        """A node with the value's axes in `order`. Missing leading axes are added, with size 1."""
        node, extra = self.node, len(order) - len(self.order)
        own = (*range(extra), *[axis + extra for axis in self.order])
        if not node.shape or (own == order and not extra):
            return node
        sizes = dict(zip(own, (1,) * extra + node.shape, strict=True))
        shape = tuple(sizes[axis] for axis in order)
        if [a for a in own if sizes[a] != 1] == [a for a in order if sizes[a] != 1]:
            return Reshape(shape)(node)
        return view(node, shape, [Affine.of(order.index(axis)) for axis in own[extra:]])

    def logical(self) -> Node:
        return self.in_order(tuple(range(len(self.order))))


def sink_transposes(graph: Graph) -> Graph:
    """An equal graph, in which each value keeps the layout of the one that it was made from."""
    laid = {x: Laid.plain(x) for x in graph.inputs}
    outer = origin.get()
    for node in graph.nodes:
        origin.set(node.origin)
        laid[node] = _relaid(node, [laid[x] for x in node.inputs])
    origin.set(outer)
    return Graph(graph.inputs, tuple(laid[y].logical() for y in graph.outputs))


def _relaid(node: Node, inputs: Sequence[Laid]) -> Laid:
    op = node.op
    if isinstance(op, Contraction) and (axes := _permutation(op, node.inputs)) is not None:
        return Laid(inputs[0].node, tuple(axes.index(axis) for axis in inputs[0].order))
    if all(x.is_plain for x in inputs):
        return Laid.plain(copy_node(node, tuple(x.node for x in inputs)))
    match op:
        case Elementwise() | Cast():
            order = _leading_order(node, inputs)
            return Laid(op(*[x.in_order(order) for x in inputs]), order)
        case Assemble(shape, placements):
            order = _leading_order(node, inputs)
            moved = Assemble(_picked(shape, order), tuple(_picked(p, order) for p in placements))
            return Laid(moved(*[x.in_order(order) for x in inputs]), order)
        case Contraction():
            return _contraction(op, inputs)
        case Reshape(shape) if found := _reshaped(inputs[0], node.inputs[0].shape, shape):
            return found
    return Laid.plain(copy_node(node, tuple(x.logical() for x in inputs)))


def _picked(items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def _permutation(op: Contraction, inputs: Sequence[Node]) -> list[int] | None:
    """If the contraction is a transpose, the operand's axis for each of the result's."""
    if len(inputs) > 1 or op.guards or not len(op.shape) == len(op.extents) == len(op.operands[0]):
        return None
    read, written = ([axis.plain for axis in at] for at in (op.operands[0], op.output))
    if not set(read) == set(written) == set(range(len(op.extents))):
        return None
    axes = [read.index(index) for index in written]
    extents = tuple(op.extents[index or 0] for index in written)
    return axes if _picked(inputs[0].shape, tuple(axes)) == op.shape == extents else None


def _leading_order(node: Node, inputs: Sequence[Laid]) -> Order:
    """The layout of the largest input. Of equally large ones, a transposed one leads."""
    leader = max(inputs, key=lambda x: (x.node.size, not x.is_plain))
    extra = len(node.shape) - len(leader.order)
    return (*range(extra), *[axis + extra for axis in leader.order])


def _contraction(op: Contraction, inputs: Sequence[Laid]) -> Laid:
    """The contraction on its operands as they lie. Pooling and slicing keep their layout."""
    operands = tuple(_picked(at, x.order) for at, x in zip(op.operands, inputs, strict=True))
    order = tuple(range(len(op.shape)))
    if len(inputs) == 1 and len(inputs[0].order) == len(order):
        order = inputs[0].order
    output, shape = _picked(op.output, order), _picked(op.shape, order)
    moved = replace(op, shape=shape, output=output, operands=operands)
    return Laid(_in_output_order(moved)(*[x.node for x in inputs]), order)


def _in_output_order(op: Contraction) -> Contraction:
    """The same contraction, with its indices numbered as they appear in the output."""
    named = [index for axis in op.output for index in axis.indices]
    old = list(dict.fromkeys([*named, *range(len(op.extents))]))
    new = dict(zip(old, each_index(len(old)), strict=True))

    def renamed(axis: Affine) -> Affine:
        return sum((new[index] * factor for index, factor in axis.terms), Affine((), axis.constant))

    return replace(
        op,
        extents=_picked(op.extents, tuple(old)),
        output=tuple(map(renamed, op.output)),
        operands=tuple(tuple(map(renamed, at)) for at in op.operands),
        guards=tuple((renamed(axis), size) for axis, size in op.guards),
    )


def _reshaped(x: Laid, before: Sequence[int], after: Sequence[int]) -> Laid | None:
    """The reshape with no copy, if the axes that it merges are neighbours in memory."""
    if 0 in before:
        return None
    lying = [axis for axis in x.order if before[axis] != 1]
    sources = [axis for axis, size in enumerate(before) if size != 1]
    rank: dict[int, int] = {}  # for each new axis, where in memory its run of old axes starts
    have = want = 1
    start = last = -1
    for axis, size in enumerate(after):
        is_new_run, want = have == want, want * size
        while have < want:
            source = sources.pop(0)
            place = lying.index(source)
            if is_new_run:
                start, is_new_run = place, False
            elif place != last + 1:
                return None
            have, last = have * before[source], place
        rank[axis] = start
    order = tuple(sorted(rank, key=rank.__getitem__))
    return Laid(Reshape(_picked(after, order))(x.node), order)
