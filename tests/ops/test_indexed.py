"""Reading and writing at places that are computed on the device."""

import numpy as np
import pytest
from formulas import (
    assert_follows,
    assert_gives,
    assert_refused,
    call,
    cases,
    integers,
    normal,
    refusals,
)

import gingham
from gingham import ops

X = normal(4, 5, 3)
PLACES = np.int32([[1, 4], [-1, 0], [1, 4], [2, -2]])  # one of them twice
IDS = np.int32([2, 0, 2, 9])  # the last is out of range
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter_update(x, places, updates, reduction=None):
    result = x.copy()
    for place, update in zip(map(tuple, places), updates, strict=True):
        result[place] = UFUNCS[reduction](result[place], update) if reduction else update
    return result


def scatter(places, values, shape):
    return scatter_update(np.zeros(shape), places, values, "add")


def window(x, starts, shape):
    corner = np.minimum(np.mod(starts, x.shape), np.subtract(x.shape, shape))
    return x[tuple(map(slice, corner, corner + shape))]


def slice_update(x, starts, updates):
    result = x.copy()
    window(result, starts, updates.shape)[...] = updates
    return result


def by_segment(fold, **initial):
    return lambda x, ids, count: np.stack([fold(x[ids == n], 0, **initial) for n in range(count)])


@cases(
    call("take", X, PLACES),
    call("take", X, PLACES, 1),
    call("take", X, np.uint8([3, 3, 0]), 0),
    call("take_along_axis", X, integers(-5, 5, 4, 7, 1), 1),
    call("repeat", X, 2, 1),
    call("repeat", X, (2, 0, 1), -1),
    call("roll", X, 7),
    call("roll", X, (1, -7), (0, 1)),
    call("roll", X, np.int32([-6, 2]), (0, 2)),
    *[call("scatter_update", X, PLACES, X[:, 0], how, formula=scatter_update) for how in UFUNCS],
    call("scatter_update", X, PLACES, normal(4, 3), formula=scatter_update),
    call("scatter", PLACES, normal(4), (3, 5), formula=scatter),
    call("slice", X, (1, 2, 0), (2, 3, 1), formula=window),
    call("slice", X, np.int32([-3, 4, 0]), (2, 3, 3), formula=window),
    call("slice_update", X, (1, 2, 1), normal(2, 3, 1), formula=slice_update),
    call("slice_update", X, np.int32([3, 0, 0]), normal(2, 5, 3), formula=slice_update),
    call("segment_sum", X, IDS, 4, formula=by_segment(np.sum)),
    call("segment_prod", X, IDS, 4, formula=by_segment(np.prod)),
    call("segment_max", X, IDS % 2, 2, formula=by_segment(np.max)),
    call("segment_min", X, IDS % 2, 2, formula=by_segment(np.min)),
)
def test_values_and_gradients(device, op, formula, arrays):
    assert_follows(op, formula, *arrays)


@cases(
    call("unravel_index", np.int32([0, 17, 59]), X.shape),
    call("take", X > 0, PLACES, 1),
    call("take", X, PLACES[:0], 1),
    call("segment_min", IDS, IDS, 3, formula=by_segment(np.min, initial=2**31 - 1)),
)
def test_values(device, op, formula, arrays):
    assert_gives(op, formula, *arrays)


def test_a_place_out_of_range_reads_nan_and_writes_nothing(every_device):
    x, places = np.float32([[1, 2], [3, 4]]), np.int32([[0, 2], [-3, 1], [2**31 - 1, 0], [1, 1]])
    np.testing.assert_array_equal(ops.take(x[0], places[:, 0]), [1, np.nan, np.nan, 2])
    np.testing.assert_array_equal(ops.scatter_update(x, places, 9), [[1, 2], [3, 9]])


def test_an_index_beyond_32_bits_does_not_wrap_into_range():
    assert np.isnan(ops.take(X, np.int64([2**32])).item())


def test_a_tensor_filled_one_element_at_a_time(every_device):
    x, expected = ops.zeros((3, 4)), normal(3, 4)
    with gingham.record() as record:
        for i, j in np.ndindex(3, 4):
            x = ops.slice_update(x, (i, j), expected[i : i + 1, j : j + 1])
    np.testing.assert_array_equal(x, expected)
    assert record.compiles <= 1


@pytest.mark.parametrize("weights", [None, normal(2, 30)], ids=["counts", "weights"])
def test_bincount(device, weights):
    x = integers(0, 6, 2, 30)
    rows = zip(x, [None] * 2 if weights is None else weights, strict=True)
    expected = np.stack([np.bincount(row, shares, minlength=8) for row, shares in rows])
    np.testing.assert_allclose(ops.bincount(x, weights, minlength=8), expected, atol=1e-6)
    compiled = gingham.jit(lambda x: ops.bincount(x, weights, length=4))
    np.testing.assert_allclose(compiled(x), expected[:, :4], atol=1e-6)


def test_the_number_of_segments_is_found_when_not_compiling(device):
    np.testing.assert_array_equal(ops.segment_sum([1, 2, 4], [2, 0, 2]), [2, 0, 5])


@refusals(
    (lambda: ops.take(X, [0.5]), "integer indices"),
    (lambda: ops.take_along_axis(X, PLACES, 0), "do not fit shape"),
    (lambda: ops.repeat(X, (1, 2), 0), "one count or 4"),
    (lambda: ops.scatter_update(X, PLACES, 1, "mean"), "Unsupported reduction"),
    (lambda: ops.slice(X, (0, 0, 0), (5, 1, 1)), "does not fit"),
    (lambda: ops.segment_sum(X, IDS[:3], 2), "do not lead"),
    (lambda: gingham.jit(ops.segment_sum)(X, IDS), "Give it `num_segments`"),
)
def test_refusals(mistake, message):
    assert_refused(mistake, message)


def test_rows_so_wide_that_they_are_scattered_in_bands(device):
    rng = np.random.default_rng(0)
    ids, rows = rng.integers(-1, 6, 20, "int32"), rng.integers(99, size=(20, 1501), dtype="int32")
    expected = [rows[ids == n].sum(0) for n in range(5)]
    np.testing.assert_array_equal(ops.segment_sum(rows, ids, 5).numpy(), expected)
