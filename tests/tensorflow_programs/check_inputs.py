"""Pipelines, strings and lookups. They work with or without `tensorflow=True`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import gingham

IMAGES = np.random.default_rng(0).uniform(0, 255, (8, 4, 4, 3)).astype("float32")
TEXTS = ["A b", "c D", "d d", "b"]
TOKENS = [[2, 3], [4, 5], [5, 5], [3, 0]]


def mapped(function, data=IMAGES):
    return np.concatenate(list(tf.data.Dataset.from_tensor_slices(data).batch(2).map(function)))


def vectorizer(**options):
    return layers.TextVectorization(vocabulary=list("abcd"), output_sequence_length=2, **options)


def test_preprocess_input_and_a_model_with_weights_in_a_pipeline():
    found = mapped(keras.applications.resnet50.preprocess_input)
    np.testing.assert_allclose(found, IMAGES[..., ::-1] - [103.939, 116.779, 123.68], atol=1e-4)
    model = keras.Sequential([layers.Rescaling(1 / 255), layers.Dense(2)])  # built in the pipeline
    np.testing.assert_allclose(mapped(model), IMAGES / 255 @ model.get_weights()[0], atol=1e-5)


def test_augmentation_in_a_pipeline_draws_for_each_element():
    keras.utils.set_random_seed(0)
    flip, same = keras.Sequential([layers.RandomFlip("horizontal")]), IMAGES[[0] * 32]
    found = mapped(lambda x: flip(x, training=True), same)
    is_kept, is_flipped = ((found == x).all((1, 2, 3)) for x in (same, same[:, :, ::-1]))
    assert (is_kept ^ is_flipped).all() and len({tuple(x) for x in is_kept.reshape(-1, 2)}) > 1
    assert len(set(mapped(lambda x: keras.random.uniform((1,))))) == 4


@pytest.mark.parametrize("lower", [tf.strings.lower, lambda x: np.char.lower(x.astype(str))])
def test_a_callable_standardize(lower):
    layer = vectorizer(standardize=lower)
    assert mapped(layer, TEXTS).tolist() == layer(TEXTS).tolist() == TOKENS


class Subclassed(keras.Model):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


@pytest.mark.parametrize("kind", [keras.Sequential, Subclassed])
@pytest.mark.parametrize("form", ["dataset", "array"])
def test_a_model_on_strings_trains_as_one_on_their_tokens(kind, form):
    calls = []

    def stack():
        keras.utils.set_random_seed(0)
        start = keras.initializers.Constant(np.arange(12).reshape(6, 2) / 10)
        embedding = layers.Embedding(6, 2, start, embeddings_regularizer="l2", mask_zero=True)
        dense = layers.Dense(1, kernel_initializer="ones", activity_regularizer="l1")
        return [
            embedding,
            layers.GlobalAvgPool1D(),
            dense,
            layers.Lambda(lambda x: calls.append(0) or x),
        ]

    def trained(model, x):
        model.compile("sgd", "mse", metrics=["mae"])
        y, options = np.float32([0, 1, 1, 0]), {"verbose": 0, "shuffle": False}
        data = (
            (x, y, 2) if form == "array" else [tf.data.Dataset.from_tensor_slices((x, y)).batch(2)]
        )
        history = model.fit(*data, epochs=2, **options).history
        calls.clear()
        with gingham.record() as record:
            model.fit(*data, **options)
        assert kind is Subclassed or not calls  # the step is compiled
        return record, [*history["loss"], *history["mae"], *model.predict(x, verbose=0)[:, 0]]

    record, found = trained(kind([vectorizer(), *stack()]), np.array(TEXTS))
    np.testing.assert_allclose(found, trained(kind(stack()), np.array(TOKENS))[1], rtol=1e-5)
    assert record.host_ops == {"TextVectorization": 2} and record.launches


def test_lookups_keep_all_64_bits_and_leave_other_inputs_alone():
    inputs = {
        "id": keras.Input((1,), dtype="int64"),
        "size": keras.Input((1,)),
        "word": keras.Input((1,), dtype="string"),
    }
    number = layers.IntegerLookup(vocabulary=[5, 2**32 + 5])(inputs["id"])
    word = layers.StringLookup(vocabulary=["a", "b"])(inputs["word"])
    model = keras.Model(inputs, keras.ops.cast(10 * number + word, "float32") + inputs["size"])
    x = {
        "id": np.int64([2**32 + 5, 5]),
        "size": np.array([0.5, 0.25]),
        "word": tf.constant(["a", "z"]),
    }
    assert model.predict(x, verbose=0).tolist() == [[21.5], [10.25]]
    assert model.predict_on_batch(x).tolist() == [[21.5], [10.25]]
