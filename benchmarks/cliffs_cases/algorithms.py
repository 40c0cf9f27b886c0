"""Selection, sorting, scans, Fourier transforms and linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from cliffs_cases.case import N_LOG_N, Case, distinct, floats, integers, like_numpy
from gingham import ops
from gingham.ops.cumulative import cummax, logcumsumexp

QUANTILES = torch.tensor([0.1, 0.5, 0.9])
HANN_400, HANN_512 = torch.hann_window(400), torch.hann_window(512)


def sort(name: str, shape, axis: int = -1, growth: int = 10) -> Case:
    return Case(
        f"sort of {name}",
        lambda s: [distinct(*shape(s))],
        lambda x: ops.sort(x, axis),
        lambda x: jnp.sort(x, axis),
        lambda x: x.sort(axis)[0],
        growth,
    )


def top_k(name: str, shape, k: int) -> Case:
    return Case(
        f"top {k:,} of {name}",
        lambda s: [distinct(*shape(s))],
        lambda x: ops.top_k(x, k),
        lambda x: lax.top_k(x, k),
        lambda x: x.topk(k),
    )


def argmax(name: str, shape, axis: int = -1) -> Case:
    return like_numpy(
        f"argmax of {name}",
        lambda s: [distinct(*shape(s))],
        lambda np, x: np.argmax(x, axis),
        lambda x: x.argmax(axis),
        has_gradient=False,
    )


def cumsum(name: str, shape, axis: int = -1) -> Case:
    return like_numpy(
        f"cumsum of {name}",
        lambda s: [floats(*shape(s))],
        lambda np, x: np.cumsum(x, axis),
        lambda x: x.cumsum(axis),
    )


def compose(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def jax_cummax(x):
    peaks = lax.cummax(x, 1)
    return peaks, lax.cummax(jnp.where(x == peaks, jnp.arange(x.shape[1]), 0), 1)


def fft(name: str, shape, op: str = "fft", growth: int = 10) -> Case:
    return Case(
        f"{op} of {name}",
        lambda s: [floats(*shape(s)), floats(*shape(s))],
        lambda *x: getattr(ops, op)(x),
        getattr(jnp.fft, op),
        getattr(torch.fft, op),
        growth,
        takes_complex=True,
    )


def rfft(name: str, shape, growth: int = 10) -> Case:
    return Case(
        f"rfft of {name}",
        lambda s: [floats(*shape(s))],
        ops.rfft,
        jnp.fft.rfft,
        torch.fft.rfft,
        growth,
    )


def jax_stft(x):
    """As in SciPy, the window is as long as a frame, and the spectra are divided by its sum."""
    window = np.pad(HANN_400.numpy(), (512 - 400) // 2)
    options = {"nperseg": 512, "noverlap": 512 - 160, "boundary": "even", "padded": False}
    return jax.scipy.signal.stft(x, window=window, **options)[2].mT * window.sum()


def jax_istft(z):
    window = HANN_512.numpy()
    signal = jax.scipy.signal.istft(z.mT, window=window, nperseg=512, noverlap=512 - 128)[1]
    return signal[:, 256:-256] / window.sum()


def solve_triangular(name: str, shape, growth: int = 10) -> Case:
    def inputs(s):
        *batch, n, m = shape(s)
        return [np.tril(floats(*batch, n, n) / n + np.eye(n, dtype="f4")), floats(*batch, n, m)]

    return Case(
        f"solve_triangular, {name}",
        inputs,
        lambda a, b: ops.linalg.solve_triangular(a, b, lower=True),
        lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True),
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
        growth,
    )


def positive_definite(s):
    x = floats(8 * s, 64, 64)
    return [x @ x.mT / 64 + np.eye(64, dtype="f4")]


FAMILIES = {
    "sorting": [
        sort("one long row", lambda s: (15_000 * s,), growth=N_LOG_N),
        sort("rows of 1,000", lambda s: (16 * s, 1000)),
        sort("rows of 16", lambda s: (2000 * s, 16)),
        sort("columns", lambda s: (100, 200 * s), 0),
        Case(
            "unique",
            lambda s: [integers(1000, 20_000 * s)],
            lambda x: ops.unique(x, return_counts=True, size=1000),
            lambda x: jnp.unique(x, return_counts=True, size=1000),
            lambda x: x.unique(return_counts=True),
            N_LOG_N,
            has_gradient=False,
        ),
    ],
    "selection": [
        top_k("one long row", lambda s: (1, 150_000 * s), 50),
        top_k("up to a million", lambda s: (100_000 * s,), 1000),
        top_k("rows of 1,000", lambda s: (64 * s, 1000), 5),
        top_k("rows of 8", lambda s: (4096 * s, 8), 2),
        argmax("one long row", lambda s: (150_000 * s,)),
        argmax("rows of 10", lambda s: (10_000 * s, 10)),
        argmax("columns", lambda s: (256 * s, 512), 0),
        like_numpy(
            "searchsorted",
            lambda s: [np.sort(floats(10_000 * s)), floats(10_000 * s)],
            lambda np, known, x: np.searchsorted(known, x),
            torch.searchsorted,
            growth=N_LOG_N,
            has_gradient=False,
        ),
        Case(
            "median of one long row",
            lambda s: [distinct(50_000 * s + 1)],
            ops.median,
            jnp.median,
            lambda x: x.median(0)[0],
        ),
        Case(
            "quantiles of rows",
            lambda s: [distinct(32 * s, 500)],
            lambda x: ops.quantile(x, [0.1, 0.5, 0.9], 1),
            lambda x: jnp.quantile(x, QUANTILES.numpy(), 1),
            lambda x: x.quantile(QUANTILES, 1),
        ),
    ],
    "scans": [
        cumsum("one long row", lambda s: (100_000 * s,)),
        cumsum("rows of 16", lambda s: (8000 * s, 16)),
        cumsum("columns", lambda s: (256 * s, 512), 0),
        like_numpy(
            "cumprod of rows",
            lambda s: [1 + floats(256 * s, 512) / 100],
            lambda np, x: np.cumprod(x, 1),
            lambda x: x.cumprod(1),
        ),
        Case(
            "cummax of rows",
            lambda s: [distinct(256 * s, 512)],
            lambda x: cummax(x, 1),
            jax_cummax,
            lambda x: x.cummax(1),
        ),
        Case(
            "associative_scan of a recurrence",
            lambda s: [1 + floats(256 * s, 256) / 100, floats(256 * s, 256)],
            lambda *xs: ops.associative_scan(compose, xs)[1],
            lambda *xs: lax.associative_scan(compose, xs)[1],
            None,
        ),
        Case(
            "logcumsumexp of rows",
            lambda s: [floats(64 * s, 512)],
            lambda x: logcumsumexp(x, 1),
            lambda x: lax.cumlogsumexp(x, 1),
            lambda x: x.logcumsumexp(1),
        ),
    ],
    "fourier": [
        fft("rows of 1,024", lambda s: (64 * s, 1024)),
        fft("one long row", lambda s: (48_000 * s,), growth=N_LOG_N),
        fft("rows of 1,009, a prime", lambda s: (16 * s, 1009)),
        fft("64 x 256", lambda s: (4 * s, 64, 256), "fft2"),
        rfft("rows of 400", lambda s: (300 * s, 400)),
        rfft("rows of 4,096", lambda s: (16 * s, 4096)),
        rfft("a few long rows", lambda s: (4, 16_384 * s), N_LOG_N),
        rfft("rows of 12", lambda s: (10_000 * s, 12)),
        Case(
            "stft, 1 and 10 s of audio",
            lambda s: [floats(4, 16_000 * s)],
            lambda x: ops.stft(x, 400, 160, 512),
            jax_stft,
            lambda x: x.stft(512, 160, 400, HANN_400, return_complex=True).mT,
        ),
        Case(
            "istft",
            lambda s: [floats(4, 125 * s, 257), floats(4, 125 * s, 257)],
            lambda *x: ops.istft(x, 512, 128, 512)[:, 256:-256],
            jax_istft,
            lambda z: torch.istft(z.mT, 512, 128, 512, HANN_512)[:, 256:-256],
            takes_complex=True,
        ),
    ],
    "linalg": [
        solve_triangular("64 columns", lambda s: (128 * s, 64), growth=100),
        solve_triangular("one column", lambda s: (400 * s, 1), growth=100),
        solve_triangular("many of 8 x 8", lambda s: (1000 * s, 8, 8)),
        like_numpy(
            "cholesky",
            positive_definite,
            lambda np, x: np.linalg.cholesky(x),
            torch.linalg.cholesky,
        ),
        like_numpy(
            "solve",
            lambda s: [*positive_definite(s), floats(8 * s, 64, 8)],
            lambda np, a, b: np.linalg.solve(a, b),
            torch.linalg.solve,
        ),
    ],
}
