"""`Routine`: a kernel that no box of scalar code describes, such as fused attention or a sort.

A target puts routines in the place of a composite. Each is a node of the graph, then one launch,
and at last writes its own loop IR. No pass looks inside it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gingham.graph.calls import Call
from gingham.graph.dtypes import BOOL, UINT8, DType
from gingham.graph.node import Type


@dataclass(frozen=True)
class Routine(Call):
    """Its buffers are its operands and then its results, whole and in row-major order.

    It only reads the operands, two of which may be one buffer. A result that nothing uses can serve
    as its scratch memory. Like any kernel it is its own cache key, and its extents may be `Size`s.
    """

    operands: tuple[Type, ...]
    outputs: tuple[Type, ...]
    stages = ()
    gemm = None

    @property
    def arithmetic(self) -> int:
        """Its operations, roughly."""
        raise NotImplementedError

    def results(self, *inputs: Type) -> Sequence[Type]:
        return self.outputs

    @cached_property
    def buffers(self) -> dict[Hashable, DType]:
        """The dtype of each argument. A boolean is held as a byte."""
        types = enumerate((*self.operands, *self.outputs))
        return {n: UINT8 if x.dtype == BOOL else x.dtype for n, x in types}

    @property
    def written(self) -> set[Hashable]:
        return set(range(len(self.operands), len(self.buffers)))

    def __str__(self) -> str:
        operands, outputs = (", ".join(map(str, x)) for x in (self.operands, self.outputs))
        return f"{type(self).__name__} of {operands} to {outputs}"
