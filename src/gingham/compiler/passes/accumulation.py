"""Graph -> Graph: the gradient of a weight that is used many times, without its many terms.

Differentiation writes each use's gradient out in full and adds them up. For a cell in a Python loop
that is one thin GEMM for each step, which we stack into one. For tied embeddings it is a table of
zeros with a few rows set, which we scatter into the other term instead. For a tensor that is taken
apart, as by `unstack`, it is zeros around each piece, and we concatenate the pieces.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from typing import NamedTuple

from gingham.graph import dtypes
from gingham.graph.affine import each_index
from gingham.graph.batching import batch_contraction
from gingham.graph.contraction import Contraction, full
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Reshape, Scatter, alias_root, concatenation
from gingham.graph.node import Cast, Constant, Elementwise, Graph, Node, Type, copy_node
from gingham.graph.sizes import has_sizes, typical

FEWEST_STACKED = 4
FEWEST_ASSEMBLED = 6
ADD = Elementwise("add")


def merge_terms(graph: Graph) -> Graph:
    """The graph with each sum of like products stacked, and each sparse term scattered."""
    readers = Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])
    sums = {x for x in graph.nodes if x.op == ADD and {y.shape for y in x.inputs} == {x.shape}}
    partial = {x for node in sums for x in node.inputs if x in sums and readers[x] == 1}
    terms: dict[Node, list[Node]] = {}  # of a sum that nothing else reads, in the new graph
    shared: set[Node] = set()  # terms that are needed anyway
    outputs = set(map(alias_root, graph.outputs))

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in sums:
            return copy_node(node, inputs)
        pairs = [*zip(node.inputs, inputs, strict=True)]
        found = [y for old, new in pairs for y in terms.pop(old, [new])]
        shared.update(new for old, new in pairs if readers[old] > 1)
        merged = None
        if node in partial:
            terms[node] = found
        else:
            merged = (_stacked(found) if shared.isdisjoint(found) else None) or _assembled(found)
        # An elementwise term, such as weight decay, is free where it fuses into the sum's reader.
        if node in outputs or not any(isinstance(x.op, Elementwise) for x in inputs):
            for n in (1, 0):
                is_shared = readers[node.inputs[n]] > 1
                merged = merged or _scattered(inputs[n], inputs[1 - n], is_shared)
        return merged or copy_node(node, inputs)

    return graph.rewrite(rule)


def _stacked(terms: list[Node]) -> Node | None:
    """One product with one more index to sum over, if the operands are smaller than the terms."""
    first, count = terms[0], len(terms)
    if count < FEWEST_STACKED or len({(x.op, *[y.type for y in x.inputs]) for x in terms}) > 1:
        return None
    product = first.op
    if not isinstance(product, Contraction) or product.aggregate != "add":
        return None
    if sum(x.size for x in first.inputs) >= first.size or not product.reduced:
        return None
    merged = batch_contraction(product, [True] * len(first.inputs), count, summed=True)
    return merged(*map(_stack, zip(*[x.inputs for x in terms], strict=True)))


def _stack(pieces: tuple[Node, ...]) -> Node:
    """The pieces joined along a new first axis."""
    rows = [Reshape((1, *x.shape))(x) for x in pieces]
    return concatenation([x.shape for x in rows], 0)(*rows)


def _assembled(terms: list[Node]) -> Node | None:
    """The sum, with terms that are slices along one axis, padded with zeros, laid side by side."""
    whole, groups = terms[0].type, defaultdict(list)
    for term in terms:
        if found := _as_slice(term):
            groups[found.axis].append(found)
    slices = max(groups.values(), key=len, default=[])
    if len(slices) < FEWEST_ASSEMBLED:
        return None
    axis, layers = slices[0].axis, list[list[_Slice]]()  # the slices of a layer do not overlap
    for part in sorted(slices, key=lambda x: x.start):
        if (layer := next((x for x in layers if x[-1].stop <= part.start), None)) is None:
            layers.append(layer := [])
        layer.append(part)
    if 2 * len(layers) > len(slices):
        return None

    def shape(length: int) -> Shape:
        return (*whole.shape[:axis], length, *whole.shape[axis + 1 :])

    def joined(layer: list[_Slice]) -> Node:
        pieces, end = [], 0
        for part in layer:
            pieces += [full(Type(shape(part.start - end), whole.dtype))] * (part.start > end)
            pieces.append(Reshape(shape(part.stop - part.start))(part.term.inputs[0]))
            end = part.stop
        rest = whole.shape[axis] - end
        pieces += [full(Type(shape(rest), whole.dtype))] * (rest != 0)
        return concatenation([x.shape for x in pieces], axis)(*pieces)

    taken = {part.term for part in slices}
    return functools.reduce(ADD, [*map(joined, layers), *[x for x in terms if x not in taken]])


class _Slice(NamedTuple):
    term: Node
    axis: int
    start: int
    stop: int


def _as_slice(term: Node) -> _Slice | None:
    """Where the term holds its operand, if it is the gradient of a slice along one axis."""
    c = term.op
    if not isinstance(c, Contraction) or c.aggregate != "add" or len(term.inputs) > 1:
        return None
    (x,), box = term.inputs, each_index(len(c.extents))
    if c.operands != (box,) or c.extents != x.shape or any(c.ranges([x.shape])):
        return None
    steps = [[(i, step) for i, step in at.terms if c.extents[i] != 1] for at in c.output]
    in_order = [(i, 1) for i, extent in enumerate(c.extents) if extent != 1]
    if any(len(x) > 1 for x in steps) or [x for own in steps for x in own] != in_order:
        return None
    lengths = [c.extents[own[0][0]] if own else 1 for own in steps]
    match [n for n, size in enumerate(c.shape) if lengths[n] != size]:
        case [axis] if not has_sizes((start := c.output[axis].constant, lengths[axis])):
            return _Slice(term, axis, start, start + lengths[axis])
    return None


def _scattered(sparse: Node, dense: Node, is_shared: bool) -> Node | None:
    """`sparse + dense` as scatters into `dense`, if `sparse` is scatter-adds into zeros."""
    scatters, x = [], alias_root(sparse)
    if isinstance(x.op, Cast) and x.dtype == dtypes.widened(x.inputs[0].dtype):
        x = alias_root(x.inputs[0])  # a loop keeps its total in float32
    while isinstance(x.op, Scatter) and x.op.combine == "add":
        scatters.append(x)
        x = alias_root(x.inputs[0])
    if not scatters or not is_zeros(x):
        return None
    if is_shared and 2 * sum(typical(y.inputs[2].size) for y in scatters) > typical(dense.size):
        return None  # scattering again for each reader would cost more than adding
    total = dense
    for scatter in reversed(scatters):
        _, rows, updates = scatter.inputs
        total = scatter.op(Reshape(scatter.shape)(total), rows, updates.astype(dense.dtype))
    return Reshape(dense.shape)(total)


def is_zeros(x: Node) -> bool:
    """Whether `x` is a constant of zeros, or a broadcast of one."""
    x = alias_root(x)
    if isinstance(x.op, Contraction) and x.op.aggregate == "add" and len(x.inputs) == 1:
        x = alias_root(x.inputs[0])
    return isinstance(x.op, Constant) and not any(x.op.data)
