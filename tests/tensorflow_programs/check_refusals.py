"""Without `tensorflow=True`, each habit of TensorFlow's is named, with the way out."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.keras import backend as K

import gingham

X = np.ones((4, 3), "float32")


@pytest.mark.parametrize(
    ("activation", "loss", "named"),
    [
        (tf.nn.relu, "mse", r"tf\.nn\.relu"),
        (None, lambda y, p: K.mean(K.square(y - p)), r"K\.square"),
        (None, lambda y, p: K.mean(y - p), r"K\.mean"),
        (None, lambda y, p: tf.reduce_mean(y - p), r"tf\.math\.reduce_mean"),
        (lambda x: x + tf.random.normal(x.shape), "mse", "RandomStandardNormal"),
    ],
)
def test_a_function_in_a_step(activation, loss, named):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, activation)])
    model.compile("sgd", loss)
    with pytest.raises((TypeError, RuntimeError), match=rf"(?s){named}.*tensorflow=True"):
        model.fit(X, X, verbose=0)


def test_the_tape():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    refused = pytest.raises(TypeError, match=r"tf\.GradientTape.*tensorflow=True")
    with tf.GradientTape() as tape:
        y = model(X)
        with refused:
            tf.reduce_mean(y)
        with refused:
            tape.watch(y)
    with refused:
        tape.gradient(y, model.trainable_variables)


def test_tf_function():
    model, optimizer = (
        keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]),
        keras.optimizers.SGD(),
    )

    @tf.function
    def step(x):
        optimizer.apply([tf.ones_like(w) for w in model.weights], model.weights)

    with pytest.raises(TypeError, match=r"(?s)tf\.function.*tensorflow=True"):
        step(X)


def test_tensorflows_tensors_are_data_to_ginghams_tape():
    w = keras.Variable(2.0)
    with gingham.GradientTape() as tape:
        y = tf.constant(7.0) - tf.constant(3.0) * w
    assert float(tape.gradient(y, w)) == -3
