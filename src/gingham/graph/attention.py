"""`Attention` and its gradient, as composites: two contractions around a softmax.

Axes have letters, as in `einsum`: i for queries, j for keys, d for the depth that they share, and e
for the width of the values. Any other letter is an axis of the batch. An operand that lacks a
letter is shared along it, which is how heads share keys. So in any layout,

    result[.., i, e] = sum over j of after(softmax(before(query[.., i, :] . key[.., j, :]))) * value

where `before` and `after` are chains of elementwise `Step`s: scales, biases, masks and caps.
"""

from __future__ import annotations

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

from gingham.graph import dtypes
from gingham.graph.affine import Affine
from gingham.graph.calls import or_zeros
from gingham.graph.composite import Composite
from gingham.graph.contraction import Contraction
from gingham.graph.gradient import backpropagate
from gingham.graph.movement import Identity, Reshape, concatenation
from gingham.graph.node import Node, Type
from gingham.graph.scalar import Formula
from gingham.graph.softmax import Softmax

F = TypeVar("F", bound=Formula)
T = TypeVar("T")

BATCH_LETTERS = string.ascii_uppercase


class Step(NamedTuple):
    """Something done to each score. A bias and a mask have an operand, of the scores' rank."""

    kind: Literal["scale", "tanh", "bias", "mask"]
    number: float = 0.0  # the scale, or what a score becomes where the mask is false

    @property
    def has_operand(self) -> bool:
        return self.kind in ("bias", "mask")

    def apply(self, x: F, operand: F | None) -> F:
        if operand is None:
            return x * self.number if self.kind == "scale" else x.call("tanh")
        return x + operand if self.kind == "bias" else x.where(operand, self.number)

    def pull_back(self, upstream: F, result: F, operand: F | None) -> F:
        """The gradient of the score that went in."""
        if operand is not None:
            return upstream if self.kind == "bias" else upstream.where(operand, 0)
        return upstream * (self.number if self.kind == "scale" else (1 - result) * (1 + result))


def with_operands(steps: Sequence[Step], operands: Iterator[T]) -> list[tuple[Step, T | None]]:
    """Each step, with the next of the operands if it takes one."""
    return [(step, next(operands) if step.has_operand else None) for step in steps]


def contract(output: str, extents: Mapping[str, int], *factors: tuple[Node, str]) -> Node:
    """`einsum` on nodes. An axis of size one broadcasts, and so does a letter that none has."""
    letters = list(dict.fromkeys(output + "".join(axes for _, axes in factors)))
    index = {letter: Affine.of(n) for n, letter in enumerate(letters)}
    places = tuple(
        tuple(Affine() if size == 1 else index[a] for a, size in zip(axes, x.shape, strict=True))
        for x, axes in factors
    )
    box, shape = (tuple(extents[a] for a in axes) for axes in (letters, output))
    return Contraction(box, shape, tuple(index[a] for a in output), places)(
        *[x for x, _ in factors]
    )


@dataclass(frozen=True)
class Attention(Composite):
    """Inputs: the query, the key, the value, and the steps' operands in order.

    Results: the weighted values, and the statistics that the gradient needs. Those are each row's
    peak, then its total of `exp(score - peak)`, along a first axis before the `rows`.
    """

    query: str
    key: str
    value: str
    scores: str
    result: str
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()  # scales, and masks that give zero: dropout is one of each
    is_safe: bool = False  # as for `Softmax`
    is_expanded_first = True

    @property
    def rows(self) -> str:
        return self.scores.replace("j", "")

    @property
    def operand_axes(self) -> list[str]:
        count = sum(step.has_operand for step in (*self.before, *self.after))
        return [self.query, self.key, self.value, *[self.scores] * count]

    @property
    def letters(self) -> tuple[list[str], list[str]]:
        """Those of the inputs, and those of the results."""
        return self.operand_axes, [self.result, "s" + self.rows]

    def extents(self, inputs: Sequence[Type | Node]) -> dict[str, int]:
        """The extent of each letter."""
        found = dict.fromkeys("ijde" + self.scores, 1)
        for axes, x in zip(self.operand_axes, inputs, strict=False):
            found |= {a: size for a, size in zip(axes, x.shape, strict=True) if size != 1}
        return found

    def results(self, *inputs: Type) -> Sequence[Type]:
        extents, dtype = self.extents(inputs), inputs[2].dtype
        return [
            Type(tuple(extents[a] for a in self.result), dtype),
            Type((2, *[extents[a] for a in self.rows]), dtypes.widened(dtype)),
        ]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        (q, k, v), operands, extents = inputs[:3], iter(inputs[3:]), self.extents(inputs)
        wide = dtypes.widened(v.dtype)

        def through(steps: Sequence[Step], x: Node) -> Node:
            for step, y in with_operands(steps, operands):
                x = step.apply(x, y.astype(wide) if y and step.kind == "bias" else y)
            return x

        factors = (q.astype(wide), self.query), (k.astype(wide), self.key)
        scores = through(self.before, contract(self.scores, extents, *factors))
        softmax = Softmax((self.scores.index("j") - len(self.scores),), self.is_safe)
        # The identity keeps this from being recognised as attention once more.
        weights = through(self.after, Identity()(*softmax.unpack(scores))).astype(v.dtype)
        result = contract(self.result, extents, (weights, self.scores), (v, self.value))

        peak, _, total = softmax.terms(scores)
        shape = (1, *[extents[a] for a in self.rows])
        statistics = concatenation([shape] * 2, 0)(*map(Reshape(shape), (peak, total)))
        return [result, Identity(stops_gradient=True)(statistics)]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        if upstream[0] is None:
            return [None] * len(wanted)
        chosen = (0, 1, 2, *[n for n in range(3, len(wanted)) if wanted[n]])
        saved = [Identity(stops_gradient=True)(y) for y in self.results_of(node)]
        found = AttentionGradient(self, chosen).unpack(*node.inputs, upstream[0], *saved)
        by_input = dict(zip(chosen, found, strict=True))
        return [by_input.get(n) for n in range(len(wanted))]

    def batched(self, inputs: Sequence[Node], has_batch: Sequence[bool]) -> Sequence[Node] | None:
        new = next(a for a in BATCH_LETTERS if a not in self.scores)
        query, key, value = (new * has_batch[n] + self.operand_axes[n] for n in range(3))
        wider = replace(
            self,
            query=query,
            key=key,
            value=value,
            scores=new + self.scores,
            result=new + self.result,
        )
        pairs = zip(inputs[3:], has_batch[3:], strict=True)
        operands = [x if has else Reshape((1, *x.shape))(x) for x, has in pairs]
        result, statistics = wider.unpack(*inputs[:3], *operands)
        extents = wider.extents([*inputs[:3], *operands]) | {"s": 2}
        return [result, contract(f"{new}s{self.rows}", extents, (statistics, "s" + wider.rows))]


@dataclass(frozen=True)
class AttentionGradient(Composite):
    """The gradients of the `chosen` inputs, of which the first three always are.

    Inputs: attention's own, its result's gradient, and its two results. Those two are a help to a
    routine. The composition does not read them, so its own gradient is the second derivative.
    """

    attention: Attention
    chosen: tuple[int, ...]
    is_expanded_first = True

    @property
    def letters(self) -> tuple[list[str], list[str]]:
        """Those of the inputs, and those of the results."""
        given, results = self.attention.letters
        return [*given, results[0], *results], [given[n] for n in self.chosen]

    def results(self, *inputs: Type) -> Sequence[Type]:
        return [inputs[n] for n in self.chosen]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        *given, upstream, _, _ = inputs
        operands = [Identity()(x) for x in given]  # one node may be several of them
        sources = [operands[n] for n in self.chosen]
        result, _ = self.attention.composition(*operands)
        return or_zeros(backpropagate([result], [upstream], sources), sources)
