"""Seeing through the nodes that make a routine's operands, so that it reads them where they lie.

A transposition, slice or broadcast only changes an offset. A mask is taken apart into conditions,
so that `padding[:, None] & padding & (j <= i)` is two vectors and a diagonal, and no matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gingham.graph import dtypes
from gingham.graph.affine import Affine, Coordinates, flat_offset, strides
from gingham.graph.calls import Result
from gingham.graph.chains import constant_value, is_view
from gingham.graph.contraction import Contraction, Iota, broadcast_coordinates
from gingham.graph.cumulative import Cumulative
from gingham.graph.dtypes import BOOL, Shape
from gingham.graph.movement import Reshape
from gingham.graph.node import Cast, Elementwise, Node
from gingham.graph.sizes import typical

DEEPEST = 8  # elementwise nodes
READ_NARROW = (dtypes.FLOAT16, dtypes.BFLOAT16)


class Read(NamedTuple):
    """A node, with the element of it that is wanted at each point of a box."""

    node: Node
    offset: Affine
    extents: Sequence[int]

    def coordinates(self, shape: Shape) -> Coordinates | None:
        """The offset as coordinates, unless an index would carry from one axis into another."""
        steps, rest, axes = strides(shape), self.offset.constant, []
        for step in steps:
            start, rest = divmod(rest, step)
            axes.append(Affine((), start))
        for index, by in self.offset.terms:
            fitting = (n for n, step in enumerate(steps) if typical(step) <= typical(by))
            axis = next((n for n in fitting if shape[n] != 1), None)
            if axis is None or by % steps[axis] != 0:
                return None
            axes[axis] += Affine.of(index) * (by // steps[axis])
        fits = all(x.always_within(n, self.extents) for x, n in zip(axes, shape, strict=True))
        return tuple(axes) if fits else None

    def root(self) -> Read:
        """The same elements, in the tensor of which the node is a view."""
        node = self.node
        is_widening = node.op == Cast(dtypes.FLOAT32) and node.inputs[0].dtype in READ_NARROW
        if isinstance(node.op, Reshape) or is_widening:
            return self._replace(node=node.inputs[0]).root()
        if is_view(node) and (at := self.coordinates(node.shape)) is not None:
            assert isinstance(node.op, Contraction)
            indices = dict.fromkeys(range(len(node.op.extents)), Affine())
            pairs = zip(node.op.output, at, strict=True)
            indices |= {axis.plain: x for axis, x in pairs if axis.plain is not None}
            inner = [axis.substitute(indices) for axis in node.op.operands[0]]
            return self._at(node.inputs[0], inner).root()
        return self

    def _at(self, node: Node, at: Sequence[Affine]) -> Read:
        return Read(node, flat_offset(at, node.shape), self.extents)

    def operands(self) -> list[Read]:
        """Those of an elementwise node, or none if they cannot be followed."""
        at = self.coordinates(self.node.shape)
        if at is None or not isinstance(self.node.op, Elementwise | Cast):
            return []
        return [self._at(x, broadcast_coordinates(at, x.shape)).root() for x in self.node.inputs]


def conditions(
    mask: Read, holds: bool = True, room: int = DEEPEST
) -> list[tuple[Read, bool] | Affine]:
    """Conditions that are all met just where the mask is nonzero, or zero if not `holds`.

    Each is a node with the truth that it must have, or an expression that must not be negative.
    """
    found = _simpler(mask, holds, room - 1) if room else []
    is_boolean = all(isinstance(x, Affine) or x[0].node.dtype == BOOL for x in found)
    return found if found and is_boolean else [(mask, holds)]


def _simpler(mask: Read, holds: bool, room: int) -> list[tuple[Read, bool] | Affine]:
    operands, is_boolean = mask.operands(), mask.node.dtype == BOOL
    match mask.node.op, operands, [constant_value(x.node) for x in operands]:
        case Cast(), [x], _ if is_boolean or x.node.dtype == BOOL:
            return conditions(x, holds, room)
        case Elementwise("not"), [x], _ if is_boolean:
            return conditions(x, not holds, room)
        case Elementwise(name), [x, y], _ if is_boolean and name == ("and" if holds else "or"):
            return conditions(x, holds, room) + conditions(y, holds, room)
        case Elementwise("eq" | "ne" as name), [x, _], [_, 0]:
            return conditions(x, holds == (name == "ne"), room)
        case Elementwise("where"), [x, _, _], [_, 1, 0]:
            return conditions(x, holds, room)
        case Elementwise("le" | "lt" as name), [x, y], _:
            low, high = _linear(x, room), _linear(y, room)
            if low is not None and high is not None:
                margin = high - low - int(name == "lt")
                return [margin if holds else -1 - margin]
    return []


def _linear(x: Read, room: int) -> Affine | None:
    """A signed integer node's value, if it follows from its position."""
    node = x.node
    if node.dtype not in (dtypes.INT32, dtypes.INT64) or not room:
        return None
    if isinstance(node.op, Iota):
        at = x.coordinates(node.shape)
        return None if at is None else node.op.value.substitute(dict(enumerate(at)))
    if isinstance(node.op, Result) and isinstance(scan := node.inputs[0].op, Cumulative):
        at = x.coordinates(node.shape)  # Keras numbers positions with a running sum of ones
        counts = (
            scan == Cumulative("add", scan.axis) and constant_value(node.inputs[0].inputs[0]) == 1
        )
        return at[scan.axis] + 1 if at and counts else None
    if (value := constant_value(node)) is not None:
        return Affine((), int(value)) if abs(value) < 1 << 24 else None  # so that nothing wraps
    match node.op, [_linear(y, room - 1) for y in x.operands()]:
        case Cast(), [Affine() as a]:
            return a
        case Elementwise("add" | "sub" as name), [Affine() as a, Affine() as b]:
            return a + b if name == "add" else a - b
        case Elementwise("mul"), [Affine() as a, Affine((), 1)] | [Affine((), 1), Affine() as a]:
            return a
    return None
