"""Attention in many forms, each with a float64 formula for its result and gradients."""

from dataclasses import dataclass

import numpy as np
import pytest
from graph_strategies import run

import gingham
from gingham import ops
from gingham.compiler.kernel.routine import Routine
from gingham.compiler.pipeline import make_plan
from gingham.compiler.schedule.attention import expansion
from gingham.compiler.schedule.gpu.target import GpuTarget
from gingham.graph.node import Constant, Graph, Type
from gingham.tracing import trees
from gingham.tracing.trace import Trace


def traced(function, *arrays):
    with Trace() as trace:
        inputs = [trace.parameter(Type(x.shape, x.dtype)) for x in arrays]
        outputs = [trace.node(y) for y in trees.tensors(function(*inputs))[0]]
    parameters = tuple(map(trace.node, inputs))
    constants = [Constant.of(np.asarray(x))() for x in trace.captured.values()]
    graph = Graph((*parameters, *trace.captured), tuple(outputs))
    return Graph(parameters, tuple(graph.inline([*parameters, *constants])))


def routines(graph, device):
    target = getattr(device, "target", None) or GpuTarget.of(device.limits)
    kernels = [x.kernel for x in make_plan(graph, {}, target).launches]
    return [x for x in kernels if isinstance(x, Routine)]


def with_gradients(attend, count):
    """`(upstream, *operands)` -> the result, and the gradients of so many operands."""

    def both(upstream, *operands):
        def loss(*x):
            return ops.sum((y := attend(*x)) * upstream), y

        gradients, y = gingham.grad(loss, tuple(range(count)), has_aux=True)(*operands)
        return [y, *gradients]

    return both


@dataclass(frozen=True)
class Case:
    """A call of `dot_product_attention`. `bias` and `mask` are shapes."""

    queries: int
    keys: int
    batch: int = 1
    heads: int = 2
    key_heads: int = 2
    depth: int = 8
    width: int = 8
    is_causal: bool = False
    bias: tuple | None = None
    mask: tuple | None = None
    cap: float | None = None
    dtype: str = "float32"

    def arrays(self):
        """The result's gradient, the query, key, value and bias, and the mask."""
        rng, n = np.random.default_rng(0), self.batch
        shapes = [(n, self.queries, self.heads, x) for x in (self.width, self.depth)]
        shapes += [(n, self.keys, self.key_heads, x) for x in (self.depth, self.width)]
        found = [rng.normal(size=x).astype(self.dtype) for x in (*shapes, self.bias or ())]
        mask = rng.random(self.mask or ()) < 0.7
        if self.mask and self.mask[-1] > 1:  # whole blocks hidden, at the start and at the end
            mask[..., : self.keys // 3] = mask[..., -self.keys // 5 :] = False
        if self.mask and self.mask[-2] > 1:
            mask[..., self.queries // 2, :] = False  # a query that sees nothing
        return [*found, np.asarray(mask)]

    def attend(self, q, k, v, bias, mask):
        given = bias if self.bias else None, mask if self.mask else None
        return ops.nn.dot_product_attention(q, k, v, *given, None, self.is_causal, self.cap)

    def expected(self, upstream, q, k, v, bias, mask):
        upstream, q, k, v, bias = (x.astype("f8") for x in (upstream, q, k, v, bias))
        sharing, scale = self.heads // self.key_heads, self.depth**-0.5
        k, v = (np.repeat(x, sharing, axis=2) for x in (k, v))
        logits = np.einsum("nihd,njhd->nhij", q, k) * scale + (bias if self.bias else 0)
        capped = self.cap * np.tanh(logits / self.cap) if self.cap else logits
        seen = (mask if self.mask else True) & np.tri(
            *logits.shape[2:], 0 if self.is_causal else self.keys, bool
        )
        weights = np.exp((x := np.where(seen, capped, -1e30)) - x.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        pulled = np.einsum("nihe,njhe->nhij", upstream, v)
        slopes = seen * weights * (pulled - (weights * pulled).sum(-1, keepdims=True))
        slopes *= 1 - (capped / self.cap) ** 2 if self.cap else 1
        shared = [
            np.einsum("nhij,nihd->njhd", a, b)
            .reshape(self.batch, self.keys, -1, sharing, b.shape[-1])
            .sum(3)
            for a, b in ((slopes * scale, q), (weights, upstream))
        ]
        found = [
            np.einsum("nhij,njhd->nihd", *pair) for pair in ((weights, v), (slopes * scale, k))
        ]
        if self.bias:
            shape = (1,) * (4 - bias.ndim) + bias.shape
            shared.append(
                slopes.sum(tuple(n for n in range(4) if shape[n] == 1)).reshape(bias.shape)
            )
        return found + shared

    def check(self, device):
        arrays = self.arrays()
        graph = traced(with_gradients(self.attend, 4 if self.bias else 3), *arrays)
        assert len(routines(graph, device)) >= 2
        tolerance = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 3e-2}[self.dtype]
        for found, expected in zip(run(device, graph, arrays), self.expected(*arrays), strict=True):
            assert found.dtype == self.dtype
            bound = tolerance * max(1, np.abs(expected).max())
            np.testing.assert_allclose(found.astype("f8"), expected, rtol=0, atol=bound)


CASES = {
    "plain": Case(64, 128),
    "ragged": Case(37, 101, batch=2, depth=13, width=21),
    "causal": Case(110, 110, heads=1, key_heads=1, is_causal=True),
    "causal, more queries": Case(75, 33, key_heads=1, is_causal=True),
    "padding": Case(20, 300, batch=2, mask=(2, 1, 1, 300), key_heads=1),
    "mask and causal": Case(70, 200, mask=(70, 200), is_causal=True, heads=1, key_heads=1),
    "mask of queries": Case(19, 40, mask=(2, 19, 1)),
    "shared bias and cap": Case(21, 35, batch=3, bias=(2, 21, 35), cap=2.0, is_causal=True),
    "bias of keys": Case(70, 35, batch=2, bias=(2, 1, 1, 35)),
    "bias of queries": Case(9, 70, bias=(9, 1), cap=1.0),
    "halves": Case(18, 34, dtype="float16", bias=(18, 34), depth=12),
    "bfloat16": Case(3, 34, dtype="bfloat16"),
    "one query": Case(1, 45, heads=6, depth=20, width=70, bias=(6, 1, 45)),
    "long cache": Case(1, 1100, heads=4, mask=(1, 1100)),
    "long cache, an empty row": Case(3, 1030, heads=1, key_heads=1, mask=(3, 1030)),
    "one head": Case(520, 32, heads=1, key_heads=1, depth=1, width=1, bias=(1, 32)),
}


@pytest.fixture(autouse=True)
def however_short(monkeypatch):
    """In a module that imports this, routines take even what the composition would do sooner."""
    monkeypatch.setattr(expansion, "MOST_STORED_SCORES", 0)
