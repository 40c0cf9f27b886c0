"""Which results are updates of an operand, and so had best be computed in its memory."""

from __future__ import annotations

from gingham.graph.calls import Result
from gingham.graph.control import Cond, Scan, While
from gingham.graph.movement import Identity, Reshape, Scatter, alias_root
from gingham.graph.node import Elementwise, Graph, Node


def updated_operand(node: Node) -> Node | None:
    """The value that a scatter, or a result of a loop or branch, is a later state of.

    It is an alias root. The node can be computed in its buffer if nothing needs it afterwards.
    """
    if isinstance(node.op, Scatter):
        return alias_root(node.inputs[0])
    if not isinstance(node.op, Result):
        return None
    call, position = node.inputs[0], node.op.position
    match call.op:
        case Scan(carries=count):
            pass
        case While(body):
            count = len(body.outputs)
        case Cond(if_true, if_false):
            found = _source(if_false, position), _source(if_true, position)
            return next((alias_root(call.inputs[1 + n]) for n in found if n is not None), None)
        case _:
            return None
    operands = [*map(alias_root, call.inputs)]
    is_private = position < count and operands[position] not in operands[count:]
    return operands[position] if is_private else None


def _source(graph: Graph, position: int) -> int | None:
    """The number of the input that an output is made from by updates alone, if there is one."""
    output = graph.outputs[position]
    x: Node | None = output
    while x is not None and (x.size, x.dtype) == (output.size, output.dtype):
        if not x.inputs:
            return graph.inputs.index(x) if x in graph.inputs else None
        is_in_place = isinstance(x.op, Reshape | Identity | Elementwise)
        x = x.inputs[0] if is_in_place else updated_operand(x)
    return None
