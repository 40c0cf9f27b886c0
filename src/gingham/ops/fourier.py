"""Fourier transforms of any length. A complex tensor is a pair: (real, imaginary)."""

import math
from typing import Any

from gingham.graph.fourier import Fourier, InverseRealFourier, RealFourier
from gingham.ops.arguments import as_floats, widened
from gingham.tracing import dispatch
from gingham.tracing.box import Box
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import promoted
from gingham.tracing.tensor import Tensor

__all__ = ["fft", "fft2", "ifft2", "irfft", "rfft"]

Complex = tuple[Tensor, Tensor]
Tensors = list[Tensor]


def _parts(op: str, x: Any, rank: int) -> Tensors:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(f"{op}: Input `x` should be a tuple of two tensors, real and imaginary.")
    real, imaginary = promoted(*x, to_float=True)
    if real.shape != imaginary.shape:
        raise ValueError(
            f"{op}: Both the real and imaginary parts should have the same shape, "
            f"not {real.shape} and {imaginary.shape}."
        )
    return [_checked(op, part, rank) for part in (real, imaginary)]


def _checked(op: str, x: Tensor, rank: int) -> Tensor:
    if x.ndim < rank or 0 in x.shape[-rank:]:
        raise ValueError(f"{op}: Input should have rank >= {rank} and values, not shape {x.shape}.")
    return widened(x)


def _resized(x: Tensor, length: int) -> Tensor:
    """`x` with its last axis cut to `length`, or extended to it with zeros."""
    if length == x.shape[-1]:
        return x
    box = Box()
    at = box.indices(*x.shape[:-1], length)
    return box.sum(at, (x, at))


def _transform(parts: Tensors, rank: int) -> Complex:
    for axis in range(-rank, 0):
        parts = dispatch.build(Fourier(axis).unpack, *parts)
    return parts[0], parts[1]


@fused
def fft(x: Any) -> Complex:
    """The Fourier transform over the last axis, from and to a pair (real, imaginary).

    It is not scaled. Half precision gives float32.
    """
    return _transform(_parts("fft", x, 1), 1)


@fused
def fft2(x: Any) -> Complex:
    """The Fourier transform over the last two axes, from and to (real, imaginary)."""
    return _transform(_parts("fft2", x, 2), 2)


@fused
def ifft2(x: Any) -> Complex:
    """The inverse of `fft2`, from and to a pair (real, imaginary)."""
    imaginary, real = _transform(_parts("ifft2", x, 2)[::-1], 2)  # swapped parts turn it around
    count = math.prod(real.shape[-2:])
    return real / count, imaginary / count


@fused
def rfft(x: Any, fft_length: int | None = None) -> Complex:
    """The Fourier transform of real `x` over its last axis, as (real, imaginary).

    The axis is first cut or zero-padded to `fft_length`, if given. The result holds the
    `fft_length // 2 + 1` non-negative frequencies.
    """
    value = _checked("rfft", as_floats(x), 1)
    length = _length("rfft", value.shape[-1] if fft_length is None else fft_length)
    real, imaginary = dispatch.build(RealFourier().unpack, _resized(value, length))
    return real, imaginary


@fused
def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    """The real signal whose `rfft` is the pair `x`, (real, imaginary).

    Its last axis has `fft_length` samples. The default, `2 * (frequencies - 1)`, is right only
    for a signal of even length.
    """
    parts = _parts("irfft", x, 1)
    frequencies = parts[0].shape[-1]
    length = _length("irfft", 2 * (frequencies - 1) if fft_length is None else fft_length)
    halves = [_resized(part, length // 2 + 1) for part in parts]
    return dispatch.build(InverseRealFourier(length).unpack, *halves)[0]


def _length(op: str, length: int) -> int:
    if length < 1:
        raise ValueError(f"{op}: `fft_length` must be positive, not {length}.")
    return int(length)
