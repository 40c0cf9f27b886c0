"""The float32 functions that the CPU computes by its own formulas, in units of the last place."""

import math

import numpy as np
import pytest

import gingham
from gingham import ops

RNG = np.random.default_rng(0)
SIZES = 10 ** RNG.uniform(-30, 38, 20_001)  # so huge angles share vectors with small ones
NEAR_ZEROS = RNG.integers(1, 2**22, 20_000) * (math.pi / 2)
X = np.float32([*SIZES, *-SIZES[1:], *NEAR_ZEROS, *RNG.uniform(-5, 5, 40_002)])


def on_cpu(name, x):
    with gingham.device("cpu"):
        return gingham.jit(getattr(ops, name))(x).numpy()


@pytest.mark.parametrize(
    ("name", "exact", "most"),
    [
        ("sin", np.sin, 0.501),
        ("cos", np.cos, 0.501),
        ("tanh", np.tanh, 3),
        ("erf", np.vectorize(math.erf), 3),
    ],
)
def test_error(name, exact, most):
    expected = exact(X.astype("float64"))
    assert np.max(abs(on_cpu(name, X) - expected) / np.spacing(np.float32(abs(expected)))) <= most


def test_sine_keeps_the_sign_of_zero_and_has_no_value_at_infinity():
    y = on_cpu("sin", np.float32([0, -0.0, np.inf, -np.inf, np.nan]))
    assert y[:2].tobytes() == np.float32([0, -0.0]).tobytes()
    assert np.isnan(y[2:]).all()
