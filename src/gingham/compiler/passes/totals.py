"""Graph -> Graph: a running total goes into the branch or the loop that computes its next term.

The gradient of `x[i]` touches one row. Inside a branch or an inner loop it would still come out as
a whole tensor of zeros with that row set, to be added to the outer loop's total at every step:

    total + cond(p, term, zeros)      ->   cond(p, total + term, total)
    total + scan(add, from zeros)     ->   scan(add, from total)

The second rounds differently, since small terms are lost in a large total. So it is done only for
scattered terms, in a total of at least 32 bits.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from gingham.compiler.passes.accumulation import ADD, is_zeros
from gingham.graph import dtypes
from gingham.graph.calls import Result
from gingham.graph.control import Cond, Scan, all_nodes
from gingham.graph.movement import Scatter
from gingham.graph.node import Graph, Input, Node, copy_node


def pass_totals(graph: Graph) -> Graph:
    """The graph with each output that is an input plus a result of a call made by that call."""
    readers = _readers(graph)
    totals: dict[Node, dict[int, Node]] = defaultdict(dict)  # for each call, by result
    sums = set()
    for y in graph.outputs:
        if y.op == ADD and y.inputs[0].op == Input(y.type) and readers[y.inputs[1]] == 1:
            total, term = y.inputs
            if isinstance(term.op, Result) and term.type == y.type and _can_take_total(term):
                totals[term.inputs[0]][term.op.position] = total
                sums.add(y)
    if not sums:
        return graph

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in totals:
            return _with_totals(node, inputs, totals[node])
        return inputs[1] if node in sums else copy_node(node, inputs)

    return graph.rewrite(rule)


def _readers(graph: Graph) -> Counter[Node]:
    return Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])


def _can_take_total(result: Node) -> bool:
    assert isinstance(result.op, Result)
    (call,), n = result.inputs, result.op.position
    match call.op:
        case Scan(body, carries=count) if n < count and is_zeros(call.inputs[n]):
            before, after, readers = body.inputs[n], body.outputs[n], _readers(body)
            is_sum = after.op == ADD and after.inputs[0] is before
            scatters = (x for x in all_nodes(body) if isinstance(x.op, Scatter))
            is_sparse = any(x.size == result.size for x in scatters)
            is_wide = result.dtype == dtypes.widened(result.dtype)
            return is_sum and is_sparse and is_wide and readers[before] == readers[after] == 1
    return isinstance(call.op, Cond)


def _with_totals(call: Node, operands: Sequence[Node], totals: Mapping[int, Node]) -> Node:
    if not isinstance(call.op, Cond):
        return call.op(*[totals.get(n, x) for n, x in enumerate(operands)])

    def adding(arm: Graph) -> Graph:
        own, outputs = {n: Input(x.type)() for n, x in totals.items()}, list(arm.outputs)
        for n, total in own.items():
            outputs[n] = total if is_zeros(outputs[n]) else total + outputs[n]
        return Graph((*arm.inputs, *own.values()), tuple(outputs))

    return Cond(adding(call.op.if_true), adding(call.op.if_false))(*operands, *totals.values())
