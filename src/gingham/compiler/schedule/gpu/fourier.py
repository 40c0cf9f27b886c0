"""Fourier transforms on a GPU. A work-group takes a few lines, with a team of threads for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gingham.compiler.integers import ceil_div, power_above, power_below
from gingham.compiler.loops.builder import Builder, Integer, Pointer
from gingham.compiler.schedule.butterflies import AnyFourier, Lines, Stockham
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.compiler.schedule.gpu.routine import GpuRoutine, Groups
from gingham.graph.node import Node

MOST_LINES = 32
LOCAL_BYTES = 32 << 10  # with more, few groups would share a unit


def transform(op: AnyFourier, inputs: Sequence[Node], limits: Limits) -> Sequence[Node] | None:
    local_bytes = min(limits.local_bytes, LOCAL_BYTES)
    return GpuFourier.expand(op, inputs, local_bytes, range(1, MOST_LINES + 1))


class GpuFourier(Stockham, GpuRoutine):
    @property
    def _team(self) -> int:
        """About one thread for each butterfly."""
        return power_above(ceil_div(self.points, 8))

    def choose(self, limits: Limits) -> Groups:
        return Groups(min(limits.group_size, self._team * power_below(self.lines)))

    def write(self, code: Builder, schedule: Groups) -> int:
        team, (before, _, after) = min(self._team, schedule.group_size), self.outputs[0].shape
        count, inputs = schedule.group_size // team, len(self.operands) - 1
        member, own = code.divide(code.thread, count)
        line = (code.start + code.group) * count + own
        matrix, column = code.divide(code.minimum(line, before * after - 1), after)

        @contextmanager
        def each(stop: int) -> Iterator[Integer]:
            with code.loop(member, stop, team) as i:
                yield i
            code.barrier()

        lines, length = Lines(code, self, each, count, own), self.operands[0].shape[1]
        with each(length) as i:
            for part, array in enumerate(code.buffers[:inputs]):
                value = code.load(Pointer(array, (matrix * length + i) * after + column))
                code.store(lines.cell(i, part, inputs), value)
        lines.transform()
        length = self.outputs[0].shape[1]
        with (
            code.when(code.compare("lt", line, before * after)),
            code.loop(member, length, team) as i,
        ):
            for part, array in enumerate(code.buffers[inputs + 1 :]):
                value = code.load(lines.cell(i, part, len(self.outputs)))
                code.store(Pointer(array, (matrix * length + i) * after + column), value)
        return ceil_div(before * after, count)
