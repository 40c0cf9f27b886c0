"""Finding `softmax(query @ key) @ value` where it is written out by hand.

It is recognised before it is differentiated, since its gradient has too many forms to match. So two
callers ask. `backpropagate` takes a shortcut from the result to the operands, with the composite's
gradient. The compiler replaces the result by the composite, which then merges with the gradient's.

No node is removed or changed by either, so whatever else reads the weights still has them, and its
gradient flows through them as before. Each node between the two products becomes one `Step` with
the same meaning, in the same order, and anything else there prevents the match.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gingham.graph import dtypes
from gingham.graph.attention import BATCH_LETTERS, Attention, Step, contract
from gingham.graph.calls import Result
from gingham.graph.contraction import Contraction
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Identity, Reshape
from gingham.graph.node import Cast, Constant, Elementwise, Node
from gingham.graph.sizes import typical
from gingham.graph.softmax import Softmax

_FLOATS = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32})
MOST_NODES = 24  # on either side of the softmax
DEEPEST_CONSTANT = 6


class Match(NamedTuple):
    """Attention that was written out."""

    fused: Node  # the same value, from the composite
    operands: tuple[Node, ...]  # the old nodes that `fused` is made from
    inner: tuple[Node, ...]  # the old nodes that it does without


class _Link(NamedTuple):
    """A node between the products. It has no step if it only changes the shape or the dtype."""

    node: Node
    step: Step | None = None
    operand: Node | None = None  # for a scale, a factor that is not a constant
    is_inverted: bool = False  # it is subtracted, or divides, or is true where the score is hidden

    @property
    def is_linear(self) -> bool:
        """Whether it may follow the softmax, whose division a routine leaves to the end."""
        is_constant_scale = self.step and self.step.kind == "scale" and not self.operand
        return bool(is_constant_scale) or self.step in (None, Step("mask", 0))


def recognise(node: Node) -> Match | None:
    """The attention of which `node` is the result, if there is one."""
    if not _is_product(node):
        return None
    for side in (0, 1):
        if not (weights := _chain(node.inputs[side], is_after=True)):
            continue
        softmax = weights[0].node.inputs[0]
        if (scores := _chain(softmax.inputs[0], is_after=False)) and (
            match := _match(scores, softmax, weights, node, side)
        ):
            return match
    return None


def _is_product(node: Node) -> bool:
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


def _chain(node: Node, *, is_after: bool, room: int = MOST_NODES) -> list[_Link] | None:
    """The links that lead to `node`: from a softmax if `is_after`, and else from a product."""
    if node.dtype not in _FLOATS or not room:
        return None
    if isinstance(node.op, Result):
        return [_Link(node)] if is_after and isinstance(node.inputs[0].op, Softmax) else None
    if not is_after and _is_product(node):
        return [_Link(node)]
    readings = [
        (source, link)
        for source, link in _readings(node)
        if source.size == node.size and (link.is_linear or not is_after)
    ]
    left = room // 2 if len(readings) > 1 else room - 1  # or a deep sum would take exponential time
    for source, link in readings:
        if chain := _chain(source, is_after=is_after, room=left):
            return [*chain, link]
    return None


def _readings(node: Node) -> list[tuple[Node, _Link]]:
    """Each way to read a node as something done to the scores, with the input that holds them."""
    match node.op, node.inputs:
        case Reshape() | Cast(), (x,):
            return [(x, _Link(node))]
        case Elementwise("tanh"), (x,):
            return [(x, _Link(node, Step("tanh")))]
        case Elementwise("add"), (a, b):
            return [(x, _Link(node, Step("bias"), y)) for x, y in ((a, b), (b, a))]
        case Elementwise("sub"), (x, y):
            return [(x, _Link(node, Step("bias"), y, is_inverted=True))]
        case Elementwise("mul"), (a, b):
            return [(x, _scaling(node, y)) for x, y in ((a, b), (b, a))]
        case Elementwise("div"), (x, y):
            by = constant_value(y)
            if by and 1e-30 < abs(by) < 1e30:
                return [(x, _Link(node, Step("scale", 1 / by)))]
            return [(x, _Link(node, Step("scale"), y, is_inverted=True))]
        case Elementwise("where"), (mask, a, b):
            fills = [(a, constant_value(b), False), (b, constant_value(a), True)]
            return [
                (x, _Link(node, Step("mask", fill), mask, is_inverted))
                for x, fill, is_inverted in fills
                if fill is not None and fill < math.inf
            ]
    return []


def _scaling(node: Node, factor: Node) -> _Link:
    if (by := constant_value(factor)) is not None and math.isfinite(by):
        return _Link(node, Step("scale", by))
    if isinstance(factor.op, Cast) and factor.inputs[0].dtype == dtypes.BOOL:
        return _Link(node, Step("mask"), factor.inputs[0])
    return _Link(node, Step("scale"), factor)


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


class _Letters:
    """A letter for each axis of the finest shape that all those of the scores are mergers of."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._ends = sorted({1, *[end for x in shapes for end in _ends(x)]}, key=typical)
        pairs = list(itertools.pairwise(self._ends))
        self.fit = len(pairs) < len(BATCH_LETTERS) // 2 and all(b % a == 0 for a, b in pairs)
        self.extents = dict(zip(BATCH_LETTERS, [b // a for a, b in pairs], strict=False))

    def of(self, shape: Shape) -> list[str]:
        """The letters that make up each axis."""
        places = [self._ends.index(end) for end in (1, *_ends(shape))]
        return [BATCH_LETTERS[a:b] for a, b in itertools.pairwise(places)]

    def spread(self, x: Node, shape: Shape) -> Node:
        """An operand that broadcasts to `shape`, with an axis for each letter."""
        sizes = (*[1] * (len(shape) - len(x.shape)), *x.shape)
        long = "".join(axis for axis, size in zip(self.of(shape), sizes, strict=True) if size != 1)
        return Reshape(tuple(n if a in long else 1 for a, n in self.extents.items()))(x)


def _ends(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul))


def _named(product: Node, known: int, letters: _Letters, new: str) -> list[str] | None:
    """The letters of a product's result and operands, of which the `known` one is the scores.

    The one index that the scores lack is called `new`.
    """
    op = product.op
    assert isinstance(op, Contraction)
    places, tensors = (op.output, *op.operands), (product, *product.inputs)
    names = {
        axis.plain: name
        for axis, name in zip(places[known], letters.of(tensors[known].shape), strict=True)
        if name
    }
    others = [i for i, extent in enumerate(op.extents) if i not in names and extent != 1]
    if len(others) != 1:
        return None
    names[others[0]], letters.extents[new] = new, op.extents[others[0]]
    return ["".join(names.get(axis.plain, "") for axis in at) for at in places]


def _match(
    before: Sequence[_Link], softmax: Node, after: Sequence[_Link], result: Node, side: int
) -> Match | None:
    assert isinstance(softmax.op, Softmax)
    product, value, links = before[0].node, result.inputs[1 - side], (*before, *after)
    letters = _Letters([x.node.shape for x in links])
    if not letters.fit or len(softmax.op.axes) != 1:
        return None
    scores, j = "".join(letters.extents), letters.of(after[0].node.shape)[softmax.op.axes[0]]
    spread = [x.operand and letters.spread(x.operand, x.node.shape) for x in links]
    first, second = _named(product, 0, letters, "d"), _named(result, 1 + side, letters, "e")
    if not first or not second or len(j) != 1:
        return None
    pairs = zip(product.inputs, first[1:], strict=True)
    (q, query), (k, key) = sorted(pairs, key=lambda pair: j in pair[1])
    mixed, values = second[0], second[2 - side]
    is_attention = "d" in query and j not in query and {j, "d"} <= {*key}
    if not (is_attention and {j, "e"} <= {*values} and {*mixed} == {*scores, "e"} - {j}):
        return None

    extents = letters.extents
    q, k, v = (
        Reshape(tuple(extents[a] for a in axes))(x)
        for x, axes in ((q, query), (k, key), (value, values))
    )
    steps: list[list[Step]] = [[], []]
    operands = []
    for n, (link, y) in enumerate(zip(links, spread, strict=True)):
        if link.step and y and link.step.kind == "scale":
            # A factor that is the same for all keys can go on the query.
            if y.shape[scores.index(j)] != 1 or any(x.kind != "scale" for x in steps[0]):
                return None
            wide = y.astype(dtypes.FLOAT32)
            factors = (
                (q.astype(wide.dtype), query),
                (1 / wide if link.is_inverted else wide, scores),
            )
            query = scores.replace(j, "") + "d"
            q = contract(query, extents | {j: 1}, *factors)
        elif link.step:
            steps[n >= len(before)].append(link.step)
            if y:
                operands.append((~y if link.step.kind == "mask" else -y) if link.is_inverted else y)

    # The queries are the longest axis that the keys and values lack.
    own = [a for a in scores if a not in key + values]
    i = max(reversed(own), key=lambda a: typical(extents[a]), default="")
    names = str.maketrans(j + i, "ji"[: 1 + len(i)])
    axes = [x.translate(names) for x in (query, key, values, scores, mixed)]
    chains = tuple(steps[0]), tuple(steps[1])
    op = Attention(axes[0], axes[1], axes[2], axes[3], axes[4], *chains, softmax.op.is_safe)
    fused = Reshape(result.shape)(op.unpack(q, k, v, *operands)[0])
    given = (*product.inputs, value, *[x.operand for x in links if x.operand])
    return Match(fused, given, (softmax, *[x.node for x in links]))
