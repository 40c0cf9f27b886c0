"""Launch -> launches: a float32 copy of each narrow operand that a GEMM should not convert itself.

Afterwards, an operand that is not float32 meets only a cast on its way to the product.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from gingham.compiler.kernel.builder import Code
from gingham.compiler.kernel.ir import Apply, Kernel, Load, Store
from gingham.compiler.plan.launches import bind, each_launch
from gingham.compiler.plan.steps import Buffer, Launch, Slot
from gingham.compiler.target import Target
from gingham.graph.affine import Affine
from gingham.graph.dtypes import FLOAT32
from gingham.graph.node import Type


@each_launch
def widen_operands(launch: Launch, target: Target) -> list[Launch]:
    kernel, gemm, copies = launch.flat, launch.flat.gemm, []
    slots: dict[Hashable, Slot] = dict(enumerate(launch.slots))
    for operand in (gemm.a, gemm.b) if gemm else ():
        at = kernel.factor(operand)
        is_cast = kernel.code[at] == Apply("cast", (kernel.code.index(operand),), FLOAT32)
        if operand.dtype == FLOAT32 or (is_cast and operand.dtype in target.narrow_operands):
            continue
        (first, _), count = operand.offset.bounds(kernel.extents), kernel.footprint(operand)
        name, code = ("wide", at), Code()
        slots[name] = Slot(Buffer(Type((count,), FLOAT32)))
        wide = code.as_factor(kernel, operand, operand._replace(offset=Affine.of(0) + first))
        store = Store(name, Affine.of(0), wide.number)
        copies.append(Kernel((count,), 1, tuple(code.instructions), (store,)))
        copy = Load(name, operand.offset - first, FLOAT32)
        kernel = replace(kernel, code=(*kernel.code[:at], copy, *kernel.code[at + 1 :]))
    return [bind(x, slots, launch.origin) for x in (*copies, kernel)] if copies else [launch]
