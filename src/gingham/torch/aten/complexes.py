"""Ops on complex tensors, which the engine lacks. Inside one graph, each is a pair of real ones.

So a spectrogram or an FFT convolution compiles whole, if no complex tensor enters or leaves it.
Rows are called as those of `table`, with a `Complex` for each complex tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._ops import OpOverload

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.fourier import Fourier
from gingham.torch.aten import table
from gingham.torch.aten.table import Row, current
from gingham.torch.values import Value, pointwise
from gingham.tracing import dispatch
from gingham.tracing.tensor import Tensor

ROWS: dict[OpOverload, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Complex:
    real: Any  # a `Value`, or as a row's result anything that a real row may give
    imaginary: Any


def apply(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    rest = op._schema.arguments[len(args) :]
    return ROWS[op](*args, *[kwargs.get(x.name, x.default_value) for x in rest])


def _lowers(names: str) -> Callable[[Row], Row]:
    def add(row: Row) -> Row:
        ROWS.update(dict.fromkeys(map(table.overload, names.split()), row))
        return row

    return add


def _parts(x: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor or a number, or those of a list of tensors."""
    if isinstance(x, Complex):
        return x.real, x.imaginary
    if isinstance(x, Value):
        return x, x.with_physical(ops.zeros_like(x.physical))
    if isinstance(x, list | tuple):
        return [_parts(y)[0] for y in x], [_parts(y)[1] for y in x]
    return complex(x).real, complex(x).imag


def _part_by_part(op: OpOverload, places: Sequence[int]) -> Callable[..., Any]:
    """The row for an op that treats alike both parts of the arguments at `places`."""

    def row(*args: Any) -> Any:
        split = [_parts(x) if n in places else (x, x) for n, x in enumerate(args)]
        real, imaginary = (table.OPS[op](*part) for part in zip(*split, strict=True))
        return (
            [*map(Complex, real, imaginary)] if isinstance(real, list) else Complex(real, imaginary)
        )

    return row


_LINEAR = {
    (0,): """
        view _unsafe_view squeeze.dim squeeze.dims unsqueeze permute expand repeat flip cat alias
        slice.Tensor select.int split_with_sizes index_select index.Tensor clone scalar_tensor
        neg sum.dim_IntList mean.dim
    """,
    (1,): "full",
    (0, 1): "slice_scatter select_scatter copy full_like",
    (0, 2): "constant_pad_nd",
    (1, 2): "where.self",
}
for _places, _names in _LINEAR.items():
    ROWS.update({op: _part_by_part(op, _places) for op in map(table.overload, _names.split())})

_lowers("complex")(lambda a, b: Complex(a.expand(current().shape), b.expand(current().shape)))
_lowers("view_as_complex")(lambda x: Complex(x.logical[..., 0], x.logical[..., 1]))
_lowers("view_as_real")(lambda z: ops.stack([z.real.logical, z.imaginary.logical], -1))


@_lowers("_to_copy")
def convert(x: Complex | Value, *_: Any) -> Complex | Value:
    if isinstance(x, Complex) and current().dtype == dtypes.BOOL:
        return pointwise(lambda a, b: (a != 0) | (b != 0), x.real, x.imaginary)
    return Complex(*_parts(x))  # of which a real result takes the real part


def _each(formula: Callable[..., Any], *operands: Any) -> Complex:
    """A formula that gives both parts, on reals of the result's precision."""
    dtype = current().dtype
    cast = [
        x.astype(dtype) if isinstance(x, Value) else Value(ops.full((), x, dtype)) for x in operands
    ]
    parts = (pointwise(lambda *xs, n=n: formula(*xs)[n], *cast) for n in range(2))
    return Complex(*[x.expand(current().shape) for x in parts])


def _is_real(x: Any) -> bool:
    return not isinstance(x, Complex | complex)


@_lowers("mul.Tensor mul.Scalar")
def multiply(x: Any, y: Any) -> Complex:
    if _is_real(x) or _is_real(y):
        scale, z = (x, y) if _is_real(x) else (y, x)
        return _each(lambda s, a, b: (s * a, s * b), scale, *_parts(z))
    return _each(lambda a, b, c, d: (a * c - b * d, a * d + b * c), *_parts(x), *_parts(y))


@_lowers("add.Tensor add.Scalar")
def add(x: Any, y: Any, alpha: Any = 1) -> Complex:
    def formula(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
        p, q = _parts(alpha)
        return (a + p * c - q * d, b + p * d + q * c) if q else (a + p * c, b + p * d)

    return _each(formula, *_parts(x), *_parts(y))


_lowers("sub.Tensor sub.Scalar")(lambda x, y, alpha: add(x, y, -alpha))


def _modulus(a: Tensor, b: Tensor) -> Tensor:
    """`sqrt(a * a + b * b)`, with no square that overflows or vanishes."""
    large, small = ops.maximum(abs(a), abs(b)), ops.minimum(abs(a), abs(b))
    return large * ops.sqrt(1 + ops.where(large == small, 1, small / large) ** 2)


@_lowers("div.Tensor div.Scalar")
def divide(x: Any, y: Any) -> Complex:
    def formula(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
        size = _modulus(c, d)
        c, d = c / size, d / size
        return (a * c + b * d) / size, (b * c - a * d) / size

    if _is_real(y):
        return _each(lambda a, b, c: (a / c, b / c), *_parts(x), y)
    return _each(formula, *_parts(x), *_parts(y))


_lowers("_conj _conj_physical")(lambda z: _each(lambda a, b: (a, -b), *_parts(z)))
_lowers("reciprocal")(lambda z: divide(1, z))
_lowers("abs")(lambda z: pointwise(_modulus, *_parts(z)))
_lowers("angle")(lambda z: pointwise(ops.arctan2, z.imaginary, z.real))
_lowers("polar")(lambda *xs: _each(lambda r, t: (r * ops.cos(t), r * ops.sin(t)), *xs))
_lowers("exp")(lambda z: ROWS[table.overload("polar")](pointwise(ops.exp, z.real), z.imaginary))


@_lowers("eq.Scalar")
def equal(z: Any, number: complex) -> Value:
    return pointwise(lambda a, b, c, d: (a == c) & (b == d), *_parts(z), *_parts(number))


@_lowers("mm bmm")
def matmul(x: Complex, y: Complex) -> Complex:
    a, b, c, d = (part.logical for part in (*_parts(x), *_parts(y)))
    return Complex(a @ c - b @ d, a @ d + b @ c)


def _transformed(parts: Sequence[Tensor], axes: Sequence[int], is_forward: bool) -> list[Tensor]:
    z = list(parts if is_forward else parts[::-1])
    for axis in axes:
        z = dispatch.build(Fourier(axis % z[0].ndim - z[0].ndim).unpack, *z)
    return z if is_forward else z[::-1]


def _scale(shape: Sequence[int], axes: Sequence[int], normalization: int) -> float:
    """PyTorch's normalizations are 0 for none, 1 by the root of the length, and 2 by the length."""
    return float(math.prod(shape[n] for n in axes) ** (-normalization / 2))


@_lowers("_fft_c2c")
def fft(z: Complex | Value, axes: list[int], normalization: int, is_forward: bool) -> Complex:
    parts = _transformed([x.widened().logical for x in _parts(z)], axes, is_forward)
    return Complex(*[x * _scale(x.shape, axes, normalization) for x in parts])


@_lowers("_fft_r2c")
def rfft(x: Value, axes: list[int], normalization: int, is_onesided: bool) -> Complex:
    if not is_onesided:
        return fft(x, axes, normalization, True)
    signal = ops.moveaxis(x.logical, axes[-1], -1)
    parts = _transformed([ops.moveaxis(y, -1, axes[-1]) for y in ops.rfft(signal)], axes[:-1], True)
    return Complex(*[y * _scale(x.shape, axes, normalization) for y in parts])


@_lowers("_fft_c2r")
def irfft(z: Complex, axes: list[int], normalization: int, length: int) -> Tensor:
    parts = _transformed([x.logical for x in _parts(z)], axes[:-1], False)
    signal = ops.irfft([ops.moveaxis(x, axes[-1], -1) for x in parts], length)
    return ops.moveaxis(signal, -1, axes[-1]) * (
        length * _scale(current().shape, axes, normalization)
    )
