"""`Writer`: an ONNX graph as it is being built. Equal ops on equal inputs are written once."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from gingham.graph.dtypes import Array, DType

LARGEST_SHARED = 1024  # bytes. Constants up to this size are merged if they are equal


class ExportError(ValueError):
    """The model cannot be written as ONNX."""


def code_of(dtype: DType) -> int:
    """ONNX's number for an element type."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Writer:
    """Collects nodes and initializers. Values are referred to by their names."""

    def __init__(self, opset: int, reserved: Sequence[str]) -> None:
        self.opset = opset
        self.origin = ""  # the layer that is being written, which begins each new name
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, Array] = {}
        self._constants: dict[Hashable, str] = {}
        self._written: ChainMap[Hashable, list[str]] = ChainMap()
        self._reserved, self._numbers = set(reserved), itertools.count()

    def name(self, kind: str) -> str:
        """A name that no other value has."""
        name = f"{self.origin}/{kind}_{next(self._numbers)}".lstrip("/")
        return self.name(kind) if name in self._reserved else name

    def constant(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype)
        is_small = array.nbytes <= LARGEST_SHARED
        key = (array.dtype, array.shape, array.tobytes()) if is_small else id(array)
        if key not in self._constants:
            self._constants[key] = name = self.name("constant")
            self.initializers[name] = array
        return self._constants[key]

    def integers(self, values: Sequence[int] | int) -> str:
        return self.constant(values, np.int64)

    def several(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        """The outputs of a node that has `count` of them."""
        has_graph = any(isinstance(x, GraphProto) for x in attributes.values())
        is_unique = has_graph or op.startswith("Random")
        key = object() if is_unique else (op, *inputs, count, repr(attributes))
        if key not in self._written:
            self._written[key] = outputs = [self.name(op) for _ in range(count)]
            self.nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return self._written[key]

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(op, inputs, 1, **attributes)[0]

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=code_of(np.dtype(dtype)))

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def squeeze(self, x: str, axes: Sequence[int]) -> str:
        return self("Squeeze", x, self.integers(axes)) if axes else x

    def unsqueeze(self, x: str, axes: Sequence[int]) -> str:
        return self("Unsqueeze", x, self.integers(axes)) if axes else x

    def where(self, condition: str, a: str, b: str, dtype: DType) -> str:
        """`Where`, which ONNX Runtime has for few types."""
        if dtype.name in ("float16", "float32", "float64", "int32", "int64", "uint8"):
            return self("Where", condition, a, b)
        wide = "int64" if dtype.kind in "biu" else "float32"
        return self.cast(self("Where", condition, self.cast(a, wide), self.cast(b, wide)), dtype)

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """Nodes that are written inside the block go to the list that it gives."""
        outer = self.nodes, self._written
        self.nodes, self._written = [], self._written.new_child()
        try:
            yield self.nodes
        finally:
            self.nodes, self._written = outer
