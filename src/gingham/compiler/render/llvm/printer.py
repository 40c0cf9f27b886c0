"""Loop IR -> one LLVM function, which `runner.ll` calls for a range of work-groups.

Local arrays lie in the calling thread's scratch memory. A variable becomes a phi wherever paths
meet.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache

from gingham.compiler.loops import ir
from gingham.compiler.render.llvm import registers
from gingham.compiler.render.llvm.registers import Register, literal, operate, splat, type_of
from gingham.compiler.render.llvm.text import Text
from gingham.graph.dtypes import BOOL, INT64

# Buffer n is at table[slots[2n]] + slots[2n + 1], and the arguments follow those in `slots`.
# A call does the work-groups from begin to end.
PARAMETERS = "ptr %table, ptr %slots, i64 %begin, i64 %end, ptr noalias %scratch"
# The start of each thread's scratch memory holds zeros, for a masked load to read instead.
ZEROS_BYTES = 8192
SINK_BYTES = 8192  # and the next part is for a masked store to write instead
NEAR_BYTES = 4096  # of each such page, before the widest vector
SCRATCH_BYTES = 512 * 1024  # the copies and sums of a GEMM's largest block take about 430 KiB
_LINE_BYTES = 64
_INDEX_OPS = {"add": "add nsw", "sub": "sub nsw", "mul": "mul nsw", "quot": "udiv"}


def render(function: ir.Function) -> str:
    return _Printer(function).source()


@lru_cache(1024)
def _constant(x: ir.Constant) -> Register:
    if len(lanes := x.lanes) > 1:
        return registers.integers(map(int, lanes), x.dtype)
    one = literal(lanes[0], x.dtype)
    return Register(f"splat ({one})", x.dtype, x.width) if x.width > 1 else one


class _Printer:
    def __init__(self, function: ir.Function) -> None:
        self._function, self._text = function, Text(PARAMETERS)
        self._values = {x.number: literal(0, INT64) for x in (function.thread, function.start)}
        self._arrays = {x.name: self._buffer(n) for n, x in enumerate(function.buffers)}
        for n, argument in enumerate(function.arguments, 2 * len(function.buffers)):
            self._values[argument.number] = Register(self._slot(n), INT64)
        self._pointers: dict[Hashable, str] = {}  # those of the enclosing blocks
        end = ZEROS_BYTES + SINK_BYTES
        for array in function.locals:
            self._arrays[array.name] = self._text.advance("%scratch", "i8", end)
            end += (array.length or 0) * array.dtype.itemsize
            end += -end % _LINE_BYTES
        assert end <= SCRATCH_BYTES
        self._sink = self._text.advance("%scratch", "i8", ZEROS_BYTES)
        self._false = Register(self._text.let("load i1, ptr %scratch"), BOOL)

    def _slot(self, n: int) -> str:
        return self._text.let(f"load i64, ptr {self._text.advance('%slots', 'i64', n)}")

    def _buffer(self, n: int) -> str:
        f, entry, start = self._text, self._slot(2 * n), self._slot(2 * n + 1)
        return f.advance(f.let(f"load ptr, ptr {f.advance('%table', 'ptr', entry)}"), "i8", start)

    def source(self) -> str:
        with self._text.loop("%begin", "%end") as groups:
            self._values[self._function.group.number] = Register(groups.index, INT64)
            self._block(self._function.body)
        return self._text.source()

    def _get(self, x: ir.Operand) -> Register:
        return _constant(x) if isinstance(x, ir.Constant) else self._values[x.number]

    def _block(self, block: Sequence[ir.Instruction]) -> None:
        f, values, outer = self._text, self._values, self._pointers
        self._pointers = dict(outer)
        for x in block:
            match x:
                case ir.Apply(result, op, (a, b), is_index=True):
                    text = f"{_INDEX_OPS[op]} i64 {self._get(a).name}, {self._get(b).name}"
                    values[result.number] = Register(f.let(text), INT64)
                case ir.Apply(result, op, operands):
                    values[result.number] = operate(f, op, result.dtype, *map(self._get, operands))
                case ir.Shuffle(result, sources, lanes):
                    values[result.number] = self._shuffle([*map(self._get, sources)], lanes)
                case ir.Load(result):
                    values[result.number] = self._load(x)
                case ir.Store():
                    self._store(x)
                case ir.Prefetch(address):  # into the second-level cache
                    levels = ("i32", 0), ("i32", 2), ("i32", 1)
                    f.call("void", "llvm.prefetch.p0", ("ptr", self._pointer(address)), *levels)
                case ir.Assign(variable, value):
                    values[variable.number] = self._get(value)
                case ir.Loop(is_entered=True):
                    self._loop(x)
                case ir.Loop():
                    enters = operate(f, "lt", BOOL, self._get(x.start), self._get(x.stop))
                    self._branch(enters, x)
                case ir.If():
                    self._branch(self._get(x.condition), x)
        self._pointers = outer

    def _shuffle(self, sources: Sequence[Register], lanes: Sequence[int]) -> Register:
        if sources[0].width > 1:
            return registers.shuffle(self._text, sources[0], lanes, *sources[1:])
        if len(sources) == 1:
            return splat(self._text, sources[0], len(lanes))
        return registers.gather_scalars(self._text, [sources[lane] for lane in lanes])

    def _changed_by(self, x: ir.Instruction) -> list[int]:
        """The variables from outside that a loop or a branch assigns."""
        assigned = (y.variable.number for y in ir.walk([x]) if isinstance(y, ir.Assign))
        return [number for number in dict.fromkeys(assigned) if number in self._values]

    def _loop(self, x: ir.Loop) -> None:
        values, changed = self._values, self._changed_by(x)
        carried = [(values[n].type, values[n].name) for n in changed]
        start, stop = self._get(x.start).name, self._get(x.stop).name
        with self._text.loop(start, stop, x.step, carried) as loop:
            values[x.index.number] = Register(loop.index, INT64)
            for n, name in zip(changed, loop.carried, strict=True):
                values[n] = values[n]._replace(name=name)
            self._block(x.body)
            loop.carried, loop.is_hot = [values[n].name for n in changed], x.hint == "hot"

    def _branch(self, condition: Register, x: ir.Loop | ir.If) -> None:
        """An `If`, or the test before a loop that may not be entered."""
        f, values = self._text, self._values
        before = {n: values[n] for n in self._changed_by(x)}
        ends = []
        for holds in f.either(condition.name):
            values |= before
            if isinstance(x, ir.If):
                self._block(x.then if holds else x.otherwise)
            elif holds:
                self._loop(x)
            ends.append({n: f"[{values[n].name}, %{f.block}]" for n in before})
        for n, old in before.items():
            values[n] = old._replace(name=f.let(f"phi {old.type} {ends[0][n]}, {ends[1][n]}"))

    def _pointer(self, address: ir.Address, mask: ir.Operand | None = None, page: str = "") -> str:
        """The first lane's pointer. Where a mask is false, it points into the spare `page`."""
        f, (array, position, displacement, *_) = self._text, address
        element = type_of(array.dtype)
        # Neighbouring accesses share the choice, if they are near enough to stay in the page.
        late = (
            displacement if not mask or 0 <= displacement * array.dtype.itemsize < NEAR_BYTES else 0
        )
        position_name = self._get(position).name if position else 0
        key = array.name, position_name, displacement - late, mask and self._get(mask).name, page
        if (pointer := self._pointers.get(key)) is None:
            pointer = f.advance(self._arrays[array.name], element, position_name)
            pointer = f.advance(pointer, element, displacement - late)
            if mask:
                pointer = f.let(f"select {self._get(mask)}, ptr {pointer}, ptr {page}")
            self._pointers[key] = pointer
        return f.advance(pointer, element, late)

    def _load(self, x: ir.Load) -> Register:
        (_, dtype, width), f = x.result, self._text
        if x.address.spread or (x.mask and x.mask.width > 1):
            return self._by_lanes("load", x, splat(f, literal(0, dtype), width))
        pointer = self._pointer(x.address, x.mask, "%scratch")
        text = f"load {type_of(dtype, width)}, ptr {pointer}, align {dtype.itemsize}"
        return Register(f.let(text), dtype, width)

    def _store(self, x: ir.Store) -> None:
        value = self._get(x.value)
        if x.address.spread or (x.mask and x.mask.width > 1):
            self._by_lanes("store", x, value)
        else:
            pointer = self._pointer(x.address, x.mask, self._sink)
            self._text.do(f"store {value}, ptr {pointer}, align {value.dtype.itemsize}")

    def _by_lanes(self, how: str, x: ir.Load | ir.Store, value: Register) -> Register:
        """An access whose lanes differ in mask or place. A load falls back on `value`."""
        f, spread, width = self._text, x.address.spread, value.width
        mask = self._get(x.mask) if x.mask else literal(True, BOOL)
        if x.mask and (spread or not isinstance(x.mask, ir.Constant)):
            # On AVX2, LLVM 22 miscompiles a mask that it can work out in advance, so this hides it.
            mask = operate(f, "xor", BOOL, mask, self._false)
        mask, address, kind = splat(f, mask, width), ("ptr", self._pointer(x.address)), "p0"
        if spread:
            lanes = f"getelementptr {type_of(value.dtype)}, ptr {address[1]}, {self._get(spread)}"
            address, kind = (f"<{width} x ptr>", f.let(lanes)), f"v{width}p0"
        verb = {"load": "gather", "store": "scatter"}[how] if spread else how
        name = f"llvm.masked.{verb}.{registers.suffix(value.dtype, width)}.{kind}"
        common = address, ("i32", value.dtype.itemsize), (mask.type, mask.name)
        if how == "load":
            return value._replace(name=f.call(value.type, name, *common, (value.type, value.name)))
        f.call("void", name, (value.type, value.name), *common)
        return value
