"""A stored node -> its kernels, with everything back to the previous stored nodes computed inside.

The builder asks for a node's value at a `Place`. Views only change the place, elementwise ops ask
their operands, and a stored node answers with a load. Buffers are named by their nodes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

from gingham.compiler.kernel import arithmetic
from gingham.compiler.kernel.builder import Code, Value
from gingham.compiler.kernel.ir import Index, Kernel, Load, Reduce, Store, Within
from gingham.compiler.kernel.positions import NotAffine, reshaped
from gingham.compiler.passes.normalise import is_gemm
from gingham.compiler.passes.padding import Framed
from gingham.graph import dtypes, scalar
from gingham.graph.affine import Affine, Coordinates, each_index, flat_offset
from gingham.graph.contraction import Contraction, Guard, Iota, broadcast_coordinates
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Assemble, Bitcast, Gather, Placement, Scatter, alias_root, placed
from gingham.graph.node import Cast, Constant, Elementwise, Node
from gingham.graph.sizes import Size

# A 3 x 3 window. Written out, a reduction is elementwise code, and fuses like any other.
LONGEST_UNROLLED = 9


class Place(NamedTuple):
    shape: Shape  # the node's own, or one that it is seen through
    at: Coordinates
    when: int | None = None  # where this value is false, `at` may be out of range


# Yields each (operand, place) that it needs, and is sent the value. This keeps Python's stack flat.
Recipe = Generator[tuple[Node, Place], Value, Value]


def kernels_of(node: Node, stored: set[Node]) -> list[Kernel]:
    """They fill the node's buffer, in order. `stored` grows by what proves impossible to inline."""

    def build(axes: Shape, rank: int, write: Callable[[_Builder], Store]) -> Kernel:
        return _build(axes, rank, write, stored)

    def copy(piece: Node, placement: Placement) -> Kernel:
        return build(piece.shape, len(piece.shape), lambda b: b.copy(piece, node, placement))

    rank = len(node.shape)
    match node.op:
        case Assemble(_, placements):
            return [copy(*pair) for pair in zip(node.inputs, placements, strict=True)]
        case Framed(placements=placements):
            pieces = [copy(*pair) for pair in zip(node.inputs, placements, strict=True)]
            return [*pieces, build(node.shape, rank, lambda b: b.margins(node))]
        case Scatter(_, run):
            count, width = node.inputs[2].shape
            run = run if run and count % run == 0 else count  # a shard may hold part of one
            update = build((count // run, width, run), 2, lambda b: b.scatter(node, run))
            return [copy(node.inputs[0], ((0, 1), (0, 1))), update]
        case Contraction(extents) if not _is_unrolled(node):
            return [build(extents, rank, lambda b: b.root(node))]
    return [build(node.shape, rank, lambda b: b.root(node))]


def _is_unrolled(node: Node) -> bool:
    assert isinstance(node.op, Contraction)
    terms = math.prod(node.op.extents[len(node.shape) :])
    is_short = not isinstance(terms, Size) and terms <= LONGEST_UNROLLED
    return is_short and not is_gemm(node.op, node.dtype)


def _build(axes: Shape, rank: int, write: Callable[[_Builder], Store], stored: set[Node]) -> Kernel:
    """Try with one index for each axis, then with the box split as reshapes ask."""
    whole = [(axis, size) for axis, size in enumerate(axes) if size != 1]
    factors = list(whole)
    while True:
        builder = _Builder(factors, len(axes), stored)
        try:
            store = write(builder)
        except NotAffine as obstacle:
            if obstacle.split:
                index, inner = obstacle.split
                axis, extent = factors[index]
                factors[index : index + 1] = [(axis, extent // inner), (axis, inner)]
            else:
                stored.add(builder.obstacle)
                factors = list(whole)
        else:
            parallel = sum(axis < rank for axis, _ in factors)
            return Kernel(builder.extents, parallel, tuple(builder.code.instructions), (store,))


class _Builder:
    obstacle: Node  # the last node whose coordinates were sought

    def __init__(self, factors: Sequence[tuple[int, int]], axes: int, stored: set[Node]) -> None:
        self.code, self._stored = Code(), stored
        self.extents = tuple(extent for _, extent in factors)
        box = [Affine()] * axes
        for index, (axis, extent) in zip(each_index(len(factors)), factors, strict=True):
            box[axis] = box[axis] * extent + index
        self._box = tuple(box)
        self._values: dict[tuple[Node, Place], Value] = {}

    def root(self, node: Node) -> Store:
        place = Place(node.shape, self._box[: len(node.shape)])
        value = arithmetic.encoded(self._run(self._compute(node, place)), node.dtype)
        return Store(node, flat_offset(place.at, node.shape), value.number)

    def copy(self, piece: Node, target: Node, placement: Placement) -> Store:
        value = self._run(self._value(piece, Place(piece.shape, self._box)))
        at = [axis.substitute(dict(enumerate(self._box))) for axis in placed(placement)]
        bits = arithmetic.encoded(value, target.dtype)
        return Store(target, flat_offset(at, target.shape), bits.number)

    def margins(self, node: Node) -> Store:
        assert isinstance(node.op, Framed)
        axes = zip(self._box, node.op.start, node.op.inside, strict=True)
        inside = self._inside((axis - start, size) for axis, start, size in axes)
        assert inside is not None
        zero = self.code.const(0, arithmetic.in_memory(node.dtype))
        return Store(node, flat_offset(self._box, node.shape), zero.number, (~inside).number)

    def scatter(self, node: Node, run: int) -> Store:
        assert isinstance(node.op, Scatter)
        (_, rows, updates), (part, column, within) = node.inputs, self._box
        n = part * run + within
        row = self._run(self._value(rows, Place(rows.shape, (n,))))
        value = self._run(self._value(updates, Place(updates.shape, (n, column))))
        when, shift = self._row(row, node.shape, None)
        if node.op.combine:
            before = self._load(node, column, when, shift)
            value = arithmetic.operate(node.op.combine, [before, value], node.dtype)
        return Store(node, column, arithmetic.encoded(value, node.dtype).number, when, shift)

    def _run(self, recipe: Recipe) -> Value:
        stack: list[tuple[Recipe, tuple[Node, Place] | None]] = [(recipe, None)]
        answer: Value | None = None
        while stack:
            recipe, asked = stack[-1]
            try:
                wanted = next(recipe) if answer is None else recipe.send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
                if asked:
                    self._values[asked] = finished.value
            else:
                answer = self._values.get(wanted)
                if answer is None:
                    stack.append((self._value(*wanted), wanted))
        assert answer is not None
        return answer

    def _value(self, node: Node, place: Place) -> Recipe:
        node = alias_root(node)
        if node not in self._stored or (isinstance(node.op, Constant) and node.size == 1):
            return (yield from self._compute(node, place))
        offset = flat_offset(place.at, place.shape)
        is_safe = place.when is None or (not offset.terms and offset.always_within(node.size, ()))
        return self._load(node, offset, None if is_safe else place.when, None)

    def _load(self, node: Node, offset: Affine, when: int | None, shift: int | None) -> Value:
        bits = self.code.add(Load(node, offset, arithmetic.in_memory(node.dtype), when, shift))
        return arithmetic.decoded(bits, node.dtype)

    def _coordinates(self, node: Node, place: Place) -> Coordinates:
        self.obstacle = node
        return reshaped(place.at, place.shape, node.shape, self.extents)

    def _compute(self, node: Node, place: Place) -> Recipe:
        wide = dtypes.widened(node.dtype)
        match node.op:
            case Constant():
                return self.code.const(node.op.evaluate().astype(wide).item(), wide)
            case Iota(_, value):
                at = dict(enumerate(self._coordinates(node, place)))
                return self.code.add(Index(value.substitute(at)))
            case Elementwise(name):
                values = []
                for x in node.inputs:
                    values.append((yield x, self._operand_place(x, node, place)))
                return arithmetic.operate(name, values, node.dtype)
            case Cast(dtype):
                return arithmetic.converted((yield node.inputs[0], place), dtype)
            case Bitcast(dtype):
                bits = arithmetic.encoded((yield node.inputs[0], place), node.inputs[0].dtype)
                return arithmetic.decoded(bits.bitcast(arithmetic.in_memory(dtype)), dtype)
            case Gather():
                table, rows = node.inputs
                *leading, column = self._coordinates(node, place)
                row = yield rows, Place(rows.shape, tuple(leading), place.when)
                return self._load(
                    alias_root(table), column, *self._row(row, table.shape, place.when)
                )
            case Contraction():
                return (yield from self._contract(node, node.op, place))
        return (yield node.inputs[0], place)  # an Identity, which is a copy

    def _operand_place(self, x: Node, node: Node, place: Place) -> Place:
        if x.size == node.size:
            return place
        if x.size == 1:
            return Place((), ())
        at = broadcast_coordinates(self._coordinates(node, place), x.shape)
        return Place(x.shape, at, place.when)

    def _row(self, row: Value, shape: Shape, when: int | None) -> tuple[int, int]:
        """The condition and the shift for an access to a matrix at a computed row."""
        inside = row.bitcast(dtypes.UINT32) < shape[0]
        return self._both(when, inside).number, (row * shape[1]).number

    def _both(self, when: int | None, condition: Value) -> Value:
        return condition if when is None else Value(self.code, when) & condition

    def _contract(self, node: Node, c: Contraction, place: Place) -> Recipe:
        at = self._coordinates(node, place)
        window = c.extents[len(at) :]
        if not _is_unrolled(node):
            term = yield from self._term(node, c, self._box, None)
            return self._reduce(term, c.aggregate, node.dtype)
        terms = []
        for point in itertools.product(*map(range, window)):
            indices = (*at, *[Affine((), k) for k in point])
            terms.append((yield from self._term(node, c, indices, place.when)))
        wide = dtypes.widened(node.dtype)
        total = functools.reduce(
            lambda *pair: arithmetic.operate(c.aggregate, [*pair], wide), terms
        )
        return arithmetic.rounded(total, node.dtype) if window or len(node.inputs) > 1 else total

    def _reduce(self, term: Value, op: str, dtype: dtypes.DType) -> Value:
        if dtype == dtypes.BOOL:
            on_numbers = "max" if op in ("add", "max") else "min"
            return self._reduce(term.cast(dtypes.INT32), on_numbers, dtypes.INT32).call("ne", 0)
        return arithmetic.rounded(self.code.add(Reduce(op, (term.number,), term.dtype)), dtype)

    def _term(self, node: Node, c: Contraction, point: Coordinates, when: int | None) -> Recipe:
        """One point's contribution: the aggregation's identity, if it is skipped."""
        values = dict(enumerate(point))
        ranges = c.ranges([x.shape for x in node.inputs])
        inside = self._inside((axis.substitute(values), size) for axis, size in ranges)
        if inside is not None:
            when = self._both(when, inside).number
        factors = []
        for x, at in zip(node.inputs, c.operands, strict=True):
            coordinates = tuple(axis.substitute(values) for axis in at)
            factors.append((yield x, Place(x.shape, coordinates, when)))
        wide = dtypes.widened(node.dtype)
        term = arithmetic.operate("mul", factors, wide) if len(factors) > 1 else factors[0]
        nothing = scalar.identity(c.aggregate, wide)
        is_masked = isinstance(term.instruction, Load) and term.instruction.when == when
        return (
            term if inside is None or (is_masked and nothing == 0) else term.where(inside, nothing)
        )

    def _inside(self, guards: Iterable[Guard]) -> Value | None:
        failing = [Within(*g) for g in guards if not g[0].always_within(g[1], self.extents)]
        # Outer indices first, so that the partial results stay fixed in the inner loops.
        failing.sort(key=lambda guard: guard.expression.indices[-1:])
        return functools.reduce(Value.__and__, map(self.code.add, failing)) if failing else None
