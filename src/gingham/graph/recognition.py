"""Finding `softmax(query @ key) @ value` where it is written out by hand.

It is recognised before it is differentiated, since its gradient has too many forms to match. So two
callers ask. `backpropagate` takes a shortcut from the result to the operands, with the composite's
gradient. The compiler replaces the result by the composite, which then merges with the gradient's.
(PyTorch differentiates for itself. `compiler/passes/attention.py` matches the form that gives.)

No node is removed or changed by either, so whatever else reads the weights still has them, and its
gradient flows through them as before. Each node between the two products becomes one `Step` with
the same meaning, in the same order, and anything else there prevents the match.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gingham.graph.attention import Attention, Step, contract
from gingham.graph.chains import Letters, Link, chain_to, is_product
from gingham.graph.dtypes import FLOAT32
from gingham.graph.movement import Reshape
from gingham.graph.node import Node
from gingham.graph.sizes import typical
from gingham.graph.softmax import Softmax


@dataclass(frozen=True)
class Match:
    """Attention that was written out, in its own nodes."""

    result: Node
    before: Sequence[Link]  # from the first product
    after: Sequence[Link]  # from the softmax's result
    letters: Letters
    factors: Sequence[tuple[Node, str]]  # the query, the key and the value, with their letters
    mixed: str  # the result's letters
    keys: str  # the letter that the softmax runs along

    @property
    def softmax(self) -> Node:
        return self.after[0].node.inputs[0]

    @property
    def operands(self) -> list[Node]:
        """The nodes that `fused` is made from."""
        others = [x.operand for x in (*self.before, *self.after) if x.operand]
        return [*[x for x, _ in self.factors], *others]

    @property
    def inner(self) -> list[Node]:
        """The nodes that `fused` does without."""
        return [self.softmax, *[x.node for x in (*self.before, *self.after)]]

    @cached_property
    def fused(self) -> Node:
        """The same value as `result`, from the composite."""
        return Reshape(self.result.shape)(self.results[0])

    @cached_property
    def results(self) -> list[Node]:
        """The composite's."""
        letters, scores, (query, key, value) = (
            self.letters,
            self.letters.scores,
            (x for _, x in self.factors),
        )
        q, k, v = (letters.shaped(*factor) for factor in self.factors)
        operands = []
        for link in (*self.before, *self.after):
            if not (link.step and link.operand):
                continue
            x = letters.shaped(link.operand, letters.of_operand(link), scores)
            if link.is_varying_scale:  # it is the same for all keys, so it can go on the query
                wide, axes = x.astype(FLOAT32), scores.replace(self.keys, "") + "d"
                factors = (
                    (q.astype(FLOAT32), query),
                    (1 / wide if link.is_inverted else wide, scores),
                )
                q, query = contract(axes, letters.extents | {self.keys: 1}, *factors), axes
            else:
                operands.append((~x if link.step.kind == "mask" else -x) if link.is_inverted else x)

        # The queries are the longest axis that the keys and values lack.
        own = [a for a in scores if a not in key + value]
        queries = max(reversed(own), key=lambda a: typical(letters.extents[a]), default="")
        names = str.maketrans(self.keys + queries, "ji"[: 1 + len(queries)])
        query, key, value, scores, mixed = (
            x.translate(names) for x in (query, key, value, scores, self.mixed)
        )
        assert isinstance(self.softmax.op, Softmax)
        steps = _steps(self.before), _steps(self.after)
        op = Attention(query, key, value, scores, mixed, *steps, self.softmax.op.is_safe)
        return op.unpack(q, k, v, *operands)


def _steps(links: Sequence[Link]) -> tuple[Step, ...]:
    return tuple(x.step for x in links if x.step and not x.is_varying_scale)


def recognise(node: Node) -> Match | None:
    """The attention of which `node` is the result, if there is one."""
    for side in (0, 1) if is_product(node) else ():
        after = chain_to(node.inputs[side], Softmax)
        before = after and chain_to(after[0].node.inputs[0].inputs[0])
        if after and before and (match := _match(before, after, node, side)):
            return match
    return None


def _match(before: Sequence[Link], after: Sequence[Link], result: Node, side: int) -> Match | None:
    product, softmax, letters = (
        before[0].node,
        after[0].node.inputs[0].op,
        Letters([*before, *after]),
    )
    assert isinstance(softmax, Softmax)
    if not letters.fit or len(softmax.axes) != 1:
        return None
    j = letters.of(after[0].node.shape)[softmax.axes[0]]
    first, second = letters.of_product(product, 0, "d"), letters.of_product(result, 1 + side, "e")
    if not first or not second or len(j) != 1:
        return None
    pairs = sorted(zip(product.inputs, first[1:], strict=True), key=lambda pair: j in pair[1])
    factors, mixed = [*pairs, (result.inputs[1 - side], second[2 - side])], second[0]
    query, key, value = ({*axes} for _, axes in factors)
    has_form = "d" in query and j not in query and {j, "d"} <= key and {j, "e"} <= value
    can_move_scales = all(
        j not in letters.of_operand(x) and all(step.kind == "scale" for step in _steps(before[:n]))
        for n, x in enumerate(before)
        if x.is_varying_scale
    )
    if has_form and can_move_scales and {*mixed} == {*letters.scores, "e"} - {j}:
        return Match(result, before, after, letters, factors, mixed, j)
    return None
