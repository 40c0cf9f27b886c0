"""Graph -> Graph: attention that was written out by hand becomes the composite."""

from __future__ import annotations

from collections import Counter

from gingham.graph.node import Graph, Node, copy_node
from gingham.graph.recognition import recognise
from gingham.graph.softmax import Softmax


def fuse_attention(graph: Graph) -> Graph:
    """The graph with attention fused, unless something else reads its scores or weights."""
    if not any(isinstance(node.op, Softmax) for node in graph.nodes):
        return graph
    readers = Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        new, old = copy_node(node, inputs), recognise(node)
        is_private = old and all(readers[x] == 1 for x in old.inner)
        return match.fused if is_private and (match := recognise(new)) else new

    return graph.rewrite(rule)
