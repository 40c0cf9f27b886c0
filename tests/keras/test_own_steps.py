"""Steps as TensorFlow's users write them: with a tape, and in a model that has no `call`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import gingham
from gingham.tracing import compiled

X = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.encode = keras.Sequential([layers.Dense(3), layers.BatchNormalization()])
        self.shared, self.decode = layers.Dense(3, "tanh"), layers.Dense(6)

    def error(self, x):
        code = self.shared(self.shared(self.encode(x, training=True)))
        return ops.mean(ops.square(self.decode(code) - x))


class WithTape(Autoencoder):
    def train_step(self, x):
        with gingham.GradientTape() as tape:
            loss = self.error(x)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class WithGrad(Autoencoder):
    def train_step(self, x):
        weights = self.trainable_weights
        loss, gradients = gingham.ops.value_and_grad(lambda _: self.error(x))(weights)
        self.optimizer.apply(gradients, weights)
        return {"loss": loss}


def trained(model, **options):
    model.error(X)
    model.compile(keras.optimizers.SGD(0.1), **options)
    losses = model.fit(X, epochs=3, verbose=0).history["loss"]
    with gingham.record() as record:
        model.make_train_function()(X)
    return losses, record


def test_a_tape_costs_no_launch_that_grad_does_not(compiler):
    (losses, tape), (expected, grad) = trained(WithTape()), trained(WithGrad())
    assert tape.launches == grad.launches and set(tape.launches) == {compiler.id}
    assert not tape.host_ops
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert losses[0] > losses[2] > 0


def test_an_eager_tape_trains_alike():
    np.testing.assert_allclose(
        trained(WithTape(), run_eagerly=True)[0], trained(WithGrad(), run_eagerly=True)[0], 1e-5
    )


def test_the_first_step_builds_a_model_with_no_call(tmp_path):
    model = WithTape()
    model.compile("sgd")
    model.fit(X, verbose=0)
    model.save_weights(tmp_path / "model.weights.h5")
    assert len(model.trainable_weights) == 8


def test_a_warning_about_a_new_shape_names_the_input_and_the_line(monkeypatch):
    monkeypatch.setattr(compiled, "COMPILES_BEFORE_WARNING", 1)
    inputs = {"words": keras.Input((None,))}
    model = keras.Model(inputs, inputs["words"] * 2)
    model.predict({"words": X}, verbose=0)
    named = r"x\['words'\] went from float32\[8, 6\] to float32\[8, 5\]"
    with pytest.warns(compiled.RecompilationWarning, match=named) as caught:
        model.predict({"words": X[:, :5]}, verbose=0)
    assert caught[0].filename == __file__
