"""What every device's FFT shares: Stockham's passes over a few lines in local memory.

The lines are interleaved, so each step is the same for all: a CPU gives them the lanes of a vector,
and a GPU neighbouring threads. A pass reads one half of the memory and writes the other, in an
order that leaves the result sorted. A real line is transformed as a complex one of half the length,
whose parts are its even and its odd samples.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gingham.compiler.kernel.routine import Routine
from gingham.compiler.loops.builder import Builder, Expression, Integer, Pointer
from gingham.graph.axes import in_three, reshaped
from gingham.graph.fourier import (
    SMALL_PRIMES,
    Fourier,
    InverseRealFourier,
    RealFourier,
    roots,
    rough_part,
)
from gingham.graph.node import Constant, Node, Type

AnyFourier: TypeAlias = Fourier | RealFourier | InverseRealFourier
FEWEST_POINTS = 8


@dataclass(frozen=True)
class Stockham(Routine):
    """Transforms along the middle of three axes. Its last operand is a table of roots of unity."""

    op: AnyFourier
    length: int
    lines: int  # that local memory holds at most

    @classmethod
    def expand(
        cls, op: AnyFourier, inputs: Sequence[Node], local_bytes: int, lines: range
    ) -> list[Node] | None:
        """The results, or None unless the length suits and a number of lines in this range fit."""
        axis, dtype = op.axis if isinstance(op, Fourier) else -1, inputs[0].dtype
        results = op.results(*[x.type for x in inputs])
        n = int((results[0] if isinstance(op, InverseRealFourier) else inputs[0]).shape[axis])
        points, cells = (n, n) if isinstance(op, Fourier) else (n // 2, n // 2 + 1)
        fitting = min(local_bytes // (4 * cells * dtype.itemsize), lines[-1])
        if points < FEWEST_POINTS or n % points or rough_part(n) > 1 or fitting not in lines:
            return None
        table = roots(np.arange(n), n)
        operands = [in_three(x, axis) for x in inputs]
        operands.append(Constant.of(np.stack([table.real, table.imag], 1).astype(dtype))())
        before, _, after = operands[0].shape
        outputs = tuple(Type((before, y.shape[axis], after), dtype) for y in results)
        routine = cls(tuple(x.type for x in operands), outputs, op, n, fitting)
        return [reshaped(y, *results[0].shape) for y in routine.unpack(*operands)]

    @property
    def points(self) -> int:
        """The length of the complex transform."""
        return self.length if isinstance(self.op, Fourier) else self.length // 2

    @property
    def arithmetic(self) -> int:
        before, _, after = self.outputs[0].shape
        return before * after * 5 * self.points * self.points.bit_length()


@dataclass(frozen=True)
class Complex:
    real: Expression
    imaginary: Expression

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex | complex) -> Complex:
        a, b = self.real, self.imaginary
        if isinstance(other, Complex):
            c, d = other.real, other.imaginary
        else:
            c, d = (a.constant(x, a.dtype) for x in (other.real, other.imag))
        return Complex(a.call("mad", c, -(b * d)), a.call("mad", d, b * c))

    def scaled(self, factor: float, plus: Complex | None = None) -> Complex:
        a, b = self.real, self.imaginary
        if plus is None:
            return Complex(a * factor, b * factor)
        return Complex(a.call("mad", factor, plus.real), b.call("mad", factor, plus.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    def around(self, other: Complex) -> tuple[Complex, Complex]:
        """`self - i * other` and `self + i * other`."""
        a, b, c, d = self.real, self.imaginary, other.real, other.imaginary
        return Complex(a + d, b - c), Complex(a - d, b + c)


def butterfly(z: Sequence[Complex]) -> list[Complex]:
    """The transform of a few values, as straight-line code."""
    n, half, result = len(z), len(z) // 2, list(z)
    unit = roots(np.arange(n), n).tolist()
    if n % 2 == 0:
        for k, (even, odd) in enumerate(zip(butterfly(z[::2]), butterfly(z[1::2]), strict=True)):
            turned = odd if k == 0 or 4 * k == n else odd * unit[k]
            pair = even.around(odd) if 4 * k == n else (even + turned, even - turned)
            result[k], result[k + half] = pair
        return result
    # Opposite samples meet the same cosine, and sines of opposite sign.
    sums = {t: z[t] + z[n - t] for t in range(1, half + 1)}
    differences = {t: z[t] - z[n - t] for t in sums}
    result[0] = sum(sums.values(), z[0])
    for k in sums:
        cosines, sines = z[0], None
        for t in sums:
            cosines = sums[t].scaled(unit[k * t % n].real, cosines)
            sines = differences[t].scaled(-unit[k * t % n].imag, sines)
        assert sines
        result[k], result[n - k] = cosines.around(sines)
    return result


def radices(n: int) -> list[int]:
    """The size of each pass's butterflies."""
    twos = (n & -n).bit_length() - 1
    passes = -(-twos // 3)
    found = [1 << (twos + p) // passes for p in reversed(range(passes))]
    for prime in SMALL_PRIMES[1:]:
        while n // math.prod(found) % prime == 0:
            found.append(prime)
    return found


class Lines:
    """Lines in local memory, as the code that transforms them is written.

    Of `count` lines, this code has `width` from `first`. `each(n)` is a loop over `range(n)`, all
    of whose stores are seen after it.
    """

    def __init__(
        self,
        code: Builder,
        routine: Stockham,
        each: Callable[[int], AbstractContextManager[Integer]],
        count: int,
        first: Integer = 0,
        width: int = 1,
    ) -> None:
        self._code, self._routine, self._each = code, routine, each
        self._count, self._width = count, width
        floats = 2 * count * (routine.points + (routine.points < routine.length))
        dtype, table = routine.outputs[0].dtype, len(routine.operands) - 1
        self._now, self._next = (code.local("lines", dtype, floats) + first for _ in range(2))
        self._roots = Pointer(code.buffers[table])

    def cell(self, position: Integer, part: int, parts: int) -> Pointer:
        """Where an element of one of the routine's inputs or results is, if there are `parts`."""
        return self._now + (position * parts + part) * self._count

    def transform(self) -> None:
        """From the inputs, in their cells, to the results in theirs."""
        op, done = self._routine.op, 1
        is_inverse = isinstance(op, InverseRealFourier)
        if is_inverse:
            self._tangle()
        for radix in radices(self._routine.points):
            self._pass(radix, done, conjugates=is_inverse and done * radix == self._routine.points)
            done *= radix
        if isinstance(op, RealFourier):
            self._untangle()

    def _pass(self, radix: int, done: int, *, conjugates: bool) -> None:
        """Joins transforms of length `done`, so many at a time."""
        apart, step = self._routine.points // radix, self._routine.length // (done * radix)
        with self._each(apart) as j:
            group, k = self._code.divide(j, done)
            z = [self._get(j + r * apart) for r in range(radix)]
            if done > 1:
                z[1:] = [z[r] * self._root(k * (r * step)) for r in range(1, radix)]
            first = group * (done * radix) + k
            for r, value in enumerate(butterfly(z)):
                self._put(first + r * done, value.conjugate() if conjugates else value)
        self._now, self._next = self._next, self._now

    def _untangle(self) -> None:
        """A real line's spectrum, from that of its even samples plus `i` times its odd ones."""
        code, m = self._code, self._routine.points
        with self._each(m // 2 + 1) as k:
            a, b = self._get(k), self._get(code.choose(code.compare("eq", k, 0), 0, m - k))
            even = Complex(a.real + b.real, a.imaginary - b.imaginary)
            odd = Complex(a.real - b.real, a.imaginary + b.imaginary) * self._root(k)
            low, high = even.scaled(0.5).around(odd.scaled(0.5))
            self._put(m - k, Complex(high.real, 0 - high.imaginary))  # not a negative zero
            self._put(k, low)
        self._now, self._next = self._next, self._now

    def _tangle(self) -> None:
        """The conjugate of what `_untangle` would take, scaled for an inverse transform."""
        code, m = self._code, self._routine.points
        with self._each(m // 2 + 1) as k:
            is_complex = Expression(code, code.compare("lt", 0, k))
            ends = self._get(k), self._get(m - k)
            a, b = (Complex(z.real, z.imaginary.where(is_complex, 0)) for z in ends)
            even, odd = a.conjugate() + b, (a.conjugate() - b) * self._root(k)
            low, high = even.scaled(0.5 / m).around(odd.scaled(0.5 / m))
            self._put(m - k, high.conjugate())
            self._put(k, low)
        self._now, self._next = self._next, self._now

    def _load(self, at: Pointer, apart: int, width: int) -> Complex:
        return Complex(
            *[Expression(self._code, self._code.load(x, width)) for x in (at, at + apart)]
        )

    def _root(self, power: Integer) -> Complex:
        return self._load(self._roots + power * 2, 1, 1)

    def _get(self, position: Integer) -> Complex:
        return self._load(self.cell(position, 0, 2), self._count, self._width)

    def _put(self, position: Integer, z: Complex) -> None:
        at = self._next + position * (2 * self._count)
        self._code.store(at, z.real.operand)
        self._code.store(at + self._count, z.imaginary.operand)
