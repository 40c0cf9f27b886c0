"""SPMD partitioning: from a sharded graph to the graph that one shard runs.

Values cross between shards in buckets. A bucket is sent as soon as it is full and received when
it is first read, so gradients travel while the backward pass goes on. Every shard must do that in
one order, whatever its compiler makes of the rest, so a token is passed from each to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from gingham.graph import dtypes
from gingham.graph.affine import each_index
from gingham.graph.calls import HostCall, Result
from gingham.graph.contraction import full, view
from gingham.graph.control import Cond, Scan, While
from gingham.graph.dtypes import Array
from gingham.graph.node import Graph, Input, Node, Primitive, Type, origin
from gingham.parallel.propagation import ShardedGraph
from gingham.parallel.sharding_rules import (
    REPLICATED,
    SUM,
    Partial,
    Rows,
    Sharding,
    Split,
    Whole,
    local_primitive,
)

TOKEN = Type((1,), dtypes.INT32)
BUCKET_BYTES = 4 << 20  # long beside a network's latency, and short beside a large model


class Endpoint(Protocol):
    """What a shard's graph calls to start and to finish its collectives."""

    def send(self, bucket: int, how: Split | Partial, parts: Sequence[Array]) -> None: ...

    def receive(self, bucket: int) -> Sequence[Array]:
        """Wait for a bucket, and return the replicated value of each part that was sent."""


class Collective(HostCall):
    """A host call that sends or receives a bucket. It is not recorded as a host op."""

    def evaluate(self, *inputs: Array) -> list[Array]:
        token, *parts = inputs
        return [token, *self.function(*parts)]


@dataclass(eq=False)
class _Bucket:
    """Values that travel together in one collective."""

    how: Split | Partial
    nodes: list[Node] = field(default_factory=list)
    number: int | None = None  # once it has been sent


def shard(sharded: ShardedGraph, rows: Rows, endpoint: Endpoint) -> Graph:
    """The graph of the shard with these rows. Its last input and last output are the token."""
    partitioner = _Partitioner(sharded, rows, endpoint)
    first = partitioner.token
    graph = partitioner.graph()
    return Graph((*graph.inputs, first), (*graph.outputs, partitioner.token))


def _stages(sharded: ShardedGraph) -> tuple[dict[Node, int], dict[Node, int]]:
    """How many collectives precede each node, and the first read of each communicated value.

    A value that is communicated is computed as early as possible, and any other as late.
    """
    graph = sharded.graph

    def reads(node: Node) -> list[tuple[Node, bool]]:
        uses = zip(node.inputs, sharded.rules[node].inputs, strict=True)
        return [(x, sharded.needs_collective(x, wanted)) for x, wanted in uses]

    stages = dict.fromkeys(graph.inputs, 0)
    for node in graph.nodes:
        stages[node] = max((stages[x] + crosses for x, crosses in reads(node)), default=0)
    last = max(stages.values(), default=0) + 1
    latest = dict.fromkeys(graph.outputs, last)
    results = zip(graph.outputs, sharded.outputs, strict=True)
    due = {y: last for y, wanted in results if sharded.needs_collective(y, wanted)}
    for node in reversed(graph.nodes):
        stages[node] = stage = stages[node] if node in due else latest[node]
        for x, crosses in reads(node):
            latest[x] = min(latest.get(x, last), stage)
            if crosses:
                due[x] = min(due.get(x, last), stage)
    return stages, due


class _Partitioner:
    """Builds one shard's graph, inserting collectives where shardings differ."""

    def __init__(self, sharded: ShardedGraph, rows: Rows, endpoint: Endpoint) -> None:
        self._sharded, self._rows, self._endpoint = sharded, rows, endpoint
        self._stages, self._due = _stages(sharded)
        self._values: dict[tuple[Node, Sharding], Node] = {}
        self._filling: dict[Hashable, _Bucket] = {}
        self._buckets: dict[Node, _Bucket] = {}
        self._sent = 0
        self.token = Input(TOKEN)()

    def graph(self) -> Graph:
        graph, outer = self._sharded.graph, origin.get()
        inputs = tuple(self._keep(x, Input(self._type(x))()) for x in graph.inputs)
        try:
            for node in sorted(graph.nodes, key=self._stages.__getitem__):
                origin.set(node.origin)
                operands = map(self._as, node.inputs, self._sharded.rules[node].inputs)
                self._keep(node, self._op(node)(*operands))
        finally:
            origin.set(outer)
        return Graph(inputs, tuple(map(self._as, graph.outputs, self._sharded.outputs)))

    def _type(self, node: Node) -> Type:
        return Type(self._rows.shape(node.shape, self._sharded.sharding(node)), node.dtype)

    def _op(self, node: Node) -> Primitive:
        if isinstance(node.op, Result):
            return replace(node.op, type=self._type(node))
        if node not in self._sharded.bodies or isinstance(node.op, Whole):
            return local_primitive(node, self._sharded.rules[node], self._rows)
        graphs = self._sharded.bodies[node].graphs
        bodies = [_Partitioner(x, self._rows, self._endpoint).graph() for x in graphs]
        return (
            replace(node.op, body=bodies[0]) if isinstance(node.op, Scan | While) else Cond(*bodies)
        )

    def _keep(self, node: Node, own: Node) -> Node:
        """Record the shard's value of `node`, and add it to a bucket if it must be sent."""
        how = self._sharded.sharding(node)
        self._values[node, how] = own
        if how and node in self._due:
            kind = node if isinstance(how, Split) else (how, node.dtype, self._due[node])
            if kind not in self._filling or self._filling[kind].number is not None:
                self._filling[kind] = _Bucket(how)
            bucket = self._buckets[node] = self._filling[kind]
            bucket.nodes.append(node)
            if sum(x.type.nbytes for x in bucket.nodes) >= BUCKET_BYTES:
                self._add_collective(bucket, receives=False)
        return own

    def _as(self, node: Node, sharding: Sharding) -> Node:
        """The shard's value of `node` in the given sharding, received first if need be."""
        if (node, sharding) not in self._values:
            if (node, REPLICATED) not in self._values:
                self._add_collective(self._buckets[node], receives=True)
            self._values[node, sharding] = self._part(self._values[node, REPLICATED], sharding)
        return self._values[node, sharding]

    def _part(self, whole: Node, sharding: Sharding) -> Node:
        """This shard's part of a replicated value. Of a sum, all but the first hold zeros."""
        if isinstance(sharding, Split):
            at = list(each_index(len(whole.shape)))
            at[sharding.axis] += self._rows.span(whole.shape[sharding.axis]).start
            return view(whole, self._rows.shape(whole.shape, sharding), at)
        return full(whole.type) if sharding == SUM and self._rows.start else whole

    def _add_collective(self, bucket: _Bucket, *, receives: bool) -> None:
        """Add a call that sends the bucket if it is unsent, and perhaps receives it."""
        parts = []
        if bucket.number is None:
            bucket.number, self._sent = self._sent, self._sent + 1
            parts = [self._values[x, bucket.how] for x in bucket.nodes]
        received = bucket.nodes if receives else []
        function = _transfer(self._endpoint, bucket.number, bucket.how, receives)
        op = Collective("exchange", function, (TOKEN, *[x.type for x in received]))
        self.token, *wholes = op.unpack(self.token, *parts)
        self._values.update({(x, REPLICATED): y for x, y in zip(received, wholes, strict=True)})


def _transfer(
    endpoint: Endpoint, bucket: int, how: Split | Partial, receives: bool
) -> Callable[..., Any]:
    def transfer(*parts: Array) -> Sequence[Array]:
        if parts:
            endpoint.send(bucket, how, parts)
        return endpoint.receive(bucket) if receives else ()

    return transfer
