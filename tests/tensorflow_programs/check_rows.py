"""Each row of the table beside TensorFlow's own function, in value, dtype and gradient."""

from operator import attrgetter

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.keras import backend as K
from tensorflow.python.eager.backprop import GradientTape as TheirTape
from tensorflow_programs.row_cases import CALLS, DRAWS, OPERANDS

import gingham
from keras_gingham.src.tensorflow.table import ROWS

ASSIGNING = {"K.update", "K.update_add", "K.update_sub", "K.set_value"}


def evaluate(name, call, tensors, make):
    function = attrgetter(name[2:])(K) if name.startswith("K.") else attrgetter(name)(tf)
    names = {"f": function, "tf": tf, "np": np, "CONSTANT": make(np.int32([2, 5]))}
    return tf.nest.flatten(eval(call, names | tensors))


def with_gradients(name, call, tensors, make, tape):
    """The results, and the gradients of a sum that weighs each of their elements differently."""
    floats = [x for x in tensors.values() if x.dtype == tf.float32]
    with tape:
        tape.watch(floats)
        results = evaluate(name, call, tensors, make)
    targets = [y for y in results if y.dtype == tf.float32]
    weights = [np.cos(np.arange(np.prod(y.shape)), dtype="f4").reshape(y.shape) for y in targets]
    return results, targets and tape.gradient(targets, floats, list(map(make, weights)), "zero")


def used(call, make):
    return {k: make(x) for k, x in OPERANDS.items() if k in _names(compile(call, "", "eval"))}


def _names(code):
    inner = [n for c in code.co_consts if hasattr(c, "co_names") for n in _names(c)]
    return [*code.co_names, *inner]


def test_every_row_has_a_case():
    assert set(ROWS) <= {*CALLS, *DRAWS, *ASSIGNING}


@pytest.mark.parametrize(("name", "call"), [(n, c) for n, calls in CALLS.items() for c in calls])
def test_a_row_agrees_with_tensorflow(name, call):
    expected = with_gradients(name, call, used(call, tf.constant), tf.constant, TheirTape())
    assert not any(isinstance(x, gingham.Tensor) for x in tf.nest.flatten(expected))

    def ours(tensors):
        return with_gradients(name, call, tensors, gingham.tensor, gingham.GradientTape())

    # NumPy gives each op its meaning there. A function outside the table cannot be compiled.
    with gingham.device("reference"):
        found = gingham.jit(ours)(used(call, gingham.tensor))
        eager = evaluate(name, call, used(call, gingham.tensor), gingham.tensor)
    theirs = [tf.convert_to_tensor(x).numpy() for x in tf.nest.flatten((expected, expected[0]))]
    for a, b in zip(map(np.asarray, tf.nest.flatten((found, eager))), theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "call"), [(n, c) for n, calls in DRAWS.items() for c in calls])
def test_draws_have_tensorflows_distribution_and_are_new_at_each_step(name, call):
    tf.random.set_seed(0)
    step = gingham.jit(lambda tensors: evaluate(name, call, tensors, gingham.tensor)[0])
    theirs, ours = used(call, tf.constant), used(call, gingham.tensor)
    count = 2 if "000" in call else 300
    expected = np.array([evaluate(name, call, theirs, tf.constant)[0] for _ in range(count)])
    with gingham.device("reference"):
        found = np.array([step(ours) for _ in range(count)])
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found != found[0]).any()
    axis = None if count == 2 else 0
    error = expected.std(axis) / np.sqrt(expected.size if count == 2 else count)
    for statistic in (np.mean, np.std):
        assert (abs(statistic(found, axis) - statistic(expected, axis)) < 6 * error + 1e-5).all()


def test_assigning_rows():
    v = K.variable([1.0, 2.0])
    K.update(v, v * 2)
    K.update_add(v, [1.0, 1.0])
    K.update_sub(v, [0.5, 0.0])
    assert K.get_value(v).tolist() == [2.5, 5]
    K.set_value(v, [7, 8])
    assert K.eval(v * 1).tolist() == [7, 8]
