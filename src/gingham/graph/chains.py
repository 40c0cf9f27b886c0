"""Chains of nodes that each do one thing to attention's scores, and letters for their axes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.graph import dtypes
from gingham.graph.attention import BATCH_LETTERS, Step
from gingham.graph.calls import Call, Result
from gingham.graph.contraction import Contraction
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Identity, Reshape
from gingham.graph.node import Cast, Constant, Elementwise, Node
from gingham.graph.sizes import typical

_FLOATS = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32})
MOST_NODES = 24  # on either side of the softmax
DEEPEST_CONSTANT = 6


class Link(NamedTuple):
    """A node between the products. It has no step if it only changes the shape or the dtype."""

    node: Node
    step: Step | None = None
    operand: Node | None = None  # for a scale, a factor that is not a constant
    is_inverted: bool = False  # it is subtracted, or divides, or is true where the score is hidden

    @property
    def is_varying_scale(self) -> bool:
        return bool(self.step and self.step.kind == "scale" and self.operand)

    @property
    def is_linear(self) -> bool:
        """Whether it may follow the softmax, whose division a routine leaves to the end."""
        is_constant_scale = self.step and self.step.kind == "scale" and not self.operand
        return bool(is_constant_scale) or self.step in (None, Step("mask", 0))


def is_product(node: Node) -> bool:
    """Whether the node is a plain sum of products, such as `einsum` gives."""
    op = node.op
    if not isinstance(op, Contraction) or len(node.inputs) != 2 or node.dtype not in _FLOATS:
        return False
    for at, x in zip((op.output, *op.operands), (node, *node.inputs), strict=True):
        long = [(axis.plain, size) for axis, size in zip(at, x.shape, strict=True) if size != 1]
        if len(dict(long)) < len(long) or any(i is None or op.extents[i] != n for i, n in long):
            return False
    is_whole = 0 not in op.extents and not any(op.ranges([x.shape for x in node.inputs]))
    return is_whole and len(op.reduced) == 1


def chain_to(
    node: Node, start: type[Call] | None = None, room: int = MOST_NODES
) -> list[Link] | None:
    """The links that lead to `node` from a product, or linear ones from a call of type `start`."""
    if node.dtype not in _FLOATS or not room:
        return None
    if isinstance(node.op, Result):
        return [Link(node)] if start and isinstance(node.inputs[0].op, start) else None
    if not start and is_product(node):
        return [Link(node)]
    readings = [
        (source, link)
        for source, link in _readings(node)
        if source.size == node.size and (link.is_linear or not start)
    ]
    left = room // 2 if len(readings) > 1 else room - 1  # or a deep sum would take exponential time
    for source, link in readings:
        if chain := chain_to(source, start, left):
            return [*chain, link]
    return None


def _readings(node: Node) -> list[tuple[Node, Link]]:
    """Each way to read a node as something done to the scores, with the input that holds them."""
    match node.op, node.inputs:
        case Reshape() | Cast(), (x,):
            return [(x, Link(node))]
        case Elementwise("tanh"), (x,):
            return [(x, Link(node, Step("tanh")))]
        case Elementwise("add"), (a, b):
            return [(x, Link(node, Step("bias"), y)) for x, y in ((a, b), (b, a))]
        case Elementwise("sub"), (x, y):
            return [(x, Link(node, Step("bias"), y, is_inverted=True))]
        case Elementwise("mul"), (a, b):
            return [(x, _scaling(node, y)) for x, y in ((a, b), (b, a))]
        case Elementwise("div"), (x, y):
            by = constant_value(y)
            if by and 1e-30 < abs(by) < 1e30:
                return [(x, Link(node, Step("scale", 1 / by)))]
            return [(x, Link(node, Step("scale"), y, is_inverted=True))]
        case Elementwise("where"), (mask, a, b):
            fills = [(a, constant_value(b), False), (b, constant_value(a), True)]
            return [
                (x, Link(node, Step("mask", fill), mask, is_inverted))
                for x, fill, is_inverted in fills
                if fill is not None and fill < math.inf
            ]
    return []


def _scaling(node: Node, factor: Node) -> Link:
    if (by := constant_value(factor)) is not None and math.isfinite(by):
        return Link(node, Step("scale", by))
    if isinstance(factor.op, Cast) and factor.inputs[0].dtype == dtypes.BOOL:
        return Link(node, Step("mask"), factor.inputs[0])
    return Link(node, Step("scale"), factor)


def is_view(node: Node) -> bool:
    """Whether each element of the node is one of its input's, as in a slice or a broadcast."""
    op = node.op
    if not isinstance(op, Contraction) or len(node.inputs) != 1 or op.reduced:
        return False
    long = [(x.plain, size) for x, size in zip(op.output, node.shape, strict=True) if size != 1]
    covers = len(dict(long)) == len(long) and all(
        i is not None and op.extents[i] == size for i, size in long
    )
    return covers and not any(op.ranges([node.inputs[0].shape]))


def constant_value(node: Node, room: int = DEEPEST_CONSTANT) -> float | None:
    """The value of a node that is one constant, such as `sqrt(64)`, or a broadcast of one."""
    match node.op:
        case Constant() if node.size == 1:
            return float(node.op.evaluate().item())
        case Contraction() if room and is_view(node):
            return constant_value(node.inputs[0], room - 1)
        case Reshape() | Identity(stops_gradient=True) if room:
            return constant_value(node.inputs[0], room - 1)
        case Elementwise() | Cast() if room and all(x.dtype.itemsize < 8 for x in node.inputs):
            values = [constant_value(x, room - 1) for x in node.inputs]
            if None not in values:
                with np.errstate(all="ignore"):
                    arrays = map(np.asarray, values, [x.dtype for x in node.inputs])
                    return float(node.op.evaluate(*arrays))
    return None


class Letters:
    """A letter for each axis of the finest shape that all those of the scores are mergers of."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._ends = sorted({1, *[end for x in links for end in _ends(x.node.shape)]}, key=typical)
        pairs = list(itertools.pairwise(self._ends))
        self.fit = len(pairs) < len(BATCH_LETTERS) // 2 and all(b % a == 0 for a, b in pairs)
        self.scores = BATCH_LETTERS[: len(pairs)]
        self.extents = dict(zip(self.scores, [b // a for a, b in pairs], strict=False))

    def cover(self, links: Sequence[Link]) -> bool:
        """Whether the letters serve for these other links too."""
        ends = [_ends(x.node.shape) for x in links]
        return all(x[-1:] == self._ends[-1:] and {*x} <= {*self._ends} for x in ends)

    def of(self, shape: Shape) -> list[str]:
        """The letters that make up each axis."""
        places = [self._ends.index(end) for end in (1, *_ends(shape))]
        return [self.scores[a:b] for a, b in itertools.pairwise(places)]

    def of_operand(self, link: Link) -> str:
        """The letters along which a link's operand is not broadcast."""
        assert link.operand
        pairs = zip(self.of(link.node.shape)[::-1], link.operand.shape[::-1], strict=False)
        return "".join([axis for axis, size in pairs if size != 1][::-1])

    def of_product(self, product: Node, known: int, new: str) -> list[str] | None:
        """The letters of a product's result and operands, of which the `known` one is the scores.

        The one index that the scores lack is called `new`.
        """
        op = product.op
        assert isinstance(op, Contraction)
        places, tensors = (op.output, *op.operands), (product, *product.inputs)
        pairs = zip(places[known], self.of(tensors[known].shape), strict=True)
        names = {axis.plain: name for axis, name in pairs if name}
        others = [i for i, extent in enumerate(op.extents) if i not in names and extent != 1]
        if len(others) != 1:
            return None
        names[others[0]], extent = new, op.extents[others[0]]
        if self.extents.setdefault(new, extent) != extent:
            return None
        return ["".join(names.get(axis.plain, "") for axis in at) for at in places]

    def shaped(self, x: Node, axes: str, among: str | None = None) -> Node:
        """`x` with an axis for each of its letters, and one of size one for the rest of `among`."""
        return Reshape(tuple(self.extents[a] if a in axes else 1 for a in among or axes))(x)


def _ends(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul))
