"""Random bits and fractions as a pure function of a seed and an element's index.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as
1, 2, 3", 2011). It is only additions, shifts and xors of 32-bit words, so it fuses into whatever
reads it, and gives the same bits on every device.
"""

import math
from typing import Any

import numpy as np

from gingham.graph import dtypes
from gingham.graph.affine import each_index, flat_offset
from gingham.graph.coins import encrypt
from gingham.graph.contraction import Iota
from gingham.graph.dtypes import DType, Shape
from gingham.graph.node import Node
from gingham.ops.creation import MOST_POSITIONS
from gingham.ops.elementwise import cos, log, sqrt
from gingham.ops.floats import format_of
from gingham.tracing import dispatch
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor


def as_seed(seed: Any) -> Tensor:
    """A seed, given as one integer or two, as a vector of two uint32 words."""
    if isinstance(seed, int | np.integer):
        return as_tensor(np.array([int(seed) % 2**32, (int(seed) >> 32) % 2**32], dtypes.UINT32))
    value = as_tensor(seed)
    if not dtypes.is_integer(value.dtype) or value.shape not in ((), (2,)):
        raise TypeError(f"A seed is one integer or two, not {value.type}.")
    value = value.astype(dtypes.UINT32)
    return value if value.shape else value * np.array([1, 0], dtypes.UINT32)


def check_shape(shape: Shape) -> None:
    """Raises ValueError unless each element can have a counter of its own."""
    if any(size < 0 for size in shape) or math.prod(shape) > MOST_POSITIONS:
        raise ValueError(f"A random tensor has 0 to {MOST_POSITIONS} elements, not shape {shape}.")


def words(seed: Any, shape: Shape, stream: Any = 0) -> list[Tensor]:
    """Two random uint32 tensors. Each `stream` of a seed is independent of the others."""
    check_shape(shape)

    def draw(key0: Node, key1: Node, number: Node) -> list[Node]:
        index = Iota(shape, flat_offset(each_index(len(shape)), shape))()
        return encrypt(key0, key1, index.astype(dtypes.UINT32), number)

    key = as_seed(seed)
    return dispatch.build(draw, key[0], key[1], as_tensor(stream, dtypes.UINT32))


def fraction(seed: Any, shape: Shape, dtype: DType, stream: Any = 0) -> Tensor:
    """Uniform floats in [0, 1), on a grid that `dtype` holds exactly. Half precision is widened."""
    bits: int = format_of(dtype).nmant + 1
    return _integers(seed, shape, bits, stream).astype(dtypes.widened(dtype)) * 2.0**-bits


def open_fraction(seed: Any, shape: Shape, dtype: DType, stream: Any = 0) -> Tensor:
    """Uniform floats in (0, 1), whose logarithms are therefore finite and negative."""
    bits: int = format_of(dtype).nmant
    return (_integers(seed, shape, bits, stream).astype(dtype) + 0.5) * 2.0**-bits


def gaussian(seed: Any, shape: Shape, dtype: DType, stream: Any = 0) -> Tensor:
    """Standard normal values, by the Box-Muller transform of a pair of words."""
    radius, angle = ((word >> 1).astype(dtypes.INT32) for word in words(seed, shape, stream))
    length = sqrt(-2 * log((radius.astype(dtype) + 0.5) * 2.0**-31))
    return length * cos(angle.astype(dtype) * (math.pi * 2.0**-31))


def _integers(seed: Any, shape: Shape, bits: int, stream: Any) -> Tensor:
    if bits < 32:  # signed, since a processor converts those to floats in one instruction
        return (words(seed, shape, stream)[0] >> (32 - bits)).astype(dtypes.INT32)
    return long_word(seed, shape, stream) >> (64 - bits)


def long_word(seed: Any, shape: Shape, stream: Any) -> Tensor:
    upper, lower = (word.astype("uint64") for word in words(seed, shape, stream))
    return (upper << 32) | lower
