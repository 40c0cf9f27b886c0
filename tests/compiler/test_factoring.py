"""Products with a broadcast operand: the same answers, for less arithmetic."""

import numpy as np
import pytest
from graph_strategies import whole_numbers

import gingham
from gingham import ops
from gingham.graph import dtypes
from gingham.graph.node import Type

X, W, ROW = (4, 37, 50), (50, 45), (4, 1, 45)
SPREAD = (*X[:2], W[1])
# Each is written once, for NumPy and for `ops`.
CASES = {
    "rows": lambda m, x, w, row: m.broadcast_to(row, SPREAD) @ m.transpose(w) + x,
    "terms": lambda m, x, w, row: m.einsum("bti,bto->io", x, m.broadcast_to(row, SPREAD)) - w,
    "terms of the first": lambda m, x, w, row: m.einsum(
        "bto,bti->oi", m.broadcast_to(row, SPREAD), x
    ),
    "every term": lambda m, x, w, row: x @ m.broadcast_to(w[:1], W),
    "terms of both": lambda m, x, w, row: m.broadcast_to(x[..., :1], X) @ m.broadcast_to(w[:1], W),
    "an operand that is also added": lambda m, x, w, row: (
        m.broadcast_to(x[..., :1], X) @ m.broadcast_to(w[:1], W) + x[..., :1]
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_numpys(name, device):
    arrays = whole_numbers([Type(shape, dtypes.FLOAT32) for shape in (X, W, ROW)], 0)
    result = gingham.jit(lambda *tensors: CASES[name](ops, *tensors))(*arrays)
    np.testing.assert_array_equal(result, CASES[name](np, *arrays))
