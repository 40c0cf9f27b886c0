"""Keras's `quantize` modes reach the cpu's quantized routines, and give what Keras computes."""

import keras
import numpy as np
import pytest

import gingham
from gingham.backends.cpu import machine

LAYERS = {
    "dense": lambda: keras.layers.Dense(250, "relu"),
    "heads": lambda: keras.layers.EinsumDense("bsd,dhk->bshk", (None, 4, 64), bias_axes="hk"),
}


@pytest.mark.skipif(not machine.host().dots, reason="no packed dot products here")
@pytest.mark.parametrize(
    ("layer", "mode", "bits"),
    [
        ("dense", "int8", 8),
        ("dense", "int4", 4),
        ("dense", "ternary", 4),
        ("heads", "int8", 8),
        ("heads", "int4", 4),
    ],
)
def test_a_mode_runs_as_one_routine(layer, mode, bits, monkeypatch, capsys):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).standard_normal((2, 3, 300), "f4")
    with gingham.device("reference"):
        model = keras.Sequential([keras.Input((None, 300)), LAYERS[layer]()])
        model.quantize(mode)
        expected = np.asarray(model(x))
    monkeypatch.setenv("GINGHAM_DEBUG", "2")
    with gingham.device("cpu"):
        model.predict_on_batch(x)
        capsys.readouterr()
        result = model.predict_on_batch(x)
    np.testing.assert_allclose(result, expected, atol=2e-5)
    kernels = capsys.readouterr().err.splitlines()
    assert sum(f"{bits}-bit tile" in line for line in kernels) == 1
    assert len(kernels) <= 5  # nothing unpacks the weights again
