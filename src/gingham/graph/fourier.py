"""The composites for discrete Fourier transforms. A complex tensor is a real and an imaginary one.

A composition breaks a transform into shorter ones, until a device has a routine for them or they
are small matrix products. So every length takes time in proportion to `n log n`. The length of a
transform decides its algorithm, and so is never a run-time size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gingham.graph.affine import each_index
from gingham.graph.axes import (
    Stacked,
    flipped,
    in_three,
    positions,
    reshaped,
    resized,
    swapped,
    window,
)
from gingham.graph.calls import or_zeros
from gingham.graph.contraction import Contraction, full, view
from gingham.graph.dtypes import FLOAT64, Array, DType
from gingham.graph.movement import Assemble
from gingham.graph.node import Constant, Node, Type

SMALL_PRIMES = (2, 3, 5, 7, 11, 13)  # a routine has a butterfly for each
LONGEST_DENSE, LONGEST_DENSE_PRIME = 32, 128  # transforms that are done as matrix products


def roots(powers: Array, order: int) -> Array:
    """`exp(-2 pi i * powers / order)` in complex128, and exact where that is 1, -1, i or -i."""
    values = np.exp(-2j * np.pi * (powers % order / order))
    return np.asarray(np.where(4 * powers % order == 0, values.round(), values))


def rough_part(n: int) -> int:
    """What is left of `n` when its small prime factors are taken out."""
    for prime in SMALL_PRIMES:
        while n % prime == 0:
            n //= prime
    return n


@dataclass(frozen=True)
class Fourier(Stacked):
    """The transform along `axis`, not scaled. With the parts swapped, it is the inverse times n."""

    axis: int = -1  # negative

    @property
    def core_rank(self) -> int:
        return -self.axis

    def results(self, *inputs: Type) -> Sequence[Type]:
        return inputs

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return _parts(np.fft.fft(_complex(*inputs), axis=self.axis), inputs[0].dtype)

    def composition(self, *inputs: Node) -> Sequence[Node]:
        z, n = [in_three(x, self.axis) for x in inputs], int(inputs[0].shape[self.axis])
        first = _first_factor(n)
        if n <= (LONGEST_DENSE if first > 1 else LONGEST_DENSE_PRIME):
            z = _dense(z, n)
        else:
            z = _cooley_tukey(z, first, n // first) if first > 1 else _bluestein(z, n)
        return [reshaped(x, *inputs[0].shape) for x in z]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        return self.unpack(*or_zeros(upstream, node.inputs)[::-1])[::-1]


@dataclass(frozen=True)
class RealFourier(Stacked):
    """The `n // 2 + 1` non-negative frequencies of each real row."""

    def results(self, *inputs: Type) -> Sequence[Type]:
        ((shape, dtype),) = inputs
        return [Type(resized(shape, -1, shape[-1] // 2 + 1), dtype)] * 2

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return _parts(np.fft.rfft(inputs[0].astype(FLOAT64)), inputs[0].dtype)

    def composition(self, *inputs: Node) -> Sequence[Node]:
        (x,), n = inputs, int(inputs[0].shape[-1])
        if n <= LONGEST_DENSE:
            table = _constants(roots(np.outer(range(n), range(n // 2 + 1)), n), x.dtype)
            return [_product(x, part) for part in table]
        if n % 2:
            z = [window(y, -1, n // 2 + 1) for y in Fourier().unpack(x, full(x.type))]
        else:  # even and odd samples are the parts of a complex row, whose spectrum is periodic
            *batch, i = each_index(len(x.shape))
            z = [view(x, resized(x.shape, -1, n // 2), (*batch, i * 2 + part)) for part in (0, 1)]
            is_first_period = positions(n // 2 + 1) < n // 2
            z = [
                window(y, -1, n // 2 + 1).where(is_first_period, window(y, -1, 1))
                for y in Fourier().unpack(*z)
            ]
            z = _mixed_with_mirror(z, -1j * roots(np.arange(n // 2 + 1), n), 1 / 2)
        return z[0], z[1].where(_has_mirror(n), 0)

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        (x,), n = node.inputs, node.inputs[0].shape[-1]
        parts = or_zeros(upstream, self.results_of(node))
        return InverseRealFourier(n).unpack(*[g / _shares(n, x.dtype) for g in parts])


@dataclass(frozen=True)
class InverseRealFourier(Stacked):
    """The real rows of this `length` whose `RealFourier` is the input."""

    length: int

    def results(self, *inputs: Type) -> Sequence[Type]:
        return [Type(resized(inputs[0].shape, -1, self.length), inputs[0].dtype)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [np.fft.irfft(_complex(*inputs), self.length).astype(inputs[0].dtype, order="C")]

    def composition(self, *inputs: Node) -> Sequence[Node]:
        n, (shape, dtype) = int(self.length), self.results(inputs[0].type)[0]
        z = [inputs[0], inputs[1].where(_has_mirror(n), 0)]
        if n <= LONGEST_DENSE:
            table = _constants(roots(np.outer(range(n // 2 + 1), range(n)), n), dtype)
            a, b = (_product(x * _shares(n, dtype), y) for x, y in zip(z, table, strict=True))
            return [a + b]
        if n % 2:
            return Fourier().unpack(*[window(x * _shares(n, dtype), -1, n) for x in z[::-1]])[1:]
        z = _mixed_with_mirror(z, 1j * roots(-np.arange(n // 2 + 1), n), 1 / n)
        odd, even = Fourier().unpack(*[window(x, -1, n // 2) for x in z[::-1]])
        placements = tuple((*[(0, 1)] * (len(shape) - 1), (start, 2)) for start in (0, 1))
        return [Assemble(shape, placements)(even, odd)]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        (g,) = upstream
        assert g is not None
        return [x * _shares(self.length, g.dtype) for x in RealFourier().unpack(g)]


def _has_mirror(n: int) -> Node:
    """Whether each non-negative frequency stands for a negative one too. The others are real."""
    frequency = positions(n // 2 + 1)
    return (frequency > 0) & (frequency * 2 < n)


def _mixed_with_mirror(z: Sequence[Node], factors: Array, scale: float) -> list[Node]:
    """`scale * (z + m + factors * (z - m))`, where `m` is `z` conjugated and in reverse order.

    It takes a real row's spectrum to that of its even plus `i` times its odd samples, or back.
    """
    (a, b), (c, d) = z, (flipped(x, -1) for x in z)
    turned = _times([a - c, b + d], factors)
    return [(a + c + turned[0]) * scale, (b - d + turned[1]) * scale]


def _product(x: Node, matrix: Node) -> Node:
    *batch, i, k = each_index(len(x.shape) + 1)
    shape = resized(x.shape, -1, matrix.shape[1])
    return Contraction((*shape, x.shape[-1]), shape, (*batch, i), ((*batch, k), (k, i)))(x, matrix)


def _shares(n: int, dtype: DType) -> Node:
    """The weight of each non-negative frequency in a real signal."""
    return (_has_mirror(n).astype(dtype) + 1) / int(n)


def _complex(real: Array, imaginary: Array) -> Array:
    """In double precision, like all that `evaluate` sums."""
    return np.stack([real, imaginary], -1, dtype=FLOAT64).view(np.complex128)[..., 0]


def _parts(z: Array, dtype: DType) -> list[Array]:
    return [x.astype(dtype, order="C") for x in (z.real, z.imag)]


def _constants(z: Array, dtype: DType) -> list[Node]:
    return [Constant.of(x)() for x in _parts(z, dtype)]


def _times(z: Sequence[Node], factors: Array) -> list[Node]:
    (a, b), (c, d) = z, _constants(factors, z[0].dtype)
    return [a * c - b * d, a * d + b * c]


def _first_factor(n: int) -> int:
    """The length of the first of two transforms that make up one of `n`, or 1 for a prime."""
    if 1 < rough_part(n) < n:
        return rough_part(n)
    divisors = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    # The first transform has a lane for each element of the second, so whole vectors are best.
    return max(divisors, key=lambda d: (d > 1) * d * math.gcd(n // d, 8))


def _dense(z: Sequence[Node], n: int) -> list[Node]:
    (a, b), (i, k, j, t) = z, each_index(4)
    c, d = _constants(roots(np.outer(range(n), range(n)), n), a.dtype)
    product = Contraction((*a.shape, n), a.shape, (i, k, j), ((i, t, j), (t, k)))
    return [product(a, c) - product(b, d), product(a, d) + product(b, c)]


def _cooley_tukey(z: Sequence[Node], p: int, q: int) -> list[Node]:
    """A transform of `p * q` elements, as those of the columns and the rows of a p x q matrix."""
    before, _, after = z[0].shape
    columns = Fourier(-3).unpack(*[reshaped(x, before, p, q, after) for x in z])
    twiddled = _times(columns, roots(np.outer(range(p), range(q)), p * q)[..., None])
    return [swapped(x, -3, -2) for x in Fourier(-2).unpack(*twiddled)]


def _bluestein(z: Sequence[Node], n: int) -> list[Node]:
    """A transform of any length, as a cyclic convolution whose length has only small factors."""
    size = min(odd << (-(-(2 * n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp, kernel = roots(np.arange(n, dtype=np.int64) ** 2, 2 * n), np.zeros(size, complex)
    kernel[np.arange(n)] = kernel[-np.arange(n)] = chirp.conj()
    spectrum = Fourier(-2).unpack(*[window(x, -2, size) for x in _times(z, chirp[:, None])])
    convolved = _unscaled_inverse(*_times(spectrum, np.fft.fft(kernel)[:, None] / size))
    return _times([window(x, -2, n) for x in convolved], chirp[:, None])


def _unscaled_inverse(real: Node, imaginary: Node) -> list[Node]:
    """The inverse along axis -2: the forward transform, with the parts swapped before and after."""
    imaginary, real = Fourier(-2).unpack(imaginary, real)
    return [real, imaginary]
