"""Launch -> launches: a GEMM does not repeat its arithmetic along a broadcast operand.

The gradient of a mean over `t` is such an operand, `dy[b, o]`, for the layer before the mean:

    dx[b, t, i] += dy[b, o] * w[i, o]     is summed once for all t
    dw[i, o] += dy[b, o] * x[b, t, i]     sums x over t first
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from gingham.compiler.kernel.builder import Code
from gingham.compiler.kernel.ir import Kernel, Load, Reduce, Store
from gingham.compiler.legalise.split_k import split_epilogue
from gingham.compiler.plan import launches
from gingham.compiler.plan.steps import Buffer, Launch, Slot
from gingham.compiler.target import Target
from gingham.graph.affine import Affine, each_index, flat_offset
from gingham.graph.dtypes import FLOAT32
from gingham.graph.node import Type
from gingham.graph.sizes import estimating

FEWEST_POINTS = 1 << 18  # a smaller product is not worth one more launch
FEWEST_REPEATS = 8


@launches.each_launch
def factor_broadcasts(launch: Launch, target: Target) -> list[Launch]:
    return _factored(launch)


@estimating()
def _factored(launch: Launch) -> list[Launch]:
    kernel, product = launch.flat, launch.flat.gemm
    if product is None or kernel.points < FEWEST_POINTS:
        return [launch]
    slots: dict[Hashable, Slot] = dict(enumerate(launch.slots))

    def bound(stage: Kernel) -> Launch:
        return launches.bind(stage, slots, launch.origin)

    idle = [i for i in product.batch if not product.a.offset.coefficient(i)]
    if _count(kernel, idle) >= FEWEST_REPEATS:
        sums, epilogue = map(bound, split_epilogue(kernel, slots, alike_along=idle))
        return [*_factored(sums), epilogue]
    for operand, other in (product.a, product.b), (product.b, product.a):
        serial = range(kernel.rank, len(kernel.extents))
        own = [i for i in serial if not other.offset.coefficient(i)]
        if _is_better_summed_first(kernel, operand, own):
            sums, rest = map(bound, _summed_first(kernel, operand, own, slots))
            return [sums, *_factored(rest)]
    return [launch]


def _count(kernel: Kernel, indices: Iterable[int]) -> int:
    return math.prod(kernel.extents[i] for i in indices)


def _is_better_summed_first(kernel: Kernel, operand: Load, summed: Sequence[int]) -> bool:
    if _count(kernel, summed) < FEWEST_REPEATS:
        return False
    is_needed_unsummed = kernel.code.index(operand) in kernel.epilogue
    kept = _count(kernel, {*operand.offset.indices} - {*summed})
    unfolds_windows = kept > kernel.footprint(operand)
    return not is_needed_unsummed and not unfolds_windows


def _summed_first(
    kernel: Kernel, operand: Load, summed: Sequence[int], slots: dict[Hashable, Slot]
) -> tuple[Kernel, Kernel]:
    """Sum an operand along indices that the other lacks, into a new member of `slots`."""
    kept = [i for i in operand.offset.indices if i not in summed]
    kept.sort(key=lambda i: -abs(operand.offset.coefficient(i)))
    order = [*kept, *summed]
    extents, box = tuple(kernel.extents[i] for i in order), each_index(len(order))
    shape = extents[: len(kept)]
    slots["summed"] = Slot(Buffer(Type(shape, FLOAT32)))
    read = operand._replace(offset=operand.offset.substitute(dict(zip(order, box, strict=True))))
    summing = Code()
    term = summing.as_factor(kernel, operand, read).number
    store = Store(
        "summed",
        flat_offset(box[: len(kept)], shape),
        summing.number(Reduce("add", (term,), FLOAT32)),
    )
    sums = Kernel(extents, len(kept), tuple(summing.instructions), (store,))

    total = Load("summed", flat_offset([*map(Affine.of, kept)], shape), FLOAT32)
    code = tuple(total if n == kernel.factor(operand) else x for n, x in enumerate(kernel.code))
    left = tuple(1 if i in summed else n for i, n in enumerate(kernel.extents))
    return sums, replace(kernel, extents=left, code=code)
