"""Graph -> the nodes that get a buffer. Every other node is computed inside its readers.

Some must be stored: outputs, reductions, the operands of loops and of matrix products. For the
rest it is a trade: a value wanted in several places is stored unless it is cheap to compute again.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable

from gingham.compiler.kernel.ir import LARGEST_TENSOR
from gingham.compiler.passes.normalise import is_gemm
from gingham.compiler.passes.padding import Framed
from gingham.compiler.passes.widening import Widen
from gingham.graph import dtypes, scalar
from gingham.graph.calls import Call, Result
from gingham.graph.contraction import Contraction
from gingham.graph.movement import Assemble, Gather, Identity, Reshape, Scatter, alias_root
from gingham.graph.node import Cast, Constant, Elementwise, Graph, Node
from gingham.graph.sizes import estimating, typical
from gingham.graph.updates import updated_operand

CHEAP = 8  # vector instructions: about the time of a trip to the second-level cache
MOST_STREAMS = 2  # computing again from more tensors than this moves more bytes than storing
LARGEST_COPIED = 4096  # elements: up to here, a copy costs no more than any other launch


@estimating()
def choose_materialised(
    graph: Graph, most_buffers: int, *, repeats_bits: bool = False
) -> set[Node]:
    """The nodes that get a buffer. `repeats_bits` is as in `Target`."""
    stored = _always_stored(graph)
    if not repeats_bits:
        stored |= _compared_with_extremes(graph, stored)
    fresh = _fresh_from_reductions(graph)
    # A use is a kernel with a path of views; equal uses share one computation of the node.
    uses: dict[Node, set[Hashable]] = defaultdict(set)
    repeated: set[Node] = set()  # a single use computes each element many times
    for node in reversed(graph.nodes):
        is_free = isinstance(node.op, Reshape | Widen)
        if node not in stored and not is_free and node.size <= LARGEST_TENSOR:
            is_shared = len(uses[node]) > 1
            budget = 1 if node in repeated and node.size > 1 else CHEAP
            if (is_shared or node in repeated) and (
                node in fresh or _is_expensive(node, budget, stored)
            ):
                stored.add(node)
        own = {node} if node in stored else uses.pop(node, set())
        points = math.prod(node.op.extents) if isinstance(node.op, Contraction) else node.size
        for position, x in enumerate(node.inputs):
            if x in stored:
                continue
            is_aligned = x.size == node.size and isinstance(node.op, Elementwise | Cast | Reshape)
            uses[x] |= own if is_aligned else {(use, node, position) for use in own}
            is_spread = points >= 2 * x.size and not isinstance(
                node.op, Gather | Assemble | Framed | Scatter
            )
            if is_spread or (node in repeated and node not in stored):
                repeated.add(x)
    stored |= _excerpts_of_updated(graph, stored)
    _limit_buffers(graph, stored, most_buffers)
    return stored


def _is_reduction(node: Node) -> bool:
    return isinstance(node.op, Contraction) and len(node.op.extents) > len(node.shape)


def _is_plain_view(node: Node) -> bool:
    if not isinstance(node.op, Contraction) or len(node.inputs) > 1 or _is_reduction(node):
        return isinstance(node.op, Reshape | Widen)
    return not any(node.op.ranges([node.inputs[0].shape]))


def _always_stored(graph: Graph) -> set[Node]:
    stored = {*graph.inputs, *map(alias_root, graph.outputs)}
    for node in graph.nodes:
        is_table = isinstance(node.op, Constant) and node.size > 1
        is_opaque = isinstance(node.op, Call | Result | Assemble | Framed | Scatter | Identity)
        if is_table or is_opaque or _is_reduction(node):
            stored.add(node)
        if isinstance(node.op, Call):
            stored.update(map(alias_root, node.inputs))
        elif isinstance(node.op, Gather):
            stored.add(alias_root(node.inputs[0]))
        elif isinstance(node.op, Contraction) and is_gemm(node.op, node.dtype):
            for x in node.inputs:
                while _is_plain_view(x):
                    x = x.inputs[0]
                stored.add(x)
    return stored


def _compared_with_extremes(graph: Graph, stored: set[Node]) -> set[Node]:
    """Floats that are both reduced by max or min and tested for equality, as in its gradient.

    Computed once for each use, they might differ in the last bit, and none would equal the maximum.
    """

    def source(x: Node) -> Node:
        while x not in stored and isinstance(x.op, Reshape | Contraction) and len(x.inputs) == 1:
            x = x.inputs[0]
        return x

    reduced, compared = set[Node](), set[Node]()
    for node in graph.nodes:
        match node.op:
            case Contraction(aggregate="max" | "min") | Scatter("max" | "min"):
                reduced.update(map(source, node.inputs))
            case Elementwise("eq"):
                compared.update(map(source, node.inputs))
    return {
        x
        for x in reduced & compared
        if dtypes.is_float(x.dtype) and x.inputs and x.size <= LARGEST_TENSOR
    }


def _excerpts_of_updated(graph: Graph, stored: set[Node]) -> set[Node]:
    """Small parts of a large tensor that is then updated, such as the row that an update adds to.

    Read inside a later kernel, they would keep the old tensor alive, and it would be copied.
    """
    olds = {x for x in map(updated_operand, graph.nodes) if x in stored}
    # For each value that is computed from one of them, the size of that one.
    sizes = {x: typical(x.size) for x in olds if typical(x.size) > LARGEST_COPIED}
    excerpts = set()
    for node in graph.nodes if sizes else ():
        if node not in stored and (whole := max(sizes.get(x, 0) for x in (node, *node.inputs))):
            if 2 * typical(node.size) <= whole:
                excerpts.add(node)
            else:
                sizes[node] = whole
    return excerpts


def _fresh_from_reductions(graph: Graph) -> set[Node]:
    """What can be stored in a reduction's place at no cost, being the only thing that reads it."""
    readers = Counter([*graph.outputs, *[x for node in graph.nodes for x in set(node.inputs)]])
    fresh: set[Node] = set()
    for node in graph.nodes:
        sources = [x for x in node.inputs if x in fresh and readers[x] == 1 and x.size == node.size]
        if _is_reduction(node) or (sources and isinstance(node.op, Elementwise | Cast | Reshape)):
            fresh.add(node)
    return fresh


def _cost(node: Node) -> int:
    match node.op:
        case Elementwise(name):
            return scalar.OPS[name].cost
        case Gather():
            return 4
    return int(isinstance(node.op, Cast) or len(node.inputs) > 1)


def _is_expensive(node: Node, budget: int, stored: set[Node]) -> bool:
    seen, pending, streams = {node}, [node], 0
    while pending and budget >= 0 and streams <= MOST_STREAMS:
        x = pending.pop()
        is_stream = 2 * x.size > node.size > 1
        if x in stored:
            streams += is_stream
            continue
        if not is_stream and node.size > 1:  # it is repeated, and will be stored if it is dear
            continue
        budget -= _cost(x)
        pending += [y for y in set(x.inputs) if y not in seen]
        seen.update(x.inputs)
    return budget < 0 or streams > MOST_STREAMS


def _limit_buffers(graph: Graph, stored: set[Node], most: int) -> None:
    reads: dict[Node, set[Node]] = {}

    def sources(x: Node) -> set[Node]:
        return {x} if x in stored else reads[x]

    for node in graph.nodes:
        if isinstance(node.op, Assemble | Framed | Call):  # no one kernel reads all their inputs
            continue
        while len(found := set().union(*map(sources, node.inputs))) >= most:
            widest = max(node.inputs, key=lambda x: len(sources(x)))
            stored.add(alias_root(widest))
            reads[widest] = {alias_root(widest)}
        reads[node] = found
