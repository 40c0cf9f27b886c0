"""A contraction as ONNX's ops: view each operand by its indices, combine them, place the result."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gingham.graph import dtypes, scalar
from gingham.graph.affine import Affine, Coordinates, flat_offset
from gingham.graph.contraction import Contraction
from gingham.graph.dtypes import Array, DType, Shape
from gingham.onnx.export.sizes import Size, Sizes, is_fixed, product, sizes_of
from gingham.onnx.export.standard import Mean
from gingham.onnx.export.writer import ExportError, Writer

_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_FAR = 2**62  # for a slice that runs to the end

Expression = Sequence[Affine]  # one coordinate, at each probe


class Indexed(NamedTuple):
    """A value with an axis for each of these indices of the box."""

    name: str
    indices: list[int]


class Points:
    """Integer expressions over a box, as int64 tensors with an axis for each of `indices`."""

    def __init__(self, write: Writer, sizes: Sizes, extents: Sequence[Size]) -> None:
        self.write, self.sizes, self.extents = write, sizes, extents

    def values(self, expression: Expression, indices: Sequence[int]) -> str:
        write, sizes, terms = self.write, self.sizes, []
        for index in sorted({i for x in expression for i in x.indices} & set(indices)):
            ends = write.integers(0), sizes.scalar(self.extents[index]), write.integers(1)
            others = [axis for axis, i in enumerate(indices) if i != index]
            term = write.unsqueeze(write("Range", *ends), others)
            factor = tuple(x.coefficient(index) for x in expression)
            terms.append(term if set(factor) == {1} else write("Mul", term, sizes.scalar(factor)))
        constant = tuple(x.constant for x in expression)
        terms += [sizes.scalar(constant)] if any(constant) or not terms else []
        return functools.reduce(functools.partial(write, "Add"), terms)

    def inside(self, ranges: Iterable[tuple[Expression, Size]], indices: Sequence[int]) -> str:
        """Whether each expression is in `range(size)`. It is "" if there is none."""
        write, tests = self.write, []
        for expression, size in ranges:
            at = self.values(expression, indices)
            tests += [write("GreaterOrEqual", at, write.integers(0))]
            tests += [write("Less", at, self.sizes.scalar(size))]
        return functools.reduce(functools.partial(write, "And"), tests) if tests else ""

    def spread(self, x: str, indices: Sequence[int]) -> str:
        """`x` broadcast to the full extents of these indices."""
        return self.write("Expand", x, self.sizes.vector([self.extents[i] for i in indices]))


class _Formula(Points):
    """One contraction, at each probe."""

    def __init__(
        self, write: Writer, sizes: Sizes, ops: Sequence[Contraction], dtype: DType
    ) -> None:
        super().__init__(write, sizes, sizes_of(op.extents for op in ops))
        self.ops, self.how, self.dtype = ops, ops[0].aggregate, dtype
        self.one = (1,) * len(ops)

    @property
    def identity(self) -> str:
        return self.write.constant(scalar.identity(self.how, self.dtype), self.dtype)

    def used(self, expressions: Iterable[Expression]) -> list[int]:
        """The indices that these use, apart from those that are always 0."""
        found = (i for expression in expressions for x in expression for i in x.indices)
        return [i for i in dict.fromkeys(found) if self.extents[i] != self.one]

    def bounds(self, expression: Expression) -> tuple[Size, Size]:
        low, high = zip(
            *map(Affine.bounds, expression, [op.extents for op in self.ops]), strict=True
        )
        return low, high

    def strays(
        self, axes: Iterable[Expression], shape: Iterable[Size]
    ) -> list[tuple[Expression, Size]]:
        """The coordinates that leave their axes at some probe."""
        boxes = [op.extents for op in self.ops]
        pairs = zip(axes, shape, strict=True)
        return [
            (x, size) for x, size in pairs if not all(map(Affine.always_within, x, size, boxes))
        ]

    def view(self, x: str, shapes: Sequence[Shape], places: Sequence[Coordinates]) -> Indexed:
        """An operand's element at each point. One that is out of range is the identity."""
        axes, shape = list(zip(*places, strict=True)), sizes_of(shapes)
        each = [self.used([axis]) for axis in axes]
        indices = self.used(axes)
        if sum(map(len, each)) == len(indices) and all(len(used) <= 1 for used in each):
            x = self._sliced(x, shape, axes, each)
            return Indexed(
                self.write.squeeze(x, [n for n, used in enumerate(each) if not used]), indices
            )
        write = self.write
        offsets = self.values([*map(flat_offset, places, shapes)], indices)
        if inside := self.inside(self.strays(axes, shape), indices):
            offsets = write("Where", inside, offsets, write.integers(0))
        x = write("Gather", write("Reshape", x, write.integers([-1])), offsets)
        return Indexed(write.where(inside, x, self.identity, self.dtype) if inside else x, indices)

    def _sliced(
        self, x: str, shape: list[Size], axes: Sequence[Expression], each: list[list[int]]
    ) -> str:
        write, vector = self.write, self.sizes.vector
        before, after, slices = [], [], []
        for n, (axis, size, used) in enumerate(zip(axes, shape, each, strict=True)):
            low, high = map(np.array, self.bounds(axis))
            step = np.array([a.coefficient(used[0]) if used else 1 for a in axis])
            front, back = np.maximum(0, -low), np.maximum(0, high + 1 - size)
            before.append(_size(front))
            after.append(_size(back))
            low, high, length = low + front, high + front, front + size + back
            if (step == 1).all() and not low.any() and (high + 1 == length).all():
                continue
            if (step > 0).all():
                start, end = low, _end(high + 1, high + step, length)
            else:  # as for the mirrored axis
                start, end = high, -1 - _end(length - low, length - 1 - low - step, length)
            # A start that keeps its distance from the end is written as counting from there.
            start = (
                start - length
                if is_fixed(_size(start - length)) and not is_fixed(_size(start))
                else start
            )
            slices.append((_size(start), _size(end), (n,) * len(axis), _size(step)))
        if any(map(any, (*before, *after))):
            x = write("Pad", x, vector([*before, *after]), self.identity)
        return write("Slice", x, *map(vector, zip(*slices, strict=True))) if slices else x

    def arranged(self, x: Indexed, indices: Sequence[int | None]) -> str:
        """`x` with an axis for each of `indices`, of size 1 where it does not vary along that."""
        name = self.write.transpose(x.name, [x.indices.index(i) for i in indices if i in x.indices])
        return self.write.unsqueeze(name, [n for n, i in enumerate(indices) if i not in x.indices])

    def reduced(self, x: Indexed, kept: Sequence[int]) -> Indexed:
        if not (axes := [n for n, i in enumerate(x.indices) if i not in kept]):
            return x
        op = "ReduceMean" if isinstance(self.ops[0], Mean) else _REDUCE[self.how]
        name = self.write(op, x.name, self.write.integers(axes), keepdims=0)
        return Indexed(name, [i for i in x.indices if i in kept])

    def multiplied(self, a: Indexed, b: Indexed, kept: Sequence[int]) -> Indexed:
        """The sum of products as a MatMul, with the indices of `a` as its rows."""
        a, b = self.reduced(a, [*kept, *b.indices]), self.reduced(b, [*kept, *a.indices])
        shared = [i for i in a.indices if i in b.indices]
        batch, terms = [i for i in kept if i in shared], [i for i in shared if i not in kept]
        rows, columns = ([i for i in kept if i in x.indices and i not in shared] for x in (a, b))
        # With no batch, the leading axes of `a` broadcast, and need not be merged.
        lead = [[i] for i in (batch or rows[:-1])]
        rows = rows if batch else rows[-1:]
        left = self._grouped(a, [*lead, rows, terms])
        right = self._grouped(b, [*(lead if batch else []), terms, columns])
        groups = [*lead, rows, columns]
        indices = [i for group in groups for i in group]
        y = self.write("MatMul", left, right)
        return Indexed(
            self.sizes.reshape(y, self._merged(groups), self._merged([[i] for i in indices])),
            indices,
        )

    def _merged(self, groups: Sequence[Sequence[int]]) -> list[Size]:
        return [product([self.extents[i] for i in group], len(self.ops)) for group in groups]

    def _grouped(self, x: Indexed, groups: Sequence[Sequence[int]]) -> str:
        indices = [i for group in groups for i in group]
        shape = [self.extents[i] for i in indices]
        return self.sizes.reshape(self.arranged(x, indices), shape, self._merged(groups))

    def guarded(self, x: Indexed) -> Indexed:
        """The first operand, with the identity at the points that a guard leaves out."""
        guards = [
            tuple(zip(*each, strict=True))
            for each in zip(*[op.guards for op in self.ops], strict=True)
        ]
        if not guards:
            return x
        indices = list(dict.fromkeys([*x.indices, *self.used(at for at, _ in guards)]))
        inside = self.inside([(at, size) for at, size in guards], indices)
        return Indexed(
            self.write.where(inside, self.arranged(x, indices), self.identity, self.dtype), indices
        )

    def placed(self, x: Indexed) -> str:
        """The result, given its value for each of the indices that the output uses."""
        write, shape = self.write, sizes_of(op.shape for op in self.ops)
        axes = list(zip(*[op.output for op in self.ops], strict=True))
        plain = [axis[0].plain if len(set(axis)) == 1 else None for axis in axes]
        is_direct = all(
            self.extents[i] == size
            if i is not None
            else size == self.one and self.bounds(axis) == ((0,) * len(size),) * 2
            for i, axis, size in zip(plain, axes, shape, strict=True)
        )
        named = [i for i in plain if i is not None]
        if is_direct and len(set(named)) == len(named):
            y = self.arranged(x, plain)
            is_full = all(i in x.indices for i in self.used(axes))
            return y if is_full else write("Expand", y, self.sizes.vector(shape))

        indices = self.used(axes)
        rows = self.values([flat_offset(op.output, op.shape) for op in self.ops], indices)
        updates = self.arranged(x, indices)
        if inside := self.inside(self.strays(axes, shape), indices):
            rows = write("Where", inside, rows, write.integers(0))
            updates = write.where(inside, updates, self.identity, self.dtype)
        flat = [
            write("Reshape", self.spread(y, indices), write.integers([-1])) for y in (rows, updates)
        ]
        total = product(shape, len(self.ops))
        blank = write("Expand", self.identity, self.sizes.vector([total]))
        return self.sizes.reshape(
            write("ScatterElements", blank, *flat, reduction=self.how), [total], shape
        )


def _end(least: Array, most: Array, length: Array) -> Array:
    """The end of a slice, which may lie anywhere between these: a constant, if one will do."""
    if (most >= length).all():
        return np.full_like(least, _FAR)
    for end in least.max(), (least - length).max():  # counted from the front, or from the back
        place = np.minimum(end, length) if end >= 0 else length + end
        if ((least <= place) & (place <= most)).all():
            return np.full_like(least, end)
    return least


def _size(values: Array) -> Size:
    return tuple(values.tolist())


def write_contraction(
    write: Writer,
    sizes: Sizes,
    ops: Sequence[Contraction],
    inputs: Sequence[str],
    shapes: Sequence[Sequence[Shape]],
    dtype: DType,
) -> str:
    """The contraction, given its form and its operands' shapes at each probe."""
    if len({(len(op.extents), len(op.guards), op.aggregate) for op in ops}) > 1:
        raise ExportError("an op takes another form when a free size changes")
    first = ops[0]
    moves_only = (
        len(inputs) == 1 and not first.reduced and all(len(x.terms) < 2 for x in first.output)
    )
    # Runtimes do arithmetic on few types.
    is_narrow = dtype == dtypes.BOOL or (dtypes.is_integer(dtype) and dtype.itemsize < 4)
    working = dtypes.INT32 if is_narrow and not moves_only else dtype
    formula = _Formula(write, sizes, ops, working)
    operands = [
        formula.view(
            x if working == dtype else write.cast(x, working), at, [op.operands[n] for op in ops]
        )
        for n, (x, at) in enumerate(zip(inputs, shapes, strict=True))
    ]
    a = formula.guarded(operands[0])
    kept = formula.used(zip(*[op.output for op in ops], strict=True))
    seen = {*kept, *a.indices, *operands[-1].indices}
    if idle := [
        i for i, extent in enumerate(formula.extents) if i not in seen and extent != formula.one
    ]:
        indices = [*a.indices, *idle]  # summed over, though no operand varies along them
        a = Indexed(formula.spread(formula.arranged(a, indices), indices), indices)
    y = formula.placed(
        formula.multiplied(a, operands[1], kept) if operands[1:] else formula.reduced(a, kept)
    )
    if working == dtype:
        return y
    if first.aggregate in ("max", "min"):  # the identity must become that of the narrow type
        y = write("Clip", y, *[write.constant(end, working) for end in dtypes.extremes(dtype)])
    return write.cast(y, dtype)
