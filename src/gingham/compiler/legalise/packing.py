"""Launch -> launches: packing. A GEMM's operand is copied into the order in which it is read.

For tiles that is panels of contiguous columns. A GEMM with too few columns for a tile becomes dot
products, and then its terms are made contiguous.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from gingham.compiler.kernel.builder import reindexed
from gingham.compiler.kernel.ir import Gemm, Kernel, Load, Store
from gingham.compiler.kernel.unrolling import unroll_and_jam
from gingham.compiler.legalise.split_k import split_epilogue
from gingham.compiler.plan.launches import bind, each_launch
from gingham.compiler.plan.steps import Buffer, Launch, Slot
from gingham.compiler.target import Packing, Target
from gingham.graph.affine import Affine, each_index, flat_offset
from gingham.graph.node import Type


@each_launch
def pack_operands(launch: Launch, target: Target) -> list[Launch]:
    kernel = launch.flat
    slots: dict[Hashable, Slot] = dict(enumerate(launch.slots))
    if kernel.gemm and (thin := target.thin_gemm(kernel)):
        return [bind(x, slots, launch.origin) for x in _as_dot_products(kernel, thin, slots)]
    if kernel.gemm and (packing := target.packing(kernel)):
        return in_panels(launch, packing)
    return [launch]


def in_panels(launch: Launch, how: Packing) -> list[Launch]:
    """A launch that packs the operand, and the GEMM on that copy."""
    kernel, (operand, column, width) = launch.flat, how
    slots: dict[Hashable, Slot] = dict(enumerate(launch.slots))
    at, columns = kernel.code.index(operand), kernel.extents[column]
    if columns != width and columns % width == 0:  # each panel becomes contiguous
        box = each_index(len(kernel.extents) + 1)
        values = (*box[:column], box[column] * width + box[column + 1], *box[column + 2 :])
        extents = (*kernel.extents[:column], columns // width, width, *kernel.extents[column + 1 :])
        kernel = reindexed(kernel, extents, kernel.rank + 1, dict(enumerate(values)))
        column += 1
    return [bind(x, slots, launch.origin) for x in _packed(kernel, at, column, slots)]


def _as_dot_products(kernel: Kernel, gemm: Gemm, slots: dict[Hashable, Slot]) -> list[Kernel]:
    """A sum for each column at once. The epilogue runs apart, where it can have whole vectors."""
    last, copies = len(kernel.extents) - 1, list[Kernel]()
    if gemm.b.offset.coefficient(last) != 1:
        *copies, kernel = _packed(kernel, kernel.code.index(gemm.b), last, slots)
    sums, epilogue = split_epilogue(kernel, slots)
    for index in gemm.n:
        sums = unroll_and_jam(sums, index, sums.extents[index])
    return [*copies, sums, epilogue]


def _packed(
    kernel: Kernel, at: int, along: int, slots: dict[Hashable, Slot]
) -> tuple[Kernel, Kernel]:
    """A copy of what value `at` loads, contiguous `along` an index, and the kernel that reads it.

    The copy goes to a new member of `slots`.
    """
    source = kernel.code[at]
    assert isinstance(source, Load)
    order = [*[i for i in source.offset.indices if i != along], along]
    shape, box = tuple(kernel.extents[i] for i in order), each_index(len(order))
    slots["packed"] = Slot(Buffer(Type(shape, source.dtype)))
    read = source._replace(offset=source.offset.substitute(dict(zip(order, box, strict=True))))
    write = Store("packed", flat_offset(box, shape), 0)
    copy = Load("packed", flat_offset([Affine.of(i) for i in order], shape), source.dtype)
    reading = replace(kernel, code=(*kernel.code[:at], copy, *kernel.code[at + 1 :]))
    return Kernel(shape, len(shape), (read,), (write,)), reading
