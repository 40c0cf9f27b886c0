"""A scatter of many updates, as a stable sort and a segmented reduction.

The updates' numbers are sorted by row. A thread then takes one column through a short stretch of
them, totalling each run of equal rows. A run that begins in the stretch goes to the table, so no
row has two writers. One that goes on from the stretch before is carried to the next level, which is
the same scatter again with one update for each stretch. With stretches of three:

    rows     0 0 1 | 1 1 1 | 1 2 2        level 1 carries   - | 1 | 1
    table    0   1 |       |   2          level 2 applies       1

No step depends on timing, so every run gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from gingham.compiler.integers import ceil_div, power_below
from gingham.compiler.kernel.builder import Code, Value, reindexed
from gingham.compiler.kernel.ir import Apply, Kernel, Load, Store
from gingham.compiler.kernel.routine import Routine
from gingham.compiler.loops import ir
from gingham.compiler.loops.builder import Builder, Expression, Integer, Pointer, constant
from gingham.compiler.schedule.gpu.limits import Limits, longest_loop
from gingham.compiler.schedule.gpu.routine import GpuRoutine, Groups
from gingham.compiler.schedule.gpu.sorting import merge_sort
from gingham.compiler.schedule.point import Point
from gingham.compiler.target import FEWEST_BUFFERS, Named
from gingham.graph.affine import Affine, each_index, flat_offset
from gingham.graph.dtypes import BOOL, INT32
from gingham.graph.node import Input, Type, ancestors
from gingham.graph.sizes import typical

FEWEST_SORTED = 256  # updates; a thread goes through fewer in the time of the extra launches
SHORTEST, LONGEST = 16, 64  # stretches
DROPPED = -1  # the key of an update that goes nowhere. Any other is its row's offset in the table
OWN_BUFFERS = 4  # of a level: the keys and their order, and the keys and totals that it carries


def by_sorting(scatter: Kernel, limits: Limits) -> list[Named] | None:
    """The kernels that do a scatter in parallel, or None if it is better done in order."""
    has_room = limits.most_buffers >= FEWEST_BUFFERS + OWN_BUFFERS
    keys = Type((math.prod(scatter.serial),), INT32)
    if not (has_room and typical(keys.shape[0]) > FEWEST_SORTED and (found := _updates(scatter))):
        return None
    calls: list[Named] = [(_keys(scatter), ())]
    names: tuple[Hashable, ...] = ("keys",)
    for n, node in enumerate(ancestors(merge_sort(Input(keys)(), limits))):
        if isinstance(node.op, Routine):  # each takes the keys and the order from the one before
            results = ("keys", n), ("order", n)
            calls.append((node.op, (*names, *results)))
            names = results
    return [*calls, *_levels(*found, names, limits)]


def _updates(scatter: Kernel) -> tuple[Kernel, str | None] | None:
    """A kernel that stores each bare update at row 0, and the op that would combine it."""
    ((table, column, update, when, shift),), combine = scatter.stores, None
    match scatter.code[update]:
        case Apply("add" | "mul" | "max" | "min" as op, (before, other), dtype):
            if scatter.code[before] == Load(table, column, dtype, when, shift):
                update, combine = other, op
    bare = replace(scatter, stores=(Store(table, column, update),))
    bare = reindexed(bare, scatter.extents, scatter.rank, {})
    choosing = [i for n in (when, shift) if n is not None for i in scatter.dependence[n]]
    is_by_rows = all(i >= scatter.rank for i in choosing)
    return (bare, combine) if is_by_rows and all(x.buffer != table for x in bare.loads) else None


def _keys(scatter: Kernel) -> Kernel:
    (store,), code, box = scatter.stores, Code(), each_index(len(scatter.serial))
    assert store.shift is not None
    wanted = [n for n in (store.shift, store.when) if n is not None]
    numbers = code.copy(scatter, scatter.needed_for(wanted), dict(enumerate(box, scatter.rank)))
    key = Value(code, numbers[store.shift])
    if store.when is not None:
        key = key.where(Value(code, numbers[store.when]), DROPPED)
    stores = (Store("keys", flat_offset(box, scatter.serial), key.number),)
    return Kernel(scatter.serial, len(box), tuple(code.instructions), stores)


def _levels(
    updates: Kernel, combine: str | None, keys: tuple[Hashable, ...], limits: Limits, level: int = 0
) -> Iterator[Named]:
    """`keys` names the sorted keys, and their order unless that is the updates' own."""
    (store,) = updates.stores
    count, columns = math.prod(updates.serial), math.prod(updates.parallel)
    length = max(power_below(typical(updates.points) // limits.busy_threads), SHORTEST)
    length = min(length, LONGEST, longest_loop(updates))
    if typical(count) <= LONGEST and count <= longest_loop(updates) // 2:
        length = count
    names = (*[x for x in updates.buffers if x != store.buffer], store.buffer)
    *read, table = (Type((), updates.buffers[x]) for x in names)
    stretches, carried = ceil_div(count, length), (("carried", level), ("totals", level))
    operands = (*[Type((count,), INT32)] * len(keys), *read)
    outputs = table, Type((stretches,), INT32), Type((stretches, columns), table.dtype)
    yield Level(operands, outputs, updates, names, combine, length), (*keys, *names, *carried)
    if stretches != 1:
        box = each_index(updates.rank)
        at = Affine.of(updates.rank) * columns + flat_offset(box, updates.parallel)
        code, stores = (Load(carried[1], at, table.dtype),), (store._replace(value=0),)
        totals = Kernel((*updates.parallel, stretches), updates.rank, code, stores)
        yield from _levels(totals, combine, carried[:1], limits, level + 1)


@dataclass(frozen=True)
class Level(GpuRoutine):
    """One level of the reduction. Its first result is the table, which it updates in place."""

    updates: Kernel
    names: tuple[Hashable, ...]  # of that kernel's buffers, which follow the keys
    combine: str | None
    length: int  # of a stretch

    @property
    def arithmetic(self) -> int:
        return self.updates.points * (len(self.updates.code) + 4)

    def choose(self, limits: Limits) -> Groups:
        return Groups(min(limits.group_size, 128))

    def write(self, code: Builder, schedule: Groups) -> int:
        *given, carried_keys, carried = map(Pointer, code.buffers)
        (keys, *order), own = given[: -len(self.names)], given[-len(self.names) :]
        kernel, (stretches, columns) = self.updates, self.outputs[-1].shape
        flat = (code.start + code.group) * schedule.group_size + code.thread
        stretch, column = code.divide(flat, code.size(columns))
        point = Point(code, kernel, dict(zip(self.names, own, strict=True)), bundles=False)
        with code.when(code.compare("lt", stretch, stretches)):
            first, is_later = stretch * self.length, code.compare("lt", 0, stretch)
            key = Expression(code, code.load(keys + first))
            before = Expression(code, code.load(keys + first + -1, mask=is_later))
            goes_on = key.call("eq", before) & key.call("ne", DROPPED) & Expression(code, is_later)
            with code.when(code.compare("eq", column, 0)):
                code.store(carried_keys + stretch, key.where(goes_on, DROPPED).operand)
            point = point.inner(code.unravel(column, dict(enumerate(kernel.parallel))))
            is_carried = code.variable(goes_on.operand)
            for total, row in self._runs(point, keys, order, first):
                for carries in code.either(is_carried):
                    if carries:
                        code.store(carried + flat, total)
                    else:
                        self._apply(point, row, total)
                code.assign(is_carried, constant(False, BOOL))
        return ceil_div(stretches * columns, schedule.group_size)

    def _runs(
        self, point: Point, keys: Pointer, order: list[Pointer], first: Integer
    ) -> Iterator[tuple[ir.Operand, Integer]]:
        """Totals a stretch. It yields a total and its key, in a block that ends each run."""
        code, kernel, (store,) = point.code, self.updates, self.updates.stores
        end = first + code.minimum(self.length, code.size(math.prod(kernel.serial)) - first)
        total = code.variable(constant(0, self.outputs[0].dtype))
        is_new = code.variable(constant(True, BOOL))
        with code.loop(first, end) as at:
            key = code.integer(code.load(keys + at))
            with code.when(code.compare("ne", key, DROPPED)):
                number = code.integer(code.load(order[0] + at)) if order else at
                serial = code.unravel(number, dict(enumerate(kernel.serial, kernel.rank)))
                (update,) = point.inner(serial).compute([store.value])
                if self.combine:
                    joined = code.apply(self.combine, total, update)
                    update = code.apply("where", is_new, update, joined)
                code.assign(total, update)
                is_inner = code.compare("lt", at + 1, end)
                following = code.integer(code.load(keys + at + 1, mask=is_inner))
                following = code.choose(is_inner, following, DROPPED)
                code.assign(is_new, code.compare("ne", following, key))
                with code.when(is_new):
                    yield total, key

    def _apply(self, point: Point, row: Integer, total: ir.Operand) -> None:
        code, (store,) = point.code, self.updates.stores
        place = point.memory[store.buffer] + code.affine(store.offset, point.indices) + row
        code.store(
            place, code.apply(self.combine, code.load(place), total) if self.combine else total
        )
