"""`Point`: a kernel's scalar code, written into the loop IR. Every schedule does that through here.

A point is a place in a loop nest, where some of the kernel's indices are known and some of its
values computed. It may stand for several points of the box at once, one in each lane. A value is a
scalar unless it varies over the lanes.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from gingham.compiler.integers import ceil_div
from gingham.compiler.kernel.ir import (
    VECTOR,
    AnyKernel,
    Apply,
    Const,
    Index,
    Kernel,
    Load,
    Reduce,
    StagedKernel,
    Store,
    Within,
    expression,
    operands,
)
from gingham.compiler.loops.builder import Builder, Integer, Pointer, constant
from gingham.compiler.loops.ir import Constant, Operand
from gingham.compiler.schedule import vectors
from gingham.compiler.schedule.vectors import Lanes
from gingham.graph.affine import Affine
from gingham.graph.dtypes import INT32, UINT32, DType
from gingham.graph.sizes import Size, typical

Memory = Mapping[Hashable, Pointer]  # where element 0 of each of a kernel's buffers is


def buffer_dtypes(kernel: AnyKernel) -> list[DType]:
    return [kernel.buffers[n] for n in range(len(kernel.buffers))]


def buffers(code: Builder) -> dict[Hashable, Pointer]:
    return {n: Pointer(array) for n, array in enumerate(code.buffers)}


def with_locals(code: Builder, kernel: StagedKernel, first_row: Integer, rows: int) -> Memory:
    """The buffers, and new local arrays with room for so many rows from the first."""
    memory = buffers(code)
    for x in kernel.locals:
        length = VECTOR * ceil_div(rows * x.row_size, VECTOR)
        memory[x] = code.local("row", x.dtype, length) + first_row * -x.row_size
    return memory


class Point:
    def __init__(self, code: Builder, kernel: Kernel, memory: Memory, *, bundles: bool) -> None:
        """With `bundles`, accesses to neighbouring floats are joined into vectors."""
        self.code, self.kernel, self.memory = code, kernel, memory
        self.indices: dict[int, Integer] = {}  # in the first lane
        self.lanes: Lanes = ()
        self.values: dict[int, Operand] = {}
        self._ragged: tuple[int, ...] = ()
        self._bundles, self._stored_bundles = vectors.bundles(kernel) if bundles else ({}, {})

    def inner(self, indices: Mapping[int, Integer], lanes: Lanes = ()) -> Point:
        """The same point in an inner block, where more indices are known."""
        point = copy.copy(self)
        point.indices, point.lanes = {**self.indices, **indices}, self.lanes + lanes
        point.values = dict(self.values)
        return point

    def reading(self, source: Load) -> Point:
        """The same place, in a kernel whose only value is this load."""
        point = self.inner({})
        point.kernel, point.values = replace(self.kernel, code=(source,), stores=()), {}
        return point

    @property
    def width(self) -> int:
        return vectors.width(self.lanes)

    def ragged(self, index: int, first: Integer, count: int) -> Point:
        """An inner point with lanes along an index, of which some may be past its extent."""
        point = self.inner({index: first}, ((index, count),))
        point._ragged = (*self._ragged, index)
        return point

    def active(self) -> Operand | None:
        """The mask of the lanes that are inside the box, or None if all are."""
        mask = None
        for index in self._ragged:
            end = self._narrowed(self.kernel.extents[index])
            mask = self._both(mask, self.code.apply("lt", self._int32(Affine.of(index)), end))
        return mask

    def _both(self, a: Operand | None, b: Operand | None) -> Operand | None:
        return self.code.apply("and", a, b) if a and b else a or b

    def hoist(self, wanted: Iterable[int]) -> None:
        """Computes those of the values, given in order, whose indices and operands are known."""
        for n in wanted:
            x = self.kernel.code[n]
            if n in self.values or isinstance(x, Reduce):
                continue
            own = expression(x)
            is_placed = own is None or all(index in self.indices for index, _ in own.terms)
            if is_placed and all(operand in self.values for operand in operands(x)):
                if members := self._bundles.get(n):
                    self._load_bundle(members)
                else:
                    self.values[n] = self._value(x)

    def compute(self, wanted: Sequence[int]) -> list[Operand]:
        self.hoist(self.kernel.needed_for(wanted, given=list(self.values)))
        return [self.values[n] for n in wanted]

    def _value(self, x: Const | Index | Within | Load | Apply) -> Operand:
        code = self.code
        match x:
            case Apply():
                return code.apply(x.op, *[self.values[n] for n in x.operands], dtype=x.dtype)
            case Const():
                return Constant(x.bits, x.dtype)
            case Index(value):
                return self._int32(value)
            case Within(value, size):  # as unsigned, a negative position is too large
                sides = self._int32(value), self._narrowed(code.size(size))
                return code.apply("lt", *[code.cast(y, UINT32, "bitcast") for y in sides])
        return self._load(x)

    def _narrowed(self, x: Integer) -> Operand:
        return (
            constant(x, INT32)
            if isinstance(x, int)
            else self.code.cast(self.code.operand(x), INT32)
        )

    def _int32(self, value: Affine) -> Operand:
        first = self._narrowed(self.code.affine(value, self.indices))
        varies = any(vectors.offsets(value, self.lanes))
        return self.code.apply("add", first, self._spread(value)) if varies else first

    def _spread(self, value: Affine) -> Operand:
        """The expression in each lane, less its value in the first."""
        fixed = Affine(tuple(term for term in value.terms if not isinstance(term[1], Size)))
        total: Operand = constant(vectors.offsets(fixed, self.lanes), INT32)
        for index, _ in self.lanes:
            if isinstance(step := value.coefficient(index), Size):
                steps = constant(vectors.offsets(Affine.of(index), self.lanes), INT32)
                total = self.code.apply(
                    "add", total, self.code.apply("mul", steps, self._narrowed(step))
                )
        return total

    def _address(self, x: Load | Store) -> tuple[Pointer, Operand | None, Operand | None]:
        """The first lane's element, the mask, and each lane's place if it must go by itself."""
        at = self.memory[x.buffer] + self.code.affine(x.offset, self.indices)
        mask, shift = (None if n is None else self.values[n] for n in (x.when, x.shift))
        if shift and shift.width == 1:
            at, shift = at + self.code.integer(shift), None
        if shift or (mask and mask.width > 1) or any(map(x.offset.coefficient, self._ragged)):
            mask = self._both(mask, self.active())
        if shift:
            return at, mask, self.code.apply("add", self._spread(x.offset), shift)
        if not mask or mask.width == 1:
            return at, mask, None
        is_contiguous = vectors.offsets(x.offset, self.lanes) == tuple(range(self.width))
        return at, mask, None if is_contiguous else self._spread(x.offset)

    def _load(self, x: Load) -> Operand:
        code, (at, mask, spread) = self.code, self._address(x)
        if spread or (mask and mask.width > 1):
            return code.load(at, self.width, mask=mask, spread=spread)
        pattern = vectors.offsets(x.offset, self.lanes)
        if not any(pattern):
            return code.load(at, mask=mask)
        starts, length, places = vectors.runs(pattern, True)
        gaps = tuple(sorted({*range(length)}.difference(places)))
        return code.shuffle(
            [code.load(at + n, length, mask=mask, gaps=gaps) for n in starts], places
        )

    def _load_bundle(self, members: Sequence[int]) -> None:
        first = self.kernel.code[members[0]]
        assert isinstance(first, Load)
        at, mask, _ = self._address(first)
        vector = self.code.load(at, len(members), mask=mask, is_aligned=_is_aligned(first))
        self.values |= zip(members, self.code.scalars(vector), strict=True)

    def condition(self) -> Operand | None:
        """A mask that every store has, if it is known here and is the same in all lanes."""
        conditions = {store.when for store in self.kernel.stores}
        found = self.values.get(conditions.pop()) if len(conditions) == 1 else None  # type: ignore[arg-type]
        return found if found and found.width == 1 else None

    def store(self) -> None:
        """Finishes the code, and does the stores."""
        code, stores = self.code, self.kernel.stores
        self.compute(self.kernel.stored_values)
        for n, x in enumerate(stores):
            members = self._stored_bundles.get(n)
            if members and n != members[0]:
                continue
            at, mask, spread = self._address(x)
            if members:
                vector = code.vector([self.values[stores[m].value] for m in members])
                code.store(at, vector, mask=mask, is_aligned=_is_aligned(x))
                continue
            value = code.splat(self.values[x.value], self.width)
            if spread or (mask and mask.width > 1):
                code.store(at, value, mask=mask, spread=spread)
                continue
            starts, length, places = vectors.runs(vectors.offsets(x.offset, self.lanes), False)
            lane_at = {place: lane for lane, place in enumerate(places)}
            for piece, start in enumerate(starts):
                lanes = [lane_at[piece * length + k] for k in range(length)]
                code.store(at + start, code.shuffle([value], lanes), mask=mask)

    def prefetch(self, index: int, steps: int, smallest: int) -> None:
        """Fetches what the epilogue will touch some steps along `index`, in large tensors."""
        kernel = self.kernel
        loads = [x for x in map(kernel.code.__getitem__, kernel.epilogue) if isinstance(x, Load)]
        accesses: list[Load | Store] = [*loads, *kernel.stores]
        for x in accesses:
            if (
                typical(kernel.footprint(x)) > smallest
                and x.shift is None
                and x.offset.coefficient(index)
            ):
                self.prefetch_at(x.buffer, x.offset + steps * x.offset.coefficient(index))

    def prefetch_at(self, buffer: Hashable, offset: Affine) -> None:
        self.code.prefetch(self.memory[buffer] + self.code.affine(offset, self.indices))


def _is_aligned(access: Load | Store) -> bool:
    return access.shift is None and not vectors.unaligned_steps(access.offset)
