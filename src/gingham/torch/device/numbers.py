"""Python's numbers in queued ops: constants while they stay the same, and data once they change.

A learning rate, Adam's bias correction or the offset of a batch in a corpus is no part of a step's
cache key. A program notes which of its numbers it took as constants and which as equal to each
other, and is lowered again only when that stops being so.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gingham.graph.dtypes import Array, DType
from gingham.graph.node import Type
from gingham.tracing.tensor import Tensor
from gingham.tracing.trace import Trace

Number = int | float


class Reference(NamedTuple):
    """One of an op's numbers, while its definition is recorded. Only `submit` accepts one."""

    position: int
    example: Number


class Variable:
    """A number that is data: an input of the program for each dtype that it is needed in."""

    def __init__(self, position: int, trace: Trace) -> None:
        self.position, self._trace = position, trace
        self.inputs: dict[DType, Tensor] = {}

    def tensor(self, dtype: DType) -> Tensor:
        if dtype not in self.inputs:
            self.inputs[dtype] = self._trace.parameter(Type((), dtype))
        return self.inputs[dtype]


def as_array(number: Number, dtype: DType) -> Array:
    """A number as a scalar of `dtype`. An integer wraps and a float overflows, as in PyTorch."""
    with np.errstate(over="ignore"):
        return np.array(number).astype(dtype)


class History:
    """The values that one argument of an op has had in the programs lowered so far."""

    def __init__(self) -> None:
        self._values: set[Number] = set()
        self._varies = False

    def is_new(self, value: Number) -> bool:
        """Whether this value, or any before it, came after the first program."""
        if self._values and value not in self._values:
            self._varies = True
        return self._varies

    def add(self, value: Number) -> None:
        if not self._varies:
            self._values.add(value)


class Assumptions:
    """Which of a program's numbers are constants, and which of the others are equal.

    Equal numbers share an input, so that the updates of two weights can share a kernel.
    """

    def __init__(self, numbers: Sequence[Number], groups: Sequence[Hashable]) -> None:
        """A number whose group is None is a constant. Others are one if equal, and in one group."""
        first: dict[object, int] = {}
        self._numbers = list(numbers)
        self.sources = [
            None if group is None else first.setdefault((group, type(x), x), n)
            for n, (x, group) in enumerate(zip(numbers, groups, strict=True))
        ]
        self._shared = [(n, source) for n, source in enumerate(self.sources) if source is not None]

    @staticmethod
    def guessed(numbers: Sequence[Number], histories: Sequence[History]) -> Assumptions:
        """Assumptions for a new program, from what the same ops were given in earlier ones."""
        pairs = list(zip(histories, numbers, strict=True))
        groups = [history.is_new(x) or None for history, x in pairs]
        for history, x in pairs:
            history.add(x)
        return Assumptions(numbers, groups)

    def hold_for(self, numbers: list[Number]) -> bool:
        expected = self._numbers.copy()
        for n, source in self._shared:
            expected[n] = numbers[source]
        return expected == numbers

    def relaxed(self, numbers: Sequence[Number]) -> Assumptions:
        """The strongest assumptions that hold both where these did and for `numbers`."""
        groups = [
            (source, old) if source is not None or old != new else None
            for source, old, new in zip(self.sources, self._numbers, numbers, strict=True)
        ]
        return Assumptions(numbers, groups)
