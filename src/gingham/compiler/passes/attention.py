"""Graph -> Graph: attention that was written out by hand becomes the composite.

Our own gradients already use the composite. PyTorch's come written out, as two more chains:

    by_value = after(weights) . upstream
    slopes = before'(softmax_gradient(weights, after'(upstream . value)))
    by_query, by_key = slopes . key, slopes . query

Each is replaced only if its chain has the very scales and masks of the forward one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from gingham.graph.attention import Attention, AttentionGradient, Step, contract
from gingham.graph.chains import Letters, Link, chain_to, is_product
from gingham.graph.movement import Reshape, alias_root
from gingham.graph.node import Graph, Node, ancestors, copy_node
from gingham.graph.recognition import Match, recognise
from gingham.graph.softmax import Softmax, SoftmaxGradient

Use: TypeAlias = tuple[Node, int, Sequence[Link]]  # a product, and the chain to one of its operands


def fuse_attention(graph: Graph) -> Graph:
    """The graph with attention fused, unless something else reads its scores or weights."""
    if not any(isinstance(node.op, Softmax) for node in graph.nodes):
        return graph
    readers: dict[Node, list[Node | None]] = defaultdict(list, {y: [None] for y in graph.outputs})
    uses: dict[Node, list[Use]] = defaultdict(list)  # by the softmax, or the gradient of one
    for node in graph.nodes:
        for side, x in enumerate(node.inputs):
            readers[x].append(node)
            chain = is_product(node) and (chain_to(x, Softmax) or chain_to(x, SoftmaxGradient))
            if chain:
                uses[chain[0].node.inputs[0]].append((node, side, chain))

    fused: dict[Node, Node] = {}
    for softmax in [x for x in uses if isinstance(x.op, Softmax)]:
        if match := recognise(uses[softmax][0][0]):
            found, inner = {match.result: match.fused}, set(match.inner)
            for gradient in (x for x in uses if isinstance(x.op, SoftmaxGradient)):
                _add_gradients(match, gradient, uses, found, inner)
            if all(y in inner or y in found for x in inner for y in readers[x]):
                fused |= found
    return _substituted(graph, fused) if fused else graph


def _substituted(graph: Graph, replacements: Mapping[Node, Node]) -> Graph:
    """Each replacement is made of nodes that are older than what it replaces, and of new ones."""
    new = {x: x for x in graph.inputs}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in replacements:
            return new.setdefault(node, copy_node(node, inputs))
        for x in ancestors([replacements[node]], stop=new):
            new[x] = copy_node(x, tuple(new[y] for y in x.inputs))
        return new.setdefault(node, new[replacements[node]])

    return graph.rewrite(rule)


def _slope(links: Sequence[Link], letters: Letters) -> tuple[float, set[object]] | None:
    """A chain's derivative, as a constant and the masks that zero it; or None if it is not so."""
    factor, masks = 1.0, set[object]()
    for link in links:
        match link.step, link.operand:
            case Step("scale", by), None:
                factor *= by
            case Step("mask"), Node() as mask:
                masks.add((alias_root(mask), letters.of_operand(link), link.is_inverted))
            case Step("scale" | "tanh"), _:
                return None
    return factor, masks


def _repeats(links: Sequence[Link], forward: Sequence[Link], letters: Letters) -> bool:
    """Whether the links only multiply by the derivative of the `forward` ones."""
    if not letters.cover(links) or not all(x.is_linear for x in links):
        return False
    a, b = _slope(links, letters), _slope(forward, letters)
    return bool(a and b and a[1] == b[1] and math.isclose(a[0], b[0], rel_tol=1e-6))


def _add_gradients(
    match: Match,
    gradient: Node,
    uses: Mapping[Node, Sequence[Use]],
    found: dict[Node, Node],
    inner: set[Node],
) -> None:
    """If `gradient` is that of the match's softmax, adds what the composite's gradient can give."""
    letters, (weights, pulled) = match.letters, gradient.inputs
    saved = chain_to(weights, Softmax)
    if (
        not saved
        or saved[0].node.inputs[0] is not match.softmax
        or not _repeats(saved, [], letters)
    ):
        return
    assert isinstance(gradient.op, SoftmaxGradient)
    axes, first = gradient.op.softmax.axes, chain_to(pulled)
    if [letters.of(weights.shape)[n] for n in axes] != [match.keys] or not first:
        return
    names = _repeats(first, match.after, letters) and letters.of_product(first[0].node, 0, "e")
    query, key, value = ((alias_root(x), axes) for x, axes in match.factors)
    given = list(zip(map(alias_root, first[0].node.inputs), (names or "")[1:], strict=False))
    if value not in given or {*(upstream := given[1 - given.index(value)])[1]} != {*match.mixed}:
        return

    call = match.results[0].inputs[0]
    assert isinstance(call.op, Attention)
    seed = _arranged(letters.shaped(*upstream), upstream[1], match.mixed, letters)
    results = AttentionGradient(call.op, (0, 1, 2)).unpack(*call.inputs, seed, *match.results)
    inner.update([gradient, *[x.node for x in (*saved, *first)]])
    for n, (source, forward, other, new) in enumerate(
        [
            (gradient, match.before, key, "d"),
            (gradient, match.before, query, "d"),
            (match.softmax, match.after, upstream, "e"),
        ]
    ):
        own = match.factors[n][1]
        for product, axes_found, chain in _products(uses[source], forward, other, new, letters):
            if {*axes_found} == {*own} and product.dtype == results[n].dtype:
                found[product] = Reshape(product.shape)(
                    _arranged(results[n], own, axes_found, letters)
                )
                inner.update(x.node for x in chain)


def _products(
    uses: Sequence[Use],
    forward: Sequence[Link],
    other: tuple[Node, str],
    new: str,
    letters: Letters,
) -> Iterator[tuple[Node, str, Sequence[Link]]]:
    """The products of `other` with a chain that repeats `forward`, with their results' letters."""
    for product, side, chain in uses:
        names = _repeats(chain, forward, letters) and letters.of_product(product, 1 + side, new)
        if names and (alias_root(product.inputs[1 - side]), names[2 - side]) == other:
            yield product, names[0], chain


def _arranged(x: Node, axes: str, wanted: str, letters: Letters) -> Node:
    return x if axes == wanted else contract(wanted, letters.extents, (x, axes))
