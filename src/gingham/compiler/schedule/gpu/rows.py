"""A staged kernel whose rows pass through local memory. A work-group takes a few of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gingham.compiler.integers import ceil_div, power_above, power_below
from gingham.compiler.kernel.ir import Kernel, StagedKernel
from gingham.compiler.loops.builder import Builder
from gingham.compiler.plan.rows import local_bytes
from gingham.compiler.schedule.gpu import threads
from gingham.compiler.schedule.gpu.limits import Limits, longest_loop
from gingham.compiler.schedule.gpu.teams import Teams
from gingham.compiler.schedule.point import Point, with_locals
from gingham.graph.sizes import typical, upper_bound

SMALLEST_GROUP = 64
MOST_ROW_BYTES = 8 << 10  # with more, too few groups would fit a compute unit


@dataclass(frozen=True)
class Rows:
    group_size: int
    threads: int  # for each row

    def __str__(self) -> str:
        return f"stages with {self.threads} threads for each row"


def row_bytes(stages: Sequence[Kernel], rows: int, limits: Limits) -> int | None:
    """The local memory that each row may have, or None if the stages do not fit in one kernel."""
    room = _room(stages, limits)
    shares = (upper_bound(ceil_div(x.points, rows)) / longest_loop(x) for x in stages)
    if room < 0 or sum(shares) > 1:
        return None
    return min(room, MOST_ROW_BYTES) if limits.stages_tiles else 0


def fits(kernel: StagedKernel, limits: Limits) -> bool:
    """False only for a kernel that was fused to keep its rows in registers."""
    return _held(kernel) <= _room(kernel.stages, limits)


def _held(kernel: StagedKernel) -> int:
    """The local memory for one row's temporaries."""
    return sum(local_bytes(x.row_size, x.dtype.itemsize) for x in kernel.locals)


def _room(stages: Sequence[Kernel], limits: Limits) -> int:
    """The local memory that the reductions leave."""
    return limits.local_bytes - sum(map(threads.total_bytes, stages)) * limits.group_size


def choose(kernel: StagedKernel, limits: Limits) -> Rows:
    longest = power_above(max(typical(stage.points // kernel.rows) for stage in kernel.stages))
    if kernel.rows == 1:
        size = min(limits.group_size, longest)
        return Rows(size, size)
    to_fill_device = power_above(ceil_div(limits.busy_threads, typical(kernel.rows)))
    each = min(limits.group_size, longest, max(to_fill_device, threads.SEGMENT))
    held = _held(kernel)
    fitting = power_below(_room(kernel.stages, limits) // held) if held else limits.group_size
    return Rows(min(limits.group_size, max(each, SMALLEST_GROUP), each * fitting), each)


def write(code: Builder, kernel: StagedKernel, layout: Rows) -> int:
    """Returns the number of groups."""
    size, rows = layout.group_size, layout.group_size // layout.threads
    first_row = (code.start + code.group) * rows
    memory = with_locals(code, kernel, first_row, rows)
    for n, stage in enumerate(kernel.stages):
        if n:
            code.barrier(orders_buffers=True)
        total, point = math.prod(stage.parallel), Point(code, stage, memory, bundles=True)
        in_a_row = total // kernel.rows
        most, terms = upper_bound(in_a_row) * rows, typical(math.prod(stage.serial))
        team = min(power_below(size // most), power_above(terms))
        teams = Teams(size, team, stage.reduces_rows)
        first = first_row * in_a_row
        end = code.minimum(first + in_a_row * rows, total)
        if most <= teams.count:
            threads.write_outputs(point, teams, first, end)
        else:  # a thread for each, so there is no barrier in this loop
            with code.loop(first, end, size) as start:
                threads.write_outputs(point, teams, start, end)
    return ceil_div(kernel.rows, rows)
