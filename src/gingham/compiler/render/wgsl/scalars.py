"""Every dtype and operation of a kernel, in WGSL's f32, i32, u32 and bool.

A narrow integer is held in a word, and wrapped after each operation. A 64-bit integer is a pair of
words, the low one first. Names that end in a type, such as `lt_f32`, are from `library`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gingham.graph.dtypes import BOOL, FLOAT32, UINT32, DType, Number

_INFIX = {"add": "+", "sub": "-", "mul": "*", "quot": "/", "shl": "<<", "shr": ">>"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
_OVERFLOWING = ("add", "sub", "mul", "shl")
_BUILT_IN = {"abs": "abs", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "round"}


def type_of(dtype: DType) -> str:
    if dtype == BOOL:
        return "bool"
    return "vec2u" if dtype.itemsize == 8 else f"{dtype.kind}32"


def vector_of(dtype: DType) -> str:
    """The type of four lanes, each of at most a word."""
    return f"vec4{dtype.kind}"


def literal(value: Number, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype == FLOAT32:
        if value and math.isfinite(value):
            return f"{float(value)!r}f"
        # WGSL has no infinite constant, and a compiler that saw a zero would take NaN * 0 for 0.
        return f"hidden({int(np.float32(value).view(UINT32)):#x}u)"
    if dtype.itemsize == 8:
        high, low = divmod(int(value) % 2**64, 2**32)
        return f"vec2u({low}, {high})"
    return f"{type_of(dtype)}({value})"


def operation(op: str, operands: Sequence[str], source: DType, result: DType) -> str:
    x, y = operands[0], operands[-1]
    if op == "where":
        return f"select({y}, {operands[1]}, {x})"
    if op == "mad":  # the one place where a driver is free to fuse
        return f"{x} * {operands[1]} + {y}"
    if op in ("dot_i8", "dot_u8"):
        return f"{y} + {_dot(f'u32({x})', f'u32({operands[1]})', is_signed=op == 'dot_i8')}"
    if op == "bitcast" and FLOAT32 in (source, result):
        return f"bitcast<{type_of(result)}>({x})"
    if op in ("cast", "bitcast"):
        return _cast(x, source, result)
    if source == BOOL:
        return f"!{x}" if op == "not" else f"{x} {'!=' if op == 'xor' else _INFIX[op]} {y}"
    if source == FLOAT32:
        return _of_floats(op, operands)
    return _of_pairs(op, x, y, source) if source.itemsize == 8 else _of_words(op, x, y, source)


def _dot(a: str, b: str, *, is_signed: bool) -> str:
    """WGSL cannot mix signs, so unsigned bytes of `b` are taken less 128, and that is put right."""
    if is_signed:
        return f"dot4I8Packed({a}, {b})"
    return f"dot4I8Packed({a}, {b} ^ 0x80808080u) - dot4I8Packed({a}, 0x80808080u)"


def wrapped(x: str, dtype: DType) -> str:
    """The low bits of a word, as a narrow integer is held."""
    spare = 32 - 8 * dtype.itemsize
    return f"(({x}) << {spare}) >> {spare}" if spare else x


def _cast(x: str, source: DType, result: DType) -> str:
    if source.itemsize == 8:
        if result == FLOAT32:
            return f"float_of_{source.kind}64({x})"
        return x if result.itemsize == 8 else _cast(f"{x}.x", UINT32, result)
    if result.itemsize < 8:
        return wrapped(f"{type_of(result)}({x})", result)
    if source == FLOAT32:
        return f"pair_of_f32({x})"
    return f"vec2u(u32({x}), {f'u32({x} >> 31)' if source.kind == 'i' else 0})"


def _of_floats(op: str, operands: Sequence[str]) -> str:
    return f"{_BUILT_IN.get(op, f'{op}_f32')}({', '.join(operands)})"


def _of_words(op: str, x: str, y: str, dtype: DType) -> str:
    match op:
        case "not":
            return wrapped(f"~{x}", dtype)
        case "neg":
            return wrapped(f"0 - {x}", dtype)
        case "max" | "min":
            return f"{op}({x}, {y})"
        case "rem":  # Vulkan leaves % undefined for negative words, and NVIDIA gets it wrong
            return f"{x} - {x} / {y} * {y}"
        case "shl" | "shr":
            y = f"u32({y})"
    value = f"{x} {_INFIX[op]} {y}"
    return wrapped(value, dtype) if op in _OVERFLOWING else value


def _of_pairs(op: str, x: str, y: str, dtype: DType) -> str:
    match op:
        case "not":
            return f"~{x}"
        case "neg":
            return f"neg_u64({x})"
        case "and" | "or" | "xor":
            return f"{x} {_INFIX[op]} {y}"
        case "eq" | "ne":
            return f"{'all' if op == 'eq' else 'any'}({x} {_INFIX[op]} {y})"
        case "le":
            return f"!lt_{dtype.kind}64({y}, {x})"
        case "max" | "min":
            return f"select({x}, {y}, {'!' * (op == 'min')}lt_{dtype.kind}64({x}, {y}))"
    return f"{op}_{'u' if op in _OVERFLOWING else dtype.kind}64({x}, {y})"
