"""GEMMs on a GPU, convolutions in every direction among them: `out[m, n] += a[m, k] * b[k, n]`.

Each of m, n and k is a position in a box of several indices, and an operand's offset is a sum of
one part for each. So a convolution needs no unfolded copy of its input.

A work-group computes one tile of the output. Each thread keeps a few rows by a few columns of it in
registers, spaced so that neighbouring threads store neighbouring elements or vectors. The group
copies `depth` terms of both operands to local memory, and fetches the next while it multiplies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from gingham.compiler.kernel.ir import Kernel, Load
from gingham.compiler.kernel.unrolling import unroll_and_jam
from gingham.compiler.loops import ir
from gingham.compiler.loops.builder import Builder, Integer, constant
from gingham.compiler.schedule.gpu.operands import InPlace, Operand, Staged
from gingham.compiler.schedule.gpu.tiling import Tile, oriented
from gingham.compiler.schedule.point import Point, buffers
from gingham.graph.dtypes import FLOAT32

STAGGER = 64  # terms between the starts of neighbouring groups: the width of a memory channel
CROWDED = 64  # totals of one thread, which leave few registers for the epilogue

Totals = list[list[ir.Variable]]  # for each of a thread's rows, one for each run of its columns


def write(code: Builder, kernel: Kernel, tile: Tile) -> int:
    """Returns the number of groups."""
    gemm, point = oriented(kernel), Point(code, kernel, buffers(code), bundles=False)
    a, b = Operand(point, gemm.a, gemm.m, tile.m), Operand(point, gemm.b, gemm.n, tile.n)
    rest, tile_n = code.divide(code.start + code.group, b.tiles)
    rest, tile_m = code.divide(rest, a.tiles)
    batch = code.unravel(rest, {i: kernel.extents[i] for i in gemm.batch})
    thread_m, thread_n = code.divide(code.thread, tile.n.threads)
    a.place(tile_m, thread_m, batch)
    b.place(tile_n, thread_n, batch)

    zero = constant(0, FLOAT32, tile.n.run)
    totals = [[code.variable(zero) for _ in b.own_rows(tile.n.run)] for _ in a.own_rows()]
    if tile.depth:
        rotation = tile_m * STAGGER if tile.staggers else None
        _sum_staged(point, [Staged(a, tile), Staged(b, tile)], tile.depth, rotation, totals)
    else:
        _sum_in_place(point, [InPlace(a), InPlace(b)], totals)
    _finish(point.inner(batch), a, b, totals, is_staged=bool(tile.depth))
    return math.prod(kernel.extents[i] for i in gemm.batch) * a.tiles * b.tiles


def _sum_staged(
    point: Point, operands: Sequence[Staged], depth: int, rotation: Integer | None, totals: Totals
) -> None:
    code = point.code
    for x in operands:
        x.fetch(0, rotation)
    # Unrolled, its loads would all be hoisted, and spill.
    with code.loop(0, math.prod(point.kernel.serial), depth, hint="rolled") as k:
        for x in operands:
            x.publish()
        code.barrier()
        for x in operands:
            x.fetch(k + depth, rotation)
        with code.loop(0, depth, hint="unrolled") as term:
            _multiply(code, [x.values(term) for x in operands], totals)
        code.barrier()


def _sum_in_place(point: Point, operands: Sequence[InPlace], totals: Totals) -> None:
    code, kernel = point.code, point.kernel
    last, step = len(kernel.extents) - 1, max(x.terms for x in operands)
    with ExitStack() as loops:
        serial: dict[int, Integer] = {
            i: loops.enter_context(code.loop(0, extent, step if i == last else 1))
            for i, extent in enumerate(kernel.serial, kernel.rank)
        }
        loaded: dict[InPlace, list[list[ir.Operand]]] = {}
        for ahead in range(step):
            at = serial | {last: serial[last] + ahead} if ahead else serial
            loaded |= {x: x.values(at) for x in operands if ahead % x.terms == 0}
            _multiply(code, [loaded[x][ahead % x.terms] for x in operands], totals)


def _multiply(code: Builder, values: Sequence[Sequence[ir.Operand]], totals: Totals) -> None:
    (rows, columns), run = values, totals[0][0].width
    vectors = [code.vector(columns[n : n + run]) for n in range(0, len(columns), run)]
    for row, row_totals in zip(rows, totals, strict=True):
        for vector, total in zip(vectors, row_totals, strict=True):
            code.assign(total, code.apply("mad", row, vector, total))


def _finish(point: Point, a: Operand, b: Operand, totals: Totals, *, is_staged: bool) -> None:
    """The epilogue. A point of it is a run of columns."""
    code, run, last = point.code, b.side.run, max(b.box)
    epilogue = unroll_and_jam(point.kernel, last, run)
    point = Point(code, epilogue, point.memory, bundles=True).inner(point.indices)
    columns = [b.locate(column) for column in b.own_rows(run)]
    runs = b.box | {last: epilogue.extents[last]}
    indices = [code.unravel(code.divide(x, run)[0], runs) for x, _ in columns]
    has_loads = any(isinstance(epilogue.code[n], Load) for n in epilogue.epilogue)
    is_crowded = is_staged and has_loads and a.side.each * b.side.each >= CROWDED
    for own_row, row_totals in zip(a.own_rows(), totals, strict=True):
        row, row_exists = a.locate(own_row)
        outer = point.inner(code.unravel(row, a.box))
        for (_, column_exists), inner, total in zip(columns, indices, row_totals, strict=True):
            with code.when(row_exists, column_exists):
                output = outer.inner(inner)
                output.values |= zip(epilogue.reductions, code.scalars(total), strict=True)
                output.store()
            if is_crowded:  # or a compiler would gather all of the accesses together, and spill
                code.barrier()
