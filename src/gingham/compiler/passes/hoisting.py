"""Products that a scan need not do step by step: outside it, all steps are one large product.

Before the loop go those of a slice and an invariant, such as a recurrent layer's input projection.
After it go those that are only stacked, such as the gradient of that input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gingham.graph.batching import batch_contraction
from gingham.graph.contraction import Contraction
from gingham.graph.control import Scan
from gingham.graph.node import Graph, Input, Node, ancestors, copy_node, descendants
from gingham.graph.sizes import estimating

# A scan is often there to save memory, so a product leaves it only if it is like the state in size.
MOST_GROWTH = 4
MOST_ELEMENTS = 1 << 26


@estimating()
def unpack_batched(scan: Scan, operands: Sequence[Node]) -> list[Node]:
    """The results of `scan.unpack(*operands)`, with products hoisted out of the loop."""
    body = scan.body
    carries, slices, invariants = scan.split(body.inputs)
    initial, sequences, constants = scan.split(operands)
    varying = descendants([*carries, *slices], body.nodes)
    stacks = dict(zip(slices, sequences, strict=True))

    def stepping_operand(node: Node) -> Node | None:
        moving = [x for x in node.inputs if x in varying]
        is_product = isinstance(node.op, Contraction) and len(node.inputs) == 2
        return moving[0] if is_product and len(moving) == 1 else None

    def for_all_steps(node: Node) -> Node:
        assert isinstance(node.op, Contraction)
        batched = batch_contraction(node.op, [x in varying for x in node.inputs], scan.length)
        return batched(*[stacks[x] if x in varying else outside(x) for x in node.inputs])

    def outside(invariant: Node) -> Node:
        return Graph(tuple(invariants), (invariant,)).inline(constants)[0]

    most = min(MOST_GROWTH * sum(x.size for x in carries), MOST_ELEMENTS // scan.length)
    before = {
        node: Input(node.type)()
        for node in body.nodes
        if stepping_operand(node) in stacks and node.size <= most
    }
    readers = Counter([*body.outputs, *[x for node in body.nodes for x in node.inputs]])
    stacked = body.outputs[scan.carries :]
    after = {y for y in stacked if readers[y] == 1 and stepping_operand(y) in stacked}
    after = {y for y in after if y not in before}
    if not before and not after:
        return scan.unpack(*operands)

    kept = (*body.outputs[: scan.carries], *[y for y in stacked if y not in after])
    outputs = Graph(body.inputs, kept).rewrite(
        lambda x, inputs: before.get(x) or copy_node(x, inputs)
    )
    read = set(ancestors(outputs.outputs))
    fed = {x: stack for x, stack in stacks.items() if x in read}
    fed |= {parameter: for_all_steps(node) for node, parameter in before.items()}
    lean = Graph((*carries, *fed, *invariants), outputs.outputs)
    values = replace(scan, body=lean, sequences=len(fed)).unpack(
        *initial, *fed.values(), *constants
    )
    stacks.update(zip(kept[scan.carries :], values[scan.carries :], strict=True))
    return [
        *values[: scan.carries],
        *[for_all_steps(y) if y in after else stacks[y] for y in stacked],
    ]
