"""The one table of ATen ops.

A row is given every argument of the op's schema by position, with defaults filled in and a `Value`
for each tensor. It returns a `Value` or a plain tensor for each result, or None for one that means
nothing. Its results are then cast, and gain or lose axes of size one, to match PyTorch's trace.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch
from torch._ops import OpOverload

from gingham import ops
from gingham.graph.dtypes import DType, Shape
from gingham.torch.interop import Layout
from gingham.torch.values import Value
from gingham.tracing.tensor import Tensor

Row = TypeVar("Row", bound=Callable[..., Any])

OPS: dict[OpOverload, Callable[..., Any]] = {}


class UnsupportedError(Exception):
    """The table has no row for this op, or its row not for these arguments: it is a host op."""


class Context(Protocol):
    """What a row may ask about the op that it is lowering."""

    @property
    def shape(self) -> Shape:
        """The shape of the op's first result."""

    @property
    def dtype(self) -> DType:
        """The dtype of the op's first result."""

    def require(self, holds: Tensor, error: Exception) -> None:
        """Have the call raise `error` unless every element is true."""

    def fresh_seed(self) -> Tensor: ...

    def operand_layout(self) -> tuple[Shape, int]:
        """The strides and the offset that the first operand would have in PyTorch."""

    def memory(self) -> tuple[Value, Layout, int]:
        """What the first operand is a view of, with its layout and offset in PyTorch."""


context: ContextVar[Context] = ContextVar("context")
current = context.get


def overload(name: str) -> OpOverload:
    """The op named as `add.Tensor`, or as `abs` for the default overload, or as `prims::fma`."""
    space, _, rest = name.rpartition("::")
    packet, _, variant = rest.partition(".")
    family = getattr(getattr(torch.ops, space or "aten"), packet)
    return getattr(family, variant or "default")  # type: ignore[no-any-return]


def lowers(names: str) -> Callable[[Row], Row]:
    """A decorator that registers a function as the lowering of the named ops."""

    def add(row: Row) -> Row:
        OPS.update(dict.fromkeys(map(overload, names.split()), row))
        return row

    return add


def apply(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op not in OPS:
        raise UnsupportedError
    rest = op._schema.arguments[len(args) :]
    return OPS[op](*args, *[kwargs.get(x.name, x.default_value) for x in rest])


def conformed(result: Value | Tensor | None, shape: Shape, dtype: DType) -> Value:
    """A row's result with the shape and dtype that PyTorch expects, or zeros for None.

    So a row need not mind its dtype, axes of size one or meaningless results.
    """
    if result is None:
        return Value(ops.zeros(shape, dtype))
    return (result if isinstance(result, Value) else Value(result)).view(shape).astype(dtype)
