"""Elementwise and reduction kernels on a GPU: each output gets one thread, or a team of them."""

from __future__ import annotations

import math
from contextlib import ExitStack

from gingham.compiler.integers import ceil_div, power_above, power_below
from gingham.compiler.kernel.ir import Kernel
from gingham.compiler.loops.builder import Builder, Integer
from gingham.compiler.schedule.accumulators import Accumulators
from gingham.compiler.schedule.gpu import coarsening
from gingham.compiler.schedule.gpu.coarsening import Coarsening
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.compiler.schedule.gpu.teams import Teams, combine
from gingham.compiler.schedule.point import Point, buffers
from gingham.graph.sizes import Size, typical

SEGMENT = 32  # elements that neighbouring threads fetch in one transaction
SECTOR = 8  # the fewest that are fetched at all
SMALLEST_GROUP = 32
SHORT_RUN = 16  # terms for each thread, when a reduction is split
LONG_RUN = 128  # terms for each thread that take about as long as a second launch


def choose(kernel: Kernel, limits: Limits, how: Coarsening | None = None) -> Teams:
    how = coarsening.choose(kernel, limits) if how is None else how
    kernel = coarsening.applied(kernel, how)
    outputs, terms = (max(1, typical(math.prod(x))) for x in (kernel.parallel, kernel.serial))
    group = min(limits.group_size, power_below(limits.local_bytes // max(total_bytes(kernel), 1)))
    to_fill_device = power_above(ceil_div(limits.busy_threads, outputs))
    across = 1  # teams side by side
    if kernel.reduces_rows:
        size = min(group, power_below(terms // 4), max(to_fill_device, SEGMENT))
    else:
        # Fewer make more groups. Less than a sector wastes loads, which a small kernel can afford.
        across, fewest = SEGMENT, SECTOR if outputs * terms > limits.busy_threads else 1
        while across * how.width > fewest and across > 1 and outputs < across * limits.units:
            across //= 2
        size = group // min(power_above(outputs), across, group)
        size = min(size, power_below(terms // 8), to_fill_device)
    if size == 1:
        group, across = min(limits.group_size, 128), 1
    while group > max(size * across, SMALLEST_GROUP) and outputs * size < group * limits.units:
        group //= 2
    return Teams(group, size, kernel.reduces_rows and size > 1, how)


def total_bytes(kernel: Kernel) -> int:
    """The local memory for one thread's totals. WGSL has nothing narrower than a word."""
    return sum(max(kernel.code[n].dtype.itemsize, 4) for n in kernel.terms)


def splits(kernel: Kernel, limits: Limits) -> int:
    """The parts to split the reduction into, so that few outputs still fill the device."""
    teams = choose(kernel, limits)
    threads = typical(math.prod(kernel.parallel)) // teams.coarsening.outputs * teams.size
    terms = typical(math.prod(kernel.serial)) // teams.size
    return (
        max(1, min(limits.busy_threads // max(1, threads), terms // SHORT_RUN))
        if terms > LONG_RUN
        else 1
    )


def write(code: Builder, kernel: Kernel, teams: Teams) -> int:
    """Returns the number of groups."""
    kernel = coarsening.applied(kernel, teams.coarsening)
    point, outputs = Point(code, kernel, buffers(code), bundles=True), math.prod(kernel.parallel)
    end = outputs if isinstance(outputs, Size) else code.argument(outputs)
    write_outputs(point, teams, (code.start + code.group) * teams.count, end)
    return ceil_div(outputs, teams.count)


def write_outputs(point: Point, teams: Teams, first: Integer, end: Integer) -> None:
    """The group computes an output for each of its teams, from `first` on and short of `end`."""
    code, kernel = point.code, point.kernel
    team, member = teams.place(code)
    exists = code.compare("lt", first + team, end)
    point = point.inner(code.unravel(first + team, dict(enumerate(kernel.parallel))))

    totals = Accumulators(code, kernel)
    if kernel.reductions:
        with code.when(exists):
            _accumulate(point.inner({}), totals, member, teams.size)
    if teams.size > 1:
        combine(code, totals, teams)
        if any(x.buffer in kernel.written for x in kernel.loads):
            code.barrier(orders_buffers=True)  # the first may overwrite what the others have read
    point.values |= totals.results()
    with code.when(exists, code.compare("eq", member, 0) if teams.size > 1 else None):
        point.store()


def _accumulate(point: Point, totals: Accumulators, member: Integer, size: int) -> None:
    code, kernel = point.code, point.kernel
    serial = dict(enumerate(kernel.serial, kernel.rank))
    point.hoist(kernel.needed_for(kernel.terms))
    with ExitStack() as loops:
        indices: dict[int, Integer]
        if size == 1:
            ends = {i: code.size(extent) for i, extent in serial.items()}
            indices = {i: loops.enter_context(code.loop(0, end)) for i, end in ends.items()}
        else:
            flat = loops.enter_context(code.loop(member, code.size(math.prod(kernel.serial)), size))
            indices = code.unravel(flat, serial)
        totals.take_terms(point.inner(indices))
