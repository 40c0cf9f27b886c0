"""Graph -> Graph: a GEMM widens its narrow operands as it loads them, so memory holds them narrow.

`normalise` has left `pad(cast(x))` before each GEMM of 16-bit floats. That becomes `widen(pad(x))`,
and so does a cast that the user wrote, from 8-bit weights for instance.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from gingham.compiler.passes.normalise import is_gemm
from gingham.graph.contraction import Contraction
from gingham.graph.dtypes import FLOAT32, DType
from gingham.graph.movement import Reshape
from gingham.graph.node import Cast, Graph, Node, copy_node


@dataclass(frozen=True)
class Widen(Cast):
    """A cast that is never materialised: its input is, and the GEMM that reads it converts."""


def keep_operands_narrow(graph: Graph, dtypes: Collection[DType]) -> Graph:
    """The graph with each GEMM reading operands of these dtypes as they are."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Contraction) and is_gemm(node.op, node.dtype):
            inputs = tuple(Widen(FLOAT32)(y) if (y := _narrow(x, dtypes)) else x for x in inputs)
        return copy_node(node, inputs)

    has_casts = any(isinstance(x.op, Cast) and x.inputs[0].dtype in dtypes for x in graph.nodes)
    return graph.rewrite(rule) if has_casts else graph


def _narrow(x: Node, dtypes: Collection[DType]) -> Node | None:
    """The same values in their narrow dtype, if `x` is a view of a cast from one."""
    views = []
    while isinstance(x.op, Reshape) or _is_view(x):
        views.append(x)
        x = x.inputs[0]
    if not isinstance(x.op, Cast) or x.inputs[0].dtype not in dtypes:
        return None
    x = x.inputs[0]
    for view in reversed(views):
        x = view.op(x)
    return x


def _is_view(x: Node) -> bool:
    """Whether it only moves elements, and pads with zeros."""
    op = x.op
    is_copy = isinstance(op, Contraction) and op.aggregate == "add" and not op.reduced
    return is_copy and len(x.inputs) == 1
