"""Integer expressions over numbered indices, such as `2*i0 + i3 - 1`.

Index `n` runs over `range(extents[n])`; the extents are held by whoever holds the expression.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gingham.graph.dtypes import Shape
from gingham.graph.sizes import Size, is_always_below


class Affine(NamedTuple):
    """A sum of indices, each times an integer, and an integer constant."""

    terms: tuple[tuple[int, int], ...] = ()  # (index, coefficient), by index, no zeros
    constant: int = 0

    @staticmethod
    def of(index: int) -> Affine:
        """The expression that is just this index."""
        return Affine(((index, 1),))

    @staticmethod
    def combine(parts: Iterable[tuple[Affine, int]], constant: int = 0) -> Affine:
        """The sum of each part times its factor."""
        total: dict[int, int] = {}
        for part, factor in parts:
            constant += part.constant * factor
            for index, coefficient in part.terms:
                total[index] = total.get(index, 0) + coefficient * factor
        return Affine(tuple(sorted(term for term in total.items() if term[1])), constant)

    def __add__(self, other: Affine | int) -> Affine:  # type: ignore[override]
        if isinstance(other, Affine):
            return Affine.combine(((self, 1), (other, 1)))
        return Affine(self.terms, self.constant + _integer(other))

    def __mul__(self, factor: int) -> Affine:  # type: ignore[override]
        return Affine.combine(((self, _integer(factor)),))

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __rsub__(self, other: int) -> Affine:
        return self * -1 + other

    def __radd__(self, other: int) -> Affine:
        return self + other

    def __rmul__(self, factor: int) -> Affine:  # type: ignore[override]
        return self * factor

    @property
    def indices(self) -> tuple[int, ...]:
        """The indices that the expression uses, in order."""
        return tuple(index for index, _ in self.terms)

    @property
    def plain(self) -> int | None:
        """The index's number if the expression is one bare index, and otherwise None."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant:
            return self.terms[0][0]
        return None

    def coefficient(self, index: int) -> int:
        """The factor of `index`, which is zero if the expression does not use it."""
        return next((c for i, c in self.terms if i == index), 0)

    def substitute(self, values: Mapping[int, Affine]) -> Affine:
        """The expression with the indices in `values` replaced, all at once."""
        parts = ((values[i] if i in values else Affine.of(i), c) for i, c in self.terms)
        return Affine.combine(parts, self.constant)

    def bounds(self, extents: Sequence[int]) -> tuple[int, int]:
        """The least and the greatest value that the expression takes over `extents`."""
        low = high = self.constant
        for index, coefficient in self.terms:
            span = coefficient * (extents[index] - 1)
            low, high = (low + span, high) if coefficient < 0 else (low, high + span)
        return low, high

    def always_within(self, size: int, extents: Sequence[int]) -> bool:
        """Whether the expression stays in `range(size)` over all of `extents`."""
        low, high = self.bounds(extents)
        return is_always_below(-1, low) and is_always_below(high, size)

    def __str__(self) -> str:
        parts = [f"i{i}" if c == 1 else f"{c}*i{i}" for i, c in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


def _integer(x: int) -> int:
    return x if isinstance(x, Size) else int(x)  # a NumPy integer could overflow


Coordinates = tuple[Affine, ...]


def each_index(rank: int) -> Coordinates:
    """The coordinates `i0, i1, ...` of a tensor with `rank` axes."""
    return tuple(Affine.of(index) for index in range(rank))


def strides(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    result, step = [], 1
    for size in reversed(shape):
        result.append(step)
        step *= size
    return tuple(reversed(result))


def flat_offset(coordinates: Sequence[Affine], shape: Shape) -> Affine:
    """The row-major offset, in elements, of these coordinates in a tensor of `shape`."""
    return Affine.combine(zip(coordinates, strides(shape), strict=True))
