"""From an integer's value at each probe to a formula in the shapes of existing values.

The formulas tried have at most three free numbers, and must hold at every probe. If none does, the
model is refused.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from gingham.graph.dtypes import Array, DType, Shape
from gingham.onnx.export.writer import ExportError, Writer

Size: TypeAlias = tuple[int, ...]  # an integer's value at each probe
Product: TypeAlias = tuple[Size, ...]

MOST_FACTORS = 3
MOST_COMBINED = 10  # of the sizes that were seen last, to try in products and sums
LARGEST_DIVISOR = 1024


def is_fixed(size: Size) -> bool:
    return len(set(size)) == 1


def sizes_of(shapes: Iterable[Shape]) -> list[Size]:
    """The size of each axis, from the shape at each probe."""
    return list(zip(*shapes, strict=True))


def product(factors: Sequence[Size], probes: int) -> Size:
    return tuple(math.prod(x[n] for x in factors) for n in range(probes))


class Sizes:
    """Knows which axis of which value has each size that has been seen."""

    def __init__(self, writer: Writer) -> None:
        self._write = writer
        self._axes: dict[Size, tuple[str, int]] = {}  # the latest last
        self._of_inputs: dict[Size, tuple[str, int]] = {}

    def note(self, value: str, shape: Sequence[Size], is_input: bool = False) -> None:
        for axis, size in enumerate(shape):
            if not is_fixed(size):
                self._axes.pop(size, None)
                self._axes[size] = self._of_inputs.get(size, (value, axis))
                if is_input:
                    self._of_inputs[size] = self._axes[size]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is noted inside the block is forgotten after it."""
        outer, self._axes = self._axes, dict(self._axes)
        yield
        self._axes = outer

    def vector(self, sizes: Sequence[Size]) -> str:
        """The sizes as an int64 vector."""
        if all(map(is_fixed, sizes)):
            return self._write.integers([size[0] for size in sizes])
        parts = [*map(self._formula, sizes)]
        return self._write("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def scalar(self, size: Size) -> str:
        """The size as an int64 scalar."""
        if is_fixed(size):
            return self._write.integers(size[0])
        return self._write.squeeze(self._formula(size), [0])

    def reshape(self, x: str, before: Sequence[Size], after: Sequence[Size]) -> str:
        """`x` with another shape, which is a constant if ONNX's 0 and -1 can say it."""
        if list(before) == list(after):
            return x
        count = len([*before, *after][0])
        kept = [not is_fixed(s) and s in before[n : n + 1] for n, s in enumerate(after)]
        target = [(0,) * count if is_kept else s for s, is_kept in zip(after, kept, strict=True)]
        if sum(not is_fixed(size) for size in target) == 1:
            target = [size if is_fixed(size) else (-1,) * count for size in target]
        if (0,) * count in after:
            return self._write("Reshape", x, self.vector(after), allowzero=1)
        return self._write("Reshape", x, self.vector(target))

    def number(self, values: Array, dtype: DType) -> str:
        """A scalar of `dtype` that has these values, such as a count or `1 / sqrt(length)`."""
        write, wide = self._write, values.astype(np.float64)
        if (values == values[0]).all():
            return write.constant(values[0], dtype)
        if (wide == wide.round()).all() and (found := self._search(tuple(map(int, wide)))):
            return write.cast(write.squeeze(found, [0]), dtype)
        for factors in self._products(len(values)) if dtype.kind not in "biu" else ():
            size = product(factors, len(values))
            for power in (-1.0, 1.0, 0.5, -0.5):
                ratios = wide / np.array(size, float) ** power
                if np.allclose(ratios, ratios.mean(), 1e-6 if dtype.itemsize > 2 else 1e-2, 0):
                    base = write.cast(write.squeeze(self._product(factors), [0]), "float32")
                    raised = write("Pow", base, write.constant(power, "float32"))
                    return write.cast(
                        write("Mul", raised, write.constant(ratios.mean(), "f4")), dtype
                    )
        raise _no_formula(values.tolist())

    def _formula(self, size: Size) -> str:
        if found := self._search(size):
            return found
        raise _no_formula(list(size))

    def _search(self, size: Size) -> str | None:
        """The size as an int64 vector of one element, by the simplest formula that fits."""
        write = self._write
        if is_fixed(size):
            return write.integers([size[0]])
        if size in self._axes:
            return self._product((size,))
        for factors in self._products(len(size)):
            if line := _line(product(factors, len(size)), size):
                return self._linear(self._product(factors), *line)
        for a, b in itertools.permutations(self._latest(), 2):
            for op, sign in ("Add", 1), ("Sub", -1):
                if is_fixed(
                    rest := tuple(s - x - sign * y for s, x, y in zip(size, a, b, strict=True))
                ):
                    return self._linear(
                        write(op, self._product((a,)), self._product((b,))), 1, rest[0], 1
                    )
        for a in self._latest():
            if min(a) > 1 and not any(s % x for s, x in zip(size, a, strict=True)):
                quotient = tuple(s // x for s, x in zip(size, a, strict=True))
                if other := self._search(quotient):
                    return write("Mul", self._product((a,)), other)
        for a in reversed(self._axes):
            if steps := _staircase(a, size):
                return self._linear(self._product((a,)), *steps)
        return None

    def _latest(self) -> list[Size]:
        return list(dict.fromkeys([*self._of_inputs, *reversed(self._axes)]))[:MOST_COMBINED]

    def _products(self, probes: int) -> Iterator[Product]:
        yield from ((size,) for size in reversed(self._axes))
        for count in range(2, MOST_FACTORS + 1):
            yield from itertools.combinations_with_replacement(self._latest(), count)

    def _product(self, factors: Product) -> str:
        value, axis = self._axes[factors[0]]
        first = self._write("Shape", value, start=axis, end=axis + 1)
        return self._write("Mul", first, self._product(factors[1:])) if factors[1:] else first

    def _linear(self, x: str, factor: int, offset: int, divisor: int) -> str:
        """`(factor * x + offset) // divisor`."""
        for op, number, identity in ("Mul", factor, 1), ("Add", offset, 0), ("Div", divisor, 1):
            x = x if number == identity else self._write(op, x, self._write.integers([number]))
        return x


def _line(x: Size, y: Size) -> tuple[int, int, int] | None:
    """(a, b, c) with `y == (a * x + b) / c` exactly."""
    other = next((n for n in range(len(x)) if x[n] != x[0]), 0)
    rise, run = y[other] - y[0], x[other] - x[0]
    if not run:
        return None
    unit = math.gcd(rise, run) * (1 if run > 0 else -1)
    a, c = rise // unit, run // unit
    b = c * y[0] - a * x[0]
    return (a, b, c) if all(a * u + b == c * v for u, v in zip(x, y, strict=True)) else None


def _staircase(x: Size, y: Size) -> tuple[int, int, int] | None:
    """(1, b, c) with `y == (x + b) // c`, if the probes leave no doubt about `b`."""
    for c in range(2, LARGEST_DIVISOR + 1):
        gaps = [c * v - u for u, v in zip(x, y, strict=True)]
        fitting = range(max(gaps), min(gaps) + c)
        usual = [b for b in fitting if b in (0, c - 1)]  # rounding down, or up
        if len(fitting) == 1 or len(usual) == 1:
            return 1, (usual or fitting)[0], c
    return None


def _no_formula(values: Sequence[object]) -> ExportError:
    return ExportError(
        f"a number depends on a free size in a way that is not understood (it was {values})"
    )
