"""Loops, whose cost should depend on neither a buffer's size nor their bound, and eager calls."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from cliffs_cases.case import Case, floats, like_numpy
from gingham import ops


def each_step(library, np, count, step, state):
    return library.scan(lambda state, i: (step(i, state), None), state, np.arange(count))[0]


def fill_rows(library, np, update):
    def fill(x):
        def step(i, rows):
            return update(rows, np.tanh(x[i])[None], i)

        return each_step(library, np, len(x), step, np.zeros(x.shape))

    return fill


def read_rows(library, np):
    return lambda x: each_step(library, np, len(x), lambda i, h: np.tanh(h + x[i]), x[0])


def recur(library, np):
    return lambda x, w: library.scan(lambda h, x: (np.tanh(h @ w + x),) * 2, x[0], x)[1]


def ten_rounds(library, **options):
    def halve(state):
        return state[0] + 1, state[1] * 0.5

    return lambda x: library.while_loop(lambda state: state[0] < 10, halve, (0, x), **options)[1]


def dense_layers(np, x, *weights):
    for w in weights:
        x = np.tanh(x @ w)
    return x


EAGER = {"is_eager": True, "has_gradient": False}

FAMILIES = {
    "loops": [
        Case(
            "slice_update, one row a step",
            lambda s: [floats(200 * s, 256)],
            fill_rows(ops, ops, lambda rows, row, i: ops.slice_update(rows, (i, 0), row)),
            fill_rows(lax, jnp, lambda rows, row, i: lax.dynamic_update_slice(rows, row, (i, 0))),
            None,
        ),
        Case(
            "x[i] in a loop",
            lambda s: [floats(100 * s, 1024)],
            read_rows(ops, ops),
            read_rows(lax, jnp),
            None,
        ),
        Case(
            "10 rounds of a bounded while_loop",
            lambda s: [floats(128, 128), np.zeros(10_000 * s, bool)],
            lambda x, bound: ten_rounds(ops, maximum_iterations=len(bound))(x),
            lambda x, bound: ten_rounds(lax)(x),
            None,
            growth=1,
            has_gradient=False,
        ),
        Case(
            "a recurrent layer",
            lambda s: [floats(50 * s, 16, 128), floats(128, 128) / 16],
            recur(ops, ops),
            recur(lax, jnp),
            None,
        ),
    ],
    "eager": [
        like_numpy(
            "three dense layers",
            lambda s: [floats(s, 8), floats(8, 64), floats(64, 64), floats(64, 4)],
            dense_layers,
            lambda *xs: dense_layers(torch, *xs),
            **EAGER,
        ),
        like_numpy(
            "argmax of a row",
            lambda s: [floats(1, 4 * s)],
            lambda np, q: np.argmax(q[0]),
            lambda q: q[0].argmax(),
            **EAGER,
        ),
        Case(
            "categorical",
            lambda s: [np.uint32([1, 2]), floats(1, 4 * s)],
            lambda seed, q: ops.random.categorical(seed, q, 1),
            jax.random.categorical,
            lambda seed, q: q.softmax(1).multinomial(1),
            is_random=True,
            **EAGER,
        ),
        Case(
            "normal noise",
            lambda s: [np.uint32([1, 2]), floats(32 * s, 100)],
            lambda seed, x: ops.random.normal(seed, x.shape),
            lambda seed, x: jax.random.normal(seed, x.shape),
            lambda seed, x: torch.randn(x.shape),
            is_random=True,
            **EAGER,
        ),
    ],
}
