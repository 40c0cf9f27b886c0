"""Kernel -> Kernel: unroll-and-jam on a CPU, where neighbouring points load the same things.

A depthwise window then loads each weight once for several pixels, and its gradient keeps a sum for
each tap. It is to these kernels what a register tile is to a GEMM.
"""

from __future__ import annotations

from gingham.compiler.kernel.boxes import coalesced
from gingham.compiler.kernel.builder import Code, Value, moved_access
from gingham.compiler.kernel.ir import Apply, Kernel, Load, Reduce
from gingham.compiler.kernel.unrolling import unroll_and_jam
from gingham.compiler.schedule.cpu import vectorise
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.graph.affine import Affine
from gingham.graph.dtypes import FLOAT32
from gingham.graph.sizes import Size, estimating

FEWEST_POINTS = 1 << 14  # a smaller kernel is not worth the longer compilation
FEWEST_LOADS = 8  # for each point, below which a kernel with no reduction waits for memory anyway
MOST_NEIGHBOURS = 7
MOST_TAPS = 7  # in a row that is unrolled
LONGEST_CODE = 260
MOST_LOADS_LEFT = 0.85  # of those that the neighbours would do apart
_DOT = "add", "mul", FLOAT32


@estimating()
def jammed(kernel: Kernel, machine: Machine) -> Kernel:
    is_light = not kernel.reductions and len(kernel.loads) < FEWEST_LOADS * len(kernel.stores)
    if kernel.points < FEWEST_POINTS or is_light or kernel.is_scatter:
        return kernel
    if not vectorise.choose(kernel, machine).is_by_terms(kernel):
        kernel = _with_rows_unrolled(kernel)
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


def _with_rows_unrolled(kernel: Kernel) -> Kernel:
    """A sum of products over a sliding window, with a whole row of the window as one term.

    Neighbours then share most of the row's loads. Any other kernel is returned as it is.
    """
    last, taps = len(kernel.extents) - 1, kernel.extents[-1]
    if len(kernel.serial) < 2 or isinstance(taps, Size) or taps > MOST_TAPS:
        return kernel
    total, *others = (kernel.code[n] for n in kernel.reductions)
    assert isinstance(total, Reduce)
    term = kernel.code[total.operands[0]]
    if others or not isinstance(term, Apply) or (total.op, term.op, term.dtype) != _DOT:
        return kernel
    code, row = Code(), list[Value]()
    for tap in range(taps):
        numbers = code.copy(kernel, kernel.needed_for(term.operands), {last: Affine((), tap)})
        a, b = (Value(code, numbers[n]) for n in term.operands)
        row = [a.call("mad", b, *row) if row else a * b]
    summed = code.number(total._replace(operands=(row[0].number,)))
    wanted = sorted([*kernel.epilogue, *kernel.reductions])
    numbers = code.copy(kernel, wanted, {}, lambda _, x: summed if isinstance(x, Reduce) else None)
    stores = tuple(moved_access(store, numbers, {}) for store in kernel.stores)
    return Kernel(kernel.extents[:-1], kernel.rank, tuple(code.instructions), stores)


def _vector_loads(kernel: Kernel, lanes: set[int]) -> list[Load]:
    """Those of the innermost loop."""
    loads = [x for x in kernel.loads if x.shift is None and not lanes.isdisjoint(x.offset.indices)]
    return [x for x in loads if not kernel.serial or x.offset.indices[-1] >= kernel.rank]
