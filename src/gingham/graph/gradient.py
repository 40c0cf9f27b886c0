"""Reverse-mode differentiation: one sweep from the outputs back, adding nodes as it goes."""

from collections.abc import Sequence
from dataclasses import dataclass

from gingham.graph import dtypes
from gingham.graph.calls import Call, GradientRule, Result
from gingham.graph.contraction import sum_to
from gingham.graph.movement import Identity
from gingham.graph.node import Graph, Node, ancestors, origin


def backpropagate(
    outputs: Sequence[Node],
    upstream: Sequence[Node | None],
    inputs: Sequence[Node],
    through: Sequence[Node] | None = None,
) -> list[Node | None]:
    """The gradient of each input, or None where it has no effect on the outputs.

    It flows only `through` these nodes, oldest first; by default, through all but the inputs.
    """
    nodes = ancestors(outputs, stop=inputs) if through is None else through
    active = differentiable(inputs, nodes)
    passable = active.intersection(nodes).difference(inputs)
    gradients: dict[Node, Node] = {}
    by_result: dict[Node, dict[int, Node]] = {}

    def receive(node: Node, gradient: Node | None) -> None:
        if gradient is not None and node in active:
            gradient = sum_to(gradient, node.shape)
            gradients[node] = gradients[node] + gradient if node in gradients else gradient

    def propagate(node: Node) -> Sequence[Node | None]:
        if isinstance(node.op, Result):
            results = by_result.setdefault(node.inputs[0], {})
            earlier = results.get(node.op.position)
            total = gradients[node] if earlier is None else earlier + gradients[node]
            results[node.op.position] = total
            return [None]
        if isinstance(node.op, Call):
            count = len(node.op.results(*[x.type for x in node.inputs]))
            flowing = [by_result[node].get(position) for position in range(count)]
            return node.op.gradients(node, flowing, [x in active for x in node.inputs])
        return node.op.gradient(node, gradients[node])

    for output, gradient in zip(outputs, upstream, strict=True):
        receive(output, gradient)
    outer = origin.get()
    try:
        for node in reversed(nodes):
            if node in gradients or node in by_result:
                origin.set(node.origin and f"gradient of {node.origin}")
                found = _past_attention(node, gradients.get(node), active, passable)
                for operand, gradient in found or zip(node.inputs, propagate(node), strict=True):
                    receive(operand, gradient)
    finally:
        origin.set(outer)
    return [gradients.get(node) for node in inputs]


def _past_attention(
    node: Node, upstream: Node | None, active: set[Node], passable: set[Node]
) -> list[tuple[Node, Node | None]]:
    """If `node` is attention written out by hand: its operands' gradients, by the composite."""
    from gingham.graph.recognition import recognise  # composites are themselves differentiated here

    match = recognise(node)
    if not match or not passable.issuperset(active.intersection(match.inner)):
        return []
    sources = [x for x in dict.fromkeys(match.operands) if x in active]
    between = ancestors([match.fused], stop=match.operands)
    found = backpropagate([match.fused], [upstream], sources, between)
    return list(zip(sources, found, strict=True))


def differentiable(inputs: Sequence[Node], nodes: Sequence[Node]) -> set[Node]:
    """The float inputs, and those of `nodes` through which a gradient can reach one."""
    active = {node for node in inputs if dtypes.is_float(node.dtype)}
    for node in nodes:
        smooth = dtypes.is_float(node.dtype) or isinstance(node.op, Call)
        stopped = isinstance(node.op, Identity) and node.op.stops_gradient
        if smooth and not stopped and not active.isdisjoint(node.inputs):
            active.add(node)
    return active


@dataclass(frozen=True)
class Checkpoint(GradientRule):
    """Rematerialisation: the gradient runs `forward` again, and saves none of its values.

    Inputs: the results of `forward`, then its arguments.
    """

    forward: Graph

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        arguments = [Identity(recomputes=True)(x) for x in node.inputs[self.count :]]
        sources = [x for x, wants in zip(arguments, wanted[self.count :], strict=True) if wants]
        found = backpropagate(self.forward.inline(arguments), upstream, sources)
        by_argument = dict(zip(sources, found, strict=True))
        return [*[None] * self.count, *map(by_argument.get, arguments)]
