"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import DType
from gingham.onnx.errors import UnsupportedError
from gingham.onnx.operators.table import MICROSOFT, lowers, one_of
from gingham.onnx.values import CARRIERS, Operand, Value, dtype_of, is_known, library, tensor
from gingham.ops.arguments import bitcast, widened
from gingham.ops.floats import format_of
from gingham.tracing.tensor import Tensor

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": ops.absolute, "Acos": ops.arccos, "Acosh": ops.arccosh, "Asin": ops.arcsin,
    "Asinh": ops.arcsinh, "Atan": ops.arctan, "Atanh": ops.arctanh, "Ceil": ops.ceil,
    "Cos": ops.cos, "Cosh": ops.cosh, "Erf": ops.erf, "Exp": ops.exp, "Expm1": ops.expm1,
    "Floor": ops.floor, "HardSwish": ops.nn.hard_silu, "IsNaN": ops.isnan, "Log": ops.log,
    "Log1p": ops.log1p, "Reciprocal": ops.reciprocal, "Relu": ops.nn.relu, "Round": ops.round,
    "Sigmoid": ops.nn.sigmoid, "Sign": ops.sign, "Sin": ops.sin, "Sinh": ops.sinh,
    "Softplus": ops.nn.softplus, "Softsign": ops.nn.softsign, "Sqrt": ops.sqrt, "Tan": ops.tan,
    "Tanh": ops.tanh,
}  # fmt: skip
# Python's operators mean the same for arrays as for tensors.
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq,
    "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt,
    "GreaterOrEqual": operator.ge, "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
}  # fmt: skip


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def op(x: Tensor) -> Tensor:
        return function(x)

    return op


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Operand, Operand], Operand]:
    def op(a: Operand, b: Operand) -> Operand:
        return function(*_alike(a, b))

    return op


for _name in UNARY:
    lowers(_name)(_unary(UNARY[_name]))
for _name in _BINARY:
    lowers(_name)(_binary(_BINARY[_name]))


def _alike(*operands: Operand) -> tuple[Operand, ...]:
    if any(x.dtype != operands[0].dtype for x in operands):
        raise TypeError("Its inputs must have one element type.")
    return operands


@lowers("Neg")
def negative(x: Operand) -> Operand:
    return -x


@lowers("Not", "BitwiseNot")
def invert(x: Operand) -> Operand:
    return ~x


@lowers("Div")
def divide(a: Operand, b: Operand) -> Operand:
    _alike(a, b)
    if dtypes.is_float(a.dtype):
        return a / b
    return (a - library(a).fmod(a, b)) // b  # integers are rounded towards zero


@lowers("Mod")
def modulo(a: Operand, b: Operand, *, fmod: int = 0) -> Operand:
    if fmod or not dtypes.is_float(a.dtype):
        return library(a).fmod(a, b) if fmod else a % b
    rest, xp = a % b, library(a)
    return xp.where(rest == 0, xp.where(b < 0, -abs(rest), abs(rest)), rest)


@lowers("Pow")
def power(x: Tensor, exponent: Value) -> Tensor:
    if is_known(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim:
        number = exponent.item()
        if dtypes.is_float(x.dtype) or number == int(number):
            return ops.power(x, number if dtypes.is_float(x.dtype) else int(number))
    y = tensor(exponent)
    if x.dtype.kind in "iu" and dtypes.is_float(y.dtype):
        # A float's power may fall just short of a whole number, and would then be rounded down.
        whole = ops.power(x, y.astype(x.dtype))
        return ops.where(y == ops.floor(y), whole, ops.power(x, widened(y)).astype(x.dtype))
    return ops.power(x, y).astype(x.dtype)


@lowers("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    move = one_of("direction", direction, {"LEFT": ops.left_shift, "RIGHT": ops.right_shift})
    bits = 8 * x.dtype.itemsize
    beyond = x >> (bits - 1) if direction == "RIGHT" and x.dtype.kind == "i" else 0
    return ops.where((count >= 0) & (count < bits), move(x, count), beyond)


@lowers("Sum")
def total(*operands: Operand) -> Operand:
    return functools.reduce(operator.add, _alike(*operands))


@lowers("Mean")
def mean(*operands: Tensor) -> Tensor:
    return ops.divide(total(*operands), len(operands))


@lowers("Max")
def maximum(*operands: Operand) -> Operand:
    return functools.reduce(library(operands[0]).maximum, _alike(*operands))


@lowers("Min")
def minimum(*operands: Operand) -> Operand:
    return functools.reduce(library(operands[0]).minimum, _alike(*operands))


@lowers("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else ops.maximum(x, min.astype(x.dtype))
    return x if max is None else ops.minimum(x, max.astype(x.dtype))


@lowers("Where")
def where(condition: Operand, a: Operand, b: Operand) -> Operand:
    return library(a).where(condition, *_alike(a, b))


@lowers("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (ops.isneginf(x) & bool(detect_negative)) | (ops.isposinf(x) & bool(detect_positive))


def converted(x: Operand, dtype: DType, saturate: int = 1) -> Operand:
    """`x` cast to `dtype`. With `saturate`, what is too large for an 8-bit float is its largest."""
    if dtype in CARRIERS:
        raise UnsupportedError(f"casts to {dtype.name}")
    if saturate and dtypes.is_float(dtype) and dtype.itemsize == 1:
        largest = float(format_of(dtype).max)
        x = library(x).clip(x.astype(dtypes.FLOAT32), -largest, largest)
    return dtypes.convert(np.asarray(x), dtype) if not isinstance(x, Tensor) else x.astype(dtype)


@lowers("Cast", since=6)
def cast(x: Operand, *, to: int, saturate: int = 1, round_mode: str = "up") -> Operand:
    return converted(x, dtype_of(to), saturate)  # `round_mode` is for a type that we refuse


@lowers("CastLike")
def cast_like(x: Operand, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype, saturate)


@lowers("BitCast")
def reinterpret(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    x = x.astype(dtypes.UINT8) if x.dtype == dtypes.BOOL else x
    return x != 0 if dtype == dtypes.BOOL and x.dtype.itemsize == 1 else bitcast(x, dtype)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ops.where(x < 0, x * alpha, x)


@lowers("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.where(x < 0, x * slope, x)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.where(x > alpha, x, 0)


@lowers("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ops.nn.elu(x, alpha)


@lowers("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return ops.nn.elu(x, alpha) * gamma


@lowers("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ops.clip(x * alpha + beta, 0, 1)


@lowers("Gelu")
@lowers("Gelu", domain=MICROSOFT)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ops.nn.gelu(x, one_of("approximate", approximate, {"none": False, "tanh": True}))


@lowers("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@lowers("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@lowers("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * ops.nn.sigmoid(x * alpha)
