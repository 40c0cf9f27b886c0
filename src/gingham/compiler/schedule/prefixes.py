"""What every device's `Cumulative` shares: reduce, then scan.

A long axis is cut into blocks. One launch finds each block's total, those are scanned in their
turn, and another launch scans each block from the total of all before it. The cuts follow from the
shape alone, and keep the rounding error of a long sum small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from gingham.compiler.integers import ceil_div
from gingham.compiler.kernel.routine import Routine
from gingham.compiler.loops.builder import Builder, Expression, Integer, Pointer, constant
from gingham.compiler.loops.ir import Operand
from gingham.graph import sizes
from gingham.graph.axes import in_three, reshaped
from gingham.graph.cumulative import Cumulative
from gingham.graph.dtypes import Shape
from gingham.graph.node import Node, Type

ROW_BLOCK, COLUMN_BLOCK = 1024, 128  # elements; neighbouring columns add to a block's work
Total: TypeAlias = Sequence[Expression]


@dataclass(frozen=True)
class BlockScan(Routine):
    """Scans each block of the middle of three axes, or with `only_totals` reduces it.

    After its inputs may come the running totals of the blocks, in the order that the scan takes.
    """

    op: Cumulative
    block: int
    only_totals: bool = False

    @property
    def shape(self) -> Shape:
        return self.operands[0].shape

    @property
    def blocks(self) -> int:
        return ceil_div(self.shape[1], self.block)

    @property
    def arithmetic(self) -> int:
        return math.prod(self.shape) * (40 if self.op.how == "logaddexp" else 4)

    @classmethod
    def expand(cls, op: Cumulative, inputs: Sequence[Node]) -> list[Node]:
        xs = [in_three(x, op.axis) for x in inputs]
        (before, length, after), types = xs[0].shape, tuple(x.type for x in xs)
        scan = cls(types, types, op, ROW_BLOCK if after == 1 else COLUMN_BLOCK)
        if not sizes.is_always_below(length, scan.block + 1):
            each = (Type((before, scan.blocks, after), xs[0].dtype),) * len(xs)
            totals = replace(scan, outputs=each, only_totals=True).unpack(*xs)
            xs += Cumulative(op.how, -2).unpack(*totals)
            scan = replace(scan, operands=types + each)
        return [reshaped(y, *inputs[0].shape) for y in scan.unpack(*xs)]


class Block:
    """One block of one line, as its code is written. Steps count from the scan's own start."""

    def __init__(
        self, code: Builder, scan: BlockScan, before: Integer, number: Integer, after: Integer
    ) -> None:
        self._code, self._scan, count = code, scan, len(scan.outputs)
        pointers, (_, length, self._stride) = [*map(Pointer, code.buffers)], scan.shape
        self._inputs, self._carries = pointers[:count], pointers[count:-count]
        self._outputs, self._number = pointers[-count:], number
        self._origin = before * length * self._stride + after
        self._own_total = (before * scan.blocks + number) * self._stride + after
        self.start = number * scan.block
        self.stop = code.minimum(self.start + scan.block, length)

    def identity(self, width: int = 1) -> Total:
        dtype = self._scan.operands[0].dtype
        values = self._scan.op.identity(dtype)
        return [Expression(self._code, constant(x, dtype, width)) for x in values]

    def carry(self, width: int = 1, column: Integer = 0) -> Total:
        """The total of the blocks before this one."""
        if not self._carries:
            return self.identity(width)
        has_some = self._code.compare("lt", 0, self._number)
        at = self._own_total - self._stride + column
        return self.either(has_some, self.read(self._carries, at, width, has_some))

    def either(self, condition: Operand, total: Total) -> Total:
        """The total if the condition holds, and otherwise the identity."""
        pairs = zip(total, self.identity(), strict=True)
        return [x.where(Expression(self._code, condition), nothing) for x, nothing in pairs]

    def place(self, step: Integer, count: int = 1) -> Integer:
        """The lowest position in memory of `count` steps."""
        along = self._scan.shape[1] - count - step if self._scan.op.reverse else step
        return self._origin + along * self._stride

    def terms(self, at: Integer, width: int = 1) -> Total:
        return self.read(self._inputs, at, width)

    def output(self, at: Integer, total: Total) -> None:
        self.write(self._outputs, at, total)

    def output_total(self, total: Total, column: Integer = 0) -> None:
        self.write(self._outputs, self._own_total + column, total)

    def read(
        self, arrays: Sequence[Pointer], at: Integer, width: int = 1, mask: Operand | None = None
    ) -> Total:
        return [Expression(self._code, self._code.load(x + at, width, mask=mask)) for x in arrays]

    def write(self, arrays: Sequence[Pointer], at: Integer, total: Total) -> None:
        for array, x in zip(arrays, total, strict=True):
            self._code.store(array + at, x.operand)

    def run(self, total: Total, start: Integer, stop: Integer, carry: Total | None = None) -> Total:
        """The total after these steps, taken one at a time. With a `carry`, they are the results.

        The carry joins each result last, since small terms would be lost in a large running sum.
        """
        running, combine = Running(self._code, total), self._scan.op.combine
        with self._code.loop(start, stop) as step:
            at = self.place(step)
            running.set(combine(running.total, self.terms(at)))
            if carry:
                self.output(at, combine(carry, running.total))
        return running.total


class Running:
    """A total that a loop changes."""

    def __init__(self, code: Builder, start: Total) -> None:
        self._code, self._variables = code, [code.variable(x.operand) for x in start]
        self.total: Total = [Expression(code, x) for x in self._variables]

    def set(self, total: Total) -> None:
        for variable, x in zip(self._variables, total, strict=True):
            self._code.assign(variable, x.operand)
