"""Products large enough to be cut into blocks and copied, against NumPy on whole numbers."""

from dataclasses import replace

import numpy as np
import pytest
from graph_strategies import graph_of, run, whole_numbers
from hypothesis import given, settings
from hypothesis import strategies as st

from gingham.backends.cpu import machine
from gingham.backends.cpu.device import CpuDevice
from gingham.compiler.pipeline import make_plan
from gingham.graph import dtypes
from gingham.graph.affine import each_index
from gingham.graph.contraction import Contraction
from gingham.graph.node import Graph, Input, Type

# The lanes and spare registers of SSE, NEON, AVX2 and AVX-512, in this processor's instructions.
DEVICES = [
    CpuDevice(replace(machine.host(), lanes=lanes, spare_registers=registers), threads)
    for lanes, registers, threads in [(4, 13, 3), (4, 26, 1), (8, 15, 2), (16, 31, 2)]
]


def einsum(formula, **sizes):
    index = dict(zip(sizes, each_index(len(sizes)), strict=True))
    *operands, result = formula.replace("->", ",").split(",")
    at, shape = (lambda x: tuple(map(index.get, x))), (lambda x: tuple(map(sizes.get, x)))
    op = Contraction(tuple(sizes.values()), shape(result), at(result), tuple(map(at, operands)))
    return graph_of(op, [Type(shape(x), dtypes.FLOAT32) for x in operands])


def schedules(device, graph):
    kernels = [x.kernel for x in make_plan(graph, {}, device.target).launches]
    return [device.source(kernel).schedule for kernel in kernels]


def assert_right(device, formula, **sizes):
    plain = einsum(formula, **sizes)
    addend = Input(plain.outputs[0].type)()
    graph = Graph((*plain.inputs, addend), (plain.outputs[0] * 2 + addend,))
    a, b, c = arrays = whole_numbers(graph.inputs, 0)
    expected = np.einsum(formula, a, b, optimize=True) * 2 + c
    np.testing.assert_array_equal(run(device, graph, arrays)[0], expected)


SIDES = st.sampled_from([5, 49, 64, 131, 210, 277])


@settings(max_examples=60)
@given(
    st.sampled_from(DEVICES),
    st.sampled_from(["mk,kn->mn", "km,kn->mn", "mk,nk->mn", "km,nk->mn"])
    | st.sampled_from(["bkm,bkn->bmn", "kbm,kn->bmn", "bkm,kbn->mn", "mk,bnk->mbn"]),
    st.tuples(SIDES, SIDES, st.sampled_from([2, 30, 257, 600, 1025, 2051])),
)
def test_every_order_of_axes_with_ragged_blocks(device, formula, sides):
    sizes = dict(zip("mnk", sides, strict=True))
    assert_right(device, formula, **sizes | ({"b": 3} if "b" in formula else {}))


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: str(device.machine.spare_registers))
@pytest.mark.parametrize(
    ("formula", "copied"),
    [("km,kn->mn", "A copied, B copied"), ("mk,kn->mn", "B copied"), ("mk,nk->mn", "B copied")],
)
def test_scattered_operands_are_copied_inside_the_one_launch(device, formula, copied):
    sizes = {"m": 190, "n": 1021, "k": 515}
    (schedule,) = schedules(device, einsum(formula, **sizes))
    assert schedule.endswith(f"a block, {copied}")
    assert_right(device, formula, **sizes)


def test_a_compact_operand_is_read_in_place():
    (schedule,) = schedules(DEVICES[2], einsum("mk,kn->mn", m=5000, n=16, k=144))
    assert "copied" not in schedule


def test_the_bits_do_not_depend_on_how_the_threads_cut_it():
    graph, rng = einsum("km,kn->mn", m=200, n=300, k=700), np.random.default_rng(0)
    arrays = [rng.standard_normal(x.shape, np.float32) for x in graph.inputs]
    devices = [CpuDevice(threads=n) for n in (1, 2, 7)]
    assert len({tuple(schedules(device, graph)) for device in devices}) > 1
    assert len({run(device, graph, arrays)[0].tobytes() for device in devices}) == 1
