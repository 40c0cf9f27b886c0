"""Packing inside a GEMM: a part of an operand goes to local memory, in the order tiles read it.

In panels of width 2, `x[term, i]` becomes x00 x01 x10 x11 x20 x21 ..., then x02 x03 x12 x13 ...
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gingham.compiler.kernel.ir import Load
from gingham.compiler.loops.builder import Integer, Pointer
from gingham.compiler.schedule.cpu.nest import Axis, Blocks, Span, run_over
from gingham.compiler.schedule.point import Point
from gingham.graph.affine import Affine, flat_offset
from gingham.graph.sizes import common_factor, has_sizes

PREFETCHED_TERMS = 8  # ahead, since each term may lie in another page
TRANSPOSED_TERMS, TRANSPOSED_NEIGHBOURS = 4, 8  # the most that are turned in registers at once


class Panels:
    """A panel holds `width` neighbours along an index for the first term, then for the next.

    An operand that is not contiguous along the index is transposed, into a single panel.
    """

    def __init__(self, source: Load, index: int, width: int, terms: Blocks, most: int) -> None:
        """A block of `terms` has no more than `most`."""
        self._source, self._index, self._width, self._lengths = source, index, width, terms.lengths
        shape = tuple(terms.lengths.values())
        self.offset = flat_offset([*map(Affine.of, terms.lengths)], shape) * width  # of a term
        # In terms. An odd depth spreads the panels over the cache.
        self.depth = (most if has_sizes(shape) else math.prod(shape)) | 1

    def pack(
        self, point: Point, memory: Pointer, part: Sequence[Span], first: Integer, stop: Integer
    ) -> Pointer:
        """Copies the neighbours from `first`, a multiple of the width, to `stop`.

        In the first panel, a term is then at the returned pointer plus its `offset`.
        """
        code = point.code
        origin = memory + code.affine(self.offset * -1, {x.axis.number: x.start for x in part})
        ahead = PREFETCHED_TERMS * self._source.offset.coefficient(part[-1].axis.number)
        if is_contiguous := self._source.offset.coefficient(self._index) == 1:
            terms, neighbours, pitch = 1, self._width, self.depth
        else:
            terms = math.gcd(TRANSPOSED_TERMS, common_factor(self._lengths[part[-1].axis.number]))
            neighbours, pitch = math.gcd(TRANSPOSED_NEIGHBOURS, self._width), 1

        def copy(inner: Point) -> None:
            (loaded,) = inner.compute([0])
            if is_contiguous:
                inner.prefetch_at(self._source.buffer, self._source.offset + ahead)
            across = (inner.indices[self._index] - first) * pitch
            start = origin + (across + code.affine(self.offset, inner.indices))
            count = dict(inner.lanes).get(self._index, 1)
            for term in range(inner.width // count):
                row = code.shuffle([loaded], range(term * count, (term + 1) * count))
                code.store(start + term * self._width, row)

        axis = Axis(self._index, point.kernel.extents[self._index], neighbours)
        spans = [*part[:-1], _in_steps(part[-1], terms), Span(axis, first, stop)]
        run_over(point.reading(self._source), spans, copy)
        return origin


def _in_steps(span: Span, step: int) -> Span:
    stop = span.start + span.axis.step if span.stop is None else span.stop
    return Span(span.axis._replace(step=step), span.start, stop)
