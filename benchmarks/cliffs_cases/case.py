"""What a case is, its random inputs, and when its answers agree."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from gingham import ops

RNG = np.random.default_rng(0)
N_LOG_N = 13  # the growth of a sort or a Fourier transform, at the sizes here


class Case(NamedTuple):
    """One computation in each library. Its gradient is that of its first result by every float."""

    name: str
    inputs: Callable[[int], list[np.ndarray]]  # given 1 for the usual size, and then 10
    gingham: Callable
    jax: Callable | None
    torch: Callable | None
    growth: int = 10  # of the algorithm's work, from one size to the other
    has_gradient: bool = True
    is_eager: bool = False
    is_random: bool = False  # so its results cannot be compared
    takes_complex: bool = False  # so the peers are given its two inputs as one complex array
    tolerance: float = 1e-3  # for each element, of its own size plus the mean size


def like_numpy(name: str, inputs, function, torch, **options) -> Case:
    """A case whose `function` takes `ops` or `jax.numpy` first, and then the inputs."""
    return Case(name, inputs, partial(function, ops), partial(function, jnp), torch, **options)


def agree(ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float) -> bool:
    """Whether every element of every array is close, or equal if it is an integer.

    A tie may go either way, so a case whose answer would show which has `distinct` inputs.
    """

    def is_close(x: np.ndarray, y: np.ndarray) -> bool:
        if x.shape != y.shape or y.dtype.kind != "f":
            return np.array_equal(x, y)
        usual = abs(y[np.isfinite(y)]).sum(dtype=np.float64) / y.size
        return np.allclose(x, y, tolerance, tolerance * usual)

    return len(ours) == len(theirs) and all(map(is_close, ours, theirs))


def floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def distinct(*shape: int) -> np.ndarray:
    """Floats with no ties, which libraries may break in different ways."""
    size = np.prod(shape)
    return (RNG.permutation(size) / size - 0.5).astype(np.float32).reshape(shape)


def integers(below: int, *shape: int) -> np.ndarray:
    return RNG.integers(below, size=shape, dtype=np.int32)
