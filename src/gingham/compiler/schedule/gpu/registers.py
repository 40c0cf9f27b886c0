"""A staged kernel whose rows stay in registers, so that each is loaded once and stored once.

A team of threads takes a row, and each member keeps the same few vectors of it through every stage.
With a team of 4 and 40 columns, the vectors go to the members like this:

    columns  0-3  4-7  8-11  12-15  16-19  20-23  24-27  28-31  32-35  36-39
    member    0    1     2     3      0      1      2      3      0      1

After a reduction every member has the total, so all else needs no other thread.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from gingham.compiler.integers import ceil_div, power_above
from gingham.compiler.kernel.ir import VECTOR, Kernel, Load, Local, StagedKernel, Store, operands
from gingham.compiler.loops.builder import Builder
from gingham.compiler.loops.ir import Operand
from gingham.compiler.schedule.accumulators import Accumulators
from gingham.compiler.schedule.gpu.coarsening import Share, shared_out
from gingham.compiler.schedule.gpu.limits import LONGEST_LOOP, Limits, longest_loop
from gingham.compiler.schedule.gpu.teams import Teams, combine
from gingham.compiler.schedule.point import Point, buffers
from gingham.graph.affine import Affine, each_index, flat_offset
from gingham.graph.sizes import has_sizes, typical

SMALLEST_GROUP = 64
USUAL_SHARE = 16  # columns for each thread
LONGEST_CODE = 4096  # instructions, once each column has its own copy

Held = dict[Hashable, Operand]  # what the thread has loaded or stored, by its place in memory


@dataclass(frozen=True)
class InRegisters:
    group_size: int
    threads: int  # for each row

    def __str__(self) -> str:
        return f"stages with each row in the registers of {self.threads} threads"


def fits(kernel: StagedKernel, limits: Limits) -> bool:
    """Whether each thread can keep to its own columns, and has room for them."""
    if not all(_is_simple(x, kernel) for x in kernel.stages) or not _passes_own_values(kernel):
        return False
    share = ceil_div(_longest(kernel), limits.group_size)
    is_short = share * sum(len(x.code) for x in kernel.stages) <= LONGEST_CODE
    has_room = share * max(1, _rows_held(kernel)) <= limits.most_accumulators
    totals = sum(max(x.code[n].dtype.itemsize, 4) for x in kernel.stages for n in x.terms)
    return is_short and has_room and 0 < totals * limits.group_size <= limits.local_bytes


def _is_simple(stage: Kernel, kernel: StagedKernel) -> bool:
    """Whether it has at most one index besides the row's, of a fixed extent, and no inner loop."""
    columns = stage.extents[len(kernel.outer) :]
    return len(columns) <= 1 and not has_sizes(columns) and longest_loop(stage) == LONGEST_LOOP


def _passes_own_values(kernel: StagedKernel) -> bool:
    """Whether all that is written is met only by the thread that writes it, or comes from there."""
    column, places, stored = len(kernel.outer), set(), set[Hashable]()
    for stage in kernel.stages:
        for x in (x for x in stage.accesses if x.buffer in kernel.written):
            is_by_column = column in x.offset.indices
            places.add((x.buffer, x.offset, stage.extents[column] if is_by_column else 1))
            is_known = isinstance(x, Store) or x.buffer in stored
            if x.when is not None or x.shift is not None or not (is_known or is_by_column):
                return False
        stored |= stage.written
    return len(places) == len(kernel.written)


def _longest(kernel: StagedKernel) -> int:
    return max(x for stage in kernel.stages for x in (1, *stage.extents[len(kernel.outer) :]))


def _rows_held(kernel: StagedKernel) -> int:
    """The most rows of values that one stage leaves for later ones."""
    column = len(kernel.outer)
    met = [{x.buffer for x in y.accesses if column in x.offset.indices} for y in kernel.stages]
    spans = (set().union(*met[:n]) & set().union(*met[n:]) for n in range(len(met)))
    return max(map(len, spans))


def choose(kernel: StagedKernel, limits: Limits) -> InRegisters:
    """Few threads for each row, so that few must meet; but enough to load whole cache lines."""
    longest, rows = _longest(kernel), typical(kernel.rows)
    code, held = sum(len(x.code) for x in kernel.stages), max(1, _rows_held(kernel))
    share = max(1, min(USUAL_SHARE, limits.most_accumulators // held, LONGEST_CODE // code))
    wanted = min(ceil_div(longest, VECTOR), max(ceil_div(limits.busy_threads, rows), 32))
    threads = min(limits.group_size, power_above(max(wanted, ceil_div(longest, share))))
    size = min(limits.group_size, max(threads, SMALLEST_GROUP), threads * power_above(rows))
    return InRegisters(size, threads)


def write(code: Builder, kernel: StagedKernel, layout: InRegisters) -> int:
    """Returns the number of groups."""
    teams, column = Teams(layout.group_size, layout.threads, along_rows=True), len(kernel.outer)
    team, member = teams.place(code)
    row = (code.start + code.group) * teams.count + team
    indices = code.unravel(row, dict(enumerate(kernel.outer))) | {column: member}
    held: Held = {}
    for stage in kernel.stages:
        own = _of_one_thread(stage, kernel, teams)
        point = Point(code, own, buffers(code), bundles=True).inner(indices)
        if own.reductions:
            totals = Accumulators(code, own)
            _compute(point, own.terms, held)
            totals.take_terms(point)
            combine(code, totals, teams, to_all=True)
            # A variable is not a value: nothing made from one would be shared between columns.
            point.values |= {n: code.frozen(x) for n, x in totals.results().items()}
        _compute(point, own.stored_values, held)
        held |= {_place(point, x): point.values[x.value] for x in own.stores}
        kept = replace(own, stores=tuple(x for x in own.stores if not isinstance(x.buffer, Local)))
        storing = Point(code, kept, point.memory, bundles=True).inner(indices)
        storing.values = point.values
        is_shared = stage.rank == column and kept.stores
        with code.when(code.below(member, 1, teams.size) if is_shared else None):
            storing.store()
    return ceil_div(kernel.rows, teams.count)


def _of_one_thread(stage: Kernel, kernel: StagedKernel, teams: Teams) -> Kernel:
    """The stage with its column index counting members, each of which does all of its columns."""
    column = len(kernel.outer)
    row = flat_offset(each_index(column), kernel.outer)
    always = (row, kernel.rows) if kernel.rows % teams.count else None
    shares = [Share(Affine())]
    if len(stage.extents) > column:
        length, whole = stage.extents[column], _whole_length(stage, kernel)
        width = VECTOR if whole % VECTOR == 0 and whole > teams.size else 1
        step, shares = teams.size * width, []
        for first in range(0, length, step):
            start = Affine.of(column) * width + first
            readable = (start, whole) if first + step > whole else None
            for value in (start + lane for lane in range(width)):
                guard = (value if length % width else start, length)
                shares.append(Share(value, guard if first + step > length else None, readable))
    return shared_out(stage, column, teams.size, shares, always)


def _whole_length(stage: Kernel, kernel: StagedKernel) -> int:
    """The stage's columns, or more if it reduces the start of rows that another stage loads."""
    column = len(kernel.outer)

    def rows(x: Kernel) -> set[Load]:
        return {
            y for n, y in enumerate(x.code) if isinstance(y, Load) and column in x.dependence[n]
        }

    own = rows(stage)
    is_plain = stage.serial and own and not any(map(operands, own))
    others = (x for x in kernel.stages if is_plain and own <= rows(x))
    return max(x.extents[column] for x in (stage, *others))


def _place(point: Point, x: Load | Store) -> Hashable:
    return x.buffer, x.offset, *[point.values[n] for n in (x.when, x.shift) if n is not None]


def _compute(point: Point, wanted: Sequence[int], held: Held) -> None:
    """Computes the values, and loads only what the thread does not hold yet."""
    for n in point.kernel.needed_for(wanted, given=list(point.values)):
        x = point.kernel.code[n]
        if isinstance(x, Load) and _place(point, x) in held:
            point.values[n] = held[_place(point, x)]
        point.hoist([n])
    loads = ((n, x) for n in point.values if isinstance(x := point.kernel.code[n], Load))
    held |= {_place(point, x): point.values[n] for n, x in loads}
