"""Fourier transforms. A complex tensor has its real and imaginary parts along its last axis."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gingham import ops
from gingham.graph.dtypes import Array
from gingham.onnx.operators.table import lowers
from gingham.onnx.values import tensor
from gingham.ops.arguments import widened
from gingham.tracing.box import Box
from gingham.tracing.tensor import Tensor


def _resized(x: Tensor, length: int) -> Tensor:
    """(..., time, parts) cut to `length` times, or extended with zeros."""
    box = Box()
    at = box.indices(*x.shape[:-2], length, x.shape[-1])
    return box.sum(at, (x, at))


def _spectrum(x: Tensor, bins: int) -> Tensor:
    """The first `bins` frequencies of (..., time, parts)."""
    length, parts = x.shape[-2:]
    if parts == 2:
        return ops.stack(ops.fft((x[..., 0], x[..., 1])), -1)[..., :bins, :]
    half = ops.stack(ops.rfft(x[..., 0]), -1)
    return half if bins == half.shape[-2] else _mirrored(half, length)


def _mirrored(half: Tensor, length: int) -> Tensor:
    """The whole spectrum of a real signal, from its non-negative frequencies."""
    return ops.concatenate(
        [half, _conjugate(ops.flip(half[..., 1 : (length + 1) // 2, :], -2))], -2
    )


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
    if onesided:
        signal = _mirrored(_resized(signal, count // 2 + 1), count)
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
