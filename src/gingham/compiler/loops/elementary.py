"""The functions that networks use most, as float32 polynomials that vectorise.

LLVM would call the C library once for each lane. The coefficients are minimax fits, with errors
under 5e-8; with rounding, results are within about 4 units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gingham.compiler.loops.builder import Expression
from gingham.graph.dtypes import FLOAT32, INT32

# ln 2 in two parts. The first has so few bits that its multiples are exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2
_EXP = (0.499999982, 0.166665436, 0.0416671998, 0.008366519, 0.00138825217)
# (atanh(s) / s - 1) / s^2 in s^2, for |s| <= 0.172
_ATANH = (0.333333882, 0.199887635, 0.149360765)
# -log(erfc(x)) / x, for 0 <= x <= 4
_ERF = (1.12837921, 0.636616497, 0.10281441, -0.019321715, 0.00020571464, 0.0012517476)
_ERF_HIGHER = (-0.00038100097, 4.07079687e-05)
# erfc(x) exp(x^2) / t in t - 1/2, with t = 2 / (2 + x), for 0 <= x <= 10
_ERFC = (0.510791371, 0.687160973, 0.558939263, 0.145740745, -0.171868628, -0.102996726)
_ERFC_HIGHER = (0.0953298231, 0.0482992521, -0.0590692465)


def polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    total = x.constant(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        total = total.call("fma", x, coefficient)
    return total


def _at_least(x: Expression, low: float) -> Expression:
    return x.apply("where", x < low, low, x)  # one instruction, and NaN stays


def _at_most(x: Expression, high: float) -> Expression:
    return x.apply("where", x > high, high, x)


def with_sign_of(x: Expression, size: Expression) -> Expression:
    return ((size.bitcast(INT32) & (2**31 - 1)) | (x.bitcast(INT32) & -(2**31))).bitcast(FLOAT32)


def _power_of_two(n: Expression) -> Expression:
    return ((n + 127) << 23).bitcast(FLOAT32)


def _reduced(x: Expression) -> tuple[Expression, Expression]:
    """The integer n and the small p in exp(x) = 2^n (1 + p)."""
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    shifted = x.call("fma", 1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.call("fma", -LN2_LOW, n.call("fma", -LN2_HIGH, x))
    return shifted.bitcast(INT32) - 0x4B400000, (r * r).call("fma", polynomial(r, _EXP), r)


def exp(x: Expression) -> Expression:
    n, p = _reduced(_at_most(_at_least(x, -104), 89))
    half = n >> 1  # 2^n itself may be out of range where the result is not
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def exp_of_negative(x: Expression) -> Expression:
    """Quicker than `exp`, for `x <= 0`. What would be denormal is zero."""
    n, p = _reduced(_at_least(x, -88))
    return _power_of_two(n).call("fma", p, _power_of_two(n))


def _expm1_of_negative(x: Expression) -> Expression:
    n, p = _reduced(_at_least(x, -20))
    return _power_of_two(n).call("fma", p, _power_of_two(n) - 1)


def expm1(x: Expression) -> Expression:
    n, p = _reduced(_at_most(_at_least(x, -20), 89))
    half_scale = _power_of_two(_at_most(n, 128) - 1)
    return half_scale.call("fma", p, half_scale - 0.5) * 2


def tanh(x: Expression) -> Expression:
    t = _expm1_of_negative(x.call("abs") * -2)
    return with_sign_of(x, t / (t + 2))


def log(x: Expression) -> Expression:
    """x = 2^n m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    n = (x.bitcast(INT32) - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    m = (x.bitcast(INT32) - (n << 23)).bitcast(FLOAT32)
    s = (m - 1) / (m + 1)
    half = (s * s * s).call("fma", polynomial(s * s, _ATANH), s)
    exponent = n.cast(FLOAT32)
    result = exponent.call("fma", LN2_HIGH, exponent.call("fma", LN2_LOW, half * 2))
    return result.where(x < math.inf, x).where(~(x < 0), math.nan).where(x.call("ne", 0), -math.inf)


def log1p(x: Expression) -> Expression:
    """The quotient makes up for what rounding 1 + x lost."""
    u = x + 1
    return (log(u) * (x / (u - 1))).where(u.call("ne", 1) & (u < math.inf), x)


def erf(x: Expression) -> Expression:
    size = _at_most(x.call("abs"), 4)
    return with_sign_of(x, _expm1_of_negative(-size * polynomial(size, _ERF + _ERF_HIGHER)))


def erfc(x: Expression) -> Expression:
    size = _at_most(x.call("abs"), 11)
    t, square = 2 / (size + 2), size * size
    lost = size.call("fma", size, -square)
    tail = exp(-square) * ((1 - lost) * t * polynomial(t - 0.5, _ERFC + _ERFC_HIGHER))
    return (2 - tail).where(x < 0, tail)


FORMULAS: dict[str, Callable[[Expression], Expression]] = {
    formula.__name__: formula for formula in (exp, expm1, tanh, log, log1p, erf, erfc)
}
