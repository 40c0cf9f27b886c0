"""Kernels with stages or a tuple reduction, on every device and interpreted."""

import gpu_cases
import numpy as np
import pytest
import scipy.special
from graph_strategies import graph_of_function
from loop_emulator import Interpreted

import gingham
from gingham import ops
from gingham.compiler import pipeline
from gingham.compiler.kernel.builder import Code
from gingham.compiler.kernel.ir import Kernel, Load, Reduce, Store
from gingham.compiler.plan import memory
from gingham.compiler.plan.launches import bind
from gingham.compiler.plan.steps import Buffer, Plan, Slot
from gingham.compiler.schedule.gpu.target import GpuTarget
from gingham.graph.affine import each_index
from gingham.graph.dtypes import FLOAT32
from gingham.graph.node import Type

RANDOM = np.random.default_rng(0)
INTERPRETED = ["avx2", "discrete", "mali"]
DRIVERS = ["cpu", "opencl:0", pytest.param("webgpu:0", marks=pytest.mark.slow)]


@pytest.fixture(params=[*INTERPRETED, *DRIVERS])
def compiler(request, find_device):
    if request.param in INTERPRETED:
        yield Interpreted(request.param)
    else:
        with gingham.device(find_device(request.param)) as device:
            yield device


def target_of(device):
    return getattr(device, "target", None) or GpuTarget.of(device.limits)


def layer_norm(x):
    mean, variance = ops.nn.moments(x, (-1,), keepdims=True)
    return (x - mean) / ops.sqrt(variance + 1e-3) * 2 + 1


ROW_FUNCTIONS = {
    "softmax": (ops.nn.softmax, lambda x: scipy.special.softmax(x, -1)),
    "layer norm": (
        layer_norm,
        lambda x: (x - x.mean(-1)[..., None]) / np.sqrt(x.var(-1) + 1e-3)[..., None] * 2 + 1,
    ),
}


@pytest.mark.parametrize("shape", [(3, 37, 130), (700, 10), (333, 5), (1, 1000)])
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_row_function_is_one_kernel(compiler, name, shape):
    ours, formula = ROW_FUNCTIONS[name]
    x = RANDOM.normal(size=shape).astype("f4")
    plan = pipeline.make_plan(graph_of_function(ours, shape), {}, target_of(compiler))
    assert len(plan.launches) == 1
    np.testing.assert_allclose(gpu_cases.run_plan(compiler, plan, [x])[0], formula(x), atol=1e-5)


@pytest.mark.parametrize("kind", ["avx2", "wide"])
@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_its_temporaries_stay_in_local_memory(kind, name):
    graph = graph_of_function(ROW_FUNCTIONS[name][0], (8, 512, 768))
    plan = pipeline.make_plan(graph, {}, Interpreted(kind).target)
    assert (len(plan.launches), memory.arena(plan, 64)[1]) == (1, 0)


@pytest.mark.parametrize("kind", ["avx2", "avx512", "neon", "discrete", "mali"])
@pytest.mark.parametrize("op", [lambda x, *_: ops.nn.softmax(x), ops.nn.layer_normalization])
def test_few_rows_and_narrow_ones_are_one_kernel_but_a_very_long_one_is_split(kind, op):
    def launches(shape, dtype):
        graph = graph_of_function(op, shape, shape[-1:], shape[-1:], dtype=np.dtype(dtype))
        return len(pipeline.make_plan(graph, {}, Interpreted(kind).target).launches)

    for shape in (1, 1000), (2, 7, 768), (1, 8, 4096):
        assert launches(shape, "float32") == launches(shape, "float16") == 1
    assert launches((1, 50257), "float32") > 1


def planned(device, kernel, **types):
    """A plan of one kernel, whose buffers are named by the keywords. It updates the last."""
    buffers = {name: Buffer(contents) for name, contents in types.items()}
    launch = bind(kernel, {name: Slot(x) for name, x in buffers.items()})
    *_, result = every = tuple(buffers.values())
    return pipeline.run_plan_passes(Plan(every, (result,), [launch]), target_of(device))


@pytest.mark.parametrize(
    ("rows", "terms", "is_transposed"), [(9, 131, False), (70, 50, True), (2, 40_001, False)]
)
def test_a_running_maximum_and_sum_give_logsumexp_in_one_pass(compiler, rows, terms, is_transposed):
    x = 300 * RANDOM.normal(size=(rows, terms)).astype("f4")
    x[0, : terms // 2], x[1], x[-1, ::3] = -np.inf, 5, x[-1].max()
    i, k = each_index(2)
    code = Code()
    term = code.add(Load("x", k * rows + i if is_transposed else i * terms + k, FLOAT32))
    pair = term.number, code.const(1, FLOAT32).number
    peak, total = (code.add(Reduce("softmax", pair, FLOAT32, part)) for part in (0, 1))
    store = Store("y", i, (peak + total.call("log")).number)
    kernel = Kernel((rows, terms), 1, tuple(code.instructions), (store,))
    plan = planned(compiler, kernel, x=Type((x.size,), FLOAT32), y=Type((rows,), FLOAT32))
    given = [(x.T if is_transposed else x).ravel(), np.zeros(rows, "f4")]
    (result,) = gpu_cases.run_plan(compiler, plan, given)
    np.testing.assert_allclose(result, scipy.special.logsumexp(x.astype("f8"), 1), rtol=1e-6)
