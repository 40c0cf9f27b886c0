"""Eight square products in each number format on `cpu`, beside ONNX Runtime's own ops for them.

    python benchmarks/quantized.py [--widths 1920 2048] [--rows 1 8 64] [FORMAT...]

Both sides get the same weights and as many threads, and take turns. The formats round the
activations differently, so each side is checked against float32 to a tolerance that suits it.
ONNX Runtime's int8 sums saturate on AVX2, so the int8 weights keep to seven bits.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

os.environ["GINGHAM_DEVICE"] = "cpu"

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import gingham
from gingham.bench import stopwatch
from gingham.ops.quantized import unpack_bits, weight_only_matmul
from gingham.runtime import choice

LAYERS, GROUP = 8, 128
ROUNDS, SECONDS_PER_ROUND = 5, 0.1
rng = np.random.default_rng(0)


class Layer(NamedTuple):
    """One product: its weights in float32, as Gingham computes it, and as ONNX Runtime does."""

    weights: np.ndarray
    ours: Callable
    op: str
    operands: list[np.ndarray]
    attributes: dict
    tolerance: float


def float32(width: int) -> Layer:
    w = rng.standard_normal((width, width), "f4") / width**0.5
    held = gingham.tensor(w)
    return Layer(w, lambda x: x @ held, "MatMul", [w], {}, 1e-4)


def int8(width: int) -> Layer:
    codes = rng.integers(-63, 64, (width, width), "i1")
    scales = np.full(width, 1 / 37 / width**0.5, "f4")
    ours = partial(
        weight_only_matmul, codes=gingham.tensor(codes), scales=scales, round_activations=True
    )
    options = {"domain": "com.microsoft"}
    return Layer(codes * scales, ours, "DynamicQuantizeMatMul", [codes, scales], options, 0.1)


def int4(width: int, rounds: bool) -> Layer:
    codes = rng.integers(1, 16, (width, width), "u1")  # by column
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    scales = rng.uniform(0.2, 0.3, (width, width // GROUP)).astype("f4") / width**0.5
    held, held_scales = gingham.tensor(packed), gingham.tensor(scales.T)

    def ours(x):
        w, options = unpack_bits(held, 4).T, {"group_size": GROUP, "round_activations": rounds}
        return weight_only_matmul(x, w, held_scales, 8, bits=4, **options)

    options = {"domain": "com.microsoft", "K": width, "N": width, "bits": 4, "block_size": GROUP}
    options["accuracy_level"] = 4 if rounds else 1
    weights = ((codes - np.float32(8)) * scales.repeat(GROUP, 1)).T
    operands = [packed.reshape(width, -1, GROUP // 2), scales.ravel()]
    return Layer(weights, ours, "MatMulNBits", operands, options, 0.1 if rounds else 1e-4)


FORMATS = {
    "float32": float32,
    "int8": int8,
    "int4": partial(int4, rounds=False),
    "int4-int8": partial(int4, rounds=True),  # with int8 activations
}


def session(layers: list[Layer], width: int) -> Callable:
    nodes, weights = [], []
    for n, layer in enumerate(layers):
        names = [f"w{n}_{k}" for k in range(len(layer.operands))]
        weights += map(numpy_helper.from_array, layer.operands, names)
        nodes += [helper.make_node(layer.op, [f"x{n}", *names], [f"x{n + 1}"], **layer.attributes)]
    ends = [
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["rows", width])]
        for n in (0, LAYERS)
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = choice.cpu().threads
    loaded = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: loaded.run(None, {"x0": x})[0]


def seconds(call: Callable) -> float:
    time.sleep(0.1)  # until the other library's threads stop spinning
    return statistics.median(stopwatch.repeat(stopwatch.timer(call), 3, SECONDS_PER_ROUND))


def compare(layers: list[Layer], theirs: Callable, x: np.ndarray) -> list[float]:
    """The seconds that each side takes."""
    ours = gingham.jit(lambda x: reduce(lambda y, layer: layer.ours(y), layers, x))
    expected = reduce(np.matmul, [layer.weights for layer in layers], x)
    for run in ours, theirs:
        if np.linalg.norm(np.asarray(run(x)) - expected) > layers[0].tolerance * np.linalg.norm(
            expected
        ):
            sys.exit(f"{layers[0].op}: the results differ")
    sides = [partial(seconds, partial(run, x)) for run in (ours, theirs)]
    return [*map(min, stopwatch.take_turns(sides, ROUNDS))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=", ".join(FORMATS))
    parser.add_argument("--widths", nargs="+", type=int, default=[1920, 2048])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 64])
    given, ratios = parser.parse_args(), []
    print(f"{choice.cpu().name}; ONNX Runtime {onnxruntime.__version__}\n")
    print("| Milliseconds, Gingham / ONNX Runtime | Width |", *[f"{n} rows |" for n in given.rows])
    print("|---|--:|" + "--:|" * len(given.rows))
    for name in given.formats or FORMATS:
        for width in given.widths:
            layers = [FORMATS[name](width) for _ in range(LAYERS)]
            theirs, cells = session(layers, width), []
            for rows in given.rows:
                own, other = compare(layers, theirs, rng.standard_normal((rows, width), "f4"))
                cells.append(f"{own * 1e3:.2f} / {other * 1e3:.2f} |")
                ratios.append(other / own)
            print(f"| {name} | {width} |", *cells, flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"\nover ONNX Runtime: geometric mean {mean:.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
