"""A staged kernel on a CPU. A work-group takes a tile of rows, which stays in the nearest cache.

Each stage is vectorised as if it were alone, so that short rows still fill vectors between them.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gingham.compiler.integers import ceil_div, power_above, power_below
from gingham.compiler.kernel.ir import Kernel, StagedKernel
from gingham.compiler.schedule.cpu import nest, vectorise
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.compiler.schedule.cpu.nest import Scheduled, Span
from gingham.compiler.schedule.cpu.vectorise import Vectorisation
from gingham.compiler.schedule.point import Point, with_locals
from gingham.compiler.schedule.vectors import Lanes
from gingham.graph.affine import each_index, flat_offset
from gingham.graph.sizes import Size, typical, upper_bound

STREAMS = 4  # rows of float32 that the stages have in use at once, about


def schedule(kernel: StagedKernel, machine: Machine) -> Scheduled:
    code, outer, last = nest.builder(kernel), kernel.outer, len(kernel.outer) - 1
    height = _tile_height(kernel, machine)
    counts = dict(enumerate(outer)) | ({last: ceil_div(outer[-1], height)} if outer else {})
    first = code.unravel(code.group, counts)
    if outer:
        first[last] *= height
    first_row = code.affine(flat_offset(each_index(len(outer)), outer), first)
    memory = with_locals(code, kernel, first_row, height)

    cycles, choices = 0.0, []
    for stage in kernel.stages:
        choices.append(how := _vectorised(stage, outer, height, machine))
        spans = []
        for axis in how.axes(stage):
            if axis.number > last:
                spans.append(Span(axis, 0, axis.extent if axis.trips != 1 else None))
            elif axis.number == last and height > axis.step:
                spans.append(
                    Span(axis, first[last], code.minimum(first[last] + height, axis.extent))
                )
            else:
                spans.append(Span(axis, first[axis.number], None))
        vectorise.emit(Point(code, stage, memory, bundles=False), how, spans)
        cycles += how.cycles * height * math.prod(stage.parallel[len(outer) :])
    description = f"stages over {height} rows: {', '.join(map(str, choices))}"
    return Scheduled(code.finish(), math.prod(counts.values()), cycles, description)


def _tile_height(kernel: StagedKernel, machine: Machine) -> int:
    """Rows along the last outer index: a power of two, or else all of them."""
    longest = max(typical(stage.points // kernel.rows) for stage in kernel.stages)
    held = [x.row_size * x.dtype.itemsize for x in kernel.locals]
    row_bytes = max(4 * STREAMS * longest, typical(sum(held)))
    most = machine.l2_bytes // 2 // max(1, sum(map(upper_bound, held)))
    fitting = power_below(min(machine.l1_bytes // row_bytes, most))
    if not kernel.outer:
        return 1
    rows = kernel.outer[-1]
    return min(fitting, power_above(typical(rows)) if isinstance(rows, Size) else rows)


def _vectorised(
    stage: Kernel, outer: tuple[int, ...], height: int, machine: Machine
) -> Vectorisation:
    tile = (*[1] * (len(outer) - 1), height)[: len(outer)]

    def fits_the_tile(lanes: Lanes) -> bool:
        return not outer or height == outer[-1] or height % dict(lanes).get(len(outer) - 1, 1) == 0

    in_tile = replace(stage, extents=(*tile, *stage.extents[len(outer) :]))
    return vectorise.cheapest(in_tile, machine, fits_the_tile)
