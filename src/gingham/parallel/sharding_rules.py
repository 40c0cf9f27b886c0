"""Sharding rules: how each primitive can run on a shard's own data, with no communication.

An axis can be split if its size is a multiple of the batch's. A shard with rows 2 to 5 of a batch
of 8 then holds 20 to 50 of an axis of 80, whatever that axis means.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from gingham.graph import dtypes
from gingham.graph.affine import Affine, Coordinates
from gingham.graph.calls import Call
from gingham.graph.composite import Composite
from gingham.graph.contraction import Contraction, Iota
from gingham.graph.dtypes import Shape
from gingham.graph.movement import Assemble, Bitcast, Gather, Identity, Reshape, Scatter
from gingham.graph.node import Cast, Elementwise, Node, Primitive, Type


@dataclass(frozen=True)
class Split:
    """A sharding in which each shard holds one contiguous slice of `axis`."""

    axis: int


@dataclass(frozen=True)
class Partial:
    """A sharding in which the value is the reduction, by `aggregate`, of what the shards hold."""

    aggregate: str


Sharding: TypeAlias = Split | Partial | None
REPLICATED = None  # every shard holds all of it
SUM = Partial("add")


class ShardingRule(NamedTuple):
    """The shardings of a node's inputs, and the sharding that its output then has."""

    inputs: tuple[Sharding, ...]
    output: Sharding
    split_index: int | None = None  # of a contraction


@dataclass(frozen=True)
class Whole(Call):
    """A composite that is sharded as it is, so that each device can still use its own routines."""

    op: Composite

    def results(self, *inputs: Type) -> Sequence[Type]:
        return self.op.results(*inputs)


class Rows(NamedTuple):
    """The rows of the batch that one shard computes."""

    start: int
    stop: int
    batch: int

    def span(self, size: int) -> range:
        """This shard's slice of a split axis of length `size`."""
        return range(size // self.batch * self.start, size // self.batch * self.stop)

    def shape(self, whole: Shape, sharding: Sharding) -> Shape:
        """The shape of this shard's part of a value."""
        if not isinstance(sharding, Split):
            return whole
        return (
            *whole[: sharding.axis],
            len(self.span(whole[sharding.axis])),
            *whole[sharding.axis + 1 :],
        )


def rules_for(node: Node, batch: int) -> Iterator[ShardingRule]:
    """Every sharding rule of a node, except full replication, which is always possible."""
    axes = _divisible(node.shape, batch)
    if _is_linear(node):
        yield ShardingRule((SUM,) * len(node.inputs), SUM)
    match node.op:
        case Elementwise() | Cast() | Bitcast() | Identity() | Iota():
            for n in axes:
                yield ShardingRule(
                    tuple(_aligned(x.shape, node.shape, n) for x in node.inputs), Split(n)
                )
        case Contraction():
            yield from _by_index(node.op, [x.shape for x in node.inputs], batch)
            # A few rows, such as `x[0]`: each shard skips the points that lie in others' rows.
            if len(node.inputs) == 1 and node.size < node.inputs[0].size:
                for n in _divisible(node.inputs[0].shape, batch):
                    yield ShardingRule((Split(n),), Partial(node.op.aggregate))
        case Reshape():
            old = node.inputs[0].shape
            sources = {math.prod(old[:n]): n for n in _divisible(old, batch)}
            for n in axes:
                if (source := sources.get(math.prod(node.shape[:n]))) is not None:
                    yield ShardingRule((Split(source),), Split(n))
        case Assemble():
            for n in axes:
                if all(x.shape[n] == node.shape[n] for x in node.inputs):
                    yield ShardingRule((Split(n),) * len(node.inputs), Split(n))
        case Gather():
            yield from (
                ShardingRule((REPLICATED, Split(n)), Split(n))
                for n in axes
                if n < len(node.shape) - 1
            )
        case Scatter("add") if node.inputs[1].size % batch == 0:
            yield ShardingRule((SUM, Split(0), Split(0)), SUM)


def _divisible(shape: Shape, batch: int) -> list[int]:
    """The axes that can be split: those whose size is a multiple of the batch size."""
    return [n for n, size in enumerate(shape) if size and size % batch == 0]


def _is_linear(node: Node) -> bool:
    """Whether an all-reduce of the node's inputs can be put off until after it, and not grow."""
    match node.op:
        case Elementwise("add"):
            return all(x.shape == node.shape for x in node.inputs)
        case Cast(dtype):
            return dtype == dtypes.widened(node.inputs[0].dtype)
        case Contraction(extents, aggregate="add") if len(node.inputs) == 1:
            # A pad grows, but it is the gradient of a slice, and is added to those of the others.
            return min(node.size, math.prod(extents)) <= node.inputs[0].size
    return isinstance(node.op, Reshape | Assemble)


def _aligned(shape: Shape, result: Shape, axis: int) -> Sharding:
    """The sharding of a broadcast operand, when the result is split along `axis`."""
    own = axis + len(shape) - len(result)
    return Split(own) if own >= 0 and shape[own] == result[axis] else REPLICATED


def _by_index(op: Contraction, shapes: list[Shape], batch: int) -> Iterator[ShardingRule]:
    """A contraction's rules: one for each index whose range can be divided among the shards."""
    tensors = list(zip((op.output, *op.operands), (op.shape, *shapes), strict=True))
    for index, extent in enumerate(op.extents):
        if extent % batch or any(index in axis.indices for axis, _ in op.guards):
            continue
        if all(_is_one_whole_axis(index, extent, at, shape) for at, shape in tensors):
            plain = Affine.of(index)
            output, *inputs = (
                Split(at.index(plain)) if plain in at else REPLICATED for at, _ in tensors
            )
            yield ShardingRule(tuple(inputs), output or Partial(op.aggregate), index)


def _is_one_whole_axis(index: int, extent: int, at: Coordinates, shape: Shape) -> bool:
    """Whether a tensor ignores `index`, or uses it alone to run over one whole axis."""
    uses = [(axis, size) for axis, size in zip(at, shape, strict=True) if index in axis.indices]
    return uses in ([], [(Affine.of(index), extent)])


def local_primitive(node: Node, rule: ShardingRule, rows: Rows) -> Primitive:
    """The node's primitive with the shapes and offsets of the shard that has these rows."""
    shape = rows.shape(node.shape, rule.output)
    match node.op, rule.output:
        case Whole(composite), _:
            return composite
        case Contraction() as op, _ if rule.split_index is not None:
            return replace(op, shape=shape, extents=rows.shape(op.extents, Split(rule.split_index)))
        case Contraction() as op, Partial() if isinstance(source := rule.inputs[0], Split):
            at = list(op.operands[0])
            at[source.axis] -= rows.span(node.inputs[0].shape[source.axis]).start
            return replace(op, operands=(tuple(at),))
        case Iota(_, value), Split(axis):
            return Iota(shape, value + value.coefficient(axis) * rows.span(node.shape[axis]).start)
        case (Reshape() | Assemble()) as op, _:
            return replace(op, shape=shape)
    return node.op
