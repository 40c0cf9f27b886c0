"""What a case is, and its random inputs."""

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


def like_numpy(name: str, inputs, function, torch, **options) -> Case:
    """A case whose `function` takes `ops` or `jax.numpy` first, and then the inputs."""
    return Case(name, inputs, partial(function, ops), partial(function, jnp), torch, **options)


def floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def distinct(*shape: int) -> np.ndarray:
    """Floats with no ties, which libraries may break in different ways."""
    size = np.prod(shape)
    return (RNG.permutation(size) / size - 0.5).astype(np.float32).reshape(shape)


def integers(below: int, *shape: int) -> np.ndarray:
    return RNG.integers(below, size=shape, dtype=np.int32)
