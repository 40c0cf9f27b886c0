"""Arithmetic on sizes agrees with that on integers, or else the shape is refused."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gingham.graph import sizes
from gingham.graph.sizes import Tape

OPERATIONS = [operator.add, operator.sub, operator.mul, sizes.minimum, sizes.maximum]
OPERATIONS += [lambda a, b: a // (abs(b) + 1), lambda a, b: a % (abs(b) + 1)]
OPERATIONS += [lambda a, b: a if a < b else b + 1, lambda a, b: sizes.derived(operator.xor, a, b)]


def symbol(probes=range(40, 1, -1)):
    tape = Tape([np.array(probes, np.int64)])
    return tape, tape.symbols[0]


@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 99)] * 2), max_size=5),
    st.lists(st.integers(2, 30), min_size=2, max_size=4, unique=True),
    st.integers(2, 30),
)
def test_a_replay_gives_what_integers_give_or_nothing(steps, probes, n):
    def run(x):
        values = [x, 2, 3]
        for op, a, b in steps:
            values.append(op(values[a % len(values)], values[b % len(values)]))
        return values

    tape, size = symbol(probes)  # so few that many guesses are wrong
    results = run(size)
    assert [*map(tape.replay(probes[:1]), results)] == run(probes[0])
    if value := tape.replay([n]):
        assert [*map(value, results)] == run(n)


def test_identities_hold_without_algebra():
    _, n = symbol()
    assert (4 * n + 8) // 4 is n + 2
    assert (4 * n % 2, n * n // n - n, sizes.common_factor(6 * n + 9)) == (0, 0, 3)
    assert n % 2 != 0


def test_a_comparison_narrows_the_shapes_unless_it_is_an_estimate():
    tape, n = symbol()
    with sizes.estimating():
        assert n > 30
    assert not sizes.is_always_below(30, n)
    assert tape.replay([5])
    assert n > 20
    assert [bool(tape.replay([x])) for x in (20, 21)] == [False, True]


def test_a_bound_holds_for_every_shape_that_is_served():
    tape, n = symbol()
    assert sizes.upper_bound(2 * n) == 80
    assert [bool(tape.replay([x])) for x in (40, 41)] == [True, False]


def test_a_size_cannot_pass_for_an_int():
    with pytest.raises(TypeError):
        range(symbol()[1])
