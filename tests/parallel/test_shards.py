"""Any graph, divided in any way, gives what the interpreter gives for the whole of it."""

import itertools
from functools import partial

import numpy as np
import pytest
from graph_strategies import any_contraction, any_convolution, any_graph, graph_of, whole_numbers
from hypothesis import given, settings
from hypothesis import strategies as st

import gingham
from gingham import ops
from gingham.graph.composite import Composite
from gingham.graph.node import Graph, Type
from gingham.parallel import propagation, shards, shares
from gingham.parallel.communicator import Communicator, Endpoint
from gingham.parallel.sharding_rules import Rows, Split
from gingham.tracing import trees
from gingham.tracing.trace import Trace


def check(graph, arrays, given_shardings, edges, tolerance=0):
    """Gives the first shard's graph."""
    communicator, batch = Communicator([None] * (len(edges) - 1)), edges[-1]
    sharded, graphs, jobs = propagation.propagate(graph, given_shardings, batch), [], []
    for n, (start, stop) in enumerate(itertools.pairwise(edges)):
        rows = Rows(start, stop, batch)
        own = [
            x.take(rows.span(x.shape[at.axis]), at.axis) if at else x
            for x, at in zip(arrays, given_shardings, strict=True)
        ]
        graphs.append(shards.shard(sharded, rows, Endpoint(communicator, n)))
        jobs.append(partial(graphs[-1].evaluate, *own, np.zeros(1, "i4")))
    for *results, _ in communicator.run(jobs):
        for result, expected in zip(results, graph.evaluate(*arrays), strict=True):
            assert result.dtype == expected.dtype
            np.testing.assert_allclose(result, expected, tolerance, tolerance, strict=True)
    return graphs[0]


@settings(max_examples=300)
@given(
    any_graph().map(lambda case: case[0])
    | (any_contraction() | any_convolution()).map(lambda case: graph_of(*case)),
    st.sampled_from([(0, 1, 2), (0, 2, 3), (0, 1, 2, 3), (0, 1, 4)]),
    st.randoms(use_true_random=False),
)
def test_random_graphs(graph, edges, random):
    def any_layout(x):
        axes = [Split(n) for n, size in enumerate(x.shape) if size and size % edges[-1] == 0]
        return random.choice(axes or [None])

    check(graph, whole_numbers(graph.inputs, 0), [*map(any_layout, graph.inputs)], edges)


def divided(function, *shapes):
    """The first argument is a batch of 7. Gives the first shard's graph, which has 2 rows."""
    with Trace(reused=True) as trace:
        inputs = [trace.parameter(Type(shape, np.dtype("f4"))) for shape in shapes]
        outputs = trees.tensors(function(*inputs))[0]
    graph = Graph(tuple(map(trace.node, inputs)), tuple(map(trace.node, outputs)))
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "f4") for shape in shapes]
    return check(graph, arrays, [Split(0), *[None] * (len(shapes) - 1)], (0, 2, 6, 7), 1e-4)


def exchanges(graph):
    return [x for x in graph.nodes if isinstance(x.op, shards.Collective)]


def touches_the_whole_batch(graph):
    return any(size % 7 == 0 for x in graph.nodes for size in x.shape if size)


def recurrent(x, w, b):
    def step(state, item):
        state = ops.tanh(item + state @ w + b)
        return state, state

    return ops.sum(ops.scan(step, ops.zeros((7, 4)), ops.transpose(x, (1, 0, 2)))[1] ** 2)


def dropping(x, w, b):
    return ops.mean(ops.random.dropout(ops.sum(b).astype("int32"), x @ w + b, 0.5) ** 2)


def embedding(x, w, b):
    return ops.sum((ops.take(w, (abs(x) * 2).astype("int32") % 4, axis=0) + b) ** 2)


def branching(x, w, b):
    return ops.sum(ops.cond(b[0] > 0, lambda: x @ w + b, lambda: ops.tanh(x @ w) * b) ** 2)


@pytest.mark.parametrize("loss", [recurrent, dropping, embedding, branching])
def test_gradients_cross_in_one_exchange_and_no_shard_does_anothers_rows(loss):
    graph = divided(gingham.grad(loss, (1, 2)), (7, 5, 4), (4, 4), (4,))
    assert len(exchanges(graph)) == 1
    assert not touches_the_whole_batch(graph)


def test_batch_normalisation_exchanges_only_its_statistics():
    def loss(x, w):
        mean, variance = ops.nn.moments(x @ w, (0, 1))
        return ops.sum(ops.tanh(ops.nn.batch_normalization(x @ w, mean, variance, -1)))

    graph = divided(gingham.grad(loss, 1), (7, 5, 3), (3, 4))
    assert max(part.size for x in exchanges(graph) for part in x.inputs) == 3 * 4


def test_a_while_loop_keeps_to_its_own_rows():
    def halved(x):
        more, step = (lambda at: at[0] < 3), (lambda at: (at[0] + 1, at[1] / 2))
        return ops.sum(ops.while_loop(more, step, (0, x))[1])

    assert not touches_the_whole_batch(divided(halved, (7, 3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.T,  # as a contrastive loss does
        lambda x: ops.sort(x, axis=0),
        lambda x: x * x[::-1],
        lambda x: ops.any(x > 1, axis=0),
        lambda x: ops.max(x.astype("float16"), axis=0),
        lambda x: ops.scan(lambda total, row: (total + row, total), x[0], x)[1],
        lambda x: ops.scan(lambda y, _: (y - ops.mean(y * y, axis=0), None), x, length=3)[0],
    ],
)
def test_what_mixes_the_rows_is_still_right(function):
    divided(function, (7, 3))


def test_a_full_bucket_leaves_before_the_backward_pass_is_over(monkeypatch):
    def loss(x, first, second):
        return ops.sum(ops.tanh(ops.tanh(x @ first) @ second))

    monkeypatch.setattr(shards, "BUCKET_BYTES", 4 * 5 * 6)
    graph = divided(gingham.grad(loss, (1, 2)), (7, 3), (3, 5), (5, 6))
    sent = exchanges(graph)[0]
    assert [x.shape for x in sent.inputs[1:]] == [(5, 6)]
    assert len(sent.op.types) == 1  # only the token comes back, so it does not wait
    assert all(x.age > sent.age for x in graph.nodes if x.shape == (3, 5))


def test_a_shard_that_fails_releases_the_others():
    communicator = Communicator([None, None])

    def wait():
        communicator.start(0, 0, Split(0), np.zeros(1))()

    with pytest.raises(ZeroDivisionError):
        communicator.run([wait, lambda: 1 / 0])
    assert communicator.run([lambda: 1, lambda: 2]) == [1, 2]


def test_measured_shares_follow_the_speeds(capsys):
    split = shares.Shares(["fast", "slow"], ["opencl:0", "cpu"], notifies=True)
    assert split.are_being_measured
    split.learn((32, 32), (1.0, 1.05))
    assert split.counts(64) == (32, 32)
    split.learn((32, 32), (1.0, 3.0))
    assert (split.counts(64), split.counts(2)) == ((48, 16), (1, 1))
    assert "48 on opencl:0, 16 on cpu" in capsys.readouterr().err


@pytest.mark.parametrize("bad", [[], [1, 0], [1, float("nan")], "equal", ["1", "2"], 2])
def test_bad_shares_are_refused(bad):
    with pytest.raises(ValueError, match="positive number for each device"):
        gingham.parallel.set_shares(bad)


def test_sorts_scans_and_transforms_stay_whole_on_each_shard():
    def rows(x):
        return ops.sum(ops.cumsum(ops.sort(ops.rfft(x)[0]), 1)), ops.cumsum(x, 0)

    graph = divided(rows, (7, 200))
    operands = {x.inputs[0].shape for x in graph.nodes if isinstance(x.op, Composite)}
    assert operands == {(2, 200), (2, 101), (7, 200)}


def test_attention_stays_fused_on_each_shard():
    def loss(x, keys, bias):
        weights = ops.nn.softmax(x @ keys.T + bias)
        return ops.sum(ops.sin(ops.random.dropout(ops.arange(2), weights, 0.5) @ x[:, :3]))

    graph = divided(gingham.grad(loss, (1, 2)), (7, 5, 4), (3, 4), (5, 3))
    composites = [x for x in graph.nodes if isinstance(x.op, Composite)]
    assert [type(x.op).__name__ for x in composites] == ["Attention", "AttentionGradient"]
    assert {x.inputs[0].shape for x in composites} == {(2, 5, 4)}
    assert not touches_the_whole_batch(graph)
