"""A scatter of few updates, applied in order, without atomics. `segments.py` takes the others.

Each column has several threads, and each of those owns the rows whose numbers leave one
remainder. All of them read every row number, but only the owner fetches the update and applies it.
So a row's updates keep their order, and the result is the same at every run.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gingham.compiler.integers import ceil_div, power_below
from gingham.compiler.kernel.ir import Kernel
from gingham.compiler.loops.builder import Builder
from gingham.compiler.schedule.gpu.limits import Limits, longest_loop
from gingham.compiler.schedule.point import Point, buffers
from gingham.graph.sizes import typical

MOST_OWNERS = 256


@dataclass(frozen=True)
class Owners:
    group_size: int
    count: int  # for each column
    updates: int  # in one dispatch

    def __str__(self) -> str:
        return f"a scatter with {self.count} owners for each column"


def choose(kernel: Kernel, limits: Limits) -> Owners:
    columns, updates = (typical(math.prod(box)) for box in (kernel.parallel, kernel.serial))
    count = power_below(min(limits.busy_threads // columns, updates // 8, MOST_OWNERS))
    affordable = max(1, limits.launch_work // (columns * count * len(kernel.code)))
    return Owners(min(limits.group_size, 64), count, min(affordable, longest_loop(kernel)))


def write(code: Builder, kernel: Kernel, owners: Owners) -> int:
    """Returns the number of groups. `start` is the first update of the dispatch."""
    (store,) = kernel.stores
    assert store.shift is not None
    columns, updates = math.prod(kernel.parallel), math.prod(kernel.serial)
    width = code.size(columns)
    owner, column = code.divide(code.group * owners.group_size + code.thread, width)
    stop = code.minimum(code.start + owners.updates, code.argument(updates))
    outer = Point(code, kernel, buffers(code), bundles=True)
    outer = outer.inner(code.unravel(column, dict(enumerate(kernel.parallel))))
    with code.when(code.compare("lt", owner, owners.count)), code.loop(code.start, stop) as update:
        point = outer.inner(code.unravel(update, dict(enumerate(kernel.serial, kernel.rank))))
        shift, *in_range = point.compute([x for x in (store.shift, store.when) if x is not None])
        with code.when(*in_range):
            row, _ = code.divide(code.integer(shift), width)
            is_own = code.compare("eq", code.divide(row, owners.count)[1], owner)
            with code.when(is_own if owners.count > 1 else None):
                point.store()
    return ceil_div(columns * owners.count, owners.group_size)
