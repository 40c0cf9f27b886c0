"""Launch -> launch: narrow floats, as the target can hold and convert them.

One that it lacks becomes an unsigned integer, and each cast some twenty integer operations. Where
it has half arithmetic, a sum, difference or product of two halves that is rounded to half at once
becomes one operation, which rounds alike. All else stays in float32, for accuracy.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gingham.compiler.kernel.builder import Code, Value, reindexed, rewritten
from gingham.compiler.kernel.ir import Apply, Const, Instruction, Load
from gingham.compiler.plan.launches import each_launch
from gingham.compiler.plan.steps import Launch
from gingham.compiler.target import Target
from gingham.graph import dtypes
from gingham.graph.dtypes import FLOAT16, FLOAT32, INT32, UINT32, DType


@each_launch
def lower_narrow_floats(launch: Launch, target: Target) -> list[Launch]:
    kernel, code = launch.flat, Code()
    if dtypes.NARROW_FLOATS.isdisjoint(x.dtype for x in kernel.code):
        return [launch]
    emulated = dtypes.NARROW_FLOATS - target.narrow_floats

    def lowered(n: int, x: Instruction) -> int | None:
        if isinstance(x, Load | Const) and x.dtype in emulated:
            return code.number(x._replace(dtype=dtypes.unsigned(x.dtype)))
        old = kernel.code[n]
        if not (isinstance(x, Apply) and isinstance(old, Apply) and x.op in ("cast", "bitcast")):
            return None
        value, source = Value(code, x.operands[0]), kernel.code[old.operands[0]].dtype
        if x.op == "bitcast":
            return value.bitcast(
                dtypes.unsigned(x.dtype) if x.dtype in emulated else x.dtype
            ).number
        if source in emulated:
            return widen(value, source).number
        if x.dtype in emulated:
            return _narrow(value, x.dtype).number
        return _in_halves(value) if x.dtype == FLOAT16 and target.has_half_arithmetic else None

    new = rewritten(kernel, code, lowered)
    return [replace(launch, kernel=reindexed(new, new.extents, new.rank, {}))]


def _in_halves(x: Value) -> int | None:
    """`x` rounded to float16, if one operation on two halves gives that."""
    code = x.code.instructions
    match x.instruction:
        case Apply("add" | "sub" | "mul" as op, (a, b)):
            match code[a], code[b]:
                case Apply("cast", (p,)), Apply("cast", (q,)):
                    if code[p].dtype == code[q].dtype == FLOAT16:
                        return Value(x.code, p).call(op, Value(x.code, q)).number
    return None


class _Format(NamedTuple):
    """A narrow float's layout. The patterns leave out the sign."""

    sign: int  # the bit's position
    mantissa: int  # bits
    bias: int
    largest: int  # the pattern of the largest finite value; the next is infinity, or else NaN
    nan: int

    @staticmethod
    def of(dtype: DType) -> _Format:
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        sign = 8 * dtype.itemsize - 1
        largest = int(np.asarray(info.max, dtype).view(dtypes.unsigned(dtype)))
        return _Format(sign, int(info.nmant), 1 - int(info.minexp), largest, (1 << sign) - 1)

    @property
    def dropped(self) -> int:
        return 23 - self.mantissa

    @property
    def rebias(self) -> int:
        return (127 - self.bias) << 23

    @property
    def least(self) -> float:
        return float(2.0 ** (1 - self.bias - self.mantissa))


_FORMATS = {dtype: _Format.of(dtype) for dtype in dtypes.NARROW_FLOATS}


def widen(stored: Value, dtype: DType) -> Value:
    """The float32 that a narrow float's bits stand for."""
    form, bits = _FORMATS[dtype], stored.cast(UINT32)
    if dtype == dtypes.BFLOAT16:
        result = (bits << 16).bitcast(FLOAT32)
    else:
        size = bits & form.nan
        normal = (size << form.dropped) + form.rebias
        # By conversion, not by scaling the bits: a device may flush denormal float32 to zero.
        subnormal = (size.bitcast(INT32).cast(FLOAT32) * form.least).bitcast(UINT32)
        magnitude = subnormal.where(size < 1 << form.mantissa, normal)
        magnitude = magnitude.where(size <= form.largest, 0x7FC00000)
        if form.largest + 1 != form.nan:
            magnitude = magnitude.where(size.call("ne", form.largest + 1), 0x7F800000)
        result = (magnitude | ((bits >> form.sign) << 31)).bitcast(FLOAT32)
    return result


def _narrow(x: Value, dtype: DType) -> Value:
    """The bits of the nearest narrow float. A tie goes to the even one."""
    form, bits = _FORMATS[dtype], x.bitcast(UINT32)
    size = bits & 0x7FFFFFFF
    half = ((size >> form.dropped) & 1) + ((1 << (form.dropped - 1)) - 1)
    pattern = (size + half - form.rebias) >> form.dropped
    if dtype != dtypes.BFLOAT16:
        is_small = size < form.rebias + (1 << 23)
        steps = (size.bitcast(FLOAT32).where(is_small, 0) * (1 / form.least)).call("rint")
        overflowed = pattern.call("min", form.largest + 1)
        pattern = steps.cast(INT32).bitcast(UINT32).where(is_small, overflowed)
    pattern = pattern.where(size <= 0x7F800000, form.nan)
    return (pattern | ((bits >> 31) << form.sign)).cast(dtypes.unsigned(dtype))
