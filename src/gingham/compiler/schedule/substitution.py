"""What every device's `SolveTriangular` shares: substitution, a few rows at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gingham.compiler.kernel.routine import Routine
from gingham.compiler.loops.builder import Builder, Expression, Integer, Pointer


@dataclass(frozen=True)
class Substitution(Routine):
    """From `a` and `b` to `x`, each a stack of matrices with three axes."""

    is_lower: bool

    @property
    def size(self) -> int:
        return self.operands[0].shape[-1]

    @property
    def arithmetic(self) -> int:
        return math.prod(self.outputs[0].shape) * self.size

    def row(self, step: Integer) -> Integer:
        """The row that is solved at this step."""
        return step if self.is_lower else self.size - 1 - step

    def solve(
        self,
        code: Builder,
        matrix: Integer,
        column: Integer,
        steps: tuple[Integer, Integer],
        tile: tuple[int, int] = (1, 1),
        panel: Pointer | None = None,
    ) -> None:
        """Takes these steps for some columns, a `tile` of rows by columns at a time.

        A `panel` of local memory keeps a copy of the solved rows, close together.
        """
        (_, n, m), (height, width) = self.outputs[0].shape, tile
        a = Pointer(code.buffers[0], matrix * n * n)
        b, x = (Pointer(y, matrix * n * m + column) for y in code.buffers[1:])
        solved, stride = (panel, width) if panel else (x, m)

        def load(at: Pointer, lanes: int = 1) -> Expression:
            return Expression(code, code.load(at, lanes))

        with code.loop(*steps, height) as first:
            rows = [self.row(first + r) for r in range(height)]
            starts = [a + i * n for i in rows]
            sums = [code.variable((-load(b + i * m, width)).operand) for i in rows]
            with code.loop(0, first, hint="hot" if width > 1 else None) as step:
                known = code.load(solved + (k := self.row(step)) * stride, width)
                for start, total in zip(starts, sums, strict=True):
                    code.assign(total, code.apply("mad", code.load(start + k), known, total))
            found: list[Expression] = []
            for i, start, total in zip(rows, starts, sums, strict=True):
                rest = Expression(code, total)
                for k, earlier in zip(rows, found, strict=False):
                    rest = load(start + k).call("mad", earlier, rest)
                found.append((0 - rest) / load(start + i))
                code.store(x + i * m, found[-1].operand)
                if panel:
                    code.store(panel + i * width, found[-1].operand)
