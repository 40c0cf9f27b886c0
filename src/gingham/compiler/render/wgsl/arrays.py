"""How an array lies in memory, and the WGSL functions that load from it and store to it.

WGSL cannot view one array as two types. So it is declared as vectors only where every vector is
aligned and none is stored in part. Narrow integers are packed in words. Where neighbouring threads
may share one, they store by atomic operations that leave the other bytes alone.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gingham.compiler.integers import ceil_div
from gingham.compiler.kernel.ir import VECTOR
from gingham.compiler.loops.ir import Array
from gingham.compiler.render.wgsl.scalars import type_of, vector_of, wrapped
from gingham.graph.dtypes import DType


@dataclass
class Uses:
    """Of one array, by one shader."""

    loads: set[int] = field(default_factory=set)  # their widths
    stores: set[int] = field(default_factory=set)
    is_aligned: bool = True  # every vector


def declared(array: Array, space: str, uses: Uses) -> list[str]:
    """The array's declaration, and its accessors. One in local memory is never packed."""
    name, dtype, length = array.name, array.dtype, array.length or 0
    types = {1: type_of(dtype), VECTOR: vector_of(dtype)}
    is_by_vectors = uses.is_aligned and VECTOR in uses.loads | uses.stores and 1 not in uses.stores
    if dtype.itemsize < 4 and not length:
        element, loads, stores = _packed(name, dtype, uses, is_by_vectors=is_by_vectors)
    elif is_by_vectors:
        element, length = types[VECTOR], ceil_div(length, VECTOR)
        loads = {1: f"{name}[i >> 2][i & 3]", VECTOR: f"{name}[i >> 2]"}
        stores = {VECTOR: f"{name}[i >> 2] = x;"}
    else:
        element, loads, stores = types[1], {1: f"{name}[i]"}, {1: f"{name}[i] = x;"}
    if VECTOR not in loads:
        loads[VECTOR] = _vector(dtype, [f"load1_{name}(i + {n})" for n in range(VECTOR)])
        stores[VECTOR] = " ".join(f"store1_{name}(i + {n}, x[{n}]);" for n in range(VECTOR))
        uses = Uses(uses.loads and uses.loads | {1}, uses.stores and uses.stores | {1})
    return [
        f"var<{space}> {name}: array<{element}{f', {length}' if length else ''}>;",
        *[
            f"fn load{n}_{name}(i: i32) -> {types[n]} {{ return {loads[n]}; }}"
            for n in sorted(uses.loads)
        ],
        *[
            f"fn store{n}_{name}(i: i32, x: {types[n]}) {{ {stores[n]} }}"
            for n in sorted(uses.stores)
        ],
    ]


def _vector(dtype: DType, lanes: list[str]) -> str:
    return f"{vector_of(dtype)}({', '.join(lanes)})"


def _packed(
    name: str, dtype: DType, uses: Uses, *, is_by_vectors: bool
) -> tuple[str, dict[int, str], dict[int, str]]:
    count, bits = 4 // dtype.itemsize, 8 * dtype.itemsize
    is_shared, ones = bool(uses.stores) and not is_by_vectors, f"{2**bits - 1:#x}u"
    word, shift = f"{name}[u32(i) / {count}]", f"(u32(i) % {count} * {bits})"

    def element(word: str, shift: object) -> str:
        return wrapped(f"{type_of(dtype)}({word} >> {shift})", dtype)

    loads = {1: element(f"atomicLoad(&{word})" if is_shared else word, shift)}
    if is_by_vectors:
        words = [f"{name}[u32(i) / {count} + {n}]" for n in range(VECTOR // count)]
        lanes = [element(x, n * bits) for x in words for n in range(count)]
        parts = [f"((u32(x[{n}]) & {ones}) << {n % count * bits})" for n in range(VECTOR)]
        each = [f"{x} = {' | '.join(parts[n * count :][:count])};" for n, x in enumerate(words)]
        return "u32", loads | {VECTOR: _vector(dtype, lanes)}, {VECTOR: " ".join(each)}
    store = f"""
  let mask = {ones} << {shift};
  let bits = (u32(x) << {shift}) & mask;
  atomicAnd(&{word}, bits | ~mask);
  atomicOr(&{word}, bits);
"""
    return "atomic<u32>" if is_shared else "u32", loads, {1: store}
