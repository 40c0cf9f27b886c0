"""Do 16-bit products compile to each card's matrix instruction, and rows to its exchanges?

    python benchmarks/opencl/matrix_units.py [CARD ...]

`compilers.py` has the cards, and says what to install. The exit status is 1 if a kernel lacks its
instruction or spills.
"""

import sys

from compilers import CARDS, compiled

from gingham import ops
from gingham.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from gingham.graph.node import Graph, Type
from gingham.tracing.trace import Trace

PRODUCTS = [
    (lambda x, w, b: ops.maximum(x @ w + b, 0), (4096, 1024), (1024, 4096), (4096,)),
    (lambda x, y: x.T @ y, (4096, 2048), (4096, 2048)),
    (lambda x, y: x @ y.T, (2001, 1001), (2001, 1001)),
    (lambda x, w: ops.nn.conv(x, w, 1, "same"), (32, 28, 28, 128), (3, 3, 128, 128)),
]


def program(dtype, function, *shapes):
    with Trace() as trace:
        inputs = [trace.parameter(Type(shape, dtype)) for shape in shapes]
        output = function(*inputs)
    return Graph(tuple(map(trace.node, inputs)), (trace.node(output),)), {}


def main(*cards):
    faults = 0
    for card in cards or CARDS:
        unit = CARDS[card].matrix_unit
        programs = [program(FLOAT32, ops.nn.softmax, (4096, 4096))]
        programs += [program(FLOAT16, *x) for x in PRODUCTS if unit]
        programs += [program(BFLOAT16, *PRODUCTS[0])] * bool(unit and BFLOAT16 in unit.dtypes)
        for n, x in enumerate(compiled(card, *programs)):
            is_product = hasattr(x.schedule, "unit")
            if is_product or not n:
                count = x.multiplies if is_product else x.exchanges
                found = f"{count:3} {'multiplies' if is_product else 'exchanges '}"
                usage = f"{x.registers:3} registers, {x.spilled} bytes spilled"
                print(f"{card:8} {found} {usage}: {x.schedule}", flush=True)
                faults += x.spilled > 0 or not (
                    count or (not n and CARDS[card].subgroups.spelling == "intel")
                )
    sys.exit(faults > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
