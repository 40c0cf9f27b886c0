"""Do products compile to each card's matrix and dot instructions, and rows to its exchanges?

    python benchmarks/opencl/matrix_units.py [CARD ...]

`compilers.py` has the cards, and says what to install. The exit status is 1 if a kernel lacks its
instruction or spills.
"""

import sys

from compilers import CARDS, compiled

from gingham import ops
from gingham.graph.dtypes import FLOAT16, FLOAT32
from gingham.graph.node import Graph, Type
from gingham.graph.quantized import INT8
from gingham.ops.quantized import integer_matmul
from gingham.tracing.trace import Trace

PRODUCTS = [
    (lambda x, w, b: ops.maximum(x @ w + b, 0), (4096, 1024), (1024, 4096), (4096,)),
    (lambda x, y: x.T @ y, (4096, 2048), (4096, 2048)),
    (lambda x, y: x @ y.T, (2001, 1001), (2001, 1001)),
    (lambda x, w: ops.nn.conv(x, w, 1, "same"), (32, 28, 28, 128), (3, 3, 128, 128)),
]
# Polaris has no dot product, and an exchange on Intel is a plain move.
NOT_EXPECTED = {("gfx803", "dots"), ("dg2", "exchanges"), ("pvc", "exchanges")}


def program(dtype, function, *shapes):
    with Trace() as trace:
        inputs = [trace.parameter(Type(shape, dtype)) for shape in shapes]
        output = function(*inputs)
    return Graph(tuple(map(trace.node, inputs)), (trace.node(output),)), {}


def cases(limits):
    """Each is a program, and the instructions that its heaviest kernel should have."""
    yield program(FLOAT32, ops.nn.softmax, (4096, 4096)), "exchanges"
    yield program(INT8, integer_matmul, (512, 2048), (2048, 2048)), "dots"
    if unit := limits.matrix_unit:
        yield from ((program(FLOAT16, *x), "multiplies") for x in PRODUCTS)
        yield from ((program(x, *PRODUCTS[0]), "multiplies") for x in unit.dtypes[1:])


def main(*cards):
    faults = 0
    for card in cards or CARDS:
        for case, kind in cases(CARDS[card]):
            kernels = compiled(card, case)
            x = max(kernels, key=lambda x: (getattr(x, kind), x.registers))
            count, spilled = getattr(x, kind), sum(y.spilled for y in kernels)
            usage = f"{x.registers:3} registers, {spilled} bytes spilled"
            print(f"{card:8} {count:4} {kind:10} {usage}: {x.schedule}", flush=True)
            faults += spilled > 0 or not (count or (card, kind) in NOT_EXPECTED)
    sys.exit(faults > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
