"""Prefix scans on a CPU. A vector holds neighbouring columns, or else steps along one row."""

from __future__ import annotations

from gingham.compiler.integers import ceil_div
from gingham.compiler.loops.builder import Builder, Expression, Integer
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.compiler.schedule.cpu.nest import CpuRoutine, Scheduled, builder
from gingham.compiler.schedule.prefixes import Block, BlockScan, Running, Total
from gingham.graph import sizes

MOST_COLUMNS = 512  # of one task


class CpuScan(BlockScan, CpuRoutine):
    def schedule(self, machine: Machine) -> Scheduled:
        code, (before, _, after) = builder(self), self.shape
        width = machine.lanes * 4 // self.operands[0].dtype.itemsize
        parts = ceil_div(after, MOST_COLUMNS)
        line, number, part = code.unravel(
            code.group, {0: before, 1: self.blocks, 2: parts}
        ).values()
        block = Block(code, self, line, number, part * MOST_COLUMNS)
        if after == 1:
            self._along_row(code, block, width)
        else:
            count = code.minimum(after - part * MOST_COLUMNS, MOST_COLUMNS)
            self._down_columns(code, block, width, count)
        groups = before * self.blocks * parts
        return Scheduled(code.finish(), groups, self.arithmetic / groups / 4, "a scan by blocks")

    def _along_row(self, code: Builder, block: Block, width: int) -> None:
        """Each vector is scanned in its register, which waits for no other."""

        def lanes(total: Total, which: list[int]) -> Total:
            """Some lanes of each vector. A negative one is the identity."""
            picked = [lane if lane >= 0 else width for lane in which]
            pairs = zip(total, block.identity(width), strict=True)
            return [
                Expression(code, code.shuffle([x.operand, y.operand], picked)) for x, y in pairs
            ]

        order = [*range(width)][:: -1 if self.op.reverse else 1]
        running, carry = Running(code, block.identity(width)), block.carry()
        whole = block.stop - code.divide(block.stop, width)[1]
        with code.loop(block.start, whole, width) as step:
            at = block.place(step, width)
            own = lanes(block.terms(at, width), order)
            for shift in (1 << n for n in range(width.bit_length() - 1)):
                own = self.op.combine(lanes(own, [n - shift for n in range(width)]), own)
            if not self.only_totals:
                results = self.op.combine(carry, self.op.combine(running.total, own))
                block.output(at, lanes(results, order))
            running.set(self.op.combine(running.total, lanes(own, [width - 1] * width)))
        if self.only_totals:
            block.output_total(block.run(lanes(running.total, [0]), whole, block.stop))
        else:
            block.run(lanes(running.total, [0]), whole, block.stop, carry)

    def _down_columns(self, code: Builder, block: Block, width: int, count: Integer) -> None:
        """Memory is read a row at a time, with the columns' totals in local memory."""
        length = sizes.minimum(self.shape[2], MOST_COLUMNS)
        totals = [code.local("totals", x.dtype, length) for x in self.outputs]
        whole = count - code.divide(count, width)[1]
        spans = [(0, whole, width), (whole, count, 1)]
        for start, stop, lanes in spans:
            with code.loop(start, stop, lanes) as column:
                block.write(totals, column, block.identity(lanes))
        with code.loop(block.start, block.stop) as step:
            row = block.place(step)
            for start, stop, lanes in spans:
                with code.loop(start, stop, lanes) as column:
                    earlier = block.read(totals, column, lanes)
                    total = self.op.combine(earlier, block.terms(row + column, lanes))
                    block.write(totals, column, total)
                    if not self.only_totals:
                        carry = block.carry(lanes, column)
                        block.output(row + column, self.op.combine(carry, total))
        if self.only_totals:
            with code.loop(0, count) as column:
                block.output_total(block.read(totals, column), column)
