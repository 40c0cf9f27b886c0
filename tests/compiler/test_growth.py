"""Ops that are easily made quadratic do work in proportion to their size, and stay right."""

import numpy as np
import pytest
from graph_strategies import brute_force, graph_of, graph_of_function, run, whole_numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from plan_emulator import Emulator

import gingham
from gingham import ops
from gingham.compiler.pipeline import make_plan
from gingham.compiler.target import Target
from gingham.graph import dtypes
from gingham.graph.affine import each_index
from gingham.graph.contraction import Contraction
from gingham.graph.node import Type


def kernels(function, *shapes):
    plan = make_plan(graph_of_function(function, *shapes), {}, Target(32))
    return [stage for launch in plan.launches for stage in launch.kernel.stages]


def with_gradient(function):
    return ops.value_and_grad(lambda x: ops.sum(function(x) ** 2))


def transposed(stride, dilation=1):
    def convolve(x):
        return ops.nn.conv_transpose(
            x, ops.ones((2 * stride + 1, 4, 8)), stride, "same", None, **rate
        )

    rate = {"dilation_rate": dilation}
    return convolve


LINEAR = {
    "stride 17": transposed(17),
    "stride 160": transposed(160),
    "stride 100, dilation 3": transposed(100, 3),
    "dilation 20": lambda x: ops.nn.conv(x, ops.ones((3, 8, 4)), dilation_rate=20),
    "frames": lambda x: ops.nn.unfold(x.reshape(1, 1, -1), 50, stride=20),
    "pooling": lambda x: ops.nn.max_pool(x, 40, 17),
    "adaptive pooling": lambda x: ops.nn.adaptive_average_pool(x, 2 * x.shape[1] // 3),
    "resizing": lambda x: ops.image.resize(x, (1, x.shape[1] + 1)),
    "unstack": lambda x: ops.stack([ops.tanh(y) for y in ops.unstack(x, axis=1)]),
    "overlapping slices": lambda x: sum(x[:, n : n + 2] ** 2 for n in range(x.shape[1] - 1)),
    "multi_hot": lambda x: ops.nn.multi_hot(x[0].T.astype("int32"), x.shape[1]) * x[0].T,
    "categorical": lambda x: ops.random.categorical(1, x[0].T, x.shape[1]) * x[0].T,
}


@pytest.mark.parametrize("name", LINEAR)
def test_three_times_the_length_is_three_times_the_work(name):
    step = with_gradient(LINEAR[name])
    short, long = (sum(x.points for x in kernels(step, (1, n, 8))) for n in (100, 300))
    assert long < 4.5 * short


@pytest.mark.parametrize("stride", [4, 16, 17, 300])
def test_a_transposed_convolution_is_one_gemm(stride):
    found = kernels(
        lambda x, w: ops.nn.conv_transpose(x, w, stride), (1, 99, 16), (2 * stride, 8, 16)
    )
    (product,) = [x for x in found if x.serial]
    assert product.gemm and product.points == 100 * stride * 8 * 2 * 16


@st.composite
def any_windows(draw):
    """Windows added into one or two axes, with strides and dilations of any length."""
    y, k, z, j = each_index(4)
    steps = st.sampled_from([1, 1, 2, 3, 4, 5, 6, 17, 33])
    extents = (draw(st.integers(1, 6)), draw(st.integers(1, 40)), 2, draw(st.integers(1, 7)))
    output = (y * draw(steps) + k * draw(steps) - draw(st.integers(-3, 20)), z * 5 + j - 1)
    shape = tuple(max(1, x.bounds(extents)[1] + draw(st.integers(-5, 5))) for x in output)
    operands = draw(st.sampled_from([((y, z), (k, j)), ((y, k, z, j),)]))
    how = "add" if len(operands) == 2 else draw(st.sampled_from(["add", "max"]))
    types = [Type(tuple(extents[x.plain] for x in at), dtypes.FLOAT32) for at in operands]
    return Contraction(extents, shape, output, operands, (), how), types


@settings(max_examples=80)
@given(any_windows())
def test_windows_of_any_stride_are_added_rightly(case):
    formula, types = case
    arrays = whole_numbers(types, 0)
    (result,) = run(Emulator(), graph_of(formula, types), arrays)
    np.testing.assert_array_equal(result, brute_force(formula, arrays))


def test_the_gradient_of_many_slices(device):
    spans = [(0, 1), (1, 3), (3, 4), (6, 7), (7, 9), (2, 4), (6, 7), (9, 10), (4, 5)]
    x = np.arange(66, dtype="f4").reshape(2, 11, 3)
    expected = np.full(x.shape, 5, "f4")
    for start, stop in spans:
        expected[:, start:stop] += 2 * x[:, start:stop]
    expected[:, 5] += 1
    expected[0] += 1

    def loss(x):
        pieces = sum(ops.sum(x[:, start:stop] ** 2) for start, stop in spans)
        return ops.sum(5 * x) + pieces + ops.sum(x[:, 5]) + ops.sum(x[0])

    np.testing.assert_array_equal(gingham.jit(gingham.grad(loss))(x), expected)
