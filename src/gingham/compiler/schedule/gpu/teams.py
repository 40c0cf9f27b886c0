"""`Teams`: the threads of a work-group that share one output's reduction, and how they meet.

Neighbouring threads read neighbouring addresses. So where a row is reduced, a team's threads are
neighbours, and where a column is, neighbours take different outputs. With groups of 8 and teams of
4:

    rows     output 0 0 0 0 1 1 1 1        columns  output 0 1 0 1 0 1 0 1
             member 0 1 2 3 0 1 2 3                 member 0 0 1 1 2 2 3 3

Members of one subgroup exchange their totals, and the rest meet in local memory. The order is
always the same.
"""

from __future__ import annotations

from dataclasses import dataclass

from gingham.compiler.loops.builder import Builder, Integer
from gingham.compiler.schedule.accumulators import Accumulators
from gingham.compiler.schedule.gpu.coarsening import Coarsening

FAN_IN = 16  # totals that a thread adds between two barriers


@dataclass(frozen=True)
class Teams:
    """How a work-group's threads share its outputs."""

    group_size: int
    size: int = 1  # of a team
    along_rows: bool = False
    coarsening: Coarsening = Coarsening()  # noqa: RUF009

    @property
    def count(self) -> int:
        """The teams in one group, each with an output."""
        return self.group_size // self.size

    def place(self, code: Builder) -> tuple[Integer, Integer]:
        """This thread's team, and its number in the team."""
        if self.along_rows or self.size == 1:
            return code.divide(code.thread, self.size)
        return code.divide(code.thread, self.count)[::-1]

    def __str__(self) -> str:
        outputs = self.coarsening.outputs
        if self.size == 1:
            return f"a thread for each {f'{outputs} outputs' if outputs > 1 else 'output'}"
        line = "row" if self.along_rows else "column"
        return f"{self.size} threads for each {f'{outputs} {line}s' if outputs > 1 else line}"


def combine(code: Builder, totals: Accumulators, teams: Teams, *, to_all: bool = False) -> None:
    """Leaves the totals of the whole team with its first member, or with all of them."""
    stride = 1 if teams.along_rows else teams.count  # threads from one member to the next
    merged = _exchange(code, totals, teams, stride)
    active = holders = teams.size // merged
    if holders == 1:
        return
    member = teams.place(code)[1]
    rank, rest = code.divide(member, merged)
    holds, step = code.below(rest, 1, merged), stride * merged
    own = [code.local("totals", x.dtype, teams.group_size) + code.thread for x in totals.variables]
    while active > 1:
        with code.when(holds, code.below(rank, active, holders)):
            for place, total in zip(own, totals.variables, strict=True):
                code.store(place, total)
        code.barrier()
        fan_in = min(active, FAN_IN)
        active //= fan_in
        if to_all and active == 1:  # each does the same sum, so no barrier need follow
            places, conditions = [place + member * -stride for place in own], []
            for place, total in zip(places, totals.variables, strict=True):
                code.assign(total, code.load(place))
        else:
            places, conditions = own, [holds, code.compare("lt", rank, active)]
        with code.when(*conditions), code.loop(1, fan_in, hint="unrolled") as other:
            totals.take([code.load(place + other * (active * step)) for place in places])


def _exchange(code: Builder, totals: Accumulators, teams: Teams, stride: int) -> int:
    """Combines the totals within subgroups. Returns how many neighbouring members now agree."""
    width, merged = code.subgroups.size if code.subgroups else 1, 1
    if teams.group_size % width or any(x.dtype.itemsize != 4 for x in totals.variables):
        return merged
    while merged < teams.size and merged * stride < width:
        totals.take([code.exchange(x, merged * stride) for x in totals.variables])
        merged *= 2
    return merged
