"""One compiled program serves a range of shapes, and gives what NumPy gives for each."""

import numpy as np
import pytest
from graph_strategies import graph_of_function
from loop_emulator import Interpreted

import gingham
from gingham import ops
from gingham.runtime import execute
from gingham.runtime.templates import Templates
from gingham.tracing.trace import Trace

SLOW = ["avx2", "avx512", "neon", "discrete", "mali", "opencl:0", "webgpu:0"]


def with_gradients(function):
    def both(*arguments):
        def loss(*xs):
            return ops.sum(ops.sin(function(*xs)))

        return function(*arguments), *gingham.grad(loss, tuple(range(len(arguments))))(*arguments)

    return both


def layer_norm(x, scale):
    mean, variance = ops.nn.moments(x, (-1,), keepdims=True)
    return (x - mean) / ops.sqrt(variance + 1e-3) * scale


def recurrent(x, w, u):
    def step(h, row):
        h = ops.tanh(row @ w + h @ u)
        return h, h

    steps = ops.flip(ops.transpose(x, (1, 0, 2)), 0)
    return ops.scan(step, ops.zeros((len(x), len(u))), steps)[1][-1]


def u_net(x, w):
    small = ops.nn.max_pool(ops.nn.conv(x, w, padding="same"), 2)
    return ops.concatenate([x, ops.repeat(ops.repeat(small, 2, 1), 2, 2)], -1)


def embedding(table, x):
    rows = ops.clip(ops.stop_gradient(x * 3).astype("int32"), 0, len(table) - 1)
    return (
        ops.take(table, rows, 0) + np.cos(np.arange(x.shape[1], dtype="f4"))[:, None] * x[..., None]
    )


def conv(**options):
    return lambda x, w: ops.nn.conv(x, w, **options)


# Each has a function, and the shapes of its arguments for a size n.
CASES = {
    "elementwise": (lambda x, b: ops.tanh(x * b) + 1, lambda n: [(3, n), (n,)]),
    "thin rows": (lambda x, b: x * b, lambda n: [(n, 3), (3,)]),
    "transpose": (lambda x, y: x.T + y, lambda n: [(n, 12), (12, n)]),
    "means": (
        lambda x: ops.mean(x, 0) * ops.mean(x) + ops.max(x, 1)[:, None],
        lambda n: [(n, n + 3)],
    ),
    "softmax": (ops.nn.softmax, lambda n: [(2, n, n)]),
    "layer norm": (layer_norm, lambda n: [(2, n, 24), (24,)]),
    "dense": (ops.matmul, lambda n: [(3, n, 20), (20, 40)]),
    "scores": (lambda q, k: ops.einsum("bid,bjd->bij", q, k), lambda n: [(2, n, 8), (2, n + 1, 8)]),
    "few columns": (ops.matmul, lambda n: [(n, 64), (64, 2)]),
    "merged rows": (
        lambda x, w: (x.reshape(-1, 8) @ w).reshape(len(x), -1, 2, 4).transpose(0, 2, 1, 3),
        lambda n: [(n % 4 + 2, n, 8), (8, 8)],
    ),
    "long sum": (
        lambda x, y: x.T @ y / 64 + ops.mean(y),
        lambda n: [(150 * n + 1, 4), (150 * n + 1, 9)],
    ),
    "slices": (lambda x: x[:, 1:] * x[:, :-1] + x[:, -1:], lambda n: [(2, n + 2, 5)]),
    "concatenation": (lambda x, y: ops.concatenate([y, x, x], 1), lambda n: [(2, n, 4), (2, 1, 4)]),
    "embedding": (embedding, lambda n: [(7, 8), (2, n)]),
    "columns": (lambda x: x[:, np.int32([1, 0, 1])] * x[:, :3], lambda n: [(n, n + 3, 2)]),
    "rows of a transpose": (lambda x: ops.exp(x).T[np.int32([0, 5])], lambda n: [(50 * n, 40)]),
    "update": (
        lambda x, y: ops.slice_update(ops.sin(x), (0, ops.argmax(y[0, 0]), 0), y),
        lambda n: [(2, 300 * n, 4), (2, n, 4)],
    ),
    "wide stride": (conv(strides=7, padding="same"), lambda n: [(1, 9 * n, 2), (17, 2, 8)]),
    "long scatter": (embedding, lambda n: [(7, 2), (30, n)]),
    "dropout": (
        lambda x: x * (ops.random.uniform(np.uint32([1, 2]), x.shape) > 0.5),
        lambda n: [(2, n, 6)],
    ),
    "recurrent": (recurrent, lambda n: [(2, n, 3), (3, 8), (8, 8)]),
    "conv": (conv(padding="same"), lambda n: [(2, n, n // 2 + 3, 3), (3, 3, 3, 8)]),
    "strided conv": (conv(strides=2, padding="same"), lambda n: [(1, n + 2, 6, 2), (3, 3, 2, 8)]),
    "depthwise": (ops.nn.depthwise_conv, lambda n: [(1, 5, n + 3, 8), (3, 3, 8, 1)]),
    "pooling": (lambda x: ops.nn.max_pool(x, 2), lambda n: [(2, n + 3, n + 3, 4)]),
    "u-net": (u_net, lambda n: [(1, 2 * n, 4, 2), (3, 3, 2, 4)]),
}
SIZES = [11, 20, 16, 2, 33, 7, 17, 64]


@pytest.fixture(params=["cpu", *[pytest.param(x, marks=pytest.mark.slow) for x in SLOW]])
def compiler(request, find_device):
    if request.param == "cpu" or ":" in request.param:
        with gingham.device(find_device(request.param)) as device:
            yield device
    else:
        yield Interpreted(request.param)


def check(templates, device, function, shapes):
    random = np.random.default_rng(0)
    arrays = [(random.normal(size=x) / np.sqrt(x[-1])).astype("f4") for x in shapes]
    with Trace(reused=True):  # so that arrays become constants
        graph = graph_of_function(function, *shapes)
    results = templates.executable(graph, device, {})([device.upload(x) for x in arrays])
    for y, result, expected in zip(graph.outputs, results, graph.evaluate(*arrays), strict=True):
        scale = np.abs(expected).max(initial=1)
        np.testing.assert_allclose(result.read(y.type), expected, atol=3e-5 * scale)


@pytest.mark.parametrize("name", CASES)
def test_a_second_program_serves_every_size(compiler, name):
    function, shapes = CASES[name]
    templates = Templates(execute.compile_graph, 4)
    is_interpreted = isinstance(compiler, Interpreted)
    for n in SIZES[:4] if is_interpreted else SIZES:
        check(templates, compiler, with_gradients(function), shapes(n))
    assert templates.compiles == 2


@pytest.mark.parametrize("shape", [lambda n: (2, n + 4, 12), lambda n: (n, 14, 14)])
def test_so_does_winograd(find_device, shape):
    templates, function = Templates(execute.compile_graph, 4), conv(padding="same")
    with gingham.device(find_device("cpu")) as cpu:
        for n in SIZES[:5]:
            check(templates, cpu, with_gradients(function), [(*shape(n), 128), (3, 3, 128, 128)])
    assert templates.compiles == 2
