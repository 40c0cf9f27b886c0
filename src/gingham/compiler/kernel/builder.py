"""Writing kernels: `Code` collects instructions, each once, and `Value` gives them operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from gingham.compiler.kernel.ir import (
    Apply,
    Const,
    Index,
    Instruction,
    Kernel,
    Load,
    Reduce,
    Store,
    Within,
)
from gingham.graph import dtypes, scalar
from gingham.graph.affine import Affine
from gingham.graph.dtypes import DType, Number
from gingham.graph.sizes import Size

Access = TypeVar("Access", Load, Store)
Substitution = Mapping[int, Affine]
Replacement = Callable[[int, Instruction], int | None]


class Value(scalar.Formula):
    __slots__ = ("code", "dtype", "number")

    def __init__(self, code: Code, number: int) -> None:
        self.code, self.number, self.dtype = code, number, code.instructions[number].dtype

    @property
    def instruction(self) -> Instruction:
        return self.code.instructions[self.number]

    def apply(self, op: str, *operands: Value | Number) -> Value:
        values = [x if isinstance(x, Value) else self.code.const(x, self.dtype) for x in operands]
        compares = op in scalar.OPS and scalar.OPS[op].compares
        dtype = dtypes.BOOL if compares else values[-1].dtype
        return self.code.add(Apply(op, tuple([x.number for x in values]), dtype))

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.code.add(Apply("cast", (self.number,), dtype))

    def bitcast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.code.add(Apply("bitcast", (self.number,), dtype))


class Code:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}

    def number(self, instruction: Instruction) -> int:
        number = self._numbers.setdefault(instruction, len(self.instructions))
        if number == len(self.instructions):
            self.instructions.append(instruction)
        return number

    def add(self, instruction: Instruction) -> Value:
        return Value(self, self.number(instruction))

    def const(self, value: Number, dtype: DType) -> Value:
        if isinstance(value, Size):
            return self.add(Index(Affine((), value))).cast(dtype)
        return self.add(Const(np.asarray(value, dtype).tobytes(), dtype))

    def copy(
        self,
        kernel: Kernel,
        values: Iterable[int],
        indices: Substitution,
        replace: Replacement = lambda number, instruction: None,
    ) -> dict[int, int]:
        """Add some of a kernel's values, on other indices; gives their numbers here.

        `replace` sees each with its new operands, and may name a value to use in its place.
        """
        numbers: dict[int, int] = {}
        for n in values:
            instruction = _moved(kernel.code[n], numbers, indices)
            replacement = replace(n, instruction)
            numbers[n] = self.number(instruction) if replacement is None else replacement
        return numbers

    def as_factor(self, kernel: Kernel, operand: Load, element: Load) -> Value:
        """Loads an element, and converts it as the GEMM does its operand."""
        factor, loaded = kernel.factor(operand), self.number(element)
        needed = kernel.needed_for([factor])
        numbers = self.copy(kernel, needed, {}, lambda _, x: loaded if x == operand else None)
        return Value(self, numbers[factor])


def _moved(x: Instruction, numbers: Mapping[int, int], indices: Substitution) -> Instruction:
    match x:
        case Apply(op, operands, dtype):
            return Apply(op, tuple([numbers[n] for n in operands]), dtype)
        case Load():
            return moved_access(x, numbers, indices)
        case Reduce(operands=operands):  # they are absent if it is to be replaced
            return x._replace(operands=tuple([numbers.get(n, -1) for n in operands]))
        case Index() | Within() if indices:
            return x._replace(expression=x.expression.substitute(indices))
    return x


def moved_access(x: Access, numbers: Mapping[int, int], indices: Substitution) -> Access:
    offset = x.offset.substitute(indices) if indices else x.offset
    when, shift = (None if n is None else numbers[n] for n in (x.when, x.shift))
    if isinstance(x, Load):
        return Load(x.buffer, offset, x.dtype, when, shift)
    return Store(x.buffer, offset, numbers[x.value], when, shift)


def reindexed(kernel: Kernel, extents: dtypes.Shape, rank: int, indices: Substitution) -> Kernel:
    """The same computation over another box, without the code that no store needs."""
    code = Code()
    numbers = code.copy(kernel, kernel.needed_for(kernel.stored_values), indices)
    stores = tuple(moved_access(store, numbers, indices) for store in kernel.stores)
    return Kernel(extents, rank, tuple(code.instructions), stores)


def rewritten(kernel: Kernel, code: Code, replace: Replacement) -> Kernel:
    """The kernel, copied into the empty `code` with some of its values replaced."""
    numbers = code.copy(kernel, range(len(kernel.code)), {}, replace)
    stores = tuple(moved_access(store, numbers, {}) for store in kernel.stores)
    return Kernel(kernel.extents, kernel.rank, tuple(code.instructions), stores)


def permuted(kernel: Kernel, order: Sequence[int], rank: int) -> Kernel:
    """Over these of its indices, in this order. The stores must need no other."""
    numbers = {old: Affine.of(new) for new, old in enumerate(order)}
    return reindexed(kernel, tuple(kernel.extents[i] for i in order), rank, numbers)
