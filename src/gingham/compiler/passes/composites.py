"""Graph -> Graph: each composite as the target runs it, by routines or by its composition."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gingham.compiler.passes.quantized import find_quantized_products
from gingham.compiler.passes.simplify import simplify
from gingham.graph.composite import Composite, expanded
from gingham.graph.node import Graph, Node


def expand_composites(
    graph: Graph, expand: Callable[[Composite, Sequence[Node]], Sequence[Node] | None]
) -> Graph:
    """The graph without composites. `expand` is the target's, and never sees an empty tensor."""

    def unless_empty(op: Composite, inputs: Sequence[Node]) -> Sequence[Node] | None:
        return expand(op, inputs) if all(x.size for x in inputs) else None

    plain = expanded(find_quantized_products(graph, unless_empty), unless_empty)
    return graph if plain is graph else simplify(plain)
