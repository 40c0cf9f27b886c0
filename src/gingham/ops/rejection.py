"""Samplers that take an unknown number of draws. Each is a loop on the device, which ends when
every element has its value.
"""

import math
from typing import Any

from gingham.graph import dtypes
from gingham.ops import reductions
from gingham.ops.creation import zeros_like
from gingham.ops.elementwise import exp, floor, log, log1p, minimum, sqrt
from gingham.ops.floats import isfinite
from gingham.ops.nn.activations import sigmoid
from gingham.ops.nn.support import with_gradient
from gingham.ops.special import gammainc
from gingham.ops.threefry import gaussian, open_fraction
from gingham.tracing import layout
from gingham.tracing.control import while_loop
from gingham.tracing.conversion import as_tensor
from gingham.tracing.differentiate import grad, stop_gradient
from gingham.tracing.operators import where
from gingham.tracing.tensor import Tensor

_SMALLEST_REJECTED_MEAN = 10  # of a binomial
_NEGLIGIBLE_MASS = 1e-12  # rounding can leave a uniform value that is never used up


def log_gammas(seed: Any, alpha: Tensor) -> Tensor:
    """Logarithms of gamma variates, since for a small `alpha` the variates underflow.

    Below 1, a variate is one for `alpha + 1`, times a uniform value to the power `1 / alpha`.
    """
    is_small, is_ordinary = alpha < 1, (alpha > 0) & isfinite(alpha)
    usable = where(is_ordinary, alpha, 1)
    raised = where(is_small, usable + 1, usable)
    found = _marsaglia_tsang(seed, stop_gradient(raised))

    def backward(g: Tensor) -> Tensor:  # the variate moves so as to keep its quantile
        variate = exp(found)
        by_alpha, by_variate = map(as_tensor, grad(gammainc, (0, 1))(raised, variate))
        return -g * by_alpha / (by_variate * variate)

    shrink = where(is_small, log(open_fraction(seed, alpha.shape, alpha.dtype)) / usable, 0)
    extreme = stop_gradient(log(alpha))
    return where(is_ordinary, with_gradient(found, backward, raised) + shrink, extreme)


def _marsaglia_tsang(seed: Any, alpha: Tensor) -> Tensor:
    """Logarithms of gamma variates for `alpha >= 1`, by Marsaglia and Tsang's rejection method.

    See "A simple method for generating gamma variables" (2000). At least 95% of candidates pass.
    """
    centre = alpha - 1 / 3
    spread = 1 / sqrt(9 * centre)

    def attempt(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        stream, done, found = state
        z = gaussian(seed, alpha.shape, alpha.dtype, stream)
        u = open_fraction(seed, alpha.shape, alpha.dtype, stream + 1)
        step = z * spread
        log_cube = 3 * log1p(step)  # NaN where the candidate is negative, which rejects it
        accepted = log(u) < 0.5 * z * z + centre * (log_cube - step * (3 + step * (3 + step)))
        return stream + 2, done | accepted, where(done, found, log_cube)

    start = as_tensor(1, dtypes.UINT32), zeros_like(alpha, dtypes.BOOL), zeros_like(alpha)
    log_cube: Tensor = while_loop(lambda state: ~reductions.all(state[1]), attempt, start)[2]
    return log(centre) + log_cube


def betas(seed: Any, alpha: Tensor, beta: Tensor) -> Tensor:
    """Beta variates, as `a / (a + b)` for two gamma variates."""
    a, b = log_gammas(seed, layout.stack([alpha, beta]))
    return sigmoid(a - b)


def binomials(seed: Any, trials: Tensor, chance: Tensor) -> Tensor:
    """Binomial variates. The rarer outcome is counted, by one method or another for its mean."""
    trials, chance = stop_gradient(trials), stop_gradient(chance)
    is_valid = (trials >= 0) & isfinite(trials) & (chance >= 0) & (chance <= 1)
    n, p = where(is_valid, floor(trials), 0), where(is_valid, minimum(chance, 1 - chance), 0)
    is_small = n * p < _SMALLEST_REJECTED_MEAN
    few = _by_inversion(seed, where(is_small, n, 0), p)
    count = where(is_small, few, _by_transformed_rejection(seed, n, p, is_small))
    return where(is_valid, where(chance > 0.5, n - count, count), math.nan)


def _by_inversion(seed: Any, n: Tensor, p: Tensor) -> Tensor:
    """Each count's probability is taken from a uniform value in turn, until that is used up."""

    def goes_on(state: tuple[Tensor, ...]) -> Tensor:
        count, left, mass = state
        return (left > mass) & (mass > _NEGLIGIBLE_MASS) & (count < n)

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        count, left, mass = state
        following = count + 1, left - mass, mass * (n - count) / (count + 1) * (p / (1 - p))
        return tuple(where(goes_on(state), *pair) for pair in zip(following, state, strict=True))

    start = zeros_like(p), open_fraction(seed, p.shape, p.dtype), exp(n * log1p(-p))
    return as_tensor(while_loop(lambda state: reductions.any(goes_on(state)), step, start)[0])


def _by_transformed_rejection(seed: Any, n: Tensor, p: Tensor, skipped: Tensor) -> Tensor:
    """Hoermann's BTRS, for `p <= 1/2` and a mean of ten or more. Over 70% of candidates pass.

    See "The generation of binomial random variates" (1993), which gives the constants.
    """
    deviation, mode = sqrt(n * p * (1 - p)), floor((n + 1) * p)
    b = 1.15 + 2.53 * deviation
    a, height = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * deviation

    def attempt(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        stream, done, found = state
        u, v = (open_fraction(seed, p.shape, p.dtype, stream + k) for k in (0, 1))
        edge = minimum(u, 1 - u)
        k = floor((2 * a / edge + b) * (u - 0.5) + (n * p + 0.5))
        # The log of P(k) / P(mode), by Stirling's series, with its large terms cancelled.
        beyond = k - mode
        log_ratio = (
            beyond * log(p * (n - k + 1) / ((1 - p) * (k + 1)))
            - (mode + 0.5) * log1p(beyond / (mode + 1))
            - (n - mode + 0.5) * log1p(-beyond / (n - mode + 1))
            + (_stirling_tail(mode) + _stirling_tail(n - mode))
            - (_stirling_tail(k) + _stirling_tail(n - k))
        )
        accepted = (k >= 0) & (k <= n) & (log(v * height / (a / (edge * edge) + b)) <= log_ratio)
        return stream + 2, done | accepted, where(done, found, k)

    start = as_tensor(1, dtypes.UINT32), skipped, zeros_like(p)
    return as_tensor(while_loop(lambda state: ~reductions.all(state[1]), attempt, start)[2])


def _stirling_tail(k: Tensor) -> Tensor:
    """`log(k!)` less Stirling's formula for it."""
    r = 1 / (k + 1)
    return r * (1 / 12 - r * r * (1 / 360 - r * r / 1260))
