"""Which accesses are vectors in memory.

A CPU's vector holds several points, its `Lanes`: usually neighbours along one index, but a thin
last axis takes several rows at once, and a transposition takes a small rectangle. Either way each
access is a fixed pattern of offsets, which `runs` cuts into contiguous pieces. A GPU's thread has
one point, and `bundles` finds the neighbouring accesses that unrolling has left in it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from gingham.compiler.kernel.ir import VECTOR, Kernel, Load, Store
from gingham.graph.affine import Affine
from gingham.graph.sizes import has_sizes, typical

Lanes: TypeAlias = tuple[tuple[int, int], ...]  # (index, count), the slowest first
Bundles: TypeAlias = dict[int, tuple[int, ...]]  # an access's number -> its vector's, in order
DENSE = 4  # a read may span this many times its lanes before it is taken in pieces


class Runs(NamedTuple):
    """An access as contiguous pieces of one length."""

    starts: tuple[int, ...]
    length: int
    places: tuple[int, ...]  # where each lane's element is, with the pieces laid end to end


def width(lanes: Lanes) -> int:
    return math.prod(count for _, count in lanes)


def offsets(expression: Affine, lanes: Lanes) -> tuple[int, ...]:
    """The expression in each lane, less its value in the first."""
    return _pattern(tuple((expression.coefficient(index), count) for index, count in lanes))


@lru_cache(1024)
def _pattern(axes: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    steps = [[stride * n for n in range(count)] for stride, count in axes]
    return tuple(map(sum, itertools.product(*steps)))


@lru_cache(1024)
def runs(pattern: tuple[int, ...], skips_gaps: bool) -> Runs:
    """A load may take in the elements between those that it wants; a store may not."""
    wanted = sorted(set(pattern), key=typical)
    span = wanted[-1] - wanted[0] + 1
    is_dense = skips_gaps and not has_sizes(pattern) and span <= DENSE * len(pattern)
    if span == len(wanted) or is_dense:
        return Runs((wanted[0],), span, tuple(offset - wanted[0] for offset in pattern))
    breaks = [n for n in range(1, len(wanted)) if wanted[n] != wanted[n - 1] + 1]
    length = math.gcd(len(wanted), *breaks)
    place = {offset: n for n, offset in enumerate(wanted)}
    return Runs(tuple(wanted[::length]), length, tuple(place[offset] for offset in pattern))


def is_contiguous(kernel: Kernel, load: Load, index: int) -> bool:
    """Whether the load takes whole vectors of `VECTOR` floats along this index."""
    return load.offset.coefficient(index) == 1 and kernel.extents[index] % VECTOR == 0


def unaligned_steps(offset: Affine) -> int:
    """How many of an offset's coefficients, and its constant, are not whole vectors."""
    return sum(x % VECTOR != 0 for x in (offset.constant, *[step for _, step in offset.terms]))


@lru_cache(64)
def bundles(kernel: Kernel) -> tuple[Bundles, Bundles]:
    """The loads, and the stores, that make up vectors of `VECTOR` neighbouring elements."""
    loads = {n: x for n, x in enumerate(kernel.code) if isinstance(x, Load)}
    return _neighbours(kernel, loads), _neighbours(kernel, dict(enumerate(kernel.stores)))


def _neighbours(kernel: Kernel, accesses: Mapping[int, Load | Store]) -> Bundles:
    places = {
        (x.buffer, x.when, x.shift, x.offset): n
        for n, x in accesses.items()
        if kernel.buffers[x.buffer].itemsize <= 4
    }
    found: Bundles = {}
    for buffer, when, shift, offset in sorted(
        places, key=lambda place: typical(place[-1].constant)
    ):
        run = [(buffer, when, shift, offset + step) for step in range(VECTOR)]
        if all(place in places and places[place] not in found for place in run):
            members = tuple(places[place] for place in run)
            found |= dict.fromkeys(members, members)
    return found
