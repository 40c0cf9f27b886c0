"""The routine for quantized products on a CPU. It unpacks the weights in registers.

A lane holds one column, and its word of the weights holds several terms. One work-group takes a
block of rows through one panel of columns:

    for each tile of its rows
      for each group of terms
        for each word: unpack it, and multiply it into the tile's sums
        add to the tile's totals: (sums + offset * sum of the activations) * scale * step
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gingham.compiler.integers import ceil_div
from gingham.compiler.loops.builder import Expression, Integer, Pointer, constant
from gingham.compiler.loops.ir import Operand, Variable
from gingham.compiler.schedule.cpu import nest
from gingham.compiler.schedule.cpu.machine import Machine
from gingham.compiler.schedule.cpu.nest import CpuRoutine, Scheduled
from gingham.graph import dtypes, sizes
from gingham.graph.dtypes import BFLOAT16, FLOAT32, INT32, DType

PANEL_VECTORS = 2
MOST_ROWS = 8  # of a tile, since each needs an integer register
IN_FLIGHT = 8  # sums, to hide the latency of a multiply-add
PREFETCHED_BYTES = 2048  # ahead of the weights in use
_TERMS = {"mad": 1, "dot_pair": 2, "dot_u7": 4, "dot_u8": 4, "dot_i8": 4}


class Format(NamedTuple):
    """How the weights are stored, and the operation of the loop IR that multiplies them.

    A word is unpacked into one or more pieces, each of which is an operand of `op`.
    """

    op: str
    bits: int
    word: DType

    @property
    def depth(self) -> int:
        """The terms in a word."""
        return 8 * self.word.itemsize // self.bits

    @property
    def pieces(self) -> int:
        return self.depth // _TERMS[self.op]

    @property
    def is_signed(self) -> bool:
        return self.bits == 8 and self.op in ("mad", "dot_i8")

    @property
    def activations(self) -> DType:
        return FLOAT32 if self.op == "mad" else np.dtype(f"i{4 // _TERMS[self.op]}")

    @property
    def temporaries(self) -> int:
        """The registers that a tile needs for a product, for constants, and for whole words."""
        unpacking = 1 + PANEL_VECTORS if self.pieces > 1 else 0
        return unpacking + {"dot_pair": 1, "dot_u7": 2}.get(self.op, 0)

    def place(self, term: int) -> int:
        """The lowest bit of a term, such that one shift and one mask give a piece."""
        piece, within = divmod(term, _TERMS[self.op])
        return piece * self.bits + within * 8


@dataclass(frozen=True)
class QuantizedGemm(CpuRoutine):
    """The product in int32 if it has only two operands, both integers, and otherwise in float32.

    `names` says which of these operands it has:

    - activations: (rows, groups, terms), and weights: (panels, groups, words, columns)
    - scales and offsets: (panels, groups, 1, columns)
    - steps and sums: (rows, groups, 1)
    """

    names: tuple[str, ...]
    format: Format

    @property
    def arithmetic(self) -> int:
        return 2 * math.prod(self.operands[0].shape) * self.outputs[0].shape[1]

    @cached_property
    def buffers(self) -> dict[Hashable, DType]:
        """The activations and the weights are read a word at a time."""
        found = [x.dtype for x in (*self.operands, *self.outputs)]
        found[0] = FLOAT32 if self.format.op == "mad" else INT32
        found[1] = dtypes.unsigned(BFLOAT16) if found[1] == BFLOAT16 else self.format.word
        return dict(enumerate(found))

    def schedule(self, machine: Machine) -> Scheduled:
        return _Writer(self, machine).scheduled()


class _Writer:
    def __init__(self, routine: QuantizedGemm, machine: Machine) -> None:
        self.code = code = nest.builder(routine)
        self.format, self.machine, self.lanes = routine.format, machine, machine.lanes
        self.memory = dict(zip((*routine.names, "result"), map(Pointer, code.buffers), strict=True))
        self.rows = routine.operands[0].shape[0]
        self.panels, self.groups, _, self.nr = routine.operands[1].shape
        self.words = routine.operands[0].shape[2] // self.format.depth
        self.row_words = self.groups * self.words * self.format.pieces  # of the activations
        free = machine.spare_registers - PANEL_VECTORS - self.format.temporaries
        self.mr = min(MOST_ROWS, free // PANEL_VECTORS)
        if not isinstance(self.rows, sizes.Size):
            self.mr = ceil_div(self.rows, ceil_div(self.rows, self.mr))

    def scheduled(self) -> Scheduled:
        code, mr = self.code, self.mr
        # A block of the activations stays in the second-level cache while the panels pass.
        block_rows = mr * max(2, self.machine.l2_bytes // 2 // (4 * self.row_words * mr))
        block, panel = code.divide(code.group, self.panels)
        stop = code.minimum((block + 1) * block_rows, self.rows)
        with code.loop(block * block_rows, stop, mr, is_entered=True) as first:
            self._lowest_tile(self._heights(), first, panel)
        blocks = ceil_div(self.rows, block_rows)
        cycles = (self.rows / blocks + 2) * self.row_words * PANEL_VECTORS / 2
        description = f"{self.format.bits}-bit tile, {mr} x {self.nr} by {self.format.op}"
        return Scheduled(code.finish(), blocks * self.panels, cycles, description)

    def _heights(self) -> list[int]:
        """Those of the tiles that are written. A tile too high for its rows repeats the last."""
        if isinstance(self.rows, sizes.Size):
            return sorted({1, ceil_div(self.mr, 2), self.mr})
        return sorted({self.rows % self.mr or self.mr, self.mr})

    def _lowest_tile(self, heights: Sequence[int], first: Integer, panel: Integer) -> None:
        code, (height, *higher) = self.code, heights
        if not higher:
            return self._tile(height, first, panel)
        for is_enough in code.either(code.compare("le", self.rows, first + height)):
            self._lowest_tile([height] if is_enough else higher, first, panel)
        return None

    def _tile(self, height: int, first: Integer, panel: Integer) -> None:
        code, result = self.code, self.memory["result"]
        rows = [first + r for r in range(height)]
        if isinstance(self.rows, sizes.Size):
            rows = [code.minimum(row, self.rows - 1) for row in rows]
        totals: Sequence[Sequence[Operand]]
        if self.groups == 1:
            totals = self._scaled(self._sums(rows, panel, 0), rows, panel, 0)
        else:
            variables = self._zeros(height, FLOAT32)
            with code.loop(0, self.groups) as group:
                parts = self._scaled(self._sums(rows, panel, group), rows, panel, group)
                for pair in zip(variables, parts, strict=True):
                    for total, part in zip(*pair, strict=True):
                        code.assign(total, code.apply("add", total, part))
            totals = variables
        for r, row in enumerate(rows):
            start = result + (row * self.panels + panel) * self.nr
            for n, vector in enumerate(totals[r]):
                code.store(start + n * self.lanes, vector)

    def _zeros(self, height: int, dtype: DType) -> list[list[Variable]]:
        zero = constant(0, dtype, self.lanes)
        return [[self.code.variable(zero) for _ in range(PANEL_VECTORS)] for _ in range(height)]

    def _sums(self, rows: Sequence[Integer], panel: Integer, group: Integer) -> list[list[Operand]]:
        """The tile's sums over one group. A low tile keeps several, and takes them by turns."""
        code, form, activations = self.code, self.format, self.memory["activations"]
        ways = max(1, IN_FLIGHT // (len(rows) * PANEL_VECTORS))
        sums = [self._zeros(len(rows), activations.array.dtype) for _ in range(ways)]
        word_bytes = self.nr * form.word.itemsize
        wanted = max(ceil_div(ways, form.pieces), self.machine.line_bytes // word_bytes)
        # LLVM would regroup the integer sums of a high tile, and run out of registers.
        unroll = math.gcd(wanted, self.words) if form.op == "mad" or ways > 1 else 1
        weights = self.memory["weights"] + (panel * self.groups + group) * (self.words * self.nr)
        starts = [row * self.row_words + group * (self.words * form.pieces) for row in rows]
        with code.loop(0, self.words, unroll, hint="hot") as first:
            for line in range(0, unroll * word_bytes, self.machine.line_bytes):
                ahead = (PREFETCHED_BYTES + line) // form.word.itemsize
                code.prefetch(weights + (first * self.nr + ahead))
            for step in range(unroll * form.pieces):
                word, piece = divmod(step, form.pieces)
                at = weights + (first + word) * self.nr
                bs = [self._piece(at + n * self.lanes, piece) for n in range(PANEL_VECTORS)]
                for start, row_sums in zip(starts, sums[step % ways], strict=True):
                    a = code.load(activations + (start + first * form.pieces + step))
                    for b, total in zip(bs, row_sums, strict=True):
                        code.assign(total, code.apply(form.op, a, b, total))
        found: list[list[Operand]] = [[*row] for row in sums[0]]
        for other in sums[1 : unroll * form.pieces]:
            pairs = zip(found, other, strict=True)
            found = [[code.apply("add", *xs) for xs in zip(*pair, strict=True)] for pair in pairs]
        return found

    def _piece(self, at: Pointer, piece: int) -> Operand:
        """A vector of words, unpacked to one operand of the format's operation."""
        form, x = self.format, Expression(self.code, self.code.load(at, self.lanes))
        if form.word == BFLOAT16:
            return (x.cast(dtypes.UINT32) << 16).bitcast(FLOAT32).operand
        if form.pieces > 1:
            places = map(form.place, range(_TERMS[form.op]))
            mask = sum(((1 << form.bits) - 1) << place for place in places)
            bits = x.bitcast(dtypes.UINT32)
            x = ((bits >> piece * form.bits if piece else bits) & mask).bitcast(INT32)
        return x.cast(FLOAT32 if form.op == "mad" else INT32).operand

    def _scaled(
        self, sums: list[list[Operand]], rows: Sequence[Integer], panel: Integer, group: Integer
    ) -> list[list[Operand]]:
        """What one group adds to the result."""
        code, memory = self.code, self.memory

        def by_column(name: str, n: int) -> Operand:
            start = (panel * self.groups + group) * self.nr
            return code.load(memory[name] + (start + n * self.lanes), self.lanes)

        def finished(x: Operand, row: Integer, n: int) -> Operand:
            x, at = code.cast(x, memory["result"].array.dtype), row * self.groups + group
            if "offsets" in memory:
                x = code.apply("mad", code.load(memory["sums"] + at), by_column("offsets", n), x)
            elif "sums" in memory:
                x = code.apply("add", x, code.load(memory["sums"] + at))
            if "scales" in memory:
                x = code.apply("mul", x, by_column("scales", n))
            return code.apply("mul", x, code.load(memory["steps"] + at)) if "steps" in memory else x

        pairs = zip(rows, sums, strict=True)
        return [[finished(x, row, n) for n, x in enumerate(vectors)] for row, vectors in pairs]
