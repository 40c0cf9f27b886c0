"""Loop IR -> a WGSL compute shader.

Buffer `n` is binding `n`. The next binding is a record of int32: a zero, the dispatch's first
work-group, and then the arguments in their usual order, but with `start` first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from inspect import signature

from gingham.compiler.loops import ir
from gingham.compiler.loops.builder import Builder, Expression
from gingham.compiler.render.statements import Printer
from gingham.compiler.render.wgsl import arrays, library, scalars
from gingham.compiler.render.wgsl.formulas import FORMULAS
from gingham.graph.dtypes import FLOAT32, INT32, DType, Number


def render(function: ir.Function) -> str:
    return WGSL(function).source()


class WGSL(Printer):
    def __init__(self, function: ir.Function) -> None:
        super().__init__(function)
        self._uses: dict[ir.Array, arrays.Uses] = defaultdict(arrays.Uses)

    def literal(self, value: Number, dtype: DType) -> str:
        return scalars.literal(value, dtype)

    def operation(self, op: str, operands: Sequence[str], source: DType, result: DType) -> str:
        return scalars.operation(op, operands, source, result)

    def quotient(self, a: str, b: str) -> str:
        return f"i32(u32({a}) / u32({b}))"

    def vector(self, lanes: Sequence[str], dtype: DType) -> str:
        return f"{scalars.vector_of(dtype)}({', '.join(lanes)})"

    def pack(self, x: ir.Pack, source: str) -> str:
        assert x.source.dtype.itemsize == x.result.width == 1
        return " | ".join(f"((u32({source}[{n}]) & 0xffu) << {8 * n})" for n in range(4))

    def exchange(self, x: ir.Exchange, value: str) -> str:
        return f"subgroupShuffleXor({value}, {x.distance}u)"

    def load(self, address: ir.Address, position: str, width: int) -> str:
        self._uses[address.array].loads.add(width)
        self._uses[address.array].is_aligned &= address.is_aligned or width == 1
        return f"load{width}_{address.array.name}({position})"

    def masked_load(self, x: ir.Load, position: str, mask: str, zero: str) -> str:
        """Both sides of a select are evaluated, so a masked load reads element 0."""
        value = self.load(x.address, f"select(0, {position}, {mask})", x.result.width)
        return f"select({zero}, {value}, {mask})"

    def store(self, address: ir.Address, position: str, value: str, width: int) -> str:
        self._uses[address.array].stores.add(width)
        self._uses[address.array].is_aligned &= address.is_aligned or width == 1
        return f"store{width}_{address.array.name}({position}, {value});"

    def barrier(self, x: ir.Barrier) -> str:
        return "storageBarrier(); " * x.orders_buffers + "workgroupBarrier();"

    def declaration(self, name: str, x: ir.Operand, value: str, *, is_variable: bool) -> str:
        kind = scalars.vector_of(x.dtype) if x.width > 1 else scalars.type_of(x.dtype)
        return f"{'var' if is_variable else 'let'} {name}: {kind} = {value}"

    def loop_pragma(self, hint: ir.Hint) -> str:
        return ""  # WGSL has none

    def source(self) -> str:
        function, body, count = self.function, self.body(), len(self.function.buffers)
        names = ["start", *[f"o{n}" for n in range(count)], *self.sizes]
        lines = []
        for n, buffer in enumerate(function.buffers):
            uses = self._uses[buffer]
            space = "storage, read_write" if uses.stores else "storage"
            lines += [f"@group(0) @binding({n})", *arrays.declared(buffer, space, uses)]
        for array in function.locals:
            lines += arrays.declared(array, "workgroup", self._uses[array])
        lines += [
            f"struct Given {{ zero: u32, first: i32, {', '.join(f'{x}: i32' for x in names)} }}",
            f"@group(0) @binding({count}) var<uniform> given: Given;",
            "var<private> zero: u32;",
            f"@compute @workgroup_size({function.group_size})",
            "fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_id) own: vec3u) {",
            "  zero = given.zero;",
            "  let group = given.first + i32(id.x); let item = i32(own.x);",
            "  " + " ".join(f"let {x} = given.{x};" for x in names),
            *body,
            "}",
        ]
        source = "\n".join(lines)
        return "\n".join([source, *library.needed_by(source, _formula), ""])


@cache
def _formula(name: str) -> str | None:
    """The WGSL function for one of the `FORMULAS`, such as `sin_f32`."""
    op = name.removesuffix("_f32")
    if op == name or op not in FORMULAS:
        return None
    code = Builder([], INT32)
    parameters = [code.value(FLOAT32) for _ in signature(FORMULAS[op]).parameters]
    result = FORMULAS[op](*[Expression(code, x) for x in parameters]).operand
    head = f"fn {name}({', '.join(f'{x}: f32' for x in parameters)}) -> f32 {{"
    return "\n".join([head, *WGSL(code.finish()).body(), f"  return {result};", "}"])
