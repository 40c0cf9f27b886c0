"""Keras models on many lengths share a program, and give what they give when run eagerly."""

import keras
import numpy as np
import pytest
from keras import layers

import gingham


def tagger(x):
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    block = keras.Sequential([layers.Dense(5, "relu"), layers.BatchNormalization()])
    return layers.TimeDistributed(layers.Dense(3))(layers.TimeDistributed(block)(x))


def transformer(x):
    return layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    )


def convolutional(x):
    x = layers.BatchNormalization()(layers.Conv1D(8, 3, 2, "causal", activation="relu")(x))
    return layers.MaxPooling1D()(x)


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("body", [tagger, transformer, convolutional])
def test_training_on_many_lengths(body):
    given = keras.Input((None,), dtype="int32")
    x = body(layers.Embedding(20, 8, mask_zero=True)(given))
    model = keras.Model(given, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    model.compile("sgd", "mse")
    twin.compile("sgd", "mse", run_eagerly=True)
    random, compiles = np.random.default_rng(0), 0
    for n in 21, 10, 16, 33, 9:
        batch = random.integers(20, size=(8, n), dtype="i4"), random.normal(size=8).astype("f4")
        with gingham.device("cpu"), gingham.record() as record:
            loss = model.train_on_batch(*batch)
        with gingham.device("reference"):
            assert loss == pytest.approx(twin.train_on_batch(*batch), rel=1e-4)
        compiles += record.compiles
    assert compiles == 2
    for ours, expected in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)
