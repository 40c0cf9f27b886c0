"""Keras's attention layers reach the fused routines, and give what their own ops give."""

import keras
import numpy as np
import pytest
from attention_cases import (
    however_short,  # noqa: F401
    routines,
    traced,
)
from graph_strategies import run
from keras import layers

import gingham
from gingham import ops
from gingham.backends.cpu.device import CpuDevice
from gingham.compiler.pipeline import make_plan
from gingham.compiler.plan import memory
from gingham.graph import recognition
from gingham.tracing.differentiate import value_and_grad

LAYERS = {
    "multi-head": lambda rate: layers.MultiHeadAttention(2, 4, dropout=rate, seed=1),
    "grouped": lambda rate: layers.GroupQueryAttention(4, 4, 2, dropout=rate, seed=1),
    "Luong": lambda rate: layers.Attention(use_scale=True, dropout=rate, seed=1),
}


@pytest.fixture(autouse=True)
def on_cpu():
    with gingham.device("cpu"):
        yield


@pytest.mark.parametrize("rate", [pytest.param(0.0, marks=pytest.mark.slow), 0.25])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_without_its_scores(name, rate, monkeypatch):
    layer, rng = LAYERS[name](rate), np.random.default_rng(0)
    x, is_real = rng.normal(size=(2, 20, 8)).astype("f4"), np.arange(20) < np.array([[20], [13]])

    def arguments(x, mask):
        if name == "Luong":
            return [[x, x]], {"mask": [mask, mask]}
        return [x, x], {"query_mask": mask, "value_mask": mask}

    def step(x, mask, weights, state):
        def loss(x, weights):
            given, masks = arguments(x, mask)
            options = masks | {"use_causal_mask": True, "training": True}
            return ops.sum(ops.sin(layer.stateless_call(weights, state, *given, **options)[0]))

        return value_and_grad(loss, (0, 1))(x, weights)

    with gingham.device("reference"):
        layer(*arguments(x, is_real)[0])
    weights, state = (
        [*map(keras.ops.convert_to_numpy, y)]
        for y in (layer.trainable_variables, layer.non_trainable_variables)
    )
    arrays, count = [x, is_real, *weights, *state], len(weights)

    def graph():
        return traced(lambda x, m, *y: step(x, m, list(y[:count]), list(y[count:])), *arrays)

    fused, cpu = graph(), CpuDevice()
    kernels = routines(fused, cpu)
    assert len(kernels) == 2
    assert all(x.problem.causal for x in kernels)
    found = run(cpu, fused, arrays)
    monkeypatch.setattr(recognition, "recognise", lambda node: None)
    for ours, expected in zip(found, graph().evaluate(*arrays), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_dropout_and_masks_over_8192_positions_need_no_matrix():
    layer = layers.MultiHeadAttention(8, 16, dropout=0.1)
    layer.build((1, 8192, 16), (1, 8192, 16))
    weights, state = (
        [*map(keras.ops.convert_to_numpy, y)]
        for y in (layer.trainable_variables, layer.non_trainable_variables)
    )

    def step(x, mask, *seeds):
        options = {"value_mask": mask, "use_causal_mask": True, "training": True}
        return gingham.grad(lambda x: layer.stateless_call(weights, seeds, x, x, **options)[0])(x)

    graph = traced(step, np.zeros((1, 8192, 16), "f4"), np.ones((1, 8192), bool), *state)
    assert memory.arena(make_plan(graph, {}, CpuDevice().target), 64)[1] < 8192 * 8192
