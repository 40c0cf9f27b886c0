"""Loops and branches. Their bodies are closed graphs, so a loop's size is not its length."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from gingham.graph import dtypes
from gingham.graph.calls import Call, Result, or_zeros
from gingham.graph.contraction import Contraction, full
from gingham.graph.dtypes import Array
from gingham.graph.gradient import backpropagate, differentiable
from gingham.graph.movement import Gather, Identity, alias_root
from gingham.graph.node import Graph, Input, Node, Type, ancestors, descendants

T = TypeVar("T")
LONGEST_SKIPPING_SCAN = 64  # steps


@dataclass(frozen=True)
class Scan(Call):
    """Runs `body` once for each slice of the sequences, along their first axis.

    Inputs: carries, sequences, invariants. Results: the last carries, and stacked outputs.
    `body`: (carries, slices, invariants) -> (new carries, outputs).
    """

    body: Graph
    length: int
    carries: int
    sequences: int
    reverse: bool = False

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The inputs, or anything in their order, as carries, sequences and invariants."""
        end = self.carries + self.sequences
        return inputs[: self.carries], inputs[self.carries : end], inputs[end:]

    def results(self, *inputs: Type) -> Sequence[Type]:
        stacks = [Type((self.length, *y.shape), y.dtype) for y in self.body.outputs[self.carries :]]
        return [*inputs[: self.carries], *stacks]

    def evaluate(self, *inputs: Array) -> list[Array]:
        carries, sequences, invariants = self.split(inputs)
        outputs = self.body.outputs[self.carries :]
        stacks = [np.empty((self.length, *y.shape), y.dtype) for y in outputs]
        for step in range(self.length)[:: -1 if self.reverse else 1]:
            results = self.body.evaluate(*carries, *[x[step, ...] for x in sequences], *invariants)
            carries = results[: self.carries]
            for stack, value in zip(stacks, results[self.carries :], strict=True):
                stack[step] = value
        return [*carries, *stacks]

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        """The gradients, from a reversed scan over values that the forward scan saves."""
        body, count = self.body, self.carries
        if lean := _with_tables_outside(self, node, count + self.sequences, wanted):
            return _gradients_of(lean, node, upstream, wanted)
        carried = self._differentiable_carries(wanted)
        stacked = {n: g for n, g in enumerate(upstream) if n >= count and g is not None}
        seeds = {n: Input(body.outputs[n].type)() for n in (*carried, *stacked)}
        targets = [n for n in range(len(wanted)) if n in carried or (n >= count and wanted[n])]
        found = backpropagate(
            [body.outputs[n] for n in seeds], [*seeds.values()], [body.inputs[n] for n in targets]
        )
        step = dict(zip(targets, or_zeros(found, [body.inputs[n] for n in targets]), strict=True))

        sliced = [n for n in targets if count <= n < count + self.sequences]
        reached = (n for n, gradient in zip(targets, found, strict=True) if gradient is not None)
        summed = [n for n in reached if n >= count + self.sequences]
        totals = [Input(Type(step[n].shape, dtypes.widened(step[n].dtype)))() for n in summed]
        outputs = (
            *[step[n] for n in carried],
            *[t + step[n].astype(t.dtype) for t, n in zip(totals, summed, strict=True)],
            *[step[n] for n in sliced],
        )
        saved = self._saved(node, outputs)
        invariants = self.split(body.inputs)[2]
        inputs = (*[seeds[n] for n in carried], *totals, *[seeds[n] for n in stacked], *saved)
        backward = Scan(
            _closed((*inputs, *invariants), outputs),
            self.length,
            carries=len(carried) + len(summed),
            sequences=len(stacked) + len(saved),
            reverse=not self.reverse,
        )
        results = backward.unpack(
            *or_zeros([upstream[n] for n in carried], [node.inputs[n] for n in carried]),
            *[full(total.type) for total in totals],
            *stacked.values(),
            *saved.values(),
            *self.split(node.inputs)[2],
        )
        by_input = dict(zip((*carried, *summed, *sliced), results, strict=True))
        return [
            by_input[n].astype(x.dtype) if n in by_input else None
            for n, x in enumerate(node.inputs)
        ]

    def _differentiable_carries(self, wanted: Sequence[bool]) -> list[int]:
        """The carries that vary smoothly with a wanted input, at some step."""
        inputs, outputs = self.body.inputs, self.body.outputs[: self.carries]
        sources = {x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted}
        while True:
            active = differentiable([*sources], self.body.nodes)
            reached = {x for x, y in zip(inputs, outputs, strict=False) if y in active}
            if reached <= sources:
                return [n for n in range(self.carries) if inputs[n] in active]
            sources |= reached

    def _saved(self, node: Node, backward_outputs: Sequence[Node]) -> dict[Node, Node]:
        """The body's values that the backward body reads, each with the stack that holds it.

        What is the same at every step is not stacked, and neither is a view that repeats
        elements; the backward body computes those again.
        """
        carries, slices, _ = self.split(self.body.inputs)
        varying = descendants((*carries, *slices), self.body.nodes)
        stackable = {x for x in varying if not isinstance(x.op, Call) and not _repeats(x)}
        again = ancestors(backward_outputs, stop=stackable)
        read = {x for y in again for x in y.inputs} | set(backward_outputs)
        needed = sorted(read & stackable, key=lambda x: x.age)

        stacks = dict(zip(slices, self.split(node.inputs)[1], strict=True))
        extra = [x for x in needed if x not in stacks]
        # The compiler merges this scan with the original, of which it is an extension.
        extended = replace(self, body=Graph(self.body.inputs, (*self.body.outputs, *extra)))
        results = extended.unpack(*node.inputs)[len(self.body.outputs) :]
        stacks.update(zip(extra, results, strict=True))
        return {x: stacks[x] for x in needed}


def _repeats(node: Node) -> bool:
    """Whether the node is a view that is larger than its operand, such as a broadcast."""
    is_view = isinstance(node.op, Contraction) and len(node.inputs) == 1
    return is_view and node.size > node.inputs[0].size


def _with_tables_outside(
    loop: Scan | While, node: Node, changing: int, wanted: Sequence[bool]
) -> Graph | None:
    """The loop, after the tables that it would compute alike at each step, if there are any.

    The gradient of `x.T[i]` then adds one row at each step, and is transposed once.
    """
    body = loop.body
    varying = descendants(body.inputs[:changing], body.nodes)
    active = differentiable([*itertools.compress(body.inputs, wanted)], body.nodes)
    gathers = (x for x in body.nodes if isinstance(x.op, Gather) and x in varying)
    read = dict.fromkeys(alias_root(x.inputs[0]) for x in gathers)
    tables = tuple(x for x in read if x.inputs and x in active and x not in varying)
    if not tables:
        return None
    operands = tuple(Input(x.type)() for x in node.inputs)
    made = Graph(body.inputs[changing:], tables).inline(operands[changing:])
    lean = replace(loop, body=_closed((*body.inputs, *tables), body.outputs))
    return Graph(operands, tuple(lean.unpack(*operands, *made)))


def _gradients_of(
    equal: Graph, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
) -> list[Node | None]:
    """The gradients of a call's inputs, through a graph that computes the same results."""
    inputs = [Identity()(x) for x in node.inputs]  # one node may be several of them
    sources, outputs = [*itertools.compress(inputs, wanted)], equal.inline(inputs)
    found = backpropagate(outputs, upstream, sources, ancestors(outputs, stop=inputs))
    return [*map(dict(zip(sources, found, strict=True)).get, inputs)]


def _closed(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """The part of a larger graph between these nodes, on parameters of its own."""
    parameters = tuple(Input(x.type)() for x in inputs)
    return Graph(parameters, tuple(Graph(tuple(inputs), tuple(outputs)).inline(parameters)))


@dataclass(frozen=True)
class Cond(Call):
    """A branch. Inputs: a boolean, then the operands of the graph that it picks to run."""

    if_true: Graph
    if_false: Graph

    def results(self, *inputs: Type) -> Sequence[Type]:
        return [y.type for y in self.if_true.outputs]

    def evaluate(self, *inputs: Array) -> list[Array]:
        return (self.if_true if inputs[0] else self.if_false).evaluate(*inputs[1:])

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        """The gradients, from a second branch that recomputes the forward values it needs."""
        flowing = {n: g for n, g in enumerate(upstream) if g is not None}
        targets = sorted({n for arm in bodies(node) for n in _inputs_read(arm) if wanted[1 + n]})

        def backward(branch: Graph) -> Graph:
            seeds = [Input(g.type)() for g in flowing.values()]
            sources = [branch.inputs[n] for n in targets]
            found = backpropagate([branch.outputs[n] for n in flowing], seeds, sources)
            return Graph((*branch.inputs, *seeds), tuple(or_zeros(found, sources)))

        # An operand that neither branch reads is left out, so that a scan need not save it.
        arms, (flag, *operands) = [*map(backward, bodies(node))], (*node.inputs, *flowing.values())
        read = {n for arm in arms for n in _inputs_read(arm)}
        cond = Cond(*[Graph(_only(read, arm.inputs), arm.outputs) for arm in arms])
        by_input = dict(zip(targets, cond.unpack(flag, *_only(read, operands)), strict=True))
        return [None, *[by_input.get(n) for n in range(len(wanted) - 1)]]


def _inputs_read(graph: Graph) -> list[int]:
    needed = set(ancestors(graph.outputs))
    return [n for n, x in enumerate(graph.inputs) if x in needed]


def _only(numbers: Collection[int], nodes: Sequence[Node]) -> tuple[Node, ...]:
    return tuple(x for n, x in enumerate(nodes) if n in numbers)


@dataclass(frozen=True)
class While(Call):
    """A loop that runs `body` while its first carry is true. Inputs: carries, then invariants."""

    body: Graph
    bound: int | None = None  # the caller's promise that it ends within so many passes

    def results(self, *inputs: Type) -> Sequence[Type]:
        return inputs[: len(self.body.outputs)]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        count = len(self.body.outputs)
        carries: Sequence[Array] = inputs[:count]
        while carries[0]:
            carries = self.body.evaluate(*carries, *inputs[count:])
        return carries

    def gradients(
        self, node: Node, upstream: Sequence[Node | None], wanted: Sequence[bool]
    ) -> Sequence[Node | None]:
        if self.bound is None:
            raise ValueError(
                "while_loop has no gradient, since its length is unknown. "
                "Give it maximum_iterations, or use scan."
            )
        lean = _with_tables_outside(self, node, len(self.body.outputs), wanted)
        return _gradients_of(lean or self._as_scans(self.bound), node, upstream, wanted)

    def _as_scans(self, passes: int) -> Graph:
        """The loop as nested scans, each step of which is skipped once the loop has ended.

        A branch's gradient recomputes its values, so this is also recursive checkpointing. The
        work follows the passes that are made, and memory the logarithm of their bound.
        """
        depth = next(n for n in itertools.count(1) if LONGEST_SKIPPING_SCAN**n >= passes)
        length = next(n for n in itertools.count(1) if n**depth >= passes)
        graph, count = self.body, len(self.body.outputs)
        for _ in range(depth):
            same, inner, outer = (tuple(Input(x.type)() for x in graph.inputs) for _ in range(3))
            step = Cond(graph, Graph(same, same[:count])).unpack(inner[0], *inner)
            scan = Scan(Graph(inner, tuple(step)), length, carries=count, sequences=0)
            graph = Graph(outer, tuple(scan.unpack(*outer)))
        return graph


def bodies(node: Node) -> tuple[Graph, ...]:
    """The graphs inside a loop or branch node. Any other node has none."""
    match node.op:
        case Scan(body) | While(body):
            return (body,)
        case Cond(if_true, if_false):
            return if_true, if_false
    return ()


def with_bodies(node: Node, new: Sequence[Graph]) -> Call:
    """The node's loop or branch, with other graphs in the place of its `bodies`."""
    if isinstance(node.op, Cond):
        return Cond(*new)
    assert isinstance(node.op, Scan | While)
    return replace(node.op, body=new[0])


def all_nodes(graph: Graph) -> list[Node]:
    """The graph's nodes and those of its loops and branches."""
    inner = [x for node in graph.nodes for body in bodies(node) for x in all_nodes(body)]
    return [node for node in graph.nodes if not isinstance(node.op, Result)] + inner
