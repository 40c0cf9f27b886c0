"""`Argsort` on a CPU: a radix sort of each row, a byte at a time from the lowest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gingham.compiler.loops.builder import Builder, Expression, Integer, Pointer, constant
from gingham.compiler.loops.ir import Operand
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.compiler.schedule.cpu.nest import CpuRoutine, Scheduled, builder
from gingham.graph import sizes
from gingham.graph.dtypes import INT32
from gingham.graph.node import Node, Type

DIGITS = 256
LOCAL_BYTES = 256 << 10  # a row that needs more has its scratch memory in buffers


class RadixSort(CpuRoutine):
    """Between passes each key lies beside its place, so that one store moves both."""

    @classmethod
    def expand(cls, keys: Node) -> Sequence[Node]:
        fits = sizes.is_always_below(4 * keys.shape[-1] * keys.dtype.itemsize, LOCAL_BYTES + 1)
        scratch = [Type((*keys.shape, 2), keys.dtype)] * (0 if fits else 2)
        return cls((keys.type,), (Type(keys.shape, INT32), *scratch)).unpack(keys)[:1]

    @property
    def arithmetic(self) -> int:
        return 8 * self.operands[0].nbytes

    def schedule(self, machine: Machine) -> Scheduled:
        code, ((*batch, length), dtype) = builder(self), self.operands[0]
        keys, order = (Pointer(x, code.group * length) for x in code.buffers[:2])
        scratch = [Pointer(x, code.group * 2 * length) for x in code.buffers[2:]]
        scratch = scratch or [code.local("pairs", dtype, 2 * length) for _ in range(2)]
        starts = _first_places(code, keys, length)
        for byte in range(dtype.itemsize):
            with code.loop(0, length) as i:
                key: Operand
                if byte == 0:
                    key, place = code.load(keys + i), code.cast(code.operand(i), dtype)
                else:
                    key, place = (code.load(scratch[byte % 2] + 2 * i + n) for n in range(2))
                to = _count(code, starts + _bucket(code, key, byte))
                if byte == dtype.itemsize - 1:
                    code.store(order + to, code.cast(place, INT32))
                else:
                    code.store(scratch[1 - byte % 2] + 2 * to, code.vector([key, place]))
        rows = math.prod(batch)
        return Scheduled(code.finish(), rows, self.arithmetic / rows + 8 * DIGITS, "a radix sort")


def _bucket(code: Builder, key: Operand, byte: int) -> Integer:
    """The number of the counter for this byte of the key. Negative keys come first."""
    digit = (Expression(code, key) >> 8 * byte) & (DIGITS - 1)
    if byte == key.dtype.itemsize - 1:
        digit = digit.call("xor", DIGITS // 2)
    return code.integer(digit.operand) + byte * DIGITS


def _count(code: Builder, counter: Pointer) -> Integer:
    """Adds one to a counter, and returns what it held."""
    before = code.load(counter)
    code.store(counter, code.apply("add", before, constant(1, INT32)))
    return code.integer(before)


def _first_places(code: Builder, keys: Pointer, length: int) -> Pointer:
    """For each byte and each value of it, the number of keys in which that byte is less."""
    size = keys.array.dtype.itemsize
    counts = code.local("counts", INT32, size * DIGITS)
    with code.loop(0, size * DIGITS, 16) as i:
        code.store(counts + i, constant(0, INT32, 16))
    with code.loop(0, length) as i:
        key = code.load(keys + i)
        for byte in range(size):
            _count(code, counts + _bucket(code, key, byte))
    totals = [code.variable(constant(0, INT32)) for _ in range(size)]
    with code.loop(0, DIGITS) as i:
        for byte, total in enumerate(totals):
            count = code.load(counts + i + byte * DIGITS)
            code.store(counts + i + byte * DIGITS, total)
            code.assign(total, code.apply("add", total, count))
    return counts
