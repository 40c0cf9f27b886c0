"""A processor, as the few numbers that schedules depend on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """The caches are the least of today's desktop cores, and are never read from the system.

    Blocking follows from them, and so does the order of a sum. A larger cache loses little.
    """

    triple: str
    cpu: str
    features: str
    lanes: int  # float32 in a vector register
    spare_registers: int  # vector registers, less those that a multiply-add needs for itself
    dots: tuple[str, ...] = ()  # the loop IR's packed dot products that it has instructions for
    converts_halves: bool = False  # from float16
    line_bytes: int = 64
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 32 << 20  # shared by the cores


# The first row whose features the processor has: (features, lanes, spare registers).
_VECTOR_UNITS = [
    ({"avx512f"}, 16, 31),
    ({"avx", "fma"}, 8, 15),
    ({"avx"}, 8, 14),
    ({"aarch64"}, 4, 26),  # of 32, since LLVM loads several of A ahead
    ({"arm64"}, 4, 26),
    (set(), 4, 13),
]
# Likewise: (features, lanes, dot products).
_INTEGER_UNITS = [
    ({"avx512vnni"}, 16, ("dot_u8",)),
    ({"avx512bw"}, 16, ("dot_u7", "dot_pair")),
    ({"avxvnni"}, 8, ("dot_u8",)),
    ({"avx2"}, 8, ("dot_u7", "dot_pair")),
    ({"ssse3"}, 4, ("dot_u7", "dot_pair")),
    ({"dotprod"}, 4, ("dot_i8",)),
    ({"arm64", "apple"}, 4, ("dot_i8",)),  # macOS lists no features, and every such Mac has it
]


def describe(triple: str, cpu: str, features: str) -> Machine:
    """The machine that LLVM knows by these three strings."""
    has = {*triple.split("-")[:2], *[x[1:] for x in features.split(",") if x.startswith("+")]}
    _, lanes, spare_registers = next(row for row in _VECTOR_UNITS if row[0] <= has)
    dots = next((row[2] for row in _INTEGER_UNITS if row[0] <= has and row[1] == lanes), ())
    converts_halves = not has.isdisjoint({"f16c", "avx512f", "aarch64", "arm64"})
    return Machine(triple, cpu, features, lanes, spare_registers, dots, converts_halves)
