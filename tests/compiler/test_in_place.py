"""Updates, excerpts and bounded loops cost what they touch, whatever the size of the whole."""

import numpy as np
import pytest
from graph_strategies import any_graph, graph_of_function, run, whole_numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from plan_emulator import Emulator

import gingham
from gingham import ops
from gingham.compiler.kernel import materialise
from gingham.compiler.passes import gathers
from gingham.compiler.plan import memory, order
from gingham.graph import dtypes
from gingham.graph.movement import Gather, Reshape
from gingham.graph.node import Constant, Graph
from gingham.tracing.control import vectorized_map


class Counter(Emulator):
    """Counts the points of the kernels that it runs."""

    points = 0

    def launch(self, kernel, arguments):
        self.points += kernel.points
        super().launch(kernel, arguments)

    def load(self, program):
        self.arena_bytes = memory.arena(program, 8)[1]
        return super().load(program)


def counted(function, *shapes, donations=None, dtype=dtypes.FLOAT32):
    """The device after a run, whose results have been checked against the interpreter's."""
    graph, device = graph_of_function(function, *shapes, dtype=dtype), Counter()
    arrays = whole_numbers(graph.inputs, 0)
    for found, y in zip(
        run(device, graph, arrays, donations), graph.evaluate(*arrays), strict=True
    ):
        np.testing.assert_allclose(found.ravel().astype("f8"), y.ravel().astype("f8"), 1e-5, 1e-5)
    return device


def place(at):
    return abs(at.astype("int32"))


def write(cache, new, at):
    return ops.slice_update(cache, (0, place(at), 0), new)


def add_to_row(cache, new, at):
    return write(cache, cache[:, place(at)][:, None] + new, at)


def swap(cache, new, at):
    a, b = cache[:, place(at)], cache[:, 7]
    return write(write(cache, a[:, None], ops.ones(()) * 7), b[:, None], at)


def read_both(cache, new, at):
    after = write(cache, new, at)
    return after, after[:, :5] * ops.sum(cache[:, place(at)]), cache[:, 3]


def in_a_branch(cache, new, at):
    return ops.cond(at < 9, lambda: write(cache, new, at), lambda: cache)


def in_a_loop(cache, new, at):
    def step(state):
        return state[0] + 1, add_to_row(state[1], new, state[0])

    return ops.while_loop(lambda state: state[0] < 5, step, (at * 0, cache), 1000)[1]


def on_the_last_axis(cache, new, at):
    return ops.slice_update(cache, (0, 2, place(at)), new[..., :1])


def scatter_add(cache, new, at):
    return ops.scatter_update(cache, ops.stack([place(at) * 0, place(at)])[None], new[0], "add")


UPDATES = [
    write,
    add_to_row,
    swap,
    read_both,
    in_a_branch,
    in_a_loop,
    on_the_last_axis,
    scatter_add,
]


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.BFLOAT16], ids=str)
@pytest.mark.parametrize("update", UPDATES)
def test_updating_a_variable_costs_what_it_touches(update, dtype):
    short, long = (
        counted(update, (2, n, 8), (2, 1, 8), (), donations={0: 0}, dtype=dtype) for n in (300, 900)
    )
    assert (short.points, short.arena_bytes) == (long.points, long.arena_bytes)


@pytest.mark.parametrize("update", UPDATES)
def test_updates_agree_with_the_interpreter(device, update):
    graph = graph_of_function(update, (2, 300, 8), (2, 1, 8), ())
    arrays = whole_numbers(graph.inputs, 1)
    for donations in ({0: 0}, {}):
        np.testing.assert_equal(run(device, graph, arrays, donations), graph.evaluate(*arrays))


def test_a_reader_of_the_whole_old_value_goes_first():
    def step(cache, new, at):
        return write(cache, new, at), ops.sum(cache * cache)

    assert counted(step, (2, 900, 8), (2, 1, 8), (), donations={0: 0}).arena_bytes < 2 * 900 * 8 * 4


def add_to_rows(table, rows, updates):
    return ops.scatter_update(table, rows.astype("int32")[:, None], updates, "add")


def test_adding_to_rows_that_may_repeat_widens_only_those():
    short, long = (
        counted(add_to_rows, (n, 64), (5,), (5, 64), donations={0: 0}, dtype=dtypes.BFLOAT16)
        for n in (300, 900)
    )
    assert long.points - short.points <= 600  # one integer for each row


def test_a_narrow_row_with_many_updates_is_rounded_once(device):
    table, rows = np.full((99, 8), 256, dtypes.BFLOAT16), np.int32([0, 7, 0, 99, 7, 0, 0, -200])
    found = gingham.jit(add_to_rows)(table, rows, np.ones((8, 8), dtypes.BFLOAT16))
    table[0], table[7] = 260, 258
    np.testing.assert_array_equal(found, table)


def each_step(count, step, state):
    return ops.scan(lambda state, i: (step(i, state), None), state, ops.arange(count))[0]


def fill(x):
    def step(i, rows):
        return ops.slice_update(rows, (i, 0), ops.tanh(x[i] + rows[i - 1])[None])

    return each_step(len(x), step, ops.zeros(x.shape, x.dtype))


def two_rows(x):
    return each_step(len(x), lambda i, h: ops.tanh(h + x[i] * x[i - 1]), x[0])


def columns(x):
    turned = x.reshape(2, len(x), -1)
    return each_step(len(x), lambda i, h: ops.tanh(h + turned[:, i, ::2]), turned[:, 0, ::2])


def windows(x):
    return each_step(len(x), lambda i, h: ops.tanh(h + x[i : i + 2]), x[:2])


def made_inside(x):
    return each_step(len(x), lambda i, h: ops.tanh(h + (2 * x[::-1])[i]), x[0])


def nested(x):
    def outer(i, h):
        return each_step(2, lambda j, h: ops.tanh(h + x[2 * i + j]), h)

    return each_step(len(x) // 2, outer, x[0])


def bounded(x):
    def step(state):
        return state[0] + 1, ops.tanh(state[1] + x[state[0]] + ops.sin(x)[state[0]])

    return ops.while_loop(lambda state: state[0] < len(x), step, (0, x[0]), 200)[1]


@pytest.mark.parametrize("loop", [fill, two_rows, columns, windows, made_inside, nested, bounded])
def test_a_loop_over_rows_and_its_gradient_are_linear(loop):
    step = ops.value_and_grad(lambda x: ops.sum(loop(x)))
    short, long = (counted(step, (n, 512)).points for n in (10, 30))
    assert long < 3.3 * short


@pytest.mark.parametrize(("dtype", "large"), [("float32", 2**24), ("bfloat16", 256)])
def test_a_loops_sum_is_finished_before_it_joins_a_large_total(dtype, large):
    def step(total, term):
        return total + each_step(100, lambda i, so_far: so_far + term, ops.zeros((), dtype))

    assert gingham.jit(step)(ops.full((), large, dtype), ops.ones((), dtype)).item() == large + 100


def test_the_gradient_of_a_table_that_a_loop_makes(device):
    def weighted(x):
        return each_step(3, lambda i, total: total * 10 + ops.sum((x * x).T[i]), 0.0)

    x = np.arange(6, dtype="f4").reshape(2, 3)
    np.testing.assert_array_equal(gingham.jit(gingham.grad(weighted))(x), 2 * x * [100, 10, 1])


def grow(x, bound):
    return ops.while_loop(lambda y: y < 100, lambda y: y * 1.5, x, maximum_iterations=bound)


def test_a_bounded_loop_leaves_early():
    forward = [counted(lambda x, n=n: grow(x * x + 1, n), ()).points for n in (20, 10**6, 10**30)]
    assert len(set(forward)) == 1
    backward = counted(gingham.grad(lambda x: grow(x * x + 1, 10**6)), ())
    assert backward.points < 2000 and backward.arena_bytes < 10_000


@pytest.mark.parametrize(("bound", "passes"), [(0, 0), (3, 3), (65, 12), (10**9, 12)])
def test_the_gradient_of_a_bounded_loop(device, bound, passes):
    value, slope = gingham.jit(ops.value_and_grad(lambda x: grow(x, bound)))(np.float32(1))
    assert value.item() == slope.item() == 1.5**passes


def test_a_bounded_loop_has_a_gradient_of_its_gradient_and_in_a_batch():
    def power(x):
        return ops.while_loop(lambda y: y < 100, lambda y: y * x, x, maximum_iterations=70)

    def each(xs):
        return ops.sum(vectorized_map(power, xs))

    with gingham.device("reference"):
        assert gingham.grad(gingham.grad(power))(np.float32(3)).item() == 20 * 3**3
        assert gingham.grad(each)(np.float32([3, 11])).tolist() == [5 * 3**4, 22]


EXCERPTS = {
    "columns": lambda x, at: x[:, at],
    "first columns of rows": lambda x, at: x[at, :8],
    "rows of first columns": lambda x, at: x[:, :70][at],
    "rows of a cast": lambda x, at: x.astype("float16")[at],
    "rows of a scaled table": lambda x, at: ops.take(ops.exp(x) * x[:, :1] + x[0], at, 0),
    "rows of a transpose": lambda x, at: x.T[at],
    "rows of a reversal": lambda x, at: x[::-1][at],
    "rows across axes": lambda x, at: x.T.reshape(-1, 12)[at],
}


@pytest.mark.parametrize("name", EXCERPTS)
def test_a_gather_does_not_compute_its_whole_table(name):
    device = counted(lambda x, at: EXCERPTS[name](x, at.astype("int32")), (200, 300), (4,))
    assert device.points < 200 * 300 / 10


@st.composite
def any_updates(draw):
    """A function of three tables that updates, reads and mixes them, in loops and branches too."""

    def block(depth):
        kinds = ["write", "write", "add", "mix", "turn"] + ["cond", "scan", "while"] * (depth < 2)
        steps = []
        for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3)):
            inner = [
                block(depth + 1) for _ in range({"cond": 2, "scan": 1, "while": 1}.get(kind, 0))
            ]
            steps.append((kind, draw(st.tuples(*[st.integers(0, 2)] * 3)), inner))
        return steps

    def apply(steps, xs):
        xs = list(xs)
        for kind, (to, a, b), inner in steps:
            x, y, at = xs[a], xs[b], place(xs[b][0, 0]) % 4
            if kind == "write":
                xs[to] = ops.slice_update(x, (at, 0), y[3 - at][None] + 1)
            elif kind == "add":
                xs[to] = ops.scatter_update(x, ops.stack([at, at])[:, None], y[:2], "add") % 9
            elif kind in ("mix", "turn"):
                xs[to] = x if a == b else x - y if kind == "mix" else x.T
            elif kind == "cond":
                xs = ops.cond(at < 2, *[lambda s=s, xs=xs: apply(s, xs) for s in inner])
            else:

                def step(i, carry, xs=xs, body=inner[0], to=to):  # one table is an invariant
                    return apply(body, [*carry[:to], xs[to], *carry[to:]])[:2]

                if kind == "scan":
                    xs[a], xs[b] = each_step(2, step, [x, y])
                else:
                    loop = (lambda s: s[0] < 2), (lambda s, f=step: (s[0] + 1, f(*s)))
                    xs[a], xs[b] = ops.while_loop(*loop, (0, [x, y]))[1]
        return xs

    steps, donors = block(0), draw(st.permutations([0, 1, 2]))
    graph = graph_of_function(lambda *xs: apply(steps, xs), *[(4, 4)] * 3)
    outputs = graph.outputs[: draw(st.integers(1, 3))]
    return Graph(graph.inputs, outputs), dict(
        enumerate(donors[: draw(st.integers(0, len(outputs)))])
    )


@pytest.mark.parametrize("examples", [60, pytest.param(600, marks=pytest.mark.slow)])
def test_sharing_buffers_changes_no_result(monkeypatch, examples):
    for module in (materialise, order):
        monkeypatch.setattr(module, "LARGEST_COPIED", 4)
    monkeypatch.setattr(gathers, "SMALLEST_TABLE", 4)

    @settings(max_examples=examples)
    @given(any_updates())
    def check(case):
        graph, donations = case
        arrays = whole_numbers(graph.inputs, 0)
        found = run(Emulator(), graph, arrays, donations)
        np.testing.assert_equal(found, graph.evaluate(*arrays))

    check()


def test_a_gather_through_any_ops_picks_the_same_rows(monkeypatch):
    monkeypatch.setattr(gathers, "SMALLEST_TABLE", 0)
    monkeypatch.setattr(gathers, "LEAST_SAVING", 0)

    @settings(max_examples=100)
    @given(any_graph(), st.data())
    def check(tangle, data):
        graph, x = tangle[0], tangle[0].outputs[0]
        width = data.draw(st.sampled_from([n for n in range(1, x.size + 1) if x.size % n == 0]))
        rows = Constant.of(np.int32([[0, -1, 3], [x.size // width - 1, x.size // width, 1]]))()
        graph = Graph(graph.inputs, (Gather()(Reshape((x.size // width, width))(x), rows),))
        arrays = whole_numbers(graph.inputs, 0)
        np.testing.assert_equal(run(Emulator(), graph, arrays), graph.evaluate(*arrays))

    check()
