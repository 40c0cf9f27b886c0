"""`SolveTriangular`: the composite for forward and back substitution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gingham.graph import sizes
from gingham.graph.affine import each_index
from gingham.graph.axes import (
    Stacked,
    extent,
    flipped,
    in_three,
    positions,
    reshaped,
    swapped,
    window,
)
from gingham.graph.contraction import Contraction, full, view
from gingham.graph.control import Scan
from gingham.graph.dtypes import Array
from gingham.graph.node import Graph, Input, Node, Type

BLOCK_ROWS = 32


def is_one_block(rows: int) -> bool:
    return sizes.is_always_below(rows, BLOCK_ROWS + 1)


@dataclass(frozen=True)
class SolveTriangular(Stacked):
    """The `x` with `a @ x == b`, for stacks of matrices. Only one triangle of `a` is read."""

    is_lower: bool

    @property
    def core_rank(self) -> int:
        return 2

    def results(self, *inputs: Type) -> Sequence[Type]:
        return inputs[1:]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        a, x = inputs[0], inputs[1].copy()
        for i in range(a.shape[-1])[:: 1 if self.is_lower else -1]:
            row, done = slice(i, i + 1), slice(i) if self.is_lower else slice(i + 1, None)
            x[..., row, :] -= a[..., row, done] @ x[..., done, :]
            x[..., row, :] /= a[..., row, row]
        return [x]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        a, b = inputs
        if not self.is_lower:  # an upper triangle is a lower one turned around
            (x,) = SolveTriangular(True).unpack(flipped(flipped(a, -1), -2), flipped(b, -2))
            return [flipped(x, -2)]
        block = 1 if is_one_block(a.shape[-1]) else BLOCK_ROWS
        return [reshaped(_by_blocks(in_three(a, -2), in_three(b, -2), block), *b.shape)]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        (a, b), (g,) = node.inputs, upstream
        assert g is not None
        (by_b,) = SolveTriangular(not self.is_lower).unpack(swapped(a), g)
        *batch, i, j, k = each_index(len(a.shape) + 1)
        factors = (*batch, i, k), (*batch, j, k)
        outer = Contraction((*a.shape, b.shape[-1]), a.shape, (*batch, i, j), factors)
        row, column = positions(a.shape[-1], -2), positions(a.shape[-1])
        is_read = row >= column if self.is_lower else row <= column
        return (-outer(by_b, *self.results_of(node))).where(is_read, 0), by_b


def _by_blocks(a: Node, b: Node, block: int) -> Node:
    """Forward substitution as a loop over blocks of rows, so that most of the work is a GEMM."""
    count, n, m = b.shape
    steps = -(-n // block)
    s, c, i, j = each_index(4)
    rows = view(a, (steps, count, block, steps * block), (c, s * block + i, j))
    rows = rows.where(positions(steps * block) < positions(steps, -4) * block, 0)
    corners = view(a, (steps, count, block, block), (c, s * block + i, s * block + j))
    corners = corners.where(positions(steps, -4) * block + positions(block, -2) < extent(n), 1)
    sides = view(b, (steps, count, block, m), (c, s * block + i, j))
    sequences = rows, corners, sides, positions(steps)

    solved = Input(Type((count, steps, block, m), b.dtype))()
    row, corner, side, step = slices = [Input(Type(x.shape[1:], x.dtype))() for x in sequences]
    c, i, j, k = each_index(4)
    product = Contraction(
        (*side.shape, steps * block), side.shape, (c, i, j), ((c, i, k), (c, k, j))
    )
    rest = side - product(row, reshaped(solved, count, steps * block, m))
    new = rest / corner if block == 1 else SolveTriangular(True).unpack(corner, rest)[0]
    merged = reshaped(new, count, 1, block, m).where(positions(steps, -3).call("eq", step), solved)
    loop = Scan(Graph((solved, *slices), (merged,)), steps, carries=1, sequences=len(slices))
    (x,) = loop.unpack(full(solved.type), *sequences)
    return window(reshaped(x, count, steps * block, m), -2, n)
