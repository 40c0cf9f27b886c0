"""Fourier transforms. A complex tensor has its real and imaginary parts along its last axis."""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gingham import ops
from gingham.graph.dtypes import Array, DType
from gingham.onnx.operators.table import lowers
from gingham.onnx.values import tensor
from gingham.ops.arguments import widened
from gingham.tracing.box import Box
from gingham.tracing.tensor import Tensor

# Up to this length a transform is a matrix product on the device, and beyond it a host op.
LONGEST_MULTIPLIED = 1024


@functools.lru_cache(8)
def _basis(length: int, parts: int, bins: int, dtype: DType) -> Array:
    """(length, parts, bins, 2): the spectrum of a real, and of an imaginary, unit at each time."""
    angles = -2 * np.pi / length * (np.outer(np.arange(length), np.arange(bins)) % length)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)][:parts], 1).astype(dtype)


def _resized(x: Tensor, length: int) -> Tensor:
    """(..., time, parts) cut to `length` times, or extended with zeros."""
    box = Box()
    at = box.indices(*x.shape[:-2], length, x.shape[-1])
    return box.sum(at, (x, at))


def _spectrum(x: Tensor, bins: int) -> Tensor:
    """The first `bins` frequencies of (..., time, parts)."""
    length, parts = x.shape[-2:]
    if length <= LONGEST_MULTIPLIED:
        return ops.tensordot(x, tensor(_basis(length, parts, bins, x.dtype)), 2)
    real = x[..., 0]
    return ops.stack(ops.fft((real, x[..., 1] if parts == 2 else ops.zeros_like(real))), -1)[
        ..., :bins, :
    ]


def _conjugate(x: Tensor) -> Tensor:
    return x * tensor(np.array([1, -1][: x.shape[-1]], x.dtype))


@lowers("DFT", since=20)
def dft(
    x: Tensor,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = normalize_axis_index(-2 if axis is None else axis.item(), x.ndim)
    signal = ops.moveaxis(widened(x), along, -2)
    given = signal.shape[-2]
    count = (2 * given - 2 if inverse and onesided else given) if length is None else length.item()
    if not inverse:
        y = _spectrum(_resized(signal, count), count // 2 + 1 if onesided else count)
        return ops.moveaxis(y, -2, along).astype(x.dtype)
    if onesided:  # the missing frequencies mirror the others
        half = _resized(signal, count // 2 + 1)
        mirror = _conjugate(ops.flip(half[..., 1 : (count + 1) // 2, :], -2))
        signal = ops.concatenate([half, mirror], -2)
    y = _conjugate(_spectrum(_conjugate(_resized(signal, count)), count)) / count
    return ops.moveaxis(y[..., :1] if onesided else y, -2, along).astype(x.dtype)


@lowers("DFT", since=17)
def dft_17(
    x: Tensor, length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, np.array(axis), inverse=inverse, onesided=onesided)


@lowers("STFT")
def stft(
    x: Tensor,
    step: Array,
    window: Tensor | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = widened(x if x.ndim == 3 else x[..., None])
    batch, total, parts = signal.shape
    size = length.item() if length is not None else total if window is None else len(window)
    box = Box()
    n, f, t, p = box.indices(batch, max(0, (total - size) // step.item() + 1), size, parts)
    frames = box.sum([n, f, t, p], (signal, [n, f * step.item() + t, p]))
    frames = frames if window is None else frames * window[:, None]
    return _spectrum(frames, size // 2 + 1 if onesided else size).astype(x.dtype)
