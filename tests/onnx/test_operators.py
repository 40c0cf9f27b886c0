"""What ONNX's node tests leave out, beside ONNX Runtime: its own ops, old opsets, odd options."""

import ml_dtypes
import numpy as np
import pytest
from onnx_cases import assert_agrees, floats, one_node, parsed, rng

from gingham.onnx import InferenceSession

ORT = "com.microsoft."
f4, i4, i8, u1 = np.float32, np.int32, np.int64, np.uint8


def octets(*shape, dtype=u1, most=256):
    return rng.integers(0, most, shape).astype(dtype)


def scales(*shape):
    return rng.uniform(0.01, 0.1, shape).astype(f4)


def case(op, *inputs, **options):
    return pytest.param(op, inputs, options, id=op.removeprefix(ORT))


def recurrent(op, gates, *more, **options):
    weights = floats(2, gates * 4, 3), floats(2, gates * 4, 4), floats(2, gates * 8)
    inputs = floats(5, 3, 3), *weights, i4([5, 2, 1]), floats(2, 3, 4), *more
    return case(op, *inputs, direction="bidirectional", hidden_size=4, **options)


def grouped_query(batch, new, past, *more, packed=False, **options):
    sizes = [(batch, new, 16 * n) for n in ([8] if packed else [4, 2, 2])]
    qkv = [*[floats(*size) for size in sizes], None, None][:3]
    caches = floats(batch, 2, past, 16), floats(batch, 2, past, 16)
    lengths = np.full(batch, past + new - 1, i4), i4(past + new)
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    return case(ORT + "GroupQueryAttention", *qkv, *caches, *lengths, *more, **options)


def n_bits(bits, depth, zeros=None, *more):
    blocks = -(-depth // 32)
    weights = octets(6, blocks, 4 * bits), scales(6 * blocks)
    options = {"K": depth, "N": 6, "bits": bits, "block_size": 32, "constants": (1, 2)}
    return case(ORT + "MatMulNBits", floats(2, 3, depth), *weights, zeros, *more, **options)


ANGLES = np.cos(floats(16, 8)), np.sin(floats(16, 8))
QUANTIZED = f4(0.05), u1(120)
CASES = [
    case("Softmax", floats(2, 3, 4), opset=11),
    case("LogSoftmax", floats(2, 3, 4), opset=11, axis=1),
    case("Unsqueeze", floats(2, 3), opset=11, axes=[0, -1]),
    case("Squeeze", floats(1, 3, 1), opset=11, axes=[2]),
    case("Split", floats(2, 5), opset=11, outputs=2, split=[2, 3], axis=1),
    case("Slice", floats(4, 5), opset=9, starts=[1], ends=[1000], axes=[1]),
    case("Slice", floats(5), i8([-9]), i8([-(2**63)]), i8([0]), i8([-1])),
    case("Slice", floats(5), i8([2**63 - 1]), i8([-(2**63)]), i8([0]), i8([-2])),
    case("Clip", floats(9), opset=10, min=-0.5, max=0.25),
    case("Pad", floats(2, 3), opset=10, pads=[0, 1, 2, 0], value=1.5),
    case("Pad", floats(4, 5), i8([-1, 2, 1, -1]), mode="reflect"),
    case("TopK", floats(3, 6), opset=9, outputs=2, k=2),
    case("ReduceMean", i4([[-7, 2], [7, 2]]), opset=11, axes=[1]),
    case("Div", i8([-7, 7, -8]), i8([2, -2, 2])),
    case("Div", i8([-7, 7, -8]), i8([2, -2, 2]), constants=(0, 1)),
    case("Upsample", floats(1, 2, 3, 4), opset=7, scales=[1.0, 1, 2, 1.5], mode="linear"),
    case("Resize", floats(1, 2, 7, 5), f4([1, 1, 0.6, 2.5]), opset=10),
    case("Resize", floats(2, 3, 9), None, None, i8([2, 3, 14]), mode="linear"),
    case("Conv", floats(2, 6, 9), floats(4, 3, 3), floats(4), group=2, dilations=[2], pads=[3, 1]),
    case("Conv", floats(1, 3, 6, 7), floats(6, 1, 3, 3), group=3, strides=[2, 2], constants=[1]),
    case("Conv", floats(1, 2, 4, 5, 6), floats(3, 2, 2, 2, 3), auto_pad="SAME_LOWER"),
    case(
        "ConvTranspose",
        floats(2, 4, 5),
        floats(4, 3, 4),
        group=2,
        strides=[3],
        pads=[1, 2],
        constants=[1],
    ),
    case(
        "AveragePool",
        floats(1, 2, 6, 6),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("MaxPool", floats(2, 3, 5, 6), outputs=2, kernel_shape=[3, 2], pads=[1, 1, 1, 0]),
    case(
        "RoiAlign",
        floats(2, 3, 8, 9),
        f4([[1, 2, 30, 9], [-4, 0, 1, 1]]),
        i8([1, 0]),
        opset=13,
        output_height=2,
        output_width=3,
        sampling_ratio=2,
        spatial_scale=0.5,
    ),
    case("STFT", floats(2, 40, 1), i8(5), floats(20), i8(20)),
    case("DFT", floats(1, 2048, 2), inverse=1),
    recurrent("RNN", 1, outputs=2, activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3]),
    recurrent("GRU", 3, outputs=2, linear_before_reset=1),
    recurrent("GRU", 3, outputs=2, clip=0.8),
    recurrent("LSTM", 4, floats(2, 3, 4), floats(2, 12), outputs=3),
    recurrent("LSTM", 4, outputs=3, input_forget=1),
    case("SimplifiedLayerNormalization", floats(2, 3, 8), floats(8), epsilon=1e-6),
    case(
        ORT + "SkipLayerNormalization",
        floats(2, 3, 8),
        floats(2, 3, 8),
        *floats(3, 8),
        outputs=[0, 3],
    ),
    case(
        ORT + "SkipSimplifiedLayerNormalization", *floats(2, 2, 3, 8), *floats(2, 8), outputs=[0, 3]
    ),
    case(
        ORT + "EmbedLayerNormalization",
        i4([[3, 1, 4]]),
        i4([[0, 1, 1]]),
        floats(5, 8),
        floats(4, 8),
        floats(2, 8),
        *floats(2, 8),
        i4([[1, 1, 0]]),
        outputs=2,
    ),
    case(ORT + "BiasGelu", floats(2, 8), floats(8)),
    case(ORT + "FastGelu", floats(2, 8), floats(8)),
    case(
        ORT + "FusedConv",
        floats(1, 2, 4, 4),
        floats(3, 2, 3, 3),
        floats(3),
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    case(
        ORT + "FusedConv",
        floats(1, 2, 4, 4),
        floats(3, 2, 1, 1),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    case(
        ORT + "FusedGemm",
        floats(2, 3),
        floats(3, 4),
        floats(4),
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    case(ORT + "QuickGelu", floats(2, 8)),
    case(ORT + "FusedMatMul", floats(2, 4, 3), floats(2, 5, 4), transA=1, transB=1, alpha=0.5),
    case(ORT + "RotaryEmbedding", floats(2, 3, 32), i8([[0, 1, 2], [7, 8, 9]]), *ANGLES),
    case(ORT + "RotaryEmbedding", floats(1, 2, 3, 16), i8([4]), *ANGLES, interleaved=1),
    grouped_query(2, 5, 0),
    grouped_query(2, 1, 6, *ANGLES, do_rotary=1),
    grouped_query(1, 3, 6, *ANGLES, do_rotary=1, rotary_interleaved=1, packed=True),
    grouped_query(1, 4, 5, local_window_size=3, softcap=2.0, scale=0.3),
    grouped_query(1, 2, 3, *ANGLES, i8([[9, 2]]), floats(1, 1, 2, 5), do_rotary=1),
    grouped_query(1, 2, 3, None, None, None, None, floats(4)),
    case(
        ORT + "MultiHeadAttention",
        floats(2, 3, 8),
        *floats(2, 2, 5, 8),
        floats(24),
        i4([5, 2]),
        floats(2, 2, 3, 5),
        num_heads=2,
    ),
    case(
        ORT + "MultiHeadAttention",
        *floats(3, 2, 3, 8),
        None,
        None,
        None,
        *floats(2, 2, 2, 4, 4),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        ORT + "Attention",
        floats(2, 3, 8),
        floats(8, 24),
        floats(24),
        i4([[1, 1, 0], [1, 1, 1]]),
        num_heads=2,
    ),
    case(
        ORT + "Attention",
        floats(2, 3, 8),
        floats(8, 24),
        floats(24),
        None,
        floats(2, 2, 2, 2, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    n_bits(4, 64),
    n_bits(4, 96, octets(6 * 2), None, floats(6)),
    n_bits(4, 40, floats(6 * 2) + 8),
    n_bits(8, 64, octets(6 * 2)),
    n_bits(2, 64),
    case(
        ORT + "GatherBlockQuantized",
        octets(9, 32),
        i8([[1, -1, 4]]),
        scales(9, 2),
        block_size=32,
        constants=[0],
    ),
    case(
        ORT + "GatherBlockQuantized",
        octets(9, 48),
        i8([1, 4]),
        scales(9, 3),
        octets(9, 2),
        block_size=32,
    ),
    case(
        ORT + "GatherBlockQuantized",
        octets(9, 32, dtype=ml_dtypes.int4, most=16),
        i8([1, 4]),
        scales(9, 2),
        block_size=16,
        constants=[0],
    ),
    case(
        "DequantizeLinear",
        octets(8, 3, dtype=ml_dtypes.uint4, most=16),
        scales(2, 3),
        axis=0,
        block_size=4,
        constants=[0],
    ),
    case("MatMulInteger", octets(2, 3, 70), octets(70, 5), u1(3), octets(5)),
    case(
        "ConvInteger", octets(1, 4, 5, 5), octets(2, 2, 3, 3), u1(9), u1(100), group=2, pads=[1] * 4
    ),
    case(
        ORT + "MatMulIntegerToFloat",
        octets(3, 7),
        octets(7, 5),
        f4(0.1),
        scales(5),
        u1(3),
        octets(5),
        floats(5),
    ),
    case(ORT + "DynamicQuantizeMatMul", floats(3, 7), octets(7, 5), f4(0.1), u1(120), floats(5)),
    case(ORT + "QGemm", octets(3, 7), *QUANTIZED, octets(5, 7), *QUANTIZED, i4(range(5)), transB=1),
    case(ORT + "QLinearAdd", octets(9), *QUANTIZED, octets(9), *QUANTIZED, f4(0.07), u1(100)),
    case(ORT + "QLinearMul", octets(9), *QUANTIZED, octets(9), *QUANTIZED, f4(0.17), u1(100)),
    case(
        ORT + "QLinearAveragePool",
        octets(1, 2, 5, 5),
        *QUANTIZED,
        f4(0.0313),  # so that no mean lies halfway between two codes
        u1(100),
        kernel_shape=[3, 3],
        pads=[1] * 4,
    ),
    case(
        ORT + "QLinearWhere",
        floats(9) > 0,
        octets(9),
        *QUANTIZED,
        octets(9),
        *QUANTIZED,
        f4(0.07),
        u1(100),
    ),
    case(ORT + "QLinearSigmoid", octets(9), *QUANTIZED, f4(1 / 256), u1(0)),
    case(ORT + "QLinearLeakyRelu", octets(9), *QUANTIZED, f4(0.07), u1(100), alpha=0.13),
    case(ORT + "QLinearSoftmax", octets(2, 5), *QUANTIZED, f4(1 / 256), u1(0), opset_=13),
    case(ORT + "QLinearGlobalAveragePool", octets(1, 2, 3, 3), *QUANTIZED, f4(0.03), u1(100)),
    case(
        ORT + "QLinearConcat",
        f4(0.07),
        u1(100),
        octets(2),
        *QUANTIZED,
        octets(3),
        *QUANTIZED,
        axis=0,
    ),
]


@pytest.mark.parametrize(("op", "inputs", "options"), CASES)
def test_beside_onnx_runtime(op, inputs, options, device):
    model, feed = one_node(op, inputs, **options)
    assert_agrees(model, feed, tolerance=2e-5)


def test_a_slice_backwards_to_the_largest_integer():
    bounds = np.int64([[-2], [2**63 - 1], [0], [-1]])
    assert_agrees(*one_node("Slice", [floats(5), *bounds], constants=(1, 2, 3, 4)))


def test_a_quantized_lstm():
    """ONNX Runtime rounds the activations too, which moves its outputs a little."""
    weights = octets(2, 3, 16), octets(2, 4, 16), floats(2, 32), None, None, None, None
    tables = scales(2, 16) / 10, np.full((2, 16), 128, u1), scales(2) / 10, u1([120, 130])
    options = {"outputs": 3, "direction": "bidirectional", "hidden_size": 4}
    model, feed = one_node(
        ORT + "DynamicQuantizeLSTM", [floats(5, 2, 3), *weights, *tables], **options
    )
    assert_agrees(model, feed, tolerance=0.01)


def test_draws_differ_by_run_by_node_and_by_pass(device):
    model = parsed("""g (float[N] x) => (a, b, coins, rows) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        coins = Bernoulli(x)
        three = Constant<value_int = 3>()
        rows = Loop(three, "") <body = step (int64 i, bool go) => (bool on, float[4] row) {
            on = Identity(go)
            row = RandomUniform<shape = [4]>()
        }>
    }""")
    session, feed = InferenceSession(model), {"x": np.full(20_000, 0.25, f4)}
    a, b, coins, rows = session.run(None, feed)
    assert (a.mean(), a.std(), coins.mean() * 4) == pytest.approx((3, 2, 1), abs=0.1)
    assert abs(np.corrcoef([a, b, session.run(["a"], feed)[0]]) - np.eye(3)).max() < 0.05
    assert len({row.tobytes() for row in rows}) == 3


def test_a_seed_repeats_the_series():
    model, _ = one_node("RandomUniform", [], shape=[5], seed=7.0)
    one, other = InferenceSession(model), InferenceSession(model)
    series = [[session.run(None, {})[0].tolist() for _ in range(2)] for session in (one, other)]
    assert series[0] == series[1]
    assert series[0][0] != series[0][1]
