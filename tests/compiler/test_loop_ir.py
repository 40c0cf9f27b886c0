"""CPU and GPU schedules in the loop IR's interpreter, and faults that it must catch."""

import itertools
from dataclasses import replace

import gpu_cases
import numpy as np
import pytest
from graph_strategies import (
    any_contraction,
    any_convolution,
    check_random_programs,
    graph_of_function,
    run,
)
from loop_emulator import KINDS, MACHINES, Interpreted

from gingham.compiler.loops import ir
from gingham.compiler.loops.builder import Builder, Pointer, constant
from gingham.compiler.loops.interpret import Argument, interpret
from gingham.compiler.loops.verify import ScheduleError, verify
from gingham.graph.dtypes import FLOAT32, INT32


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_random_kernels(kind, examples):
    # With a small cache, or no small launches, small programs get the schedules of large ones.
    small = {"l1_bytes": 2048} if kind in MACHINES else {"one_group_work": 1 << 8}
    device = Interpreted(kind, **small)
    check_random_programs(device, any_contraction() | any_convolution(), examples)


def check(device, name):
    function, shapes = gpu_cases.CASES[name]
    random = np.random.default_rng(0)
    arrays = [random.integers(-2, 3, shape).astype("f4") for shape in shapes]
    graph = gpu_cases.graph_of(function, *arrays)
    for result, expected in zip(run(device, graph, arrays), graph.evaluate(*arrays), strict=True):
        np.testing.assert_allclose(result.astype("f4"), expected.astype("f4"), rtol=1e-5, atol=1e-4)


def interpreted(kind, tamper=lambda function: function):
    small = {} if kind in MACHINES else {"one_group_work": 1 << 12, "winograd_saving": 0}
    return Interpreted(kind, tamper, **small)


@pytest.mark.parametrize("name", gpu_cases.CASES)
@pytest.mark.parametrize(
    "kind",
    [x if x in ("avx2", "discrete") else pytest.param(x, marks=pytest.mark.slow) for x in KINDS],
)
def test_every_kind_of_schedule(kind, name):
    check(interpreted(kind), name)


def changing(kind, change, which=slice(1)):
    """Replaces some instructions of a kind, in each function, by those that `change` gives."""

    def tamper(function):
        found = [x for x in ir.walk(function.body) if kind(x)][which]

        def block(body):
            return [
                y for x in body for y in (change(x) if any(x is z for z in found) else [inside(x)])
            ]

        def inside(x):
            if isinstance(x, ir.If):
                return ir.If(x.condition, block(x.then), block(x.otherwise))
            return replace(x, body=block(x.body)) if isinstance(x, ir.Loop) else x

        return replace(function, body=block(function.body))

    return tamper


def is_barrier(x):
    return isinstance(x, ir.Barrier)


def access(kind, is_local):
    return lambda x: isinstance(x, kind) and bool(x.address.array.length) == is_local


def moved(**fields):
    return lambda x: [x._replace(address=x.address._replace(**fields))]


def further(elements):
    return lambda x: moved(displacement=x.address.displacement + elements)(x)


FAULTS = {
    "no barrier after staging": ("product", changing(is_barrier, lambda x: []), "race: it reads"),
    "no barrier before the next": (
        "product",
        changing(is_barrier, lambda x: [], slice(1, 2)),
        "was read by",
    ),
    "no fence on buffers": (
        "planes",
        changing(is_barrier, lambda x: [ir.Barrier()], slice(None)),
        "no barrier between",
    ),
    "a stray load": ("elementwise", changing(access(ir.Load, False), further(256)), "out of range"),
    "a stray local store": ("softmax", changing(access(ir.Store, True), further(-8)), "range"),
    "one place for all": (
        "elementwise",
        changing(access(ir.Store, False), moved(position=None)),
        "race: it writes what was written by another work-group",
    ),
    "a lost local store": (
        "softmax",
        changing(access(ir.Store, True), lambda x: []),
        "never written",
    ),
    "a vector out of line": (
        "product",
        changing(access(ir.Load, False), further(1)),
        "not aligned",
    ),
}
ON_BOTH = ["a stray load", "a stray local store", "one place for all", "a lost local store"]


@pytest.mark.parametrize(
    ("kind", "fault"), [*[("discrete", x) for x in FAULTS], *[("avx2", x) for x in ON_BOTH]]
)
def test_a_planted_fault_is_caught(kind, fault):
    name, tamper, words = FAULTS[fault]
    with pytest.raises(ScheduleError, match=words):
        check(interpreted(kind, tamper), name)


@pytest.mark.parametrize("kind", ["avx2", "discrete"])
def test_a_read_of_what_no_launch_has_written_is_caught(kind):
    launches = itertools.count()
    device = interpreted(kind, lambda x: x if next(launches) else replace(x, body=[]))
    with pytest.raises(ScheduleError, match="never written"):
        run(device, graph_of_function(lambda x: (x + 1) @ x, (40, 40)), [np.ones((40, 40), "f4")])


def test_a_barrier_that_some_threads_miss_is_caught():
    code = Builder([], INT32)
    with code.when(code.compare("lt", code.thread, 3)):
        code.barrier()
    interpret(code.finish(group_size=3), [], groups=2)
    with pytest.raises(ScheduleError, match="only some"):
        interpret(code.finish(group_size=4), [], groups=2)


def test_an_unwritten_value_may_be_loaded_if_nothing_comes_of_it():
    code = Builder([FLOAT32], INT32)
    junk, is_first = code.load(code.local("x", FLOAT32, 1)), code.compare("eq", code.group, 0)
    at = Pointer(code.buffers[0]) + code.group
    code.store(at, code.apply("where", is_first, constant(7, FLOAT32), junk))
    out = Argument(np.zeros(2, "f4"), np.zeros(2, bool))
    interpret(code.finish(), [out], groups=1)
    assert (out.data.tolist(), out.has_value.tolist()) == ([7, 0], [True, False])
    with pytest.raises(ScheduleError, match="never written"):
        interpret(code.finish(), [out], groups=2)


def out_of_scope(code, at):
    with code.loop(0, 4):
        x = code.load(at)
    code.store(at, x)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (out_of_scope, "not in scope"),
        (lambda code, at: code.store(at, constant(1, INT32)), "holds float32"),
        (lambda code, at: code.apply("add", code.load(at), constant(1, INT32)), "dtypes differ"),
        (lambda code, at: code.apply("cube", code.load(at)), "unknown"),
        (lambda code, at: code.assign(code.load(at), code.load(at)), "only a variable"),
        (lambda code, at: code.load(at, 4, mask=code.load(at)), "mask"),
        (lambda code, at: code.shuffle([code.load(at, 4)], [4]), "lane is out of range"),
    ],
)
def test_the_verifier_refuses_what_is_ill_formed(write, words):
    code = Builder([FLOAT32], INT32)
    write(code, Pointer(code.buffers[0]))
    with pytest.raises(ScheduleError, match=words):
        verify(code.finish())
