"""Fourier transforms on a CPU. A task takes as many lines as a vector has lanes."""

from __future__ import annotations

from collections.abc import Sequence

from gingham.compiler.integers import ceil_div
from gingham.compiler.loops.builder import Builder, Integer, Pointer
from gingham.compiler.loops.ir import Array, Operand
from gingham.compiler.schedule.butterflies import AnyFourier, Lines, Stockham
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.compiler.schedule.cpu.nest import CpuRoutine, Scheduled, builder
from gingham.graph.axes import in_three, reshaped, swapped
from gingham.graph.fourier import Fourier
from gingham.graph.node import Node

LOCAL_BYTES = 384 << 10
MOST_LANES = 8  # with more, lines of a usual length would not fit


def transform(op: AnyFourier, inputs: Sequence[Node], machine: Machine) -> Sequence[Node] | None:
    lanes = min(machine.lanes, MOST_LANES) * 4 // inputs[0].dtype.itemsize
    if isinstance(op, Fourier):
        z = [in_three(x, op.axis) for x in inputs]
        if z[0].shape[2] != 1 and z[0].shape[2] % lanes != 0:  # columns that fill no vectors
            rows = Fourier().unpack(*map(swapped, z))
            return [reshaped(swapped(x), *inputs[0].shape) for x in rows]
    return CpuFourier.expand(op, inputs, LOCAL_BYTES, range(lanes, lanes + 1))


class CpuFourier(Stockham, CpuRoutine):
    def schedule(self, machine: Machine) -> Scheduled:
        code, (before, _, after), lanes = builder(self), self.outputs[0].shape, self.lines
        lines = Lines(code, self, lambda count: code.loop(0, count), lanes, width=lanes)
        copy, inputs = self._copy_rows if after == 1 else self._copy_columns, len(self.operands) - 1
        copy(code, lines, code.buffers[:inputs], self.operands[0].shape[1], is_input=True)
        lines.transform()
        copy(code, lines, code.buffers[inputs + 1 :], self.outputs[0].shape[1], is_input=False)
        groups = ceil_div(before * after, lanes)
        description = f"an FFT of {lanes} lines at a time"
        return Scheduled(code.finish(), groups, self.arithmetic / groups / lanes, description)

    def _copy_columns(
        self, code: Builder, lines: Lines, parts: Sequence[Array], length: int, *, is_input: bool
    ) -> None:
        after = self.outputs[0].shape[2]
        matrix, column = code.divide(code.group * self.lines, after)
        with code.loop(0, length) as i:
            for part, array in enumerate(parts):
                far = Pointer(array, (matrix * length + i) * after + column)
                near = lines.cell(i, part, len(parts))
                code.store(
                    near if is_input else far, code.load(far if is_input else near, self.lines)
                )

    def _copy_rows(
        self, code: Builder, lines: Lines, parts: Sequence[Array], length: int, *, is_input: bool
    ) -> None:
        """A square at a time. The last square overlaps, and the last task repeats the last row."""
        lanes, last = self.lines, self.outputs[0].shape[0] - 1
        starts: list[Integer] = [
            code.minimum(code.group * lanes + n, last) * length for n in range(lanes)
        ]
        for part, array in enumerate(parts):
            with code.loop(0, length, lanes) as step:
                i = code.minimum(step, length - lanes)
                far = [Pointer(array, start + i) for start in starts]
                near = [lines.cell(i + n, part, len(parts)) for n in range(lanes)]
                square = [code.load(x, lanes) for x in (far if is_input else near)]
                for to, x in zip(near if is_input else far, _transposed(code, square), strict=True):
                    code.store(to, x)


def _transposed(code: Builder, square: Sequence[Operand]) -> list[Operand]:
    """A square of vectors, transposed by exchanging corners of 1 x 1, then of 2 x 2, and so on."""
    rows, size = list(square), len(square)
    for side in (1 << n for n in range(size.bit_length() - 1)):
        upper = [lane + (size - side if lane & side else 0) for lane in range(size)]
        for n in (n for n in range(size) if not n & side):
            pair = rows[n], rows[n + side]
            rows[n] = code.shuffle(pair, upper)
            rows[n + side] = code.shuffle(pair, [lane + side for lane in upper])
    return rows
