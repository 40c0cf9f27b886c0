"""Prefix scans on a GPU. A team takes a block, and each of its threads a stretch of that."""

from __future__ import annotations

from gingham.compiler.integers import ceil_div, power_above
from gingham.compiler.loops.builder import Builder, Integer
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.compiler.schedule.gpu.routine import GpuRoutine, Groups
from gingham.compiler.schedule.prefixes import Block, BlockScan, Total
from gingham.graph import sizes

SHORTEST_STRETCH = 8
LARGEST_COLUMN_TEAM = 8  # which leaves a group enough neighbouring columns to read together


class GpuScan(BlockScan, GpuRoutine):
    def choose(self, limits: Limits) -> Groups:
        return Groups(limits.group_size)

    def write(self, code: Builder, schedule: Groups) -> int:
        (before, length, after), size = self.shape, schedule.group_size
        length = sizes.minimum(length, self.block)
        team = power_above(ceil_div(sizes.typical(length), SHORTEST_STRETCH))
        team = min(team, size, size if after == 1 else LARGEST_COLUMN_TEAM)
        tasks, teams = before * self.blocks * after, size // team
        if after == 1:  # neighbouring threads read neighbouring memory
            (own, member), apart = code.divide(code.thread, team), 1
        else:
            (member, own), apart = code.divide(code.thread, teams), teams
        task = (code.start + code.group) * teams + own
        is_real = code.compare("lt", task, tasks)
        where = code.unravel(code.minimum(task, tasks - 1), {0: before, 1: self.blocks, 2: after})
        block, stretch = Block(code, self, *where.values()), ceil_div(length, team)
        start = block.start + member * stretch
        stop = code.minimum(start + stretch, block.stop)

        earlier = block.carry()
        if team > 1:
            total = block.run(block.identity(), start, stop)
            others = self._before_member(code, block, total, member, team, apart, size)
            earlier = self.op.combine(earlier, others)
        if self.only_totals:
            with code.when(is_real, code.compare("eq", member, team - 1)):
                block.output_total(block.run(earlier, start, stop))
        else:
            with code.when(is_real):
                block.run(block.identity(), start, stop, earlier)
        return ceil_div(tasks, teams)

    def _before_member(
        self,
        code: Builder,
        block: Block,
        total: Total,
        member: Integer,
        team: int,
        apart: int,
        group_size: int,
    ) -> Total:
        """The total of the members before this one, whose threads are `apart`."""
        shared = [code.local("totals", x.dtype, 2 * group_size) for x in self.outputs]

        def exchanged(total: Total, shift: int, turn: int) -> Total:
            """The total of the member `shift` before. Turns alternate halves, to save a barrier."""
            at, exists = code.thread + turn % 2 * group_size, code.compare("le", shift, member)
            block.write(shared, at, total)
            code.barrier()
            return block.either(exists, block.read(shared, at - shift * apart, mask=exists))

        turns = team.bit_length() - 1
        for turn in range(turns):
            total = self.op.combine(exchanged(total, 1 << turn, turn), total)
        return exchanged(total, 1, turns)
