"""`model.export(format="onnx")`: ONNX Runtime gives our outputs, at sizes that were not traced."""

from collections import Counter

import keras
import model_cases
import numpy as np
import pytest
from keras import layers, ops

import gingham

onnx = pytest.importorskip("onnx")

from onnx_cases import assert_close, floats, peer, rng  # noqa: E402

from gingham.onnx import InferenceSession  # noqa: E402
from gingham.onnx.export import model as export_model  # noqa: E402

SLOW = pytest.mark.slow


@pytest.fixture
def exported(tmp_path):
    """`exported(model, *batches)` checks the file on each batch, and counts its ops."""

    def check(model, *batches, tolerance=2e-5, engines=(peer, InferenceSession), **options):
        path = tmp_path / "model.onnx"
        model.export(path, format="onnx", verbose=False, **options)
        onnx.checker.check_model(path, full_check=True)
        with gingham.device("reference"):
            expected = [keras.tree.flatten(model(x, training=False)) for x in batches]
            for session in (engine(path) for engine in engines):
                names = [x.name for x in session.get_inputs()]
                for x, right in zip(batches, expected, strict=True):
                    feed = dict(zip(names, keras.tree.flatten(x), strict=True))
                    assert_close(session.run(None, feed), [*map(np.asarray, right)], tolerance)
        return Counter(node.op_type for node in onnx.load(path).graph.node)

    return check


def disturbed(model):
    """The model with no weight at its initial value, since zeros and ones would hide faults."""
    for weight in model.weights:
        if ("float" in weight.dtype and weight.ndim < 2) or "bias" in weight.name:
            weight.assign(weight + rng.uniform(0.1, 0.5, weight.shape).astype("f4"))
    return model


def stack(shape, *parts, dtype=None):
    return disturbed(keras.Sequential([keras.Input(shape, dtype=dtype), *parts]))


def tokens(*shape):
    ids = rng.integers(1, 20, shape, np.int32)
    ids[0, shape[1] // 2 + 1 :] = 0
    return ids


def test_a_convolutional_network_has_standard_ops_and_two_transposes(exported):
    model = stack(
        (None, None, 3),
        layers.Conv2D(4, 3, strides=2, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(6),
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="hard_silu"),
        layers.ZeroPadding2D(((0, 1), (2, 0))),
        layers.MaxPooling2D(3, 2, padding="same"),
        layers.SeparableConv2D(5, 2, dilation_rate=2, padding="same", activation="gelu"),
        layers.AveragePooling2D(2, padding="same"),
        layers.Conv2DTranspose(2, 3, strides=2, padding="same"),
        layers.Dropout(0.5),
    )
    counts = exported(model, floats(1, 16, 16, 3), floats(3, 21, 10, 3), floats(2, 7, 19, 3))
    assert (counts["Conv"], counts["BatchNormalization"], counts["Transpose"]) == (4, 1, 2)


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: layers.Bidirectional(layers.LSTM(3, return_sequences=True)), "LSTM"),
        (lambda: layers.GRU(3, go_backwards=True), "GRU"),
        (lambda: layers.GRU(3, reset_after=False, return_sequences=True), "GRU"),
        (lambda: layers.SimpleRNN(3, go_backwards=True, return_sequences=True), "Scan"),
        (lambda: layers.LSTM(3, dropout=0.2, recurrent_dropout=0.2), "Scan"),
        (lambda: layers.LSTM(3, activation="softsign", use_bias=False), "Scan"),
    ],
)
def test_recurrent_layers(make, op, exported):
    assert op in exported(stack((None, 4), make()), floats(1, 1, 4), floats(3, 7, 4))


def test_a_masked_lstm(exported):
    parts = layers.Embedding(20, 4, mask_zero=True), layers.LSTM(3, return_sequences=True)
    model = stack((None,), *parts, layers.GlobalAveragePooling1D(), dtype="int32")
    exported(model, tokens(1, 2), tokens(3, 7))


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((40, shape[-1]))
        self.supports_masking = True

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


@pytest.mark.parametrize(("opset", "op"), [(None, "Attention"), (18, "Softmax")])
def test_a_transformer_with_two_lengths(opset, op, exported):
    source, target = (keras.Input((None,), dtype="int32", name=x) for x in ("source", "target"))
    embedding, positions = layers.Embedding(20, 8, mask_zero=True), Positions()
    memory, x = (positions(embedding(ids)) for ids in (source, target))
    x = x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = x + layers.GroupQueryAttention(4, 4, 2)(layers.LayerNormalization()(x), memory)
    model = disturbed(keras.Model([source, target], layers.Dense(5, "gelu")(x)))
    batches = [tokens(1, 3), tokens(1, 1)], [tokens(3, 6), tokens(3, 40)], [tokens(2, 5)] * 2
    counts = exported(model, *batches, opset_version=opset)
    assert (counts[op], counts["LayerNormalization"]) == (2, 1)


def running_total(x):
    return ops.scan(lambda total, row: (total + row,) * 2, x[:, 0], ops.swapaxes(x, 0, 1))[1]


def halved(x):
    return ops.while_loop(lambda y: ops.max(y) > 0.1, lambda y: (y / 2,), (x,))[0]


FUNCTIONS = {
    "arange": lambda x: x * ops.cast(ops.arange(ops.shape(x)[1]), "float32")[:, None],
    "by the length": lambda x: ops.sum(x, 1) / ops.shape(x)[1] ** 0.5 + ops.shape(x)[0],
    "slices": lambda x: ops.concatenate([x[:, 1:], x[:, ::-2, ::-1], x[:, -2:], x[:, :-1:3]], 1),
    "ends": lambda x: [x[:, :200], x[:, -2:0:-1], x[:, 1:-1], x[:, -1], x[:, : x.shape[1] // 2]],
    "reshape": lambda x: ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, ops.shape(x)[0] * 2, 2)),
    "einsum": lambda x: ops.einsum("bid,bjd,bjk->kbi", x, x, x),
    "statistics": lambda x: ops.std(x, 1) + ops.logsumexp(x, 1) + ops.prod(x, 1) + ops.min(x, 1),
    "triangle": lambda x: ops.tril(x @ ops.swapaxes(x, 1, 2)),
    "diagonal": lambda x: ops.trace(x @ ops.swapaxes(x, 1, 2), axis1=1, axis2=2),
    "padding": lambda x: ops.pad(ops.pad(x, [(0, 0), (2, 1), (0, 0)], "reflect"), 1, "constant", 3),
    "repeats": lambda x: ops.roll(ops.tile(ops.repeat(x, 2, 1), (1, 2, 1)), 3, 1),
    "sorting": lambda x: [ops.sort(x, 1), ops.argsort(x), *ops.top_k(x, 2), ops.argmax(x, 1)],
    "sums": lambda x: [ops.cumsum(x, 1), ops.cumsum(x > 0, -1), ops.any(x > 1, 1), ops.all(x < 1)],
    "gathers": lambda x: ops.take_along_axis(x, ops.argmin(x, 1, keepdims=True), 1),
    "scatters": lambda x: ops.slice_update(x, (0, 1, 0), -x[:, :1]),
    "one_hot": lambda x: ops.one_hot(ops.cast(x * 3, "int32") // 2 % 3, 3),
    "functions": lambda x: [ops.expm1(x / 50), ops.log1p(x * x / 50), ops.arctan2(x, x[:, :1])],
    "rounding": lambda x: [ops.trunc(x * 3), ops.round(x), ops.sign(x), x % 0.7, ops.erfc(x)],
    "windows": lambda x: ops.extract_sequences(ops.swapaxes(x, 1, 2), 3, 2),
    "bins": lambda x: [
        ops.digitize(x, [-1.0, 0, 1]),
        ops.searchsorted([0.0, 1], ops.round(x)),
        ops.signbit(x * 0),
    ],
    "map": lambda x: ops.vectorized_map(lambda row: ops.softmax(row, 0), x),
    "scan": running_total,
    "while": halved,
    "cond": lambda x: ops.cond(ops.sum(x) > 0, lambda: x * 2, lambda: ops.flip(x, 1)),
}


class Custom(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_custom_code(name, exported):
    batches = floats(1, 3, 4), -abs(floats(2, 4, 4)), abs(floats(3, 17, 4))
    signature = [keras.InputSpec(shape=(None, None, 4), dtype="float32")]
    exported(Custom(FUNCTIONS[name]), *batches, input_signature=signature)


LAYERS = {
    "transposed": lambda: layers.Conv2DTranspose(2, (2, 5), strides=(3, 2)),
    "grouped": lambda: layers.Conv2D(4, 1, strides=2, padding="same", groups=2),
    "nearest": lambda: layers.UpSampling2D((2, 3)),
    "bilinear": lambda: layers.UpSampling2D(2, interpolation="bilinear"),
    "resizing": lambda: layers.Resizing(5, 11),
    "cropping": lambda: layers.Cropping2D(((1, 2), (0, 1))),
    "group norm": lambda: layers.GroupNormalization(2),
    "rms norm": lambda: layers.RMSNormalization(),
    "unit norm": lambda: layers.UnitNormalization(),
    "prelu": lambda: layers.PReLU(shared_axes=[1, 2]),
    "flatten": lambda: keras.Sequential([layers.Flatten(), layers.Softmax()]),
    "conv lstm": lambda: layers.ConvLSTM1D(2, 3, padding="same"),
    "augmentation": lambda: layers.RandomFlip(),
}


@SLOW
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, exported):
    width = 6 if name == "conv lstm" else None
    exported(
        stack((None, width, 4), LAYERS[name]()), floats(1, 5, 6, 4), floats(2, 8, width or 9, 4)
    )


def test_time_distributed_is_one_batch(exported):
    model = stack((None, 6, 4), layers.TimeDistributed(layers.Conv1D(2, 3, padding="causal")))
    assert exported(model, floats(1, 1, 6, 4), floats(2, 8, 6, 4))["Conv"] == 1


def test_names_and_shapes(tmp_path):
    inputs = {"ids": keras.Input((None,), dtype="int32"), "weights": keras.Input((None,))}
    total = ops.cast(inputs["ids"], "float32") * inputs["weights"]
    keras.Model(inputs, {"each": total}).export(tmp_path / "m.onnx", format="onnx")
    session, shape = peer(tmp_path / "m.onnx"), ["batch", "ids_axis_1"]
    assert [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())] == [
        ("ids", "tensor(int32)", shape),
        ("weights", "tensor(float)", shape),
        ("each", "tensor(float)", shape),
    ]


def test_quantized_weights_stay_small(exported, tmp_path):
    model = stack((256,), layers.Dense(256))
    model.quantize("int8")
    exported(model, floats(3, 256))
    assert (tmp_path / "model.onnx").stat().st_size < 2 * 256 * 256


def test_large_weights_go_to_a_side_file(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(export_model, "LARGEST_SINGLE_FILE", 1000)
    exported(stack((30,), layers.Dense(40), layers.Dense(50)), floats(3, 30))
    assert (tmp_path / "model.onnx").stat().st_size < 4 * 30 * 40


def test_sampling_stays_random(tmp_path):
    model = Custom(lambda x: keras.random.normal(ops.shape(x), 3.0, 2.0, seed=seeds))
    seeds = keras.random.SeedGenerator(1)
    model(floats(2, 4))
    model.export(tmp_path / "m.onnx", format="onnx")
    session = peer(tmp_path / "m.onnx")
    a, b = (session.run(None, {"input_0": floats(5000, 4)})[0] for _ in range(2))
    assert (a.mean(), a.std(), (a == b).mean()) == pytest.approx((3, 2, 0), abs=0.1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 2 if x.shape[1] > 200 else -x, "other ops when a free size changes"),
        (lambda x: x * np.arange(x.shape[1], dtype="f4"), "NumPy makes a table"),
        (lambda x: x * np.log(x.shape[1]), "not understood"),
        (lambda x: ops.average_pool(x[..., None], 2, 4, "same"), "stride beyond its window"),
        (lambda x: ops.det(x[:, :2, None] * x[:, None, :2]), "no op for det"),
    ],
)
def test_what_cannot_be_exported_is_refused(function, message, tmp_path):
    signature = [keras.InputSpec(shape=(None, None), dtype="float32")]
    with pytest.raises(ValueError, match=message):
        Custom(function).export(tmp_path / "m.onnx", format="onnx", input_signature=signature)
    assert not list(tmp_path.iterdir())


def test_state_and_other_formats_are_refused(tmp_path):
    model = keras.Sequential([keras.Input((3, 2), 1), layers.LSTM(2, stateful=True)])
    with pytest.raises(ValueError, match="stateful RNN"):
        model.export(tmp_path / "m.onnx", format="onnx")
    with pytest.raises(NotImplementedError, match="KERAS_BACKEND=tensorflow"):
        model.export(tmp_path / "saved")
    with pytest.raises(ValueError, match="Unrecognized format"):
        model.export(tmp_path / "m", format="pdf")


@SLOW
@pytest.mark.parametrize("name", sorted(model_cases.CASES.keys() - {"stateful"}))
def test_model_cases(name, exported):
    model, batches = model_cases.CASES[name]()
    exported(model, batches[0][0], tolerance=1e-4)


@SLOW
@pytest.mark.parametrize(
    "name",
    [
        "lenet",
        "tiny_cnn",
        "autoencoder",
        "tiny_lstm",
        "char_lstm",
        "recommender",
        "transformer",
        "mobilenet_train",
        "vector_sum",
        "mobilenet",
        "resnet50",
        "imdb_lstm",
    ],
)
def test_the_benchmarks(name, exported):
    from gingham.bench import subjects, weights

    subject = subjects.find(name)
    weights.initialise(subject)
    exported(subject.model, subject.batch(2).x, tolerance=1e-3, engines=[peer])


@SLOW
@pytest.mark.parametrize(
    "name",
    [
        "ConvNeXtTiny",
        "DenseNet121",
        "EfficientNetB0",
        "EfficientNetV2B0",
        "InceptionResNetV2",
        "InceptionV3",
        "MobileNet",
        "MobileNetV2",
        "MobileNetV3Small",
        "NASNetMobile",
        "ResNet50",
        "ResNet50V2",
        "VGG16",
        "Xception",
    ],
)
def test_applications(name, exported):
    from gingham.bench import subjects, weights

    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=(80, 80, 3), classifier_activation=None)
    weights.initialise(subject := subjects.Subject(name, model, [(80, 80, 3)]))
    assert "Conv" in exported(model, subject.batch(2).x, tolerance=1e-4, engines=[peer])
