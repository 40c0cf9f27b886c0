"""Following coordinates through a reshape without dividing.

Merging axes is affine. Splitting one is affine only if the kernel's box is split in the same place:
to read a (4, 6) tensor at flat position `i0`, the index `i0 < 24` must become `6*i0 + i1`.
"""

from __future__ import annotations

from gingham.graph.affine import Affine, Coordinates
from gingham.graph.dtypes import Shape


class NotAffine(Exception):
    """`split`, if set, is an index and an inner extent for it that would help."""

    def __init__(self, split: tuple[int, int] | None = None) -> None:
        self.split = split


def reshaped(at: Coordinates, seen: Shape, shape: Shape, extents: Shape) -> Coordinates:
    """The coordinates in `shape` of the element that is at `at` in `seen`."""
    if seen == shape:
        return at
    axes = list(zip(at, seen, strict=True))
    result: list[Affine] = []
    flat, span = Affine(), 1  # the position among the next `span` elements
    for size in reversed(shape):
        while span % size:
            coordinate, length = axes.pop()
            flat, span = flat + coordinate * span, span * length
        flat, coordinate = (Affine(), flat) if span == size else _divmod(flat, size, extents)
        span //= size
        result.append(coordinate)
    return tuple(reversed(result))


def _divmod(flat: Affine, size: int, extents: Shape) -> tuple[Affine, Affine]:
    rest = Affine(tuple(term for term in flat.terms if term[1] % size))
    least = rest.bounds(extents)[0]
    rest += (flat.constant + least) % size - least
    if rest.always_within(size, extents):
        whole = flat - rest
        return Affine(tuple((i, c // size) for i, c in whole.terms), whole.constant // size), rest
    for index, coefficient in rest.terms:
        inner, misfit = divmod(size, abs(coefficient))
        if not misfit and extents[index] != inner and extents[index] % inner == 0:
            raise NotAffine((index, inner))
    raise NotAffine
