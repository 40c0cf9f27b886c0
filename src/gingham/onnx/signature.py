"""A model's inputs and outputs: how they are described, and what may be fed to them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto

from gingham.graph.dtypes import FLOAT32, DType
from gingham.graph.node import Type
from gingham.onnx.errors import ModelError, UnsupportedError
from gingham.onnx.values import CARRIERS, Value, dtype_of
from gingham.tracing.conversion import borrow
from gingham.tracing.tensor import Tensor


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime describes it. A free size is a name or None."""

    name: str
    type: str  # such as "tensor(float)" or "seq(tensor(int64))"
    shape: list[int | str | None]
    dtype: DType | None = field(default=None, repr=False)

    def accept(self, feed: Any) -> Value:
        """The feed as tensors, or a ValueError that says why it does not fit."""
        if feed is None and self.type.startswith("optional"):
            return None
        if "seq(" not in self.type:
            return self._checked(self._tensor(feed))
        if not isinstance(feed, list | tuple):
            raise ValueError(f"The input {self.name!r} is a sequence, so feed it a list of arrays.")
        return [self._tensor(x) for x in feed]

    def _tensor(self, feed: Any) -> Tensor:
        if isinstance(feed, list | tuple | int | float) and not isinstance(feed, np.generic):
            feed = self._from_python(feed)
        if not isinstance(feed, Tensor | np.ndarray | np.generic):
            raise ValueError(
                f"The input {self.name!r} was fed a {type(feed).__name__}. Feed it a NumPy array."
            )
        if self.dtype is not None and feed.dtype.name != self.dtype.name:
            raise ValueError(
                f"The input {self.name!r} takes {self.dtype.name}, but was fed {feed.dtype.name}. "
                f"Convert it with .astype('{self.dtype.name}')."
            )
        if isinstance(feed, Tensor):
            return feed
        return borrow(np.asarray(feed, CARRIERS.get(feed.dtype)))

    def give(self, result: Value) -> Value:
        """The output, with its own type if that is a narrow one."""
        return np.asarray(result).astype(self.dtype) if self.dtype in CARRIERS else result

    def _from_python(self, feed: Any) -> Any:
        try:
            return np.array(feed, self.dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"The input {self.name!r} was fed no {self.type}: {error}") from None

    def _checked(self, x: Tensor) -> Tensor:
        sizes = zip(self.shape, x.shape, strict=False)
        misfits = any(isinstance(want, int) and want != have for want, have in sizes)
        # Exporters write an empty shape for one that they do not know, so that allows any.
        if self.shape and (misfits or x.ndim != len(self.shape)):
            raise ValueError(
                f"The input {self.name!r} has shape {self.shape}, but was fed {list(x.shape)}."
            )
        return x


def describe(value: ValueInfoProto, lacking: set[str]) -> NodeArg:
    """The description of an input or output. A type that we lack is added to `lacking`."""
    name = value.name if isinstance(value.name, str) else value.name.decode(errors="replace")
    proto, text = value.type, "{}"
    while (kind := proto.WhichOneof("value")) in ("optional_type", "sequence_type"):
        text = text.format("seq({})" if kind == "sequence_type" else "optional({})")
        proto = getattr(proto, kind).elem_type
    if kind not in ("tensor_type", None):
        lacking.add(f"inputs and outputs of {kind}")
    code, dtype = proto.tensor_type.elem_type, None
    try:
        dtype = dtype_of(code, narrow=True) if code else None
    except UnsupportedError as error:
        lacking.add(str(error))
    element = TensorProto.DataType.Name(code).lower()
    return NodeArg(name, text.format(f"tensor({element})"), sizes_of(proto), dtype)


def sizes_of(proto: TypeProto) -> list[int | str | None]:
    """A tensor's declared shape. A size is free if it is a name, negative or left out."""
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or None
        for size in proto.tensor_type.shape.dim
    ]


def declared_type(proto: TypeProto) -> Type:
    """The type of an empty tensor that fits a declaration."""
    shape = tuple(size if isinstance(size, int) else 0 for size in sizes_of(proto))
    try:
        return Type(shape, dtype_of(proto.tensor_type.elem_type))
    except (ModelError, UnsupportedError):
        return Type(shape, FLOAT32)
