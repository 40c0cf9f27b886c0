"""Programs written for TensorFlow, under `install_backend(tensorflow=True)`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.keras import backend as K
from tensorflow_programs import training

import gingham
from gingham.backends.device import DeviceError
from gingham.runtime.execute import HostOpWarning
from keras_gingham.src.tensorflow.function import UncompiledWarning

pytestmark = pytest.mark.filterwarnings(
    "error::keras_gingham.src.tensorflow.function.UncompiledWarning"
)


@pytest.fixture(scope="module")
def on_tensorflow():
    settings = os.environ | {"KERAS_BACKEND": "tensorflow", "GINGHAM_TENSORFLOW": "0"}
    printed = subprocess.check_output([sys.executable, training.__file__], env=settings)
    found = json.loads(printed.splitlines()[-1])
    assert found["backend"] == "tensorflow"
    return found


@pytest.mark.parametrize("name", ["VAE", "GAN"])
@pytest.mark.parametrize("mode", ["cpu", "eager", "opencl:0"])
def test_five_steps_give_tensorflows_losses(name, mode, on_tensorflow, find_device, monkeypatch):
    monkeypatch.setenv("GINGHAM_STRICT", "1")
    device = find_device("cpu" if mode == "eager" else mode)
    with gingham.device(device), gingham.record() as record:
        found = training.losses(getattr(training, name)(), run_eagerly=mode == "eager")
    np.testing.assert_allclose(found, on_tensorflow[name], rtol=1e-4, atol=1e-4)
    assert not record.host_ops
    assert set(record.launches) <= ({"cpu", "reference"} if device == "cpu" else {device})


def test_the_functions_stay_tensorflows_on_its_tensors_and_in_pipelines():
    from tensorflow.nn import relu

    assert isinstance(relu(tf.ones(2)) + tf.random.normal([2]), tf.Tensor)
    assert isinstance(relu(gingham.tensor(1.0)), gingham.Tensor)
    assert isinstance(tf.ones(2) - gingham.tensor(1.0), gingham.Tensor)
    double = tf.function(lambda x: 2 * x if x > 0 else x - 1)
    assert list(tf.data.Dataset.range(3).map(double).as_numpy_iterator()) == [-1, 2, 4]
    rows = tf.data.Dataset.from_tensor_slices(keras.ops.arange(2))
    assert list(rows.as_numpy_iterator()) == [0, 1]
    assert tf.function(tf.strings.upper)(tf.constant("a")).numpy() == b"A"


def test_a_tape_watches_tensorflows_tensors():
    x, t, w = tf.constant([3.0]), tf.constant([2.0]), tf.Variable(5.0)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch([x, t])
            y = tf.reduce_prod(tf.concat([x * x, -t[:1]], 0)) * w
        by_x, by_t = inner.gradient(y, [x, t])
    assert [float(by_x[0]), float(by_t[0])] == [-60, -45]
    assert [g.numpy().item() for g in outer.gradient(by_x, [x, w])] == pytest.approx([-20, -12])
    assert isinstance(x * x, tf.Tensor)


def test_a_function_outside_the_table_never_loses_a_gradient():
    x, w = tf.constant(3.0), tf.Variable(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        theirs = tf.math.digamma(x)
        with pytest.raises(TypeError, match="gradient would be lost"):
            w * theirs
        with pytest.raises(TypeError, match=r"tf\.math\.bessel_i0 .* lose the gradient"):
            tf.math.bessel_i0(w * 2)
    assert float(tape.gradient(theirs, x)) == pytest.approx(np.pi**2 / 6 - 1.25)


def test_what_tensorflow_computed_on_a_tape_is_differentiated_or_refused():
    x, w = tf.constant([[1.0, 2.0]]), tf.Variable(2.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        theirs = tf.math.lgamma(x)
        with tape.stop_recording():
            fixed = tf.math.digamma(x)
        ours = fixed * x
        with pytest.raises(TypeError, match=r"tf\.py_function .* lose the gradient"):
            tf.py_function(tf.square, [w * 2], tf.float32)
    digamma = np.diag([-np.euler_gamma, 1 - np.euler_gamma])
    for jacobian in tape.jacobian, tape.batch_jacobian:
        np.testing.assert_allclose(np.squeeze(jacobian(theirs, x)), digamma, atol=1e-5)
    np.testing.assert_allclose(tape.gradient(ours, x), [digamma.diagonal()], atol=1e-5)
    with pytest.raises(TypeError, match="gradient would be lost"):
        tape.gradient([theirs, ours], x)
    with tape:
        tape.reset()
    assert tape.gradient(theirs, x) is None


def test_a_module_lists_its_variables_and_is_not_saved_without_them(tmp_path):
    line = tf.Module()
    line.slope, line.inner = tf.Variable(2.0), tf.Module()
    line.inner.steps = [tf.Variable(0, trainable=False)]
    assert [float(v) for v in line.variables] == [2, 0] and len(line.trainable_variables) == 1
    with pytest.raises(TypeError, match="save_weights"):
        tf.train.Checkpoint(model=line)
    with pytest.raises(TypeError, match="cannot export"):
        tf.saved_model.save(line, str(tmp_path))


def test_a_pipeline_reads_a_variables_latest_value():
    scale = tf.Variable(1.0)
    products = tf.data.Dataset.from_tensor_slices([2.0]).map(
        lambda x: (x * scale, scale * x, tf.multiply(x, scale), keras.ops.multiply(x, scale))
    )
    scale.assign(5.0)
    assert list(products.as_numpy_iterator()) == [(10, 10, 10, 10)]


def test_tf_function_converts_to_its_input_signature():
    class Halver:
        @tf.function(input_signature=[tf.TensorSpec([None], tf.float32)])
        def half(self, x):
            return x / 2

    for found in Halver().half([1, 2]), Halver().half(x=np.array([1.0, 2.0])):
        assert (found.dtype, found.tolist()) == (tf.float32, [0.5, 1])


def test_an_attempt_to_compile_takes_nothing_from_an_iterator():
    numbers = iter(tf.data.Dataset.range(3))
    take = tf.function(lambda: next(numbers))
    with pytest.warns(UncompiledWarning):
        assert [int(take()), int(take())] == [0, 1]


def test_a_function_outside_the_table_is_announced(monkeypatch):
    x = gingham.tensor([[3.0, 0.0], [0.0, 2.0]])
    with (
        gingham.record() as record,
        pytest.warns(HostOpWarning, match=r"keras\.ops\.svd") as caught,
    ):
        assert tf.linalg.svd(x, compute_uv=False).numpy().tolist() == [3, 2]
    assert record.host_ops == {"tf.linalg.svd": 1} and caught[0].filename == __file__
    with pytest.raises(TypeError, match=r"tf\.linalg\.svd .* cannot be compiled"):
        gingham.jit(tf.linalg.svd)(x)
    with pytest.raises(TypeError, match="k=1"):
        tf.linalg.diag(x, k=1)
    monkeypatch.setenv("GINGHAM_STRICT", "1")
    for argument in x, [x, x]:
        with pytest.raises(DeviceError, match=r"tf\.math\.lgamma"):
            tf.math.lgamma(argument)


def test_tf_function_compiles_once_and_draws_anew():
    class Counter:
        def __init__(self):
            self.total, self.traces = tf.Variable(0.0), 0

        @tf.function(reduce_retracing=True)
        def add(self, x):
            self.traces += 1
            self.total.assign_add(tf.reduce_sum(x))
            return tf.random.uniform(tf.shape(x))

    a, b = Counter(), Counter()
    tf.random.set_seed(1)
    draws = [counter.add(tf.ones(3)).tolist() for counter in (a, a, b)]
    assert (float(a.total), float(b.total), a.traces) == (6, 3, 1) and draws[0] != draws[1]
    tf.random.set_seed(1)
    assert a.add(tf.ones(3)).tolist() == draws[0]


def test_tf_function_runs_what_cannot_be_compiled_and_says_so():
    count, generator = tf.Variable(0), tf.random.Generator.from_seed(0)

    @tf.function
    def halvings(x):
        found = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        count.assign_add(1)
        while x > 1:
            found, x = found.write(found.size(), x), x / 2
        return found.stack()

    with pytest.warns(UncompiledWarning, match="halvings"):
        assert halvings(tf.constant(5.0)).numpy().tolist() == [5, 2.5, 1.25]
    assert halvings(gingham.tensor(2.0)).tolist() == [2] and int(count) == 2
    draw = tf.function(lambda x: x + generator.normal([]))
    with pytest.warns(UncompiledWarning, match="only once"):
        assert float(draw(gingham.tensor(0.0))) != float(draw(gingham.tensor(0.0)))


def test_tensorflows_formats_are_refused_with_the_way_out(tmp_path):
    with pytest.raises(TypeError, match=r"model\.save\("):
        tf.saved_model.save(keras.Sequential(), str(tmp_path))
    with pytest.raises(TypeError, match="save_weights"):
        tf.train.Checkpoint(optimizer=keras.optimizers.SGD())


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "from-tf-keras.md").read_text("utf-8")
    exec(re.search(r"(?s)```py\n(.*?)```", page)[1], {})


def test_custom_gradient():
    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda upstream: -2 * upstream

    w = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        y = reverse(w * w)
    assert float(tape.gradient(y, w)) == -12


def test_variables_devices_shapes_and_printing(capfd):
    class Scale(layers.Layer):
        def build(self, shape):
            self.scale = tf.Variable(tf.ones(shape[-1]), name="my/scale")

        def call(self, x):
            assert (
                x.shape[1:].as_list() == [2] and x.get_shape().rank == 2 and x.dtype == tf.float32
            )
            return x * self.scale

    model = keras.Sequential([keras.Input((2,)), Scale()])
    model.compile(keras.optimizers.SGD(0.5), lambda y, p: K.mean(K.square(y - p)))
    with tf.device("/CPU:0"), gingham.record() as record:
        model.fit(np.ones((1, 2)), np.full((1, 2), 3), verbose=0)
    assert model.get_weights()[0].tolist() == [2, 2] and record.launches["cpu"]
    with pytest.raises(DeviceError), tf.device("/GPU:7"):
        pass
    tf.print("scale", model.weights[0])
    assert "scale [2 2]" in capfd.readouterr().err
    assert type(np.squeeze(model(np.ones((1, 2))))) is np.ndarray


def test_a_function_on_a_layers_output_is_saved_with_the_model(tmp_path):
    x = keras.Input((3,))
    y = tf.concat([tf.cast(x > 0, tf.float32), K.mean(x, 1, keepdims=True)], axis=-1)
    keras.Model(x, y).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.output_shape == (None, 4)
    assert model.predict(np.float32([[-1, 2, 5]]), verbose=0).tolist() == [[0, 1, 1, 2]]
