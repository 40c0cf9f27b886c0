"""`Argsort` on a GPU: a merge sort, first of tiles in local memory, then a launch for each level.

Each thread writes a few neighbouring results of a merge. A binary search tells it how many of the
earlier ones come from each of the two runs (the "merge path" of Odeh and others, 2012).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gingham.compiler.integers import ceil_div, power_above, power_below
from gingham.compiler.loops.builder import Builder, Expression, Integer, Pointer, constant
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.compiler.schedule.gpu.routine import GpuRoutine, Groups
from gingham.graph import dtypes, sizes
from gingham.graph.dtypes import INT32
from gingham.graph.node import Node, Type

EACH = 4  # results of one thread
LONGEST_TILE = 1024


def merge_sort(keys: Node, limits: Limits) -> Sequence[Node]:
    length, types = keys.shape[-1], (keys.type, Type(keys.shape, INT32))
    fitting = power_below(limits.local_bytes // (2 * (keys.dtype.itemsize + INT32.itemsize)))
    run = min(LONGEST_TILE, fitting, power_above(sizes.upper_bound(length)))
    runs = SortTiles(types[:1], types, run).unpack(keys)
    while not sizes.is_always_below(length, run + 1):
        runs, run = MergeRuns(types, types, run).unpack(*runs), 2 * run
    return runs[1:]


class _Pairs(NamedTuple):
    """Keys, and the places that they came from."""

    keys: Pointer
    places: Pointer

    def at(self, position: Integer) -> _Pairs:
        return _Pairs(self.keys + position, self.places + position)


@dataclass(frozen=True)
class _Runs(GpuRoutine):
    run: int  # a power of two

    @property
    def length(self) -> int:
        return self.operands[0].shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.operands[0].shape[:-1])


class SortTiles(_Runs):
    """From keys to pairs in sorted runs. A work-group makes one run."""

    @property
    def arithmetic(self) -> int:
        return self.rows * self.length * 32 * self.run.bit_length()

    def choose(self, limits: Limits) -> Groups:
        return Groups(min(limits.group_size, self.run // EACH))

    def write(self, code: Builder, schedule: Groups) -> int:
        run, size, tiles = self.run, schedule.group_size, ceil_div(self.length, self.run)
        row, tile = code.divide(code.start + code.group, tiles)
        keys, *results = (Pointer(x, row * self.length + tile * run) for x in code.buffers)
        count, levels = self.length - tile * run, (run // EACH).bit_length() - 1
        halves = _Pairs(*[code.local("tile", x.dtype, 2 * run) for x in self.outputs])
        with code.loop(code.thread * EACH, run, size * EACH) as first:
            _sort_few(code, keys + first, count - first, halves.at(first), tile * run + first)
        code.barrier()
        with code.loop(0, levels) as level:
            width = code.integer(code.apply("shl", code.operand(EACH), code.operand(level)))
            half = code.divide(level, 2)[1] * run
            with code.loop(code.thread * EACH, run, size * EACH) as first:
                _merge(code, halves.at(half), halves.at(run - half), run, width, level + 3, first)
            code.barrier()
        with code.loop(code.thread, code.minimum(count, run), size) as i:
            for result, source in zip(results, halves.at(levels % 2 * run), strict=True):
                code.store(result + i, code.load(source + i))
        return self.rows * tiles


class MergeRuns(_Runs):
    """From pairs in sorted runs to pairs in runs twice as long."""

    @property
    def arithmetic(self) -> int:
        return self.rows * self.length * 64

    def choose(self, limits: Limits) -> Groups:
        return Groups(limits.group_size)

    def write(self, code: Builder, schedule: Groups) -> int:
        size, threads = schedule.group_size, ceil_div(self.length, EACH)
        row, own = code.divide((code.start + code.group) * size + code.thread, threads)
        pointers = [Pointer(x, row * self.length) for x in code.buffers]
        run, steps = map(code.argument, (self.run, self.run.bit_length()))  # one source for all
        with code.when(code.compare("lt", row, self.rows)):
            source, target = _Pairs(*pointers[:2]), _Pairs(*pointers[2:])
            _merge(code, source, target, self.length, run, steps, own * EACH)
        return ceil_div(self.rows * threads, size)


def _sort_few(code: Builder, keys: Pointer, count: Integer, target: _Pairs, place: Integer) -> None:
    """Sorts `EACH` keys by their ranks. Those past `count` are taken to be the highest."""
    highest, few = constant(dtypes.extremes(keys.array.dtype)[1], keys.array.dtype), []
    for n in range(EACH):
        exists = code.compare("lt", n, count)
        few.append(code.apply("where", exists, code.load(keys + n, mask=exists), highest))
    for n, key in enumerate(few):
        others = (code.apply("le" if m < n else "lt", x, key) for m, x in enumerate(few) if m != n)
        to = target.at(sum(code.choose(precedes, 1, 0) for precedes in others))
        code.store(to.keys, key)
        code.store(to.places, code.operand(place + n))


def _merge(
    code: Builder,
    source: _Pairs,
    target: _Pairs,
    length: int,
    run: Integer,
    steps: Integer,
    first: Integer,
) -> None:
    """Writes `EACH` results from `first` on. A search of a run takes at most so many `steps`."""

    def key(at: Integer, exists: Expression) -> Expression:
        return Expression(code, code.load(source.keys + at, mask=exists.operand))

    def below(a: Integer, b: Integer) -> Expression:
        return Expression(code, code.compare("lt", a, b))

    start = code.divide(code.divide(first, run)[0], 2)[0] * 2 * run
    middle = start + code.minimum(run, length - start)
    end = middle + code.minimum(run, length - middle)
    # The first run is next read at some `i`, and the second then at `both - i`.
    both = first + middle
    low = code.variable(code.apply("max", code.operand(start), code.operand(both - end)))
    high = code.variable(code.operand(code.minimum(first, middle)))
    with code.loop(0, steps):
        least, most = code.integer(low), code.integer(high)
        guess, is_open = least + code.divide(most - least, 2)[0], below(least, most)
        is_taken = is_open & (key(guess, is_open) <= key(both - guess - 1, is_open))
        code.assign(high, code.operand(code.choose((is_open & ~is_taken).operand, guess, most)))
        code.assign(low, code.operand(code.choose(is_taken.operand, guess + 1, least)))
    i = code.integer(low)
    for n in range(EACH):
        j = both + n - i
        has_first, has_second = below(i, middle), below(j, end)
        a, b = key(i, has_first), key(j, has_second)
        is_first = has_first & (~has_second | (a <= b))
        with code.when((has_first | has_second).operand):
            place = code.load(source.places + code.choose(is_first.operand, i, j))
            code.store(target.keys + first + n, a.where(is_first, b).operand)
            code.store(target.places + first + n, place)
        i = code.choose(is_first.operand, i + 1, i)
