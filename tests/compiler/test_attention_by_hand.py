"""Attention that is written out reaches the routines, and means what it meant."""

import numpy as np
import pytest
from attention_cases import (
    however_short,  # noqa: F401
    routines,
    traced,
    with_gradients,
)
from graph_strategies import run

import gingham
from gingham import ops
from gingham.graph import recognition
from gingham.tracing.control import vectorized_map
from gingham.tracing.differentiate import remat

softmax = ops.nn.softmax
BATCH, HEADS, QUERIES, KEYS, DEPTH = 2, 3, 18, 21, 4


@pytest.fixture(scope="module")
def cpu():
    with gingham.device("cpu") as device:
        yield device


def scores(q, k):
    return q @ ops.swapaxes(k, -1, -2)


def earlier():
    return ops.tril(ops.ones((QUERIES, KEYS))) != 0


def merged_heads(q, k, v, bias, mask):
    q, k, v = (x.reshape(BATCH * HEADS, -1, DEPTH) for x in (q, k, v))
    logits = scores(q, k).reshape(BATCH, HEADS, QUERIES, KEYS) / ops.sqrt(float(DEPTH)) - bias
    return (softmax(logits).reshape(-1, QUERIES, KEYS) @ v).reshape(BATCH, HEADS, QUERIES, DEPTH)


def transposed_scores(q, k, v, bias, mask):
    weights = softmax(ops.einsum("bhjd,bhid->jbih", k, q), 0)
    return ops.swapaxes(ops.einsum("bhje,jbih->bhei", v, weights), -1, -2)


def zeroed_rows(q, k, v, bias, mask):
    return ops.where(mask, softmax(ops.where(mask, scores(q, k), -np.inf)), 0) @ v


def under_vmap(q, k, v, bias, mask):
    def one(x):
        return softmax(ops.where(mask[0], scores(x[0], k[0]) + bias, -1e9)) @ x[1]

    return vectorized_map(one, (q, v))


def in_a_scan(q, k, v, bias, mask):
    return ops.scan(lambda x, _: (softmax(scores(x, k) + bias) @ v, None), q, length=2)[0]


FUSED = {
    "matmul": lambda q, k, v, bias, mask: softmax(scores(q, k) * 0.5 + bias) @ v,
    "merged heads": merged_heads,
    "transposed scores": transposed_scores,
    "zeroed rows": zeroed_rows,
    "a fill that hides nothing": lambda q, k, v, bias, mask: (
        softmax(ops.where(mask, scores(q, k), -2.0)) @ v
    ),
    "a fill that visible scores are under": lambda q, k, v, bias, mask: (
        softmax(ops.where(earlier(), scores(q, k) + (bias - 2000), -2001.0)) @ v
    ),
    "cap, then masks": lambda q, k, v, bias, mask: (
        softmax(ops.where(~mask | ~earlier(), -1e9, 3 * ops.tanh(scores(q, k) / 3) + bias)) @ v
    ),
    "a learnt temperature": lambda q, k, v, bias, mask: (
        softmax(scores(q, k) / ops.exp(bias[:, :1, :1])) @ v
    ),
    "a huge fill, then a scale": lambda q, k, v, bias, mask: (
        softmax(ops.where(mask & (ops.arange(KEYS) < 10), scores(q, k), -1e20) / 25) @ v
    ),
    "the op with a learnt scale": lambda q, k, v, bias, mask: ops.nn.dot_product_attention(
        *[ops.swapaxes(x, 1, 2) for x in (q, k[:, :1], v[:, :1])], bias, mask, bias[:, :1, :1]
    ).transpose(0, 2, 1, 3),
    "shared queries and values": lambda q, k, v, bias, mask: softmax(scores(q[0], k)) @ v[:, :1],
    "keys as values": lambda q, k, v, bias, mask: softmax(scores(q, k)) @ k,
    "dropout": lambda q, k, v, bias, mask: (
        ops.random.dropout(ops.arange(2), softmax(scores(q, k)), 0.25) @ v
    ),
    "under vmap": under_vmap,
    "in a scan": in_a_scan,
    "rematerialised": remat(lambda q, k, v, bias, mask: softmax(scores(q, k)) @ v),
}


def with_weights(q, k, v, bias, mask):
    weights = softmax(scores(q, k) + bias)
    return weights @ v + ops.sum(weights**2, -1, keepdims=True)


def second_derivative(q, k, v, bias, mask):
    return gingham.grad(lambda q: ops.sin(softmax(scores(q, k) + bias) @ v))(q)


OTHERS = {
    "the weights are used again": with_weights,
    "a second derivative": second_derivative,
    "softmax over the queries": lambda q, k, v, bias, mask: softmax(scores(q, k), -2) @ v,
    "a bias after the softmax": lambda q, k, v, bias, mask: (softmax(scores(q, k)) + bias) @ v,
    "a scale for each key": lambda q, k, v, bias, mask: softmax(scores(q, k) * bias) @ v,
    "weights with no gradient": lambda q, k, v, bias, mask: (
        ops.stop_gradient(softmax(scores(q, k))) @ v
    ),
}


def operands():
    rng = np.random.default_rng(0)
    shapes = [(BATCH, HEADS, n, DEPTH) for n in (QUERIES, QUERIES, KEYS, KEYS)]
    mask = rng.random((BATCH, 1, QUERIES, KEYS)) < 0.6
    mask[:, :, 3] = False
    return [*[rng.normal(size=x).astype("f4") for x in (*shapes, (HEADS, QUERIES, KEYS))], mask]


QUICK = ["merged heads", "zeroed rows", "a fill that visible scores are under", "dropout"]
QUICK += ["under vmap", "the weights are used again", "a second derivative"]
QUICK += ["a huge fill, then a scale"]


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FUSED | OTHERS]
)
def test_results_and_gradients_are_those_of_the_ops_as_written(cpu, name, monkeypatch):
    function, arrays = with_gradients((FUSED | OTHERS)[name], 4), operands()
    graph = traced(function, *arrays)
    if name in FUSED:
        assert len(routines(graph, cpu)) == 2 + (name in ("in a scan", "rematerialised"))
    found = run(cpu, graph, arrays)
    monkeypatch.setattr(recognition, "recognise", lambda node: None)
    for ours, expected in zip(found, traced(function, *arrays).evaluate(*arrays), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3 if "under" in name else 5e-5)


def test_the_gradient_by_the_weights_themselves_is_still_there():
    upstream, q, k, v, _, _ = operands()

    def by_weights(q, k, v):
        with gingham.GradientTape() as tape:
            tape.watch(q)
            weights = softmax(scores(q, k))
            loss = ops.sum((weights @ v) * upstream)
        return tape.gradient(loss, [weights, q])[0]

    with gingham.device("cpu"):
        found = gingham.jit(by_weights)(q, k, v)
    np.testing.assert_allclose(found, upstream @ v.swapaxes(-1, -2), atol=1e-5)


def test_a_row_of_minus_infinity_is_still_nan(cpu):
    _, *arrays = operands()
    graph = traced(
        lambda q, k, v, _, mask: softmax(ops.where(mask, scores(q, k), -np.inf)) @ v, *arrays
    )
    assert routines(graph, cpu)
    is_nan = np.isnan(run(cpu, graph, arrays)[0])
    assert is_nan[:, :, 3].all()
    assert is_nan.sum() == BATCH * HEADS * DEPTH
