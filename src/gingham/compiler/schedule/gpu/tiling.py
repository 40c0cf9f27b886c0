"""The tile for a GEMM, and its split-K, from the shape and the limits.

Every tile that fits is priced by a rough model, in multiply-adds of one thread. Large tiles
load less for each multiply-add; small ones waste less at the edges, and make more groups.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gingham.compiler.integers import ceil_div, power_above
from gingham.compiler.kernel.ir import VECTOR, Gemm, Kernel
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.compiler.schedule.vectors import is_contiguous
from gingham.graph.sizes import common_factor, typical

PADDING = 4  # floats after each row in local memory: keeps rows aligned, and in different banks
WAVE = 64  # threads that run in step, at most; a smaller group leaves some idle
RESIDENT_THREADS = 512  # on each unit, so that some compute while others wait
LOCAL_LOAD, GLOBAL_LOAD, GLOBAL_STORE = 1, 16, 32  # the price of each float
SECOND_LAUNCH = 400_000  # about five microseconds of one unit
SHORTEST_RUN = 64  # terms, when the sum is split
MOST_HELD = 88  # registers, of 128, for what a thread holds throughout; the rest are for the work
LONGEST_EPILOGUES = 1024  # instructions: each of a thread's outputs has its own copy


class Side(NamedTuple):
    threads: int
    each: int  # outputs for each thread
    run: int = 1  # of those, neighbours

    @property
    def length(self) -> int:
        return self.threads * self.each


@dataclass(frozen=True)
class Tile:
    m: Side
    n: Side
    depth: int  # terms staged in local memory at a time, or 0 to read the operands in place
    staggers: bool = False  # groups start their sums at different terms

    @property
    def group_size(self) -> int:
        return self.m.threads * self.n.threads

    @property
    def local_bytes(self) -> int:
        return 4 * self.depth * (self.m.length + self.n.length + 2 * PADDING)

    def __str__(self) -> str:
        staging = f"{self.depth} terms staged" if self.depth else "no local memory"
        sides = f"{self.m.length} x {self.n.length}"
        return f"tiles of {sides}, {self.m.each} x {self.n.each} for each thread, {staging}"


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    epilogue: int  # instructions
    has_runs: bool  # the output's rows are whole vectors
    loads_vectors: bool  # of both operands
    row_stride: int  # of `a`, where its terms are neighbours

    @staticmethod
    def of(kernel: Kernel) -> Problem:
        gemm = oriented(kernel)
        groups = (gemm.batch, gemm.m, gemm.n)
        batch, m, n = (max(1, typical(math.prod(kernel.extents[i] for i in x))) for x in groups)
        epilogue = kernel.epilogue
        length = len(epilogue) + len(kernel.stores)
        has_runs = kernel.extents[gemm.n[-1]] % VECTOR == 0
        a_by_terms, b_by_terms = (
            bool(kernel.serial) and is_contiguous(kernel, x, len(kernel.extents) - 1)
            for x in (gemm.a, gemm.b)
        )
        loads_vectors = (a_by_terms or is_contiguous(kernel, gemm.a, gemm.m[-1])) and (
            b_by_terms or is_contiguous(kernel, gemm.b, gemm.n[-1])
        )
        stride = gemm.a.offset.coefficient(gemm.m[-1]) if a_by_terms else 0
        terms, stride = typical(math.prod(kernel.serial)), common_factor(stride)
        return Problem(batch, m, n, terms, length, has_runs, loads_vectors, stride)

    def groups(self, tile: Tile) -> int:
        return self.batch * ceil_div(self.m, tile.m.length) * ceil_div(self.n, tile.n.length)


def oriented(kernel: Kernel) -> Gemm:
    """The GEMM with `n` as the side along which the output is contiguous."""
    gemm = kernel.gemm
    assert gemm is not None
    return gemm.swapped() if gemm.m[-1] > gemm.n[-1] else gemm


@lru_cache(1024)
def ranked(problem: Problem, limits: Limits) -> list[Tile]:
    """The tiles that fit, the most promising first."""
    return sorted(_tiles(problem, limits), key=lambda tile: _time(problem, tile, limits))


@lru_cache(1024)
def splits(problem: Problem, limits: Limits) -> int:
    """The parts to split the sum into, so that a small output still fills the device."""
    best = _time(problem, ranked(problem, limits)[0], limits), 1
    for tile in _tiles(problem._replace(epilogue=1), limits):
        wanted = limits.units * _resident_groups(tile)
        count = min(ceil_div(wanted, problem.groups(tile)), problem.k // SHORTEST_RUN)
        if count > 1:
            part = problem._replace(batch=problem.batch * count, k=ceil_div(problem.k, count))
            adding = part.batch * part.m * part.n * GLOBAL_STORE / limits.units
            best = min(best, (_time(part, tile, limits) + adding + SECOND_LAUNCH, count))
    return best[1]


def _tiles(problem: Problem, limits: Limits) -> Iterator[Tile]:
    most_outputs = min(limits.most_accumulators, max(1, LONGEST_EPILOGUES // problem.epilogue))
    stride = limits.aliasing_stride
    staggers = bool(stride and problem.row_stride) and problem.row_stride % stride == 0
    for m, n in itertools.product(_sides(problem.m, True), _sides(problem.n, problem.has_runs)):
        size = m.threads * n.threads
        if size > limits.group_size or m.each * n.each > most_outputs:
            continue
        if not limits.stages_tiles or size == 1:
            yield Tile(m, n, 0)
            continue
        deepest = min(16, size, power_above(problem.k))
        for tile in (Tile(m, n, deepest, staggers), Tile(m, n, ceil_div(deepest, 2), staggers)):
            in_flight = tile.depth * (m.length + n.length) / size  # registers for the next terms
            addresses = in_flight / VECTOR if problem.loads_vectors else in_flight
            has_room = in_flight <= 16 and m.each * n.each + in_flight + addresses <= MOST_HELD
            if tile.local_bytes <= limits.local_bytes and has_room:
                yield tile


def _sides(extent: int, has_runs: bool) -> list[Side]:
    sides = [
        Side(threads, each, VECTOR if has_runs and each >= VECTOR else 1)
        for threads in (1, 2, 4, 8, 16, 32, 64)
        for each in (1, 2, 4, 8)
    ]
    return [side for side in sides if side.length <= power_above(extent)]


def _resident_groups(tile: Tile) -> int:
    return RESIDENT_THREADS // max(tile.group_size, WAVE)


def _time(problem: Problem, tile: Tile, limits: Limits) -> float:
    """Estimated time on one compute unit. A unit that is not full takes as long as a full one."""
    m, n, threads = tile.m, tile.n, max(tile.group_size, WAVE)
    if tile.depth:
        term: float = threads * (m.each * n.each + LOCAL_LOAD * (m.each + n.each) + 16 / tile.depth)
        term += GLOBAL_LOAD * (m.length + n.length)
        terms = ceil_div(problem.k, tile.depth) * tile.depth
    else:  # through the cache
        term = threads * (m.each * n.each + 4 * (m.each + n.each)) + 4 * (m.length + n.length)
        terms = problem.k
    # Stores that fill no segment.
    scattered = min(16, power_above(problem.n)) / min(16, n.threads * n.run)
    group = term * terms + GLOBAL_STORE * m.length * n.length * scattered
    return group * max(problem.groups(tile) / limits.units, _resident_groups(tile))
