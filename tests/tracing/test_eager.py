"""Small eager ops on `cpu`: NumPy runs them from a prepared list, and a repeat is not traced."""

import numpy as np
import pytest
from graph_strategies import (
    any_contraction,
    any_convolution,
    any_graph,
    brute_force,
    graph_of,
    whole_numbers,
)
from hypothesis import given, settings

import gingham
from gingham import ops
from gingham.backends.interpreter import Interpreter
from gingham.graph.node import Node
from gingham.tracing.cell import Cell
from gingham.tracing.compiled import fused
from gingham.tracing.replay import replaying


@pytest.fixture
def on_numpy(monkeypatch):
    monkeypatch.setenv("GINGHAM_EAGER", "auto")
    with gingham.device("cpu"):
        yield


@settings(max_examples=200)
@given(any_contraction() | any_convolution(), any_graph())
def test_the_interpreter_gives_what_a_graph_means(drawn, tangle):
    (formula, types), (graph, _) = drawn, tangle
    arrays = whole_numbers(types, 0)
    (result,) = Interpreter(graph_of(formula, types))(arrays)
    np.testing.assert_array_equal(result, brute_force(formula, arrays), strict=True)
    arrays = whole_numbers(graph.inputs, 0)
    for result, expected in zip(Interpreter(graph)(arrays), graph.evaluate(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
        assert not any(np.shares_memory(result, x) for x in arrays)


def test_a_loop_of_eager_calls_soon_builds_no_graph(on_numpy, monkeypatch):
    w = Cell(np.ones((8, 4), "f4"))

    def act(n):
        state, seed = gingham.tensor(np.full((1, 8), n, "f4")), gingham.tensor(np.uint32([n, 1]))
        scores = ops.nn.softmax(ops.nn.relu(state @ w + 1)) + ops.random.normal(seed, (1, 4))
        return ops.argmax(scores[0]), ops.random.categorical(seed, scores, 1), ops.max(w, axis=0)

    first, _ = act(5), act(6)
    monkeypatch.setattr(Node, "__init__", None)
    act(7)
    np.testing.assert_equal([x.numpy() for x in act(5)], [x.numpy() for x in first])
    w.assign(np.full((8, 4), 2, "f4"))
    assert act(5)[2].tolist() == [2] * 4


def test_equal_numbers_of_other_kinds_are_other_calls(on_numpy):
    x = gingham.tensor(np.int32([0, 3]))
    for _ in range(3):
        assert [ops.clip(x, n, 5).dtype for n in (1, 1.0)] == ["int32", "float32"]
        signs = [np.signbit(ops.full((1,), zero).numpy()[0]) for zero in (0.0, -0.0)]
        assert signs == [False, True]


def test_an_op_that_looks_at_values_does_so_at_every_call(on_numpy):
    for last in range(1, 5):
        assert ops.bincount(gingham.tensor(np.int32([0, last]))).shape == (last + 1,)


def test_an_axis_that_numpy_reads_from_a_tensor_works_at_every_call(on_numpy):
    x, axis = gingham.tensor(np.int32([4, 5])), gingham.tensor(0)
    assert [ops.transpose(x, axis).tolist() for _ in range(3)] == [[4, 5]] * 3


def test_a_call_that_falls_back_without_a_value_is_not_replayed(on_numpy):
    def doubled_if_known(x):
        try:
            return x + int(x)
        except TypeError:
            return x + 0

    op = replaying(doubled_if_known)
    assert [op(gingham.tensor(3)).item() for _ in range(3)] == [6] * 3


def test_a_users_function_is_traced_at_every_call(on_numpy):
    calls = []
    count = fused(lambda x: calls.append(x) or x + len(calls))
    assert [count(gingham.tensor(0)).item() for _ in range(4)] == [1, 2, 3, 4]


def test_an_index_out_of_range_is_refused_at_every_call(on_numpy):
    x = gingham.tensor(np.arange(6).reshape(2, 3))
    for column in (0, 1, -1):
        assert x[:, np.int32([column])].tolist() == [[column % 3], [3 + column % 3]]
    with pytest.raises(IndexError, match="Index 3 is out of range for axis 1"):
        x[:, np.int32([3])]


def test_many_error_functions_are_compiled_since_numpy_has_none(on_numpy):
    with gingham.record() as record:
        ops.erf(np.ones(50_000, "f4"))
    assert set(record.launches) == {"cpu"}
