"""Kernel -> Kernel: unrolling. Equal loads in the unrolled code become one, which is the gain."""

from __future__ import annotations

import itertools

from gingham.compiler.kernel.builder import Code, Value, moved_access
from gingham.compiler.kernel.ir import Kernel, Store
from gingham.compiler.kernel.reductions import MONOIDS
from gingham.graph.affine import Affine


def unroll_and_jam(kernel: Kernel, index: int, factor: int) -> Kernel:
    """The kernel with each point doing the work of `factor` neighbours along a parallel index."""
    code, stores = Code(), list[Store]()
    for neighbour in range(factor):
        indices = {index: Affine.of(index) * factor + neighbour}
        numbers = code.copy(kernel, range(len(kernel.code)), indices)
        stores += [moved_access(store, numbers, indices) for store in kernel.stores]
    extents = tuple(n // factor if i == index else n for i, n in enumerate(kernel.extents))
    return Kernel(extents, kernel.rank, tuple(code.instructions), tuple(stores))


def unroll_reductions(kernel: Kernel) -> Kernel:
    """The kernel with its reductions written out term by term, and so with no serial index."""
    code, needed = Code(), kernel.needed_for(kernel.terms)
    totals: dict[tuple[str, tuple[int, ...]], list[Value]] = {}
    for point in itertools.product(*map(range, kernel.serial)):
        indices = {i: Affine((), value) for i, value in enumerate(point, kernel.rank)}
        numbers = code.copy(kernel, needed, indices)
        for key in kernel.accumulators:
            term = [Value(code, numbers[n]) for n in key[1]]
            totals[key] = [*MONOIDS[key[0]].combine(totals[key], term)] if key in totals else term
    results = {
        n: totals[key][part].number
        for key, parts in kernel.accumulators.items()
        for part, n in parts.items()
    }
    numbers = code.copy(
        kernel, sorted([*kernel.epilogue, *results]), {}, lambda n, _: results.get(n)
    )
    stores = tuple(moved_access(store, numbers, {}) for store in kernel.stores)
    return Kernel(kernel.parallel, kernel.rank, tuple(code.instructions), stores)
