"""Reductions, running totals and statistics."""

import numpy as np
import pytest
from formulas import (
    assert_follows,
    assert_gives,
    assert_refused,
    call,
    cases,
    integers,
    normal,
    refusals,
)
from scipy import spatial, special

import gingham
from gingham import ops

X = normal(3, 10, 5)
SPOILT = np.float32([[1, np.nan, 3, np.nan], [-np.inf] * 4, [2, 7, 7, -1], [0, np.inf, 0, 1]])
BYTES = integers(100, 256, 4, 3, dtype="uint8")
FOLDS = "sum", "prod", "max", "min", "ptp", "mean", "var", "std", "median"


@cases(
    *[call(name, X, 1) for name in FOLDS],
    *[call(name, X, (0, -1), keepdims=True) for name in FOLDS],
    call("sum", X),
    call("sum", X, ()),
    call("max", X, 0, initial=0.5),
    call("prod", np.float32([[2, 0, 3], [0, 0, 5]]), 1),
    call("logsumexp", 100 * X, (0, 2), formula=special.logsumexp),
    call("cumsum", X),
    call("cumsum", X, 1),
    call("cumsum", normal(2, 1000), -1),
    call("cumprod", X, 1),
    call("cumprod", np.float32([2, 3, 0, 5, 0, 7, 1, 2, 3, 4])),
    call("diff", X, 2, 1),
    call("trapezoid", X, dx=0.5, axis=1),
    call("trapezoid", X, normal(10), axis=1),
    call("average", X, 1, abs(normal(10))),
    call("average", X, (2, 0), abs(normal(5, 3))),
    call("average", X, None, abs(X) + 1),
    call("percentile", X, 30, 1),
    *[
        call("quantile", X, (0, 0.3, 0.8, 1), (0, 1), method=method)
        for method in ("linear", "lower", "higher", "midpoint", "nearest")
    ],
    call("cdist", normal(4, 3), normal(5, 3), formula=spatial.distance.cdist),
)
def test_values_and_gradients(device, op, formula, arrays):
    assert_follows(op, formula, *arrays)


@cases(
    *[call(name, SPOILT, 1) for name in ("max", "min", "argmax", "argmin", "mean", "median")],
    *[call(name, SPOILT, 1) for name in ("any", "all", "count_nonzero", "cumsum")],
    call("logsumexp", SPOILT, 1, formula=special.logsumexp),
    call("argmax", X, keepdims=True),
    *[call(name, np.float32([-0.0, 0, 1e-45, -1e-45])) for name in ("argmax", "argmin")],
    call("argmin", BYTES, 0),
    *[call(name, BYTES, 1) for name in ("sum", "prod", "mean", "max")],
    call("cumsum", X > 0, 1),
    call("diff", X > 0),
    *[call(name, X[:, :0], 1) for name in ("sum", "prod", "any", "all", "cumsum")],
    call("var", 1e4 + normal(1000)),
)
def test_ties_integers_empty_axes_and_nan(device, op, formula, arrays):
    assert_gives(op, formula, *arrays)


@pytest.mark.parametrize("op", [ops.max, ops.min])
def test_the_extreme_of_ones_is_one_every_time(every_device, op):
    x = gingham.tensor(np.ones((1, 32, 64, 64), "float32"))
    for _ in range(10):
        np.testing.assert_array_equal(op(x, 1), np.ones((1, 64, 64)))


def test_equal_maxima_share_the_gradient(device):
    np.testing.assert_array_equal(gingham.grad(ops.max)(np.float32([7, 1, 7])), [0.5, 0, 0.5])


def test_a_nearest_quantile_that_is_halfway_takes_the_lower_as_on_jax(device):
    found = ops.quantile(np.float32([10, 20, 30]), (0.25, 0.75), method="nearest")
    np.testing.assert_array_equal(found, [10, 20])


def test_halves_are_summed_in_float32(device):
    x = np.ones(5000, "float16")  # counting in float16 stops at 2048
    assert ops.sum(x).item() == ops.cumsum(x)[-1].item() == 5000
    assert ops.mean(100 * x).item() == 100


@pytest.mark.parametrize(("length", "reverse"), [(1, False), (6, True), (11, False)])
def test_associative_scan_keeps_the_order_of_its_operands(device, length, reverse):
    def formula(x):
        step = -1 if reverse else 1
        products = [np.eye(2)]
        for matrix in x[::step]:
            products.append(products[-1] @ matrix)
        return np.stack(products[1:])[::step]

    x = normal(length, 2, 2)
    assert_follows(lambda x: ops.associative_scan(ops.matmul, x, reverse), formula, x)


def test_coinciding_points_have_no_gradient_of_distance(device):
    gradient = gingham.grad(ops.cdist)(np.float32([[1, 2]]), np.float32([[1, 2], [1, 0]]))
    np.testing.assert_array_equal(gradient, [[0, 1]])


@refusals(
    (lambda: ops.sum(X, 3), "sum: axis 3 is out of bounds"),
    (lambda: ops.max(X[:0], 0), "give `initial`"),
    (lambda: ops.argmin(X[:0], 0), "is empty"),
    (lambda: ops.average(X, 1, normal(3)), "weights of shape"),
    (lambda: ops.quantile(X, 0.5, method="hazen"), "the method is one of"),
    (lambda: ops.diff(X, -1), "non-negative"),
)
def test_refusals(mistake, message):
    assert_refused(mistake, message)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_first_extreme_of_many_short_rows(device, name):
    values = np.float32([-np.inf, -1, -0.0, 0, 1e-40, 2, np.inf, np.nan])
    x = np.random.default_rng(0).choice(values, (3, 1400, 5))
    for rows, keepdims in (x, False), (x > 0, True):
        found = getattr(ops, name)(rows, -1, keepdims)
        expected = getattr(np, name)(rows, -1, keepdims=keepdims).astype("int32")
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)
