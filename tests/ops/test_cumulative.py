"""Prefix scans, over several blocks and with their gradients."""

import numpy as np
import pytest
from formulas import assert_close, assert_follows, assert_gives, call, cases, integers, normal

import gingham
from gingham import ops
from gingham.ops import cumulative

OWN = (cumulative, None)
WITH_ZEROS = np.float32([[2, 0, 3, 0, 5, 1, 2, 1, 3], [1, 2, 3, 2, 0, 2, 1, 4, 0]])


def logcumsumexp(x, axis):
    return np.logaddexp.accumulate(x, axis)


@cases(
    call("cumsum", integers(-9, 9, 2, 4500), 1),
    call("cumsum", integers(-9, 9, 300, 515), 0),
    call("cumsum", integers(0, 2**40, 70, dtype="int64")),
    call("cumsum", integers(0, 255, 70, dtype="uint8"), dtype="uint8"),
    call("cumsum", normal(0, 9), 1),
    call("cumprod", normal(9, 0), 1),
    call("cumprod", normal(2, 20) > -1, 1, dtype="bool"),
)
def test_values(device, op, formula, arrays):
    assert_gives(op, formula, *arrays, tolerance=0)


@cases(
    call("cumprod", WITH_ZEROS, 1),
    pytest.param(
        lambda x: cumulative.cummax(x, 1)[0],
        lambda x: np.maximum.accumulate(x, 1),
        [normal(2, 20, 3)],
        id="cummax",
    ),
    call("cumprod", 1 + normal(270, 3) / 20, 0),
    call("logcumsumexp", normal(2, 2100) * 30, 1, formula=logcumsumexp, within=OWN),
)
def test_values_and_gradients(device, op, formula, arrays):
    assert_follows(op, formula, *arrays)


def test_a_long_sum_does_not_drift(device):
    x = np.full(1_000_000, 0.1, "float32")
    assert_gives(ops.cumsum, np.cumsum, x, tolerance=3e-6)


def test_second_derivative_of_cumprod(device):
    slopes = gingham.grad(lambda x: ops.sum(ops.cumprod(x)))  # of a + ab + abc
    assert_close(gingham.grad(lambda x: slopes(x)[0])(np.float32([2, 0, 5])), [0, 6, 0])


def test_logcumsumexp_passes_over_masked_elements(device):
    x = np.float32([-np.inf, -np.inf, 1, -np.inf, 1])
    assert_gives(cumulative.logcumsumexp, np.logaddexp.accumulate, x)
    slopes = gingham.grad(lambda x: cumulative.logcumsumexp(x)[-1])(x)
    assert_close(slopes, [0, 0, 0.5, 0, 0.5])


@pytest.mark.parametrize(
    ("op", "places"),
    [(cumulative.cummax, [0, 0, 2, 3, 3, 5, 5]), (cumulative.cummin, [0, 1, 1, 1, 4, 5, 5])],
)
def test_running_extremes_prefer_nan_and_then_the_later(device, op, places):
    x = np.float32([2, 1, 2, 3, 1, np.nan, 9])
    assert_gives(op, lambda x: (x[places], np.array(places)), x, tolerance=0)
