"""Slicing, forced onto small tensors: the same answers as the interpreter gives."""

from dataclasses import replace
from functools import reduce
from unittest import mock

import numpy as np
import pytest
from graph_strategies import any_graph, graph_of_function, run, whole_numbers
from hypothesis import given, settings
from plan_emulator import Emulator

import gingham
from gingham import ops
from gingham.backends.cpu.device import CpuDevice
from gingham.compiler.pipeline import make_plan
from gingham.compiler.plan import slicing
from gingham.compiler.plan.steps import Loop, walk


def slicing_from(huge_bytes, device):
    device.target = replace(device.target, huge_bytes=huge_bytes)
    return device


@settings(max_examples=400)
@given(any_graph())
def test_slices_change_no_result(case):
    graph, donations = case
    arrays = whole_numbers(graph.inputs, 0)
    with mock.patch.object(slicing, "LEAST_GAIN", 0):
        results = run(slicing_from(1, Emulator()), graph, arrays, donations)
    for result, expected in zip(results, graph.evaluate(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected)


def attention(q, k, v):
    scores = ops.einsum("bqhd,bkhd->bhqk", q, k)
    return ops.einsum("bhqk,bkhd->bqhd", ops.nn.softmax(scores), v)


def causal_attention(q, k, v):
    position = ops.arange(q.shape[1])
    scores = ops.einsum("bqhd,bkhd->bhqk", q, k)
    scores = ops.where(position[:, None] >= position, scores, -1e9)
    return ops.einsum("bhqk,bkhd->bqhd", ops.nn.softmax(scores), v)


def gradients(function):
    return gingham.grad(lambda *x: ops.sum(function(*x) ** 2), argnums=(0, 1, 2))


def repeated_attention(q, k, v):
    return ops.scan(lambda x, _: (attention(x, k, v), None), q, length=3)[0]


FUNCTIONS = {
    "forward": attention,
    "causal": causal_attention,
    "gradients": gradients(attention),
    "causal gradients": gradients(causal_attention),
    "in a scan": repeated_attention,
}


@pytest.mark.parametrize("make_device", [Emulator, CpuDevice])
@pytest.mark.parametrize(("batch", "heads"), [(6, 2), (7, 1), (1, 3)])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.usefixtures("unfused_attention")
def test_attention_in_slices_is_the_interpreters(name, batch, heads, make_device):
    shape = (batch, 67, heads, 4)
    graph = graph_of_function(FUNCTIONS[name], shape, shape, shape)
    device = slicing_from(4 * batch * heads * 67 * 67, make_device())
    loops = [x for x in walk(make_plan(graph, {}, device.target).steps) if isinstance(x, Loop)]
    # A scan's result overwrites q. Heads lie interleaved there, so only the batch may be cut.
    is_sliced = batch > 1 or name != "in a scan"
    assert len(loops) == is_sliced + (name == "in a scan")
    arrays = np.random.default_rng(0).normal(0, 0.5, (3, *shape)).astype("f4")
    for result, expected in zip(run(device, graph, arrays), graph.evaluate(*arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make_device", [Emulator, CpuDevice])
def test_convolutions_in_slices_are_the_interpreters(make_device):
    def network(x, first, second):
        hidden = ops.nn.relu(ops.nn.conv(x, first, 1, "same"))
        return ops.max(ops.nn.conv(hidden, second, 1, "same"), axis=(1, 2))

    graph = graph_of_function(network, (6, 24, 24, 3), (3, 3, 3, 32), (3, 3, 32, 32))
    device = slicing_from(4 * 6 * 24 * 24 * 32, make_device())
    assert any(isinstance(x, Loop) for x in make_plan(graph, {}, device.target).steps)
    arrays = whole_numbers(graph.inputs, 0)
    np.testing.assert_array_equal(run(device, graph, arrays), graph.evaluate(*arrays))


@pytest.mark.parametrize(("rows", "slices"), [(1 << 20, [16]), (1_000_018, []), (1_000_003, [])])
def test_an_awkward_extent_is_not_cut_into_crumbs(rows, slices):
    graph = graph_of_function(lambda x: ops.argmax(ops.nn.softmax(x), axis=-1), (rows, 10))
    steps = make_plan(graph, {}, CpuDevice().target).steps
    assert [x.length for x in steps if isinstance(x, Loop)] == slices


def test_the_search_for_slices_is_linear_in_depth():
    def launches_examined(depth):
        def chain(x, *weights):
            return ops.sum(reduce(lambda x, w: ops.nn.relu(x @ w), weights, x), axis=1)

        graph = graph_of_function(chain, (1 << 18, 32), *[(32, 32)] * depth)
        with mock.patch.object(slicing, "_cut", wraps=slicing._cut) as cut:
            make_plan(graph, {}, CpuDevice().target)
        return cut.call_count

    assert 0 < launches_examined(256) < 4.5 * launches_examined(64)
