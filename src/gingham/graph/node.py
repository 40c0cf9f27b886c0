"""Nodes, graphs, and the primitives that a node's own operators need.

A node is immutable and younger than its inputs, so age is a topological order, and the order in
which the user wrote the program. `x * 2 + 1` on nodes builds two `Elementwise` nodes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gingham.graph import dtypes, scalar
from gingham.graph.dtypes import Array, DType, Number, Shape

# The user's name for what is being built, such as a layer's path. It heads the layer's kernels.
origin: ContextVar[str] = ContextVar("origin", default="")
_ages = itertools.count()


class Type(NamedTuple):
    """A tensor's shape and dtype."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        """The size of such a tensor in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def bound(self, value: Callable[[int], int]) -> Type:
        """The type for one shape, given the value of each `Size`."""
        return Type(tuple(map(value, self.shape)), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Primitive:
    """A hashable operation with its attributes. Calling it on nodes makes a node."""

    def infer(self, *inputs: Type) -> Type:
        """The result's type, or an error that names what does not fit."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any) -> Any:
        """The result for NumPy inputs, which defines the primitive. Inputs are not modified."""
        raise NotImplementedError

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        """A gradient for each input, or None; it may still have the shape of a broadcast."""
        return [None] * len(node.inputs)

    def __call__(self, *inputs: Node) -> Node:
        return Node(self, inputs, self.infer(*[node.type for node in inputs]))


class Node(scalar.Formula):
    """One value in a graph: a primitive applied to older nodes."""

    __slots__ = ("age", "dtype", "inputs", "op", "origin", "shape", "size", "type")

    def __init__(self, op: Primitive, inputs: tuple[Node, ...], result: Type) -> None:
        self.op, self.inputs, self.type = op, inputs, result
        self.shape, self.dtype = result
        self.size = math.prod(result.shape)
        self.age, self.origin = next(_ages), origin.get()

    def apply(self, op: str, *operands: Node | Number) -> Node:
        nodes = [x if isinstance(x, Node) else number(x, self.dtype) for x in operands]
        return Elementwise(op)(*nodes)

    def astype(self, dtype: DType) -> Node:
        """The node cast to `dtype`, or the node itself if it has that dtype."""
        return self if dtype == self.dtype else Cast(dtype)(self)

    def __repr__(self) -> str:
        return f"<{self.op} -> {self.type}>"


@dataclass(frozen=True)
class Input(Primitive):
    """A graph's parameter. Each node made from it is a different one.

    A stable one is a weight: a device may keep what it has derived from it for as long as it is
    given the same `Storage` object. The caller promises that only donation changes that memory.
    """

    type: Type
    is_stable: bool = field(default=False, compare=False)

    def infer(self, *inputs: Type) -> Type:
        return self.type


@dataclass(frozen=True)
class Constant(Primitive):
    """A tensor whose value is part of the graph."""

    type: Type
    data: bytes

    @staticmethod
    def of(array: Array) -> Constant:
        """The constant that holds a copy of `array`."""
        return Constant(Type(array.shape, array.dtype), array.tobytes())

    def infer(self, *inputs: Type) -> Type:
        return self.type

    def evaluate(self, *inputs: Array) -> Array:
        return np.frombuffer(self.data, self.type.dtype).reshape(self.type.shape)

    def __repr__(self) -> str:
        return "Constant()" if self.type.shape else f"Constant({self.evaluate()})"


def number(value: Number, dtype: DType) -> Node:
    """A scalar constant node."""
    return Constant.of(np.asarray(value, dtype))()


@dataclass(frozen=True)
class Elementwise(Primitive):
    """The scalar op `scalar.OPS[name]` on each element, with NumPy's broadcasting."""

    name: str

    def infer(self, *inputs: Type) -> Type:
        row, (shape, dtype) = scalar.OPS[self.name], inputs[-1]
        values = inputs[1:] if self.name == "where" else inputs
        if dtype not in row.accepts or any(value.dtype != dtype for value in values):
            raise TypeError(f"{self.name} cannot take {', '.join(map(str, inputs))}.")
        if any(value.shape != shape for value in inputs):
            axes = itertools.zip_longest(*[value.shape[::-1] for value in inputs], fillvalue=1)
            extents = [{*axis} - {1} or {1} for axis in axes]
            if any(len(extent) > 1 for extent in extents):
                shapes = " and ".join(str(value.shape) for value in inputs)
                raise ValueError(f"{self.name}: shapes {shapes} do not broadcast.")
            shape = tuple([extent.pop() for extent in reversed(extents)])
        return Type(shape, dtypes.BOOL if row.compares else dtype)

    def evaluate(self, *inputs: Array) -> Array:
        row, dtype = scalar.OPS[self.name], inputs[-1].dtype
        wide = [x.astype(dtypes.widened(x.dtype), copy=False) for x in inputs]
        return np.asarray(row.meaning(*wide), dtypes.BOOL if row.compares else dtype)

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        derivative = scalar.OPS[self.name].derivative
        if derivative is None:
            return super().gradient(node, upstream)
        return derivative(upstream, node, *node.inputs)


@dataclass(frozen=True)
class Cast(Primitive):
    """Each element converted to `dtype`, as `dtypes.convert` defines."""

    dtype: DType

    def infer(self, *inputs: Type) -> Type:
        return Type(inputs[0].shape, self.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return dtypes.convert(inputs[0], self.dtype)

    def gradient(self, node: Node, upstream: Node) -> Sequence[Node | None]:
        return [upstream.astype(node.inputs[0].dtype)]


def ancestors(outputs: Iterable[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """The outputs and all that they need, oldest first, leaving out `stop` and what is behind."""
    seen, found, pending = set(stop), [], list(outputs)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            found.append(node)
            pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.age)


def descendants(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes` (oldest first) that depend on one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


Rule = Callable[[Node, tuple[Node, ...]], Node]


def copy_node(node: Node, inputs: tuple[Node, ...]) -> Node:
    """The same op on new inputs of the same types: the rewrite rule that changes nothing."""
    return Node(node.op, inputs, node.type)


@dataclass(frozen=True)
class Graph:
    """A closed function: the outputs depend on nothing but the inputs."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that the outputs need, apart from the inputs, in topological order."""
        return ancestors(self.outputs, stop=self.inputs)

    @cached_property
    def structure(self) -> tuple[Any, ...]:
        """A hashable key that is equal for two graphs that were built in the same way."""
        place = {node: at for at, node in enumerate((*self.inputs, *self.nodes))}
        steps = tuple((node.op, *[place[x] for x in node.inputs]) for node in self.nodes)
        return tuple(x.type for x in self.inputs), steps, tuple(place[y] for y in self.outputs)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self.structure == other.structure)

    def __hash__(self) -> int:
        return hash(self.structure)

    def inline(self, arguments: Sequence[Node], rule: Rule = copy_node) -> list[Node]:
        """The outputs, built anew on `arguments` by calling `rule(node, new inputs)` in order."""
        new = dict(zip(self.inputs, arguments, strict=True))
        outer = origin.get()
        try:
            for node in self.nodes:
                origin.set(node.origin or outer)
                new[node] = rule(node, tuple(new[x] for x in node.inputs))
        finally:
            origin.set(outer)
        return [new[node] for node in self.outputs]

    def rewrite(self, rule: Rule) -> Graph:
        """A graph on the same inputs, with each node replaced by `rule(node, new inputs)`."""
        return Graph(self.inputs, tuple(self.inline(self.inputs, rule)))

    def evaluate(self, *arguments: Array) -> list[Array]:
        """The outputs for these arguments, from the NumPy reference interpreter."""
        values: dict[Node, Any] = dict(zip(self.inputs, arguments, strict=True))
        last_reader = {x: node for node in self.nodes for x in node.inputs}
        kept = set(self.outputs)
        with np.errstate(all="ignore"):
            for node in self.nodes:
                values[node] = node.op.evaluate(*[values[x] for x in node.inputs])
                for x in node.inputs:
                    if last_reader[x] is node and x not in kept:
                        values.pop(x, None)
        return [values[node] for node in self.outputs]

    def __repr__(self) -> str:
        return f"Graph({len(self.inputs)} inputs, {len(self.nodes)} nodes)"

    def __str__(self) -> str:
        name = {node: f"%{at}" for at, node in enumerate((*self.inputs, *self.nodes))}
        lines = [f"{name[node]}: {node.type} = input" for node in self.inputs]
        for node in self.nodes:
            operands = " ".join(name[x] for x in node.inputs)
            lines.append(f"{name[node]}: {node.type} = {node.op} {operands}")
        return "\n".join([*lines, "return " + " ".join(name[y] for y in self.outputs)])
