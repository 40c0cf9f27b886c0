"""Graph -> Graph: a tensor that a window reads with padding is written padded in the first place.

Its producer writes the inside of a frame, a small kernel fills the margins, and every reader takes
its own part of the frame. So a padded convolution costs no copy of its input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gingham.compiler.passes.widening import Widen
from gingham.graph.affine import Affine, each_index
from gingham.graph.calls import Result
from gingham.graph.contraction import Contraction, view
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Assemble, Placement, Reshape, Scatter, alias_root
from gingham.graph.node import Constant, Graph, Input, Node, Primitive, Type, copy_node
from gingham.graph.sizes import maximum


@dataclass(frozen=True)
class Framed(Primitive):
    """Pieces that together cover the box of shape `inside` at `start`, with zeros around it."""

    shape: Shape
    start: Shape
    inside: Shape
    placements: tuple[Placement, ...]

    def infer(self, *inputs: Type) -> Type:
        return Type(self.shape, inputs[0].dtype)


def frame_padded(graph: Graph) -> Graph:
    windows = [x for x in graph.nodes if isinstance(x.op, Contraction) and x.op.reduced]
    operands = (x.inputs[0] if isinstance(x.op, Widen) else x for y in windows for x in y.inputs)
    starts = {x: start for x in operands if (start := _padding_start(x))}
    pads: dict[Node, list[Node]] = defaultdict(list)
    for pad in starts:
        source = alias_root(pad.inputs[0])
        is_given = isinstance(source.op, Input | Constant | Result | Scatter)
        if not is_given and all(x.inputs[0] is pad.inputs[0] for x in pads[source]):
            pads[source].append(pad)
    if not any(pads.values()):
        return graph
    parts: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = parts.get(node) or copy_node(node, inputs)
        if not pads.get(node):
            return new
        shape = pads[node][0].inputs[0].shape
        boxes = [(pad.shape, starts[pad]) for pad in pads[node]]
        frame = _frame(_reshaped(new, shape), boxes)
        parts.update(zip(pads[node], [_part(frame, *box) for box in boxes], strict=True))
        return _reshaped(_part(frame, shape, (0,) * len(shape)), node.shape)

    return graph.rewrite(rule)


def _padding_start(node: Node) -> Shape | None:
    """Where the node's operand starts, if the node is no more than that with zeros around it."""
    c = node.op
    if not isinstance(c, Contraction) or len(c.operands) > 1 or c.reduced or c.guards:
        return None
    (at,), inside = c.operands, node.inputs[0].shape
    if c.aggregate != "add" or len(at) != len(c.shape) or inside == c.shape:
        return None
    for index, (axis, size, whole) in enumerate(zip(at, inside, c.shape, strict=True)):
        is_shift = axis.terms == Affine.of(index).terms or (whole == 1 and not axis.terms)
        if not is_shift or not Affine((), -axis.constant).always_within(whole - size + 1, ()):
            return None
    return tuple(-axis.constant for axis in at)


def _frame(x: Node, boxes: Sequence[tuple[Shape, Shape]]) -> Node:
    """With room for each of the boxes, given as a shape and the start of `x` in it."""
    axes = range(len(x.shape))
    start = tuple(reduce(maximum, [at[n] for _, at in boxes]) for n in axes)
    shape = tuple(start[n] + reduce(maximum, [size[n] - at[n] for size, at in boxes]) for n in axes)
    pieces, placements = (x,), (((0, 1),) * len(shape),)
    if isinstance(x.op, Assemble):
        pieces, placements = x.inputs, x.op.placements  # type: ignore[assignment]
    moved = tuple(
        tuple((first + margin, step) for (first, step), margin in zip(p, start, strict=True))
        for p in placements
    )
    return Framed(shape, start, x.shape, moved)(*pieces)


def _part(frame: Node, shape: Shape, start: Shape) -> Node:
    assert isinstance(frame.op, Framed)
    if shape == frame.shape:
        return frame
    axes = zip(each_index(len(shape)), frame.op.start, start, strict=True)
    return view(frame, shape, [index + (whole - own) for index, whole, own in axes])


def _reshaped(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Reshape(shape)(x)
