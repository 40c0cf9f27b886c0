"""Kernel -> Kernel: unroll-and-jam on a CPU, where neighbouring points load the same things.

A depthwise window then loads each weight once for several pixels, and its gradient keeps a sum for
each tap. It is to these kernels what a register tile is to a GEMM.
"""

from __future__ import annotations

from gingham.compiler.kernel.boxes import coalesced
from gingham.compiler.kernel.ir import Kernel, Load
from gingham.compiler.kernel.unrolling import unroll_and_jam
from gingham.compiler.schedule.cpu import vectorise
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.graph.sizes import estimating

FEWEST_POINTS = 1 << 14  # a smaller kernel is not worth the longer compilation
FEWEST_LOADS = 8  # for each point, below which a kernel with no reduction waits for memory anyway
MOST_NEIGHBOURS = 7
LONGEST_CODE = 260
MOST_LOADS_LEFT = 0.85  # of those that the neighbours would do apart


@estimating()
def jammed(kernel: Kernel, machine: Machine) -> Kernel:
    is_light = not kernel.reductions and len(kernel.loads) < FEWEST_LOADS * len(kernel.stores)
    if kernel.points < FEWEST_POINTS or is_light or kernel.is_scatter:
        return kernel
    lanes = {index for index, _ in vectorise.choose(kernel, machine).lanes}
    for index in reversed(range(kernel.rank)):
        sums = len(kernel.reductions)
        most = min(MOST_NEIGHBOURS, LONGEST_CODE // len(kernel.code))
        most = min(most, machine.spare_registers * 2 // 3 // sums) if sums else most
        factor = max(n for n in range(1, max(1, most) + 1) if kernel.extents[index] % n == 0)
        if index in lanes or factor == 1:
            continue
        loads = _vector_loads(kernel, lanes)
        left = {
            (x.buffer, x.offset + n * x.offset.coefficient(index))
            for x in loads
            for n in range(factor)
        }
        if loads and len(left) <= MOST_LOADS_LEFT * factor * len(loads):
            kernel = unroll_and_jam(kernel, index, factor)
            if not sums:
                break
    return coalesced(kernel)


def _vector_loads(kernel: Kernel, lanes: set[int]) -> list[Load]:
    """Those of the innermost loop."""
    loads = [x for x in kernel.loads if x.shift is None and not lanes.isdisjoint(x.offset.indices)]
    return [x for x in loads if not kernel.serial or x.offset.indices[-1] >= kernel.rank]
