"""`Interpreter`: a small graph as a list of NumPy calls, which is how `cpu` runs small eager ops.

`Graph.evaluate` defines what a graph means, and works that out again at each call. Here it is
worked out once: constants are folded, a scalar op is its bare ufunc, a view is a set of strides,
and a product is `matmul`. Any other node is left to its primitive's `evaluate`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from gingham.graph import dtypes, scalar
from gingham.graph.affine import Coordinates, flat_offset
from gingham.graph.calls import Call
from gingham.graph.contraction import Contraction
from gingham.graph.dtypes import Array, Shape
from gingham.graph.node import Cast, Elementwise, Graph, Node, Type

LARGEST_FOLDED = 1 << 13  # elements
Function: TypeAlias = Callable[..., Any]


class Interpreter:
    """Calling it on an array for each input gives a new, contiguous array for each output."""

    def __init__(self, graph: Graph) -> None:
        place = {node: n for n, node in enumerate((*graph.inputs, *graph.nodes))}
        self._known: list[Array | None] = [None] * len(place)
        self._steps: list[tuple[int, Function, list[int]]] = []
        self._outputs = [place[y] for y in graph.outputs]
        with np.errstate(all="ignore"):
            for node in graph.nodes:
                function, operands = _function(node), [place[x] for x in node.inputs]
                values = [self._known[n] for n in operands]
                is_small = node.size <= LARGEST_FOLDED and not isinstance(node.op, Call)
                if is_small and not any(x is None for x in values):
                    self._known[place[node]] = function(*values)
                else:
                    self._steps.append((place[node], function, operands))

    @np.errstate(all="ignore")
    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        values = [*arguments, *self._known[len(arguments) :]]
        value = values.__getitem__
        for n, function, operands in self._steps:
            values[n] = function(*map(value, operands))
        return [np.array(values[n], order="C") for n in self._outputs]


def _function(node: Node) -> Function:
    """What computes the node from its operands' arrays."""
    if any(x.dtype in dtypes.NARROW_FLOATS for x in (node, *node.inputs)):
        return node.op.evaluate
    match node.op:
        case Elementwise(name):
            meaning = scalar.OPS[name].meaning
            if isinstance(meaning, np.ufunc):  # which gives no array for a scalar
                return meaning if node.shape else lambda *xs: np.asarray(meaning(*xs))
            return meaning if meaning is np.where else node.op.evaluate
        case Cast(dtype) if dtypes.is_float(dtype) or not dtypes.is_float(node.inputs[0].dtype):
            return lambda x: x.astype(dtype)
        case Contraction():
            return _contraction(node.op, *[x.type for x in node.inputs])
    return node.op.evaluate


@lru_cache(1024)
def _contraction(c: Contraction, *operands: Type) -> Function:
    """A contraction that skips no point, and gives each output axis an index, needs only views."""
    axes = [x.plain for x, size in zip(c.output, c.shape, strict=True) if size != 1]
    kept = [i for i in dict.fromkeys(axes) if i is not None]
    is_plain = [c.extents[i] for i in kept] == [size for size in c.shape if size != 1]
    if not is_plain or 0 in c.extents or any(c.ranges([x.shape for x in operands])):
        return c.evaluate
    if len(operands) == 2:
        return _product(c, kept, *operands)
    (x,), reduced = operands, c.reduced
    view = _view(x, c.operands[0], c.extents, [*kept, *reduced])
    if not reduced:
        return lambda x: view(x).reshape(c.shape)
    ufunc, last = scalar.OPS[c.aggregate].meaning, tuple(range(-len(reduced), 0))
    assert isinstance(ufunc, np.ufunc)
    exact = (
        dtypes.FLOAT64 if dtypes.is_float(x.dtype) and c.aggregate in ("add", "mul") else x.dtype
    )
    return lambda x: np.asarray(ufunc.reduce(view(x), last, exact), x.dtype).reshape(c.shape)


def _product(c: Contraction, kept: list[int], a: Type, b: Type) -> Function:
    """`out[batch, m, n] = a[batch, m, k] @ b[batch, k, n]`, where each letter is some indices."""
    in_a, in_b = ({i for axis in at for i in axis.indices} for at in c.operands)
    m, n = [i for i in kept if i in in_a - in_b], [i for i in kept if i in in_b - in_a]
    batch, k = [i for i in kept if i not in m + n], list(c.reduced)

    def matrices(x: Type, at: Coordinates, *groups: list[int]) -> Function:
        view = _view(x, at, c.extents, [i for group in groups for i in group])
        shape = [math.prod(c.extents[i] for i in group) for group in groups]
        return lambda x: view(x).reshape(shape)

    left, right = matrices(a, c.operands[0], batch, m, k), matrices(b, c.operands[1], batch, k, n)
    made = batch + m + n
    shape, order = [c.extents[i] for i in made], [made.index(i) for i in kept]
    return lambda a, b: (left(a) @ right(b)).reshape(shape).transpose(order).reshape(c.shape)


def _view(x: Type, at: Coordinates, extents: Shape, indices: Sequence[int]) -> Function:
    """What gives `x[at]` without a copy, with an axis for each of these indices."""
    offset, size = flat_offset(at, x.shape), x.dtype.itemsize
    shape, start = [extents[i] for i in indices], offset.constant * size
    steps = [offset.coefficient(i) * size for i in indices]
    return lambda x: np.ndarray(shape, x.dtype, np.ascontiguousarray(x), start, steps)
