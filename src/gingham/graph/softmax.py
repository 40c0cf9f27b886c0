"""`Softmax`: a composite, so that attention written out by hand can be recognised around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gingham.graph.affine import Affine, each_index
from gingham.graph.composite import Composite
from gingham.graph.contraction import Contraction
from gingham.graph.movement import Identity
from gingham.graph.node import Node, Type


@dataclass(frozen=True)
class Softmax(Composite):
    """`exp(x) / sum(exp(x))` over some axes, which are counted from the end."""

    axes: tuple[int, ...]
    is_safe: bool = False  # a row that is all minus infinity gives zeros, and not NaN

    def results(self, *inputs: Type) -> Sequence[Type]:
        return inputs

    def terms(self, x: Node) -> tuple[Node, Node, Node]:
        """Each row's peak, `exp(x - peak)`, and the total of that. No peak is minus infinity."""
        peak = Identity(stops_gradient=True)(self._reduced(x, "max"))
        finite = peak.where(peak.call("ne", -math.inf), 0)
        powers = (x - (finite if self.is_safe else peak)).call("exp")
        total = self._reduced(powers, "add")
        return finite, powers, total.where(total.call("ne", 0), 1) if self.is_safe else total

    def composition(self, *inputs: Node) -> Sequence[Node]:
        _, powers, total = self.terms(*inputs)
        return [powers * (1 / total)]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        (y,), (g,) = self.results_of(node), upstream
        assert g is not None
        return [self.pull_back(y, g)]

    def pull_back(self, y: Node, upstream: Node) -> Node:
        return y * (upstream - self._reduced(upstream * y, "add"))

    def batched(self, inputs: Sequence[Node], has_batch: Sequence[bool]) -> Sequence[Node] | None:
        return self.unpack(*inputs)

    def _reduced(self, x: Node, how: str) -> Node:
        at = each_index(len(x.shape))
        gone = {axis % len(at) for axis in self.axes}
        shape = tuple(1 if n in gone else size for n, size in enumerate(x.shape))
        output = tuple(Affine() if n in gone else index for n, index in enumerate(at))
        return Contraction(x.shape, shape, output, (at,), (), how)(x)


@dataclass(frozen=True)
class SoftmaxGradient(Composite):
    """For a front end that writes its own backward pass. Inputs: the result, and its gradient."""

    softmax: Softmax

    def results(self, *inputs: Type) -> Sequence[Type]:
        return inputs[:1]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        return [self.softmax.pull_back(*inputs)]
