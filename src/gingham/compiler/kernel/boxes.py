"""Changing a kernel's box without changing what it computes, by merging or splitting indices."""

from __future__ import annotations

import itertools
import operator

from gingham.compiler.kernel.builder import reindexed
from gingham.compiler.kernel.ir import Kernel, expression
from gingham.graph.affine import Affine
from gingham.graph.dtypes import Shape
from gingham.graph.sizes import typical


def coalesced(kernel: Kernel) -> Kernel:
    """The kernel with its serial indices in memory order, and merged where they step as one."""
    found = {expression(x) for x in (*kernel.code, *kernel.stores)}
    steps = [dict(x.terms) for x in found if x is not None]
    serial = list(range(kernel.rank, len(kernel.extents)))
    widest = max(
        kernel.loads, key=lambda x: sum(i in serial for i in x.offset.indices), default=None
    )
    if widest and not kernel.is_scatter:
        serial.sort(key=lambda i: -abs(typical(widest.offset.coefficient(i))))

    values = dict.fromkeys(range(len(kernel.extents)), Affine())
    extents: list[int] = []
    rank = 0
    for group in (range(kernel.rank), serial):
        rank, previous = len(extents), None
        for index in (i for i in group if kernel.extents[i] != 1):
            extent = kernel.extents[index]
            if previous is not None and all(
                step.get(previous, 0) == step.get(index, 0) * extent for step in steps
            ):
                values[previous], extent = Affine(), extent * extents.pop()
            values[index], previous = Affine.of(len(extents)), index
            extents.append(extent)
    unchanged = all(value == Affine.of(index) for index, value in values.items())
    return kernel if unchanged else reindexed(kernel, tuple(extents), rank, values)


def common_refinement(*boxes: Shape) -> Shape | None:
    """The coarsest box that splits each of these: (4, 6) and (2, 12) give (2, 2, 6).

    Some have none, such as (2, 3) and (3, 2).
    """
    cuts = sorted(
        {1}.union(*[itertools.accumulate(box, operator.mul) for box in boxes]), key=typical
    )
    pairs = list(itertools.pairwise(cuts))
    if any(high % low for low, high in pairs):
        return None
    return tuple(high // low for low, high in pairs)


def refining(kernel: Kernel, parallel: Shape) -> dict[int, Affine]:
    """The kernel's indices in terms of a finer parallel box."""
    if parallel == kernel.parallel:
        return {}
    values, fine = {}, iter(enumerate(parallel))
    for index, extent in enumerate(kernel.parallel):
        value, covered = Affine(), 1
        while covered != extent:
            part, size = next(fine)
            value, covered = value * size + Affine.of(part), covered * size
        values[index] = value
    return values | {
        kernel.rank + n: Affine.of(len(parallel) + n) for n in range(len(kernel.serial))
    }


def refined(kernel: Kernel, parallel: Shape) -> Kernel:
    """The kernel over a finer parallel box."""
    if parallel == kernel.parallel:
        return kernel
    return reindexed(kernel, (*parallel, *kernel.serial), len(parallel), refining(kernel, parallel))
