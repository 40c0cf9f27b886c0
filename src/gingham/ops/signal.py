"""Windows, frames, and the short-time Fourier transform that is made of them."""

import math
from typing import Any

from gingham.graph import dtypes
from gingham.graph.dtypes import DType
from gingham.ops import reductions
from gingham.ops.arguments import widened
from gingham.ops.creation import linspace, ones, positions
from gingham.ops.elementwise import cos, sqrt
from gingham.ops.fourier import Complex, irfft, rfft
from gingham.ops.padding import pad
from gingham.ops.shapes import tile
from gingham.ops.special import i0
from gingham.tracing.box import Box
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor

__all__ = ["bartlett", "extract_sequences", "istft", "kaiser", "stft"]

_MEAN_HEIGHTS = {"hann": 0.5, "hamming": 0.54}  # of the raised cosines


def _from_edge_to_edge(size: Any, dtype: DType) -> Tensor:
    """`size` equally spaced points from -1 to 1. A single point lies at 0."""
    count = max(0, int(size))
    return as_tensor(linspace(-1 if count > 1 else 0, 1, count, dtype=dtypes.widened(dtype)))


@fused
def bartlett(size: int, dtype: Any = dtypes.FLOAT32) -> Tensor:
    """The symmetric triangular window of `size` points: zero at both ends, and at most one."""
    return (1 - abs(_from_edge_to_edge(size, dtypes.as_dtype(dtype)))).astype(dtype)


@fused
def kaiser(size: int, beta: Any, dtype: Any = dtypes.FLOAT32) -> Tensor:
    """The symmetric Kaiser window of `size` points. A larger `beta` makes it narrower."""
    x = _from_edge_to_edge(size, dtypes.as_dtype(dtype))
    peak = as_tensor(beta, x.dtype)
    return (i0(peak * sqrt((1 - x) * (1 + x))) / i0(peak)).astype(dtype)


def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    """The last axis cut into frames `sequence_stride` apart: (..., frames, sequence_length).

    Samples after the last whole frame are dropped.
    """
    value = as_tensor(x)
    if not value.ndim or sequence_length < 1 or sequence_stride < 1:
        raise ValueError(
            f"extract_sequences cannot take frames of {sequence_length}, {sequence_stride} apart, "
            f"from shape {value.shape}."
        )
    frames = max(0, (value.shape[-1] - sequence_length) // sequence_stride + 1)
    box = Box()
    *batch, t, k = box.indices(*value.shape[:-1], frames, sequence_length)
    return box.sum([*batch, t, k], (value, [*batch, sequence_stride * t + k]))


def _window(op: str, window: Any, size: int, fft_length: int, dtype: DType) -> Tensor:
    """A window of `size` points, centred in `fft_length` with zeros. None gives ones throughout."""
    if fft_length < size:
        raise ValueError(f"{op}: `fft_length` must equal or exceed {size}, not {fft_length}.")
    if window is None:
        return ones(fft_length, dtype)
    if not isinstance(window, str):
        heights = as_tensor(window, dtype)
    elif window in _MEAN_HEIGHTS:
        wave = cos(positions((size,)).astype(dtype) * (2 * math.pi / size))
        mean = _MEAN_HEIGHTS[window]
        heights = mean - (1 - mean) * wave if size > 1 else ones(1, dtype)
    else:
        raise ValueError(
            f"{op}: If a string is passed to `window`, it is 'hann' or 'hamming', not {window!r}."
        )
    if heights.shape != (size,):
        raise ValueError(
            f"{op}: The shape of `window` must be equal to ({size},), not {heights.shape}."
        )
    before = (fft_length - size) // 2
    return pad(heights, (before, fft_length - size - before))


@fused
def stft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> Complex:
    """The short-time Fourier transform of the last axis, as (real, imaginary).

    Each part is (..., frames, fft_length // 2 + 1). Frames have `fft_length` samples and start
    `sequence_stride` apart. `window` is "hann" or "hamming" (both periodic) or a vector; it covers
    the middle `sequence_length` samples of a frame. With None, the whole frame counts. `center`
    first pads each end of the signal with `fft_length // 2` reflected samples.
    """
    value = widened(as_tensor(x))
    if not dtypes.is_float(value.dtype):
        raise TypeError(f"stft needs floats, such as `float32` or `float64`, not {value.dtype}.")
    heights = _window("stft", window, sequence_length, fft_length, value.dtype)
    if center:
        value = pad(value, [(0, 0)] * (value.ndim - 1) + [(fft_length // 2,) * 2], "reflect")
    return rfft(extract_sequences(value, fft_length, sequence_stride) * heights)


@fused
def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    """The signal whose `stft` is the pair `x`, (real, imaginary), by overlap-add.

    Give the arguments that `stft` was given. `length` cuts the result short, and never pads it.
    Samples near the ends, where fewer frames overlap, come out too small, as they do on Keras's
    TensorFlow backend. With None for `window`, overlapping frames are added without being scaled.
    """
    frames = irfft(x, fft_length)
    heights = _window("istft", window, sequence_length, fft_length, frames.dtype)
    if frames.ndim < 2 or sequence_stride < 1:
        raise ValueError(f"istft cannot overlap frames of {frames.shape} by {sequence_stride}.")
    if window is not None:
        # Where all frames overlap, the two windows that a sample has met then add up to one.
        squares = pad(heights**2, (0, -fft_length % sequence_stride)).reshape(-1, sequence_stride)
        energy = tile(reductions.sum(squares, 0), len(squares))[:fft_length]
        frames = frames * (heights / energy)

    margin = fft_length // 2 if center else 0
    whole = fft_length + sequence_stride * (frames.shape[-2] - 1)
    size = whole - 2 * margin if length is None else min(length, whole - margin)
    box = Box()
    *batch, t, k = at = box.indices(*frames.shape)
    output = [*batch, sequence_stride * t + k - margin]
    return box.sum(output, (frames, at), shape=(*frames.shape[:-2], size))
