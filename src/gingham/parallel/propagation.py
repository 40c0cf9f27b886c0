"""Sharding propagation: from the shardings of a graph's inputs to those of all its values.

Each node takes the rule that communicates the fewest elements. A node with no suitable rule is
replicated, so any graph can be sharded. No collective runs inside a loop or a branch: one that
would need a collective is replicated too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gingham.compiler.passes.attention import fuse_attention
from gingham.compiler.passes.composites import expand_composites
from gingham.compiler.passes.scans import tighten_scans
from gingham.compiler.passes.simplify import simplify
from gingham.graph.attention import BATCH_LETTERS, Attention, AttentionGradient
from gingham.graph.axes import Stacked
from gingham.graph.calls import Call, Result
from gingham.graph.composite import Composite
from gingham.graph.control import Cond, Scan, While
from gingham.graph.node import Graph, Node, Type
from gingham.parallel.sharding_rules import (
    REPLICATED,
    SUM,
    Sharding,
    ShardingRule,
    Split,
    Whole,
    rules_for,
)


class ShardedBodies(NamedTuple):
    """The sharded bodies of a loop or branch, with the shardings of its operands and results."""

    graphs: tuple[ShardedGraph, ...]
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]


@dataclass
class ShardedGraph:
    """A graph with the sharding rule that was chosen for each node."""

    graph: Graph
    rules: dict[Node, ShardingRule]
    outputs: tuple[Sharding, ...] = ()  # as they are handed over
    bodies: dict[Node, ShardedBodies] = field(default_factory=dict)  # of loops and branches

    def sharding(self, node: Node) -> Sharding:
        return self.rules[node].output

    def uses(self) -> Iterator[tuple[Node, Sharding]]:
        """Each value with the sharding that a reader needs it in, once for each reader."""
        for node in self.graph.nodes:
            yield from zip(node.inputs, self.rules[node].inputs, strict=True)
        yield from zip(self.graph.outputs, self.outputs, strict=True)

    def needs_collective(self, node: Node, wanted: Sharding) -> bool:
        """Whether the shards must communicate to give `node` the sharding `wanted`."""
        return self.sharding(node) not in (REPLICATED, wanted)

    @property
    def is_local(self) -> bool:
        """Whether the graph runs with no collective."""
        return not any(self.needs_collective(*use) for use in self.uses())


def propagate(graph: Graph, inputs: Sequence[Sharding], batch: int) -> ShardedGraph:
    """Choose a sharding rule for every node, such that the graph's outputs are replicated."""
    sharded = _sweep_forward(_prepared(graph), inputs, batch)
    return _sweep_backward(sharded, (REPLICATED,) * len(graph.outputs), batch)


def _prepared(graph: Graph) -> Graph:
    """The graph, simplified, without composites and with its scans merged.

    Scans are merged by the identity of their bodies, which sharding loses, so this comes first.
    """
    return tighten_scans(expand_composites(simplify(fuse_attention(graph)), _kept_whole))


def _kept_whole(op: Composite, inputs: Sequence[Node]) -> Sequence[Node] | None:
    is_kept = isinstance(op, Stacked | Attention | AttentionGradient)
    return Whole(op).unpack(*inputs) if is_kept else None


def _sweep_forward(graph: Graph, inputs: Sequence[Sharding], batch: int) -> ShardedGraph:
    """The forward sweep: each node's rule, chosen from the shardings of its inputs."""
    sharded = ShardedGraph(
        graph, {x: ShardingRule((), at) for x, at in zip(graph.inputs, inputs, strict=True)}
    )
    for node in graph.nodes:
        sharded.rules[node] = _cheapest_rule(sharded, node, batch)
    return sharded


def _cheapest_rule(sharded: ShardedGraph, node: Node, batch: int) -> ShardingRule:
    """The rule for `node` that communicates the fewest elements."""
    given = [sharded.sharding(x) for x in node.inputs]
    replicated = ShardingRule((REPLICATED,) * len(given), REPLICATED)
    if isinstance(node.op, Result) and (bodies := sharded.bodies.get(node.inputs[0])):
        return replicated._replace(output=bodies.results[node.op.position])
    if not any(given):
        return replicated
    if isinstance(node.op, Call):
        split = [x if isinstance(x, Split) else REPLICATED for x in given]
        if any(split) and (bodies := _sharded_bodies(node, split, batch)):
            sharded.bodies[node] = bodies
            return ShardingRule(bodies.operands, REPLICATED)
        return replicated

    def communicated(rule: ShardingRule) -> int:
        uses = zip(node.inputs, rule.inputs, strict=True)
        return sum(x.size for x, wanted in uses if sharded.needs_collective(x, wanted))

    def suits_an_input(rule: ShardingRule) -> bool:
        return any(has and has == wanted for has, wanted in zip(given, rule.inputs, strict=True))

    return min([*filter(suits_an_input, rules_for(node, batch)), replicated], key=communicated)


def _sweep_backward(sharded: ShardedGraph, outputs: Sequence[Sharding], batch: int) -> ShardedGraph:
    """The backward sweep: split each replicated value of which a shard reads only its slice.

    A dropout mask is one such value.
    """
    sharded.outputs = tuple(outputs)
    wanted: dict[Node, set[Sharding]] = defaultdict(set)
    for node, sharding in zip(sharded.graph.outputs, outputs, strict=True):
        wanted[node].add(sharding)
    for node in reversed(sharded.graph.nodes):
        rule = sharded.rules[node]
        if not rule.output and not any(rule.inputs) and len(wanted[node]) == 1:
            narrower = (x for x in rules_for(node, batch) if isinstance(x.output, Split))
            rule = sharded.rules[node] = next(
                (x for x in narrower if x.output in wanted[node]), rule
            )
        for x, sharding in zip(node.inputs, rule.inputs, strict=True):
            wanted[x].add(sharding)
    return sharded


def _sharded_bodies(node: Node, operands: Sequence[Sharding], batch: int) -> ShardedBodies | None:
    """The sharded bodies of a loop or branch, or None if they would need a collective."""
    match node.op:
        case Scan() as scan:
            carries, sequences, invariants = scan.split(operands)
            sequences = [REPLICATED if x == Split(0) else x for x in sequences]
            inputs = [*carries, *[_shifted(x, -1) for x in sequences], *invariants]
            if body := _loop_body(scan.body, inputs, scan.carries, batch):
                carries, stacks = body.outputs[: scan.carries], body.outputs[scan.carries :]
                results = (*carries, *[_shifted(x, 1) for x in stacks])
                return ShardedBodies((body,), (*carries, *sequences, *invariants), results)
        case Whole(Attention() | AttentionGradient() as op):
            return _by_letter(*op.letters, node, operands)
        case Whole(
            Stacked() as op
        ):  # it has no body, and its leading axes number separate problems
            split = next(x for x in operands if isinstance(x, Split))
            if split.axis < len(node.inputs[0].shape) - op.core_rank:
                count = len(op.results(*[x.type for x in node.inputs]))
                return ShardedBodies((), (split,) * len(operands), (split,) * count)
        case While(graph):
            body = _loop_body(graph, operands, len(graph.outputs), batch)
            if body and body.outputs[0] is REPLICATED:
                return ShardedBodies(
                    (body,), (*body.outputs, *operands[len(body.outputs) :]), body.outputs
                )
        case Cond(if_true, if_false):
            arms = [_sweep_forward(_prepared(x), operands[1:], batch) for x in (if_true, if_false)]
            either = zip(*[map(arm.sharding, arm.graph.outputs) for arm in arms], strict=True)
            results = tuple(_reachable(a or b) for a, b in either)
            if all(_sweep_backward(arm, results, batch).is_local for arm in arms):
                return ShardedBodies(tuple(arms), (REPLICATED, *operands[1:]), results)
    return None


def _by_letter(
    given: Sequence[str], results: Sequence[str], node: Node, operands: Sequence[Sharding]
) -> ShardedBodies | None:
    """Attention, split along a letter of its batch. What lacks that has its gradient summed."""
    assert isinstance(node.op, Call)
    letter = next(a[x.axis] for a, x in zip(given, operands, strict=True) if isinstance(x, Split))

    def along(axes: str, x: Node | Type, otherwise: Sharding) -> Sharding:
        at = axes.find(letter)
        return Split(at) if at >= 0 and x.shape[at] != 1 else otherwise

    types = node.op.results(*[x.type for x in node.inputs])
    inputs = tuple(along(*x, REPLICATED) for x in zip(given, node.inputs, strict=True))
    outputs = tuple(along(*x, SUM) for x in zip(results, types, strict=True))
    return ShardedBodies((), inputs, outputs) if letter in BATCH_LETTERS else None


def _loop_body(
    body: Graph, inputs: Sequence[Sharding], carries: int, batch: int
) -> ShardedGraph | None:
    """A loop body, sharded to a fixed point of its carries, or None if it needs a collective.

    A carry that starts replicated, such as a state of zeros, takes the sharding that the body gives
    it.
    """
    body, inputs = _prepared(body), list(inputs)
    while True:
        sharded = _sweep_forward(body, inputs, batch)
        outputs = [_reachable(sharded.sharding(y)) for y in body.outputs]
        outputs[:carries] = [x or y for x, y in zip(inputs[:carries], outputs, strict=False)]
        if outputs[:carries] == inputs[:carries]:
            return sharded if _sweep_backward(sharded, outputs, batch).is_local else None
        inputs[:carries] = outputs[:carries]


def _reachable(sharding: Sharding) -> Sharding:
    """The sharding itself if a replicated value can take it locally, or else REPLICATED."""
    return sharding if isinstance(sharding, Split) or sharding == SUM else REPLICATED


def _shifted(sharding: Sharding, axes: int) -> Sharding:
    """The sharding of a value after it gains this many leading axes."""
    return Split(sharding.axis + axes) if isinstance(sharding, Split) else sharding
