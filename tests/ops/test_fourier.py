"""Fourier transforms, windows and frames."""

import numpy as np
import pytest
from formulas import assert_close, assert_follows, assert_refused, call, cases, normal, refusals
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, signal

import gingham
from gingham import ops

SLOW = pytest.mark.slow
PAIR, WAVE = (normal(2, 3, 6), normal(2, 3, 6, seed=4)), normal(2, 50)


def on_pairs(transform):
    def formula(x, *args):
        y = transform(x[0] + 1j * x[1] if isinstance(x, tuple) else x, *args)
        return (y.real, y.imag) if np.iscomplexobj(y) else y

    return formula


def frames(x, length, stride):
    return sliding_window_view(x, length, -1)[..., ::stride, :]


def stft(x, length, stride, fft_length, window, center):
    margin = (fft_length - length) // 2
    heights = np.pad(signal.get_window(window, length), (margin, fft_length - length - margin))
    padded = np.pad(x, ((0, 0), (fft_length // 2,) * 2), "reflect") if center else x
    return fft.rfft(frames(padded, fft_length, stride) * heights)


@cases(
    call("fft", PAIR, formula=on_pairs(fft.fft)),
    call("fft2", PAIR, formula=on_pairs(fft.fft2)),
    call("ifft2", PAIR, formula=on_pairs(fft.ifft2)),
    *[call("rfft", WAVE, length, formula=on_pairs(fft.rfft)) for length in (None, 7, 64)],
    *[call("irfft", PAIR, length, formula=on_pairs(fft.irfft)) for length in (None, 7, 16)],
    call("extract_sequences", WAVE, 8, 3, formula=frames),
    call("stft", WAVE, 12, 4, 16, "hann", True, formula=on_pairs(stft)),
    call("stft", WAVE, 8, 3, 11, "hamming", False, formula=on_pairs(stft)),
)
def test_values_and_gradients(device, op, formula, arrays):
    assert_follows(op, formula, *arrays)


@pytest.mark.parametrize(("length", "stride", "fft_length"), [(16, 4, 16), (12, 5, 16)])
def test_istft_undoes_stft_where_all_frames_overlap(device, length, stride, fft_length):
    def there_and_back(x):
        spectrum = ops.stft(x, length, stride, fft_length)
        return ops.istft(spectrum, length, stride, fft_length)[:, 8:40]

    assert_follows(there_and_back, lambda x: x[:, 8:40], WAVE)


def test_istft_fades_at_the_ends_as_the_tests_of_keras_require(device):
    squares, reach = signal.get_window("hann", 16) ** 2, np.zeros(48)
    for start in range(0, 33, 4):
        reach[start : start + 16] += squares
    spectrum = ops.stft(WAVE[:, :48], 16, 4, 16, "hann", False)
    assert_close(ops.istft(spectrum, 16, 4, 16, center=False), WAVE[:, :48] * reach / reach[24])


# Dense; in one routine; a prime; a prime times small ones; two large primes; too long for a routine
LENGTHS = [
    1,
    2,
    12,
    31,
    400,
    1009,
    34 * 8,
    *[pytest.param(n, marks=SLOW) for n in (17 * 131, 44100)],
    6000,
]


@pytest.mark.parametrize("length", LENGTHS)
def test_transforms_of_any_length_are_accurate_and_stay_on_the_device(device, length):
    def each(real, imaginary):
        return *ops.fft((real, imaginary)), *ops.rfft(real), ops.irfft((real, imaginary), length)

    real, imaginary = normal(3, length), normal(3, length, seed=1)
    z = real + 1j * imaginary.astype("float64")
    full, half = fft.fft(z), fft.rfft(z.real)
    with gingham.record() as record:
        results = gingham.jit(each)(real, imaginary)
    expected = full.real, full.imag, half.real, half.imag, fft.irfft(z, length)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, 2e-6)
    assert not record.host_ops


def test_float64_transforms_keep_their_precision(device):
    x = np.random.default_rng(0).standard_normal((5, 120))
    assert_close(ops.rfft(x), on_pairs(fft.rfft)(x), 1e-14)


def test_a_transform_of_no_rows(device):
    assert ops.irfft(ops.rfft(normal(0, 400))).shape == (0, 400)


@pytest.mark.parametrize("size", [0, 1, 8, 9])
def test_windows(device, size):
    assert_close(ops.bartlett(size), np.bartlett(size))
    assert_close(ops.kaiser(size, 14), np.kaiser(size, 14))


@refusals(
    (lambda: ops.fft(WAVE), "tuple of two tensors"),
    (lambda: ops.fft((WAVE, WAVE[0])), "same shape"),
    (lambda: ops.fft2((WAVE[0], WAVE[0])), "rank >= 2"),
    (lambda: ops.rfft(WAVE, 0), "must be positive"),
    (lambda: ops.stft(WAVE, 8, 2, 4), "equal or exceed"),
    (lambda: ops.stft(WAVE, 8, 2, 8, "boxcar"), "'hann' or 'hamming'"),
)
def test_refusals(mistake, message):
    assert_refused(mistake, message)
