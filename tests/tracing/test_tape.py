"""`GradientTape`, against derivatives worked out by hand. Each case runs eagerly and compiled."""

import gc
import weakref

import numpy as np
import pytest

import gingham
from gingham import GradientTape, ops
from gingham.tracing.cell import Cell
from gingham.tracing.differentiate import UnconnectedWarning


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """`run(function, *numbers)`: its results as lists, with None kept."""

    def call(function, *arguments):
        arguments = [gingham.tensor(x) for x in arguments]
        found = (gingham.jit(function) if request.param == "compiled" else function)(*arguments)
        return [x if x is None else x.tolist() for x in found]

    return call


def test_by_variables_inputs_and_what_lies_between(run):
    w, unused = Cell(2.0), Cell(1.0)

    def f(x, unwatched):
        with GradientTape() as tape:
            tape.watch(x)
            h = ops.multiply(w, x)
            y = h * h * unwatched + w
        return tape.gradient(y, [h, x, w, unused, unwatched, y])

    assert run(f, 3.0, 5.0) == [60, 120, 181, None, None, 1]


def test_only_what_ran_on_the_tape_counts(run):
    w = Cell(2.0)

    def f(x):
        before = x * w
        with GradientTape(persistent=True) as tape:
            early = x * 7
            tape.watch(x)
            with tape.stop_recording():
                paused = x * w
            y = x * (before + early + paused) + ops.stop_gradient(x)
        return [*tape.gradient(y, [x, w]), tape.gradient(y * 2, x)]

    assert run(f, 3.0) == [6 + 21 + 6, None, None]


def test_a_copy_of_a_variable_is_another_variable(run):
    online, target = Cell(2.0), Cell(0.0)

    def f():
        with GradientTape() as tape:
            target.assign(online)
            y = ops.multiply(online, 3) + ops.multiply(target, 5)
            online.assign(ops.add(online, 1))
            y += ops.square(online)
        return tape.gradient(y, [online, target])

    assert run(f) == [3 + 6, 5]
    assert (online.numpy(), target.numpy()) == (3, 2)


def test_nested_tapes(run):
    w = Cell(2.0)

    def f(x):
        with GradientTape() as outer:
            outer.watch(x)
            with GradientTape() as inner:
                inner.watch(x)
                y = x**3 * w
            slope = inner.gradient(y, x)
        return [slope, *outer.gradient(slope, [x, w])]

    assert run(f, 3.0) == [54, 36, 27]


def test_options(run):
    a, b = Cell([1.0, 2.0]), Cell(3.0)

    def f():
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(a)
            y = ops.multiply(a, b)
        assert len(watched := tape.watched_variables()) == 1 and watched[0] is a
        found = tape.gradient(y, {"a": a, "b": b}, np.float32([1, 10]), "zero")
        return found["a"], found["b"]

    assert run(f) == [[3, 30], 0]


def test_jacobians(run):
    def f(x):
        with GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = x * x[:, :1]
        return tape.batch_jacobian(y, x), tape.jacobian(y, x)[1, 1], tape.jacobian(y, Cell(0.0))

    found = run(f, [[1.0, 2.0], [3.0, 4.0]])
    assert found == [[[[2, 0], [2, 1]], [[6, 0], [4, 3]]], [[0, 0], [4, 3]], None]


def test_through_a_scan_a_compiled_function_and_a_custom_gradient(run):
    w = Cell(2.0)
    steep = ops.custom_gradient(lambda x: (x, lambda g: 10 * g))
    cube = gingham.jit(lambda x: ops.scan(lambda c, _: (c * w, None), x, length=3)[0])

    def f(x):
        with GradientTape() as tape:
            y = steep(cube(x))
        return [tape.gradient(y, w)]

    assert run(f, 1.0) == [120]


def test_tensors_that_share_storage_are_told_apart():
    x = gingham.tensor(3.0)
    fixed = ops.stop_gradient(x)
    with GradientTape() as tape:
        tape.watch(x)
        y = x * fixed
    assert float(tape.gradient(y, x)) == 3


def test_python_may_look_at_values_and_a_long_episode_compiles_nothing():
    w = Cell(np.full((64, 64), 1 / 64, "f4"))
    x = gingham.tensor(np.ones((1, 64), "f4"))
    with gingham.device("cpu"), gingham.record() as record:
        with GradientTape() as tape:
            scores = []
            while len(scores) < 300:
                scores.append((x @ w)[0, len(scores) % 2])
                assert np.asarray(scores[-1]) == 1
            total = sum(scores)
            assert "300." in repr(total)
        found = tape.gradient(total, w).numpy()
    assert (found[:, :2] == 150).all() and not found[:, 2:].any()
    assert record.compiles == 0


def test_results_do_not_keep_the_recording_alive():
    w = Cell(2.0)
    with GradientTape() as tape:
        y, aside = ops.square(w), ops.exp(w)
        recording = weakref.ref(y.trace)
    tape.gradient(y, w)
    gc.collect()
    assert recording() is None
    assert float(aside) == pytest.approx(np.exp(2))


def test_an_error_in_the_block_leaves_ops_eager():
    count = Cell(0)
    with pytest.raises(KeyError), GradientTape():
        count.assign(1)
        raise KeyError
    assert ops.add(count, 1).trace is None and count.numpy() == 1


def test_misuse_is_named():
    x = gingham.tensor(1.0)
    with GradientTape() as tape:
        with pytest.raises(TypeError, match="not a ndarray"):
            tape.watch(np.ones(2))
        with pytest.raises(ValueError, match="still open"):
            tape.__enter__()
    assert tape.gradient(x, x) is None
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(x, x)


def test_grad_warns_of_a_function_that_ignores_its_argument():
    y = gingham.tensor(2.0) * 3
    with pytest.warns(UnconnectedWarning, match="GradientTape") as caught:
        assert float(gingham.grad(lambda x: y)(1.0)) == 0
    assert caught[0].filename == __file__
