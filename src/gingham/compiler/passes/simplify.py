"""Graph -> Graph: each value computed once, constants folded, and gradient markers gone.

Afterwards no node is empty but a constant, so no later pass need think of empty tensors.
"""

from __future__ import annotations

import math

import numpy as np

from gingham.graph import scalar
from gingham.graph.calls import Call, GradientRule, Result
from gingham.graph.contraction import Contraction, full
from gingham.graph.movement import Assemble, Gather, Identity, Reshape, Scatter
from gingham.graph.node import Cast, Constant, Graph, Input, Node, Primitive, copy_node
from gingham.graph.sizes import has_sizes

LARGEST_FOLDED = 4096  # elements, or points of a contraction


def fold_constants(graph: Graph) -> Graph:
    """The graph after constant folding alone. Nodes that are equal by chance stay apart.

    An input that was cut out of a larger graph becomes a plain one.
    """
    inputs = tuple(x if isinstance(x.op, Input) else Input(x.type)() for x in graph.inputs)
    return Graph(inputs, tuple(graph.inline(inputs, _simpler)))


def simplify(graph: Graph) -> Graph:
    """The graph after constant folding and common subexpression elimination."""
    seen: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = _simpler(node, inputs)
        return new if isinstance(new.op, Input) else seen.setdefault((new.op, new.inputs), new)

    return graph.rewrite(rule)


def _simpler(node: Node, inputs: tuple[Node, ...]) -> Node:
    """The node on new inputs, or something simpler with the same value."""
    if isinstance(node.op, Call):
        return copy_node(node, inputs)
    if node.size == 0:
        return Constant(node.type, b"")()
    match node.op:
        case Identity(recomputes=False):
            return inputs[0]
        case Cast() | Reshape() if inputs[0].type == node.type:
            return inputs[0]
        case Reshape() if isinstance(inputs[0].op, Reshape):
            return _simpler(node, inputs[0].inputs)
        case Result(position) if isinstance(inputs[0].op, GradientRule):
            return inputs[0].inputs[position]
        case Contraction(extents, aggregate=how) if 0 in (*extents, *[x.size for x in inputs]):
            return full(node.type, scalar.identity(how, node.dtype))
        case Gather() if inputs[0].size == 0:
            return full(node.type)
        case Scatter() if inputs[1].size == 0:
            return inputs[0]
        case Assemble(shape, placements) if any(x.size == 0 for x in inputs):
            kept = [n for n, x in enumerate(inputs) if x.size]
            return Assemble(shape, tuple(placements[n] for n in kept))(*[inputs[n] for n in kept])
    if inputs and all(isinstance(x.op, Constant) for x in inputs) and _is_worth_folding(node):
        with np.errstate(all="ignore"):
            return Constant.of(node.op.evaluate(*[x.op.evaluate() for x in inputs]))()
    return copy_node(node, inputs)


def _is_worth_folding(node: Node) -> bool:
    """Whether the node is small enough to fold. A broadcast is not: it takes no memory."""
    if has_sizes(node.op):
        return False
    points = math.prod(node.op.extents) if isinstance(node.op, Contraction) else node.size
    return points <= LARGEST_FOLDED and node.size <= sum(x.size for x in node.inputs)
