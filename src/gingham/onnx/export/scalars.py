"""The scalar ops as ONNX's. One that ONNX lacks is a formula in the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gingham.graph import dtypes, scalar
from gingham.graph.dtypes import DType, Number
from gingham.onnx.export.writer import ExportError, Writer

_NAMES = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "abs": "Abs",
    "max": "Max", "min": "Min", "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "mod": "Mod",
    "floor": "Floor", "ceil": "Ceil", "rint": "Round", "sqrt": "Sqrt", "relu": "Relu", "pow": "Pow",
    "sigmoid": "Sigmoid", "exp": "Exp", "log": "Log", "erf": "Erf", "sin": "Sin", "cos": "Cos",
    "tan": "Tan", "asin": "Asin", "acos": "Acos", "atan": "Atan", "sinh": "Sinh", "cosh": "Cosh",
    "tanh": "Tanh", "asinh": "Asinh", "acosh": "Acosh", "atanh": "Atanh", "and": "BitwiseAnd",
    "or": "BitwiseOr", "xor": "BitwiseXor", "not": "BitwiseNot",
}  # fmt: skip
_ON_BOOLEANS = {
    "and": "And", "mul": "And", "min": "And", "or": "Or", "add": "Or", "max": "Or", "xor": "Xor",
    "ne": "Xor", "not": "Not", "eq": "Equal",
}  # fmt: skip
_SMALL = 0.02  # below this, four terms of a series are as accurate as float32


@dataclass(frozen=True)
class Named(scalar.Formula):
    """A value of the ONNX graph, on which formulas can be written."""

    write: Writer
    name: str
    dtype: DType

    def apply(self, op: str, *operands: Named | Number) -> Named:
        write = self.write
        values = [
            x if isinstance(x, Named) else Named(write, write.constant(x, self.dtype), self.dtype)
            for x in operands
        ]
        names, dtype = [x.name for x in values], values[-1].dtype
        result = dtypes.BOOL if scalar.OPS[op].compares else dtype
        if op == "where":
            return Named(write, write.where(names[0], names[1], names[2], dtype), dtype)
        if dtype == dtypes.BOOL and op in _ON_BOOLEANS:
            return Named(write, write(_ON_BOOLEANS[op], *names), result)
        if dtype.kind in "biu" and dtype.itemsize < 4:  # runtimes have few ops for these
            return self.apply(op, *[x.astype(dtypes.INT32) for x in values]).astype(result)
        if op == "fmod":
            return Named(write, write("Mod", *names, fmod=1), result)
        if op in _NAMES:
            return Named(write, write(_NAMES[op], *names), result)
        if formula := _FORMULAS.get(op) or scalar.OPS[op].formula:
            found: Named = formula(*values)
            return found
        raise ExportError(f"ONNX has no op for {op}")

    def astype(self, dtype: DType) -> Named:
        return (
            self
            if dtype == self.dtype
            else Named(self.write, self.write.cast(self.name, dtype), dtype)
        )


def _shift(x: Named, count: Named, direction: str) -> Named:
    """The shift that fills with zeros. Before opset 28, ONNX shifts only unsigned integers."""
    unsigned = dtypes.unsigned(x.dtype)
    shifted = x.write(
        "BitShift", x.astype(unsigned).name, count.astype(unsigned).name, direction=direction
    )
    return Named(x.write, shifted, unsigned).astype(x.dtype)


def _shift_right(x: Named, count: Named) -> Named:
    plain = _shift(x, count, "RIGHT")
    return plain if x.dtype.kind == "u" else (~_shift(~x, count, "RIGHT")).where(x < 0, plain)


def _atan2(y: Named, x: Named) -> Named:
    angle = (y / x).call("atan").where(y.call("ne", 0), 0)
    return (angle - math.pi).where(y < 0, angle + math.pi).where(x < 0, angle)


def _near_zero(x: Named, coefficients: list[float], elsewhere: Named) -> Named:
    """`x + c2 * x**2 + c3 * x**3 + c4 * x**4` where `x` is small."""
    c2, c3, c4 = coefficients
    series = x * (1 + x * (c2 + x * (c3 + x * c4)))
    return series.where(x.call("abs") < (_SMALL if x.dtype != np.float64 else _SMALL**2), elsewhere)


_FORMULAS: dict[str, Callable[..., Named]] = {
    "ne": lambda a, b: ~a.call("eq", b),
    "floordiv": lambda a, b: (a - a.call("mod", b)) / b,
    "trunc": lambda x: x.call("ceil").where(x < 0, x.call("floor")),
    "erfc": lambda x: 1 - x.call("erf"),
    "expm1": lambda x: _near_zero(x, [1 / 2, 1 / 6, 1 / 24], x.call("exp") - 1),
    "log1p": lambda x: _near_zero(x, [-1 / 2, 1 / 3, -1 / 4], (x + 1).call("log")),
    "atan2": _atan2,
    "shl": lambda x, count: _shift(x, count, "LEFT"),
    "shr": _shift_right,
}
