"""Numbers that change between calls become data, and are not compiled again."""

import numpy as np
import pytest

import gingham
from gingham import ops
from gingham.runtime import templates
from gingham.tracing.compiled import RecompilationWarning, fused

X = np.linspace(-1, 1, 12, dtype="f4")
VALUES = [0.5, 0.25, 0.125, -0.75, 0.5]


@pytest.fixture
def cpu():
    with gingham.device("cpu"):
        yield


def decay(x, rate):
    return ops.scan(lambda c, _: (c * rate + 1, None), x, length=3)[0]


def halve_until(x, limit):
    return ops.while_loop(lambda y: ops.max(y) > abs(limit), lambda y: y / 2, x)


CASES = {
    "clip": (lambda x, v: ops.clip(x, -1.0, v), lambda x, v: np.clip(x, -1, v)),
    "two dtypes": (
        lambda x, v: x * v + (ops.arange(12) + int(64 * v)).astype("float32"),
        lambda x, v: x * v + np.arange(12) + int(64 * v),
    ),
    "scan": (decay, lambda x, v: x * v**3 + v**2 + v + 1),
    "gradient of a scan": (gingham.grad(decay), lambda x, v: np.full(12, v**3)),
    "while": (halve_until, lambda x, v: x * 2 ** np.floor(np.log2(abs(v)))),
    "cond": (
        lambda x, v: ops.cond(x[0] < 0, lambda: x + v, lambda: x * (3 * v)),
        lambda x, v: x + v,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_eager_op_compiles_twice_however_a_number_changes(device, name):
    ours, formula = CASES[name]
    for n, value in enumerate(VALUES):
        with gingham.record() as record:
            y = fused(ours)(X, value)
        np.testing.assert_allclose(y, formula(X, value), rtol=1e-6, atol=1e-6)
        assert n < 2 or record.compiles == 0


def test_a_number_given_to_jit_is_traced_again_but_compiled_twice(every_device):
    scale = gingham.jit(lambda x, v: x * np.full(12, v, "f4") if v > 0 else x)
    scale(X, 1.0), scale(X, 2.0)
    with gingham.record() as record, pytest.warns(RecompilationWarning):
        for value in range(3, 12):
            np.testing.assert_array_equal(scale(X, float(value)), X * value)
    assert record.compiles == 0
    np.testing.assert_array_equal(scale(X, 1.0), X)  # an earlier trace keeps its own number
    np.testing.assert_array_equal(scale(X, -1.0), X)


def test_a_lifted_number_leaves_the_gradient_one_forward_loop(monkeypatch):
    monkeypatch.setenv("GINGHAM_EAGER", "compile")

    def launches(rate):
        def loss(x):
            return ops.scan(lambda c, _: (ops.sin(c * rate), None), x, length=50)[0]

        with gingham.device("cpu"), gingham.record() as record:
            ops.value_and_grad(loss)(X)
        return record.launches["cpu"]

    assert launches(0.3) == pytest.approx(launches(0.4), abs=5)


def test_a_slice_that_moves_compiles_twice(cpu):
    table = np.arange(600, dtype="f4").reshape(200, 3)
    window = gingham.jit(lambda x, start: x[start : start + 4] * 2)
    with gingham.record() as record, pytest.warns(RecompilationWarning):
        for start in range(0, 196, 15):
            np.testing.assert_array_equal(window(table, start), 2 * table[start : start + 4])
    assert record.compiles == 2


def test_python_sees_each_shape_as_it_is(cpu):
    f = gingham.jit(lambda x: x[len(x) ** 2 % 7 :].sum() / len(x) if len(x) % 5 else -x.sum())
    with gingham.record() as record:
        for n in range(9, 40):
            x = np.arange(n, dtype="f4")
            np.testing.assert_allclose(f(x), f.__wrapped__(x), rtol=1e-6)
    assert record.compiles <= 7


def test_a_shape_that_holds_gets_kernels_of_its_own(cpu):
    f = gingham.jit(lambda x: x * 2)
    for n in 5, 6:
        f(np.ones(n, "f4"))
    with gingham.record() as record:
        for _ in range(templates.HOLDS_AFTER - 1):
            f(np.ones(7, "f4"))
        assert record.compiles == 0
        for _ in range(3):
            assert f(np.ones(7, "f4")).tolist() == [2] * 7
    assert record.compiles == 1


def test_far_sizes_get_programs_of_their_own(cpu):
    f = gingham.jit(lambda x: x.sum())
    with gingham.record() as record:
        for n in 10, 20, 30, 1 << 20, 1 << 19, 40:
            assert f(np.ones(n, "f4")) == n
    assert record.compiles == 3
