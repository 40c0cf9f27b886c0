"""Loop nests whose outer part is numbered, so that it can be shared out or taken in blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gingham.backends.cpu.function import Function, Integer
from gingham.backends.cpu.scope import Scope


class Source(NamedTuple):
    """A kernel as LLVM text. Its items are independent, and each takes about `cycles`."""

    text: str
    items: int
    cycles: float
    schedule: str  # for people


class Axis(NamedTuple):
    number: int  # of the index
    extent: int
    step: int = 1  # more than one for lanes

    @property
    def trips(self) -> int:
        return math.ceil(self.extent / self.step)


class Span(NamedTuple):
    axis: Axis
    start: Integer
    stop: Integer | None  # None for a single trip


class Blocks:
    """A nest cut into blocks of at most `most_trips`: whole inner loops, and part of one more."""

    def __init__(self, axes: Sequence[Axis], most_trips: int) -> None:
        self._axes = axes
        self._lengths: list[int] = []  # in trips
        for axis in reversed(axes):
            pieces = math.ceil(axis.trips / max(1, most_trips))
            self._lengths.insert(0, math.ceil(axis.trips / pieces))
            most_trips //= axis.trips
        self._counts = [math.ceil(a.trips / n) for a, n in zip(axes, self._lengths, strict=True)]
        self.lengths = {a.number: n * a.step for a, n in zip(axes, self._lengths, strict=True)}
        self.count, self.trips = math.prod(self._counts), math.prod(self._lengths)

    def spans(self, f: Function, block: Integer) -> list[Span]:
        result = []
        positions = f.unravel(block, self._counts)
        for axis, length, position in zip(self._axes, self._lengths, positions, strict=True):
            start = f.times(position, length * axis.step)
            stop = f.least(f.add(start, length * axis.step), axis.extent) if length > 1 else None
            result.append(Span(axis, start, stop))
        return result


def run_over(scope: Scope, spans: Sequence[Span], body: Callable[[Scope], None]) -> None:
    """Write the loops, and `body` inside: once more for each tail that does not fill its lanes."""
    if not spans:
        return body(scope)
    if not scope.lanes:
        scope.compute(range(len(scope.kernel.code)) if not scope.kernel.is_scatter else ())
    if (condition := scope.condition()) and not scope.is_guarded:
        with scope.f.when(condition.name):
            return run_over(scope.guarded(), spans, body)
    f, ((number, extent, step), start, stop) = scope.f, spans[0]

    def trip(index: Integer) -> None:
        tail = extent % step
        is_full = f.either(f.let(f"icmp slt i64 {index}, {extent - tail}")) if tail else [True]
        for full in is_full:
            count = step if full else tail
            lanes = ((number, count),) if count > 1 else ()
            run_over(scope.inner({number: index}, lanes), spans[1:], body)

    if stop is None:
        return trip(start)
    with f.loop(start, stop, step) as loop:
        return trip(loop.index)
