"""Composites: nodes that mean a composition of others, and that a device may run in its own way.

Attention is one. Its meaning is two contractions around a softmax, but a device would rather not
store the scores. `Target.expand` says what a device puts in a composite's place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

from gingham.graph.calls import Call, Result
from gingham.graph.dtypes import Array
from gingham.graph.gradient import backpropagate
from gingham.graph.movement import Identity
from gingham.graph.node import Graph, Input, Node, Type, copy_node


class Composite(Call):
    """A call whose types, value, gradient and batching all follow from its `composition`.

    A subclass is a frozen dataclass, and may give quicker rules of its own. It takes its sizes
    from its inputs and holds none, so that one program can serve many shapes.
    """

    is_expanded_first = False  # so that its routines can take in the composites that it reads

    def composition(self, *inputs: Node) -> Sequence[Node]:
        """The results, made of simpler nodes."""
        raise NotImplementedError

    def graph(self, *inputs: Type) -> Graph:
        """The composition, for inputs of these types."""
        parameters = tuple(Input(x)() for x in inputs)
        return Graph(parameters, tuple(self.composition(*parameters)))

    def batched(self, inputs: Sequence[Node], has_batch: Sequence[bool]) -> Sequence[Node] | None:
        """The results under `vmap`, each with the batch first; or None to batch the composition."""
        return None

    def results_of(self, node: Node) -> list[Node]:
        """A node for each result of `node`, which applies this composite."""
        types = self.results(*[x.type for x in node.inputs])
        return [Result(position, result)(node) for position, result in enumerate(types)]

    def results(self, *inputs: Type) -> Sequence[Type]:
        return [y.type for y in self.graph(*inputs).outputs]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return _kept_graph(self, *[Type(x.shape, x.dtype) for x in inputs]).evaluate(*inputs)

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        inputs = [Identity()(x) for x in node.inputs]  # one node may be several of them
        return backpropagate(self.composition(*inputs), upstream, inputs)


@lru_cache(256)
def _kept_graph(op: Composite, *inputs: Type) -> Graph:
    """Building a composition takes longer than running it on small arrays."""
    return op.graph(*inputs)


def expanded(
    graph: Graph, expand: Callable[[Composite, Sequence[Node]], Sequence[Node] | None]
) -> Graph:
    """The graph with each composite replaced by what `expand` gives, or else by its composition.

    Composites that this brings in are replaced in their turn. Bodies of loops are left as they are.
    """
    results: dict[Node, Sequence[Node]] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Result) and inputs[0] in results:
            return results[inputs[0]][node.op.position]
        new = copy_node(node, inputs)
        if isinstance(node.op, Composite) and node.op.is_expanded_first == is_first:
            results[new] = expand(node.op, inputs) or node.op.composition(*inputs)
        return new

    while left := [node.op for node in graph.nodes if isinstance(node.op, Composite)]:
        is_first = any(op.is_expanded_first for op in left)
        graph = graph.rewrite(rule)
    return graph
