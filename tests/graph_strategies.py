"""Random contractions and graphs for Hypothesis, and what a contraction means, by brute force."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gingham.graph import contraction, dtypes, scalar
from gingham.graph.affine import Affine, each_index
from gingham.graph.contraction import Contraction, Iota
from gingham.graph.movement import Assemble, Gather, Reshape, Scatter
from gingham.graph.node import Graph, Input, Type
from gingham.tracing import trees
from gingham.tracing.trace import Trace

SMALL = st.sampled_from([1, 2, 2, 3, 3, 4, 5, 7, 0])
# Around the vector widths and tile sizes, so that every tail is met.
WIDE = st.sampled_from([1, 3, 7, 8, 16, 17, 33, 70])


def run(device, graph, arrays, donations=None):
    storages = [device.upload(np.array(x)) for x in arrays]
    results = device.compile(graph, donations or {})(storages)
    return [np.array(s.read(y.type)) for s, y in zip(results, graph.outputs, strict=True)]


def whole_numbers(types, seed):
    """Small whole numbers: every order of summation gives the same bits."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-3, 4, x.shape).astype(x.dtype) for x in types]


def brute_force(c, arrays):
    dtype = arrays[0].dtype
    result = np.full(c.shape, scalar.identity(c.aggregate, dtype), dtype)
    points = np.array(list(itertools.product(*map(range, c.extents))), int)
    points = points.reshape(math.prod(c.extents), len(c.extents))

    def values(axis):
        return sum((k * points[:, i] for i, k in axis.terms), np.full(len(points), axis.constant))

    accesses = [(c.output, c.shape), *zip(c.operands, [x.shape for x in arrays], strict=True)]
    kept = np.ones(len(points), bool)
    for axis, size in [*c.guards, *[g for pair in accesses for g in zip(*pair, strict=True)]]:
        kept &= (values(axis) >= 0) & (values(axis) < size)
    points = points[kept]
    flat = [
        np.ravel_multi_index([values(axis) for axis in at], shape)
        if at and len(points)
        else 0 * values(Affine())
        for at, shape in accesses
    ]
    terms = math.prod(x.reshape(-1)[at] for x, at in zip(arrays, flat[1:], strict=True))
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    combine[c.aggregate].at(result.reshape(-1), flat[0], terms)
    return result


@st.composite
def any_contraction(draw):
    """Any affine coordinates at all, on the output too."""
    extents = tuple(draw(st.lists(SMALL, max_size=4)))

    def coordinate():
        indices = draw(st.sets(st.sampled_from(range(len(extents))), max_size=2)) if extents else ()
        terms = tuple((i, draw(st.sampled_from([1, 1, 1, 2, 3, -1, -2]))) for i in sorted(indices))
        return Affine(terms, draw(st.sampled_from([0, 0, 0, -1, 1, 2])))

    def access():
        at = tuple(coordinate() for _ in range(draw(st.integers(0, 3))))
        slack = st.sampled_from([1, 1, 1, 0, 2])
        return at, tuple(max(0, axis.bounds(extents)[1] + draw(slack)) for axis in at)

    aggregate = draw(st.sampled_from(["add", "add", "add", "max", "min"]))
    operands = [access() for _ in range(draw(st.integers(1, 2)) if aggregate == "add" else 1)]
    output, shape = access()
    guards = tuple((coordinate(), draw(st.integers(1, 4))) for _ in range(draw(st.integers(0, 1))))
    formula = Contraction(
        extents, shape, output, tuple(at for at, _ in operands), guards, aggregate
    )
    dtype = draw(st.sampled_from([dtypes.FLOAT32, dtypes.FLOAT32, dtypes.INT32]))
    return formula, [Type(shape, dtype) for _, shape in operands]


@st.composite
def any_convolution(draw):
    """Strided, dilated, padded and grouped; forward, or either of its gradients."""
    batch, groups = draw(SMALL), draw(st.sampled_from([1, 1, 1, 2, 19]))
    inputs, filters = (1, 1) if groups == 19 else (draw(SMALL | WIDE), draw(WIDE))
    n, g, c, o = each_index(4)
    extents, rows, taps, pixels, image = [batch, groups, inputs, filters], [], [], [], []
    for _ in range(draw(st.integers(0, 2))):
        y, k = Affine.of(len(extents)), Affine.of(len(extents) + 1)
        extents += [draw(st.integers(1, 5)), draw(st.integers(1, 3))]
        pixel = y * draw(st.integers(1, 3)) + k * draw(st.integers(1, 2)) - draw(st.integers(0, 2))
        rows, taps, pixels = [*rows, y], [*taps, k], [*pixels, pixel]
        image.append(max(1, pixel.bounds(extents)[1] + draw(st.integers(-1, 2))))
    accesses = [
        ((n, *rows, g * filters + o), (batch, *extents[4::2], groups * filters)),
        ((n, *pixels, g * inputs + c), (batch, *image, groups * inputs)),
        ((*taps, c, g * filters + o), (*extents[5::2], inputs, groups * filters)),
    ]
    (output, shape), *operands = draw(st.permutations(accesses))
    formula = Contraction(tuple(extents), shape, output, tuple(at for at, _ in operands))
    return formula, [Type(shape, dtypes.FLOAT32) for _, shape in operands]


def graph_of(formula, types):
    inputs = tuple(Input(x)() for x in types)
    return Graph(inputs, (formula(*inputs),))


def graph_of_function(function, *shapes, dtype=dtypes.FLOAT32):
    with Trace(reused=True) as trace:
        inputs = [trace.parameter(Type(shape, dtype)) for shape in shapes]
        outputs = trees.tensors(function(*inputs))[0]
    return Graph(tuple(map(trace.node, inputs)), tuple(map(trace.node, outputs)))


@st.composite
def any_graph(draw):
    """A tangle of ops on whole numbers, with outputs written over inputs where they fit."""
    shape = draw(st.sampled_from([(4, 6), (2, 3, 4), (6, 20), (3, 34), (12, 12), (5,), (2, 2, 18)]))
    inputs = tuple(Input(Type(shape, dtypes.FLOAT32))() for _ in range(draw(st.integers(1, 3))))
    nodes = list(inputs)
    for _ in range(draw(st.integers(1, 14))):
        x = draw(st.sampled_from(nodes[::-1]))
        alike = [y for y in nodes if y.size == x.size]
        other = Reshape(x.shape)(draw(st.sampled_from(alike)))
        new = draw(st.sampled_from(_STEPS))(draw, x, other)
        nodes.append(new.call("min", 50).call("max", -50) if draw(st.booleans()) else new)
    outputs = (nodes[-1], *draw(st.lists(st.sampled_from(nodes), max_size=3)))
    free, donations = list(range(len(inputs))), {}
    for n, y in enumerate(outputs):
        if free and y.shape == shape and draw(st.booleans()):
            donations[n] = free.pop(draw(st.integers(0, len(free) - 1)))
    return Graph(inputs, outputs), donations


def check_random_programs(device, contractions, examples):
    @settings(max_examples=examples)
    @given(contractions, any_graph())
    def check(drawn, tangle):
        formula, types = drawn
        arrays = whole_numbers(types, 0)
        (result,) = run(device, graph_of(formula, types), arrays)
        np.testing.assert_array_equal(result, brute_force(formula, arrays))
        graph, donations = tangle
        arrays = whole_numbers(graph.inputs, 0)
        np.testing.assert_equal(run(device, graph, arrays, donations), [*graph.evaluate(*arrays)])

    check()


def _elementwise(draw, x, y):
    return x.call(draw(st.sampled_from(["add", "sub", "max"])), y)


def _exact(draw, x, y):
    return draw(st.sampled_from([-x, x.call("abs"), (x * 8) / 4, (x / 2).call("floor"), x * 1 + 0]))


def _select(draw, x, y):
    return (x * 2).where(x < y, y.call("relu"))


def _reshape(draw, x, y):
    rows = draw(st.sampled_from([n for n in range(1, x.size + 1) if x.size % n == 0]))
    return Reshape((rows, x.size // rows))(x)


def _transpose(draw, x, y):
    order, box = draw(st.permutations(range(len(x.shape)))), each_index(len(x.shape))
    shape = tuple(x.shape[n] for n in order)
    return Contraction(x.shape, shape, tuple(box[n] for n in order), (box,))(x)


def _slide(draw, x, y):
    steps = st.sampled_from([(1, 0), (1, -1), (1, 1), (2, 0), (-1, 3)])
    at = [i * step + start for i in each_index(len(x.shape)) for step, start in [draw(steps)]]
    return contraction.view(x, x.shape, at)


def _reduce(draw, x, y):
    kept = tuple(1 if draw(st.booleans()) else size for size in x.shape)
    box = each_index(len(x.shape))
    output = contraction.broadcast_coordinates(box, kept)
    total = Contraction(x.shape, kept, output, (box,), (), draw(st.sampled_from(["add", "max"])))(x)
    return y - total if draw(st.booleans()) else total


def _product(draw, x, y):
    shape = (x.size // x.shape[-1], x.shape[-1])
    a, b = (Reshape(shape)(z.call("min", 3).call("max", -3)) for z in (x, y))
    i, j, k = each_index(3)
    return Contraction((shape[1], *shape[::-1]), (shape[1],) * 2, (i, j), ((k, i), (k, j)))(a, b)


def _concatenate(draw, x, y):
    rest = ((0, 1),) * (len(x.shape) - 1)
    placements = ((*rest, (0, 1)), (*rest, (x.shape[-1], 1)))
    return Assemble((*x.shape[:-1], 2 * x.shape[-1]), placements)(x, y) if x.size < 500 else x


def _by_rows(draw, x, y):
    table, updates = (Reshape((x.size // x.shape[-1], x.shape[-1]))(z) for z in (x, y))
    rows = contraction.view(updates, table.shape[:1], (Affine.of(0), Affine())).astype(dtypes.INT32)
    combine = draw(st.sampled_from(["gather", None, "add", "max"]))
    return Gather()(table, rows) if combine == "gather" else Scatter(combine)(table, rows, updates)


def _count(draw, x, y):
    return x + Iota(x.shape, Affine.of(draw(st.integers(0, len(x.shape) - 1))))().astype(x.dtype)


_STEPS = [_elementwise, _elementwise, _select, _reshape, _transpose, _slide, _reduce, _reduce]
_STEPS += [_product, _concatenate, _by_rows, _count, _exact]
