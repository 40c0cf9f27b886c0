"""`vmap`: a graph for one element -> a graph for a batch of them, with no loop over the batch.

The result means what a loop over the elements means, and so does its gradient. A batched value has
the batch as a new first axis, so it is known by having one more axis than the node it stands for.
A value that all elements share stays as it is, and is computed once. With `x` batched and `w` not,
`y[j] += x[i] * w[i, j]` becomes the GEMM `y[b, j] += x[b, i] * w[i, j]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gingham.graph import dtypes
from gingham.graph.affine import Affine, Coordinates, each_index
from gingham.graph.calls import Call, CustomGradient, FailedGradient, HostCall, Result
from gingham.graph.composite import Composite
from gingham.graph.contraction import Contraction, Iota, broadcast, full, view
from gingham.graph.control import Cond, Scan, While, all_nodes
from gingham.graph.gradient import Checkpoint
from gingham.graph.movement import Assemble, Bitcast, Gather, Identity, Reshape, Scatter
from gingham.graph.node import Cast, Elementwise, Graph, Input, Node, Type, copy_node


def vmap(graph: Graph, batched: Sequence[bool], size: int) -> Graph:
    """`graph` for `size` elements at once. The `batched` inputs and all outputs gain an axis."""
    return _Batcher(size).graph(graph, batched, [True] * len(graph.outputs))


def batch_contraction(
    c: Contraction, batched: Sequence[bool], size: int, *, summed: bool = False
) -> Contraction:
    """`c` with one more index, which runs along a new first axis of the `batched` operands.

    The output gains that axis too, unless it is `summed` over the batch.
    """
    # The new index comes first, so that a sum over it and the others reads memory in order.
    element, later = Affine.of(0), {i: Affine.of(i + 1) for i in range(len(c.extents))}

    def moved(at: Coordinates, has_batch: bool) -> Coordinates:
        rest = tuple(axis.substitute(later) for axis in at)
        return (element, *rest) if has_batch else rest

    return replace(
        c,
        extents=(size, *c.extents),
        shape=c.shape if summed else (size, *c.shape),
        output=moved(c.output, not summed),
        operands=tuple(moved(*pair) for pair in zip(c.operands, batched, strict=True)),
        guards=tuple((axis.substitute(later), bound) for axis, bound in c.guards),
    )


class _Batcher:
    """The batching rules, for one batch size. Each takes an old node and its new inputs."""

    def __init__(self, size: int) -> None:
        self._size = size
        # Bodies that share nodes must still share them: that is how the compiler finds that a scan
        # and its extension for a gradient are one loop.
        self._parameters: dict[tuple[Node, bool], Node] = {}
        self._done: dict[tuple[Node, tuple[Node, ...]], Node] = {}
        self._results: dict[Node, Sequence[Node]] = {}

    def graph(self, old: Graph, batched: Sequence[bool], forced: Sequence[bool] = ()) -> Graph:
        """The batched graph. Its first outputs are batched where `forced` says so, if not yet."""
        inputs = [self._parameter(*pair) for pair in zip(old.inputs, batched, strict=True)]
        outputs = self._force(old.inline(inputs, self._node), old.outputs, forced)
        return Graph(tuple(inputs), tuple(outputs))

    def _parameter(self, old: Node, is_batched: bool) -> Node:
        """The input that stands for `old`."""
        shape = (self._size, *old.shape) if is_batched else old.shape
        return self._parameters.setdefault((old, is_batched), Input(Type(shape, old.dtype))())

    def _force(
        self, new: Sequence[Node], old: Sequence[Node], which: Iterable[bool] | None = None
    ) -> list[Node]:
        """`new`, with all or the chosen values broadcast along the batch if they are shared."""
        values = list(new)
        for n, is_chosen in enumerate([True] * len(new) if which is None else which):
            if is_chosen:
                values[n] = broadcast(new[n], (self._size, *old[n].shape))
        return values

    def _node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        """The node that stands for `node`. For a call, that is only a key to its results."""
        if isinstance(node.op, Result):
            return self._results[inputs[0]][node.op.position]
        if (node, inputs) not in self._done:
            new = copy_node(node, inputs)
            if isinstance(node.op, Call):
                self._results[new] = self._call(node, inputs)
            elif any(_gained_axis(inputs, node.inputs)):
                new = self._primitive(node, inputs)
            self._done[node, inputs] = new
        return self._done[node, inputs]

    def _primitive(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The rule for a primitive with one result, and at least one batched input."""
        size, batched = self._size, _gained_axis(inputs, node.inputs)
        shape = (size, *node.shape)
        match node.op:
            case Elementwise() | Cast() | Bitcast() | Identity():
                pairs = zip(inputs, batched, strict=True)
                return node.op(*[_aligned(x, len(shape)) if has else x for x, has in pairs])
            case Contraction():
                return batch_contraction(node.op, batched, size)(*inputs)
            case Reshape():
                return Reshape(shape)(*inputs)
            case Assemble(_, placements):
                placements = tuple(((0, 1), *placement) for placement in placements)
                return Assemble(shape, placements)(*self._force(inputs, node.inputs))
            case Gather() if not batched[0]:
                return Gather()(*inputs)  # the elements may pick the same rows
            case Gather():
                return node.op(*_as_one_table(*self._force(inputs, node.inputs)))
            case Scatter():
                tables, rows, updates = self._force(inputs, node.inputs)
                table, rows = _as_one_table(tables, rows)
                return Reshape(shape)(node.op(table, _merged(rows), _merged(updates)))
        raise NotImplementedError(f"{type(node.op).__name__} has no batching rule.")

    def _call(self, node: Node, inputs: Sequence[Node]) -> Sequence[Node]:
        """The rule for a primitive with several results."""
        batched = _gained_axis(inputs, node.inputs)
        match node.op:
            case Scan():
                return self._scan(node.op, node, inputs)
            case While():
                return self._while(node.op, node, inputs)
            case Cond() if batched[0]:
                return self._select(node.op, node, inputs)
            case Cond(if_true, if_false):
                arms = if_true, if_false
                each = [_gained_axis(self.graph(x, batched[1:]).outputs, x.outputs) for x in arms]
                either = [a or b for a, b in zip(*each, strict=True)]
                return Cond(*[self.graph(x, batched[1:], either) for x in arms]).unpack(*inputs)
            case CustomGradient(count, backward):
                # Even on shared values it runs once for each element, since it need not be linear.
                given = [True] * (count + len(backward.outputs))
                flags = [*given[:count], *batched[len(given) :]]
                rule = CustomGradient(count, self.graph(backward, flags, given[count:]))
                return rule.unpack(*self._force(inputs, node.inputs, given))
            case Checkpoint(count, forward):
                again = self.graph(forward, batched[count:], batched[:count])
                results = _gained_axis(again.outputs, forward.outputs)
                return Checkpoint(count, again).unpack(*self._force(inputs, node.inputs, results))
            case Composite() if any(batched):
                if wider := node.op.batched(inputs, batched):
                    return wider
                plain = node.op.graph(*[x.type for x in node.inputs])
                return self.graph(plain, batched).inline(inputs)
            case HostCall() if any(batched):
                return self._loop(node.op, node, inputs)
            case Composite() | HostCall() | FailedGradient():
                return node.op.unpack(*inputs)
        raise NotImplementedError(f"{type(node.op).__name__} has no batching rule.")

    def _fixed_point(self, body: Graph, batched: list[bool], carries: int) -> list[bool]:
        """Which inputs of a loop's body are batched: a carry is, if any step makes it so."""
        while True:
            outputs = self.graph(body, batched, batched[:carries]).outputs
            after = [*_gained_axis(outputs, body.outputs)[:carries], *batched[carries:]]
            if after == batched:
                return batched
            batched = after

    def _scan(self, scan: Scan, node: Node, inputs: Sequence[Node]) -> list[Node]:
        """One scan whose steps are batched. Inside it, the steps' axis comes before the batch's."""
        count = scan.carries
        batched = self._fixed_point(scan.body, _gained_axis(inputs, node.inputs), count)
        body = self.graph(scan.body, batched, batched[:count])
        carries, sequences, invariants = scan.split(self._force(inputs, node.inputs, batched))
        sequences = _swapped(sequences, scan.split(batched)[1])
        results = replace(scan, body=body).unpack(*carries, *sequences, *invariants)
        stacked = _gained_axis(body.outputs, scan.body.outputs)[count:]
        return [*results[:count], *_swapped(results[count:], stacked)]

    def _while(self, loop: While, node: Node, inputs: Sequence[Node]) -> list[Node]:
        """One loop that runs until every element has finished. Those that have keep their state."""
        count = len(loop.body.outputs)
        batched = self._fixed_point(loop.body, _gained_axis(inputs, node.inputs), count)
        if not batched[0]:
            body = self.graph(loop.body, batched, batched[:count])
            return replace(loop, body=body).unpack(*self._force(inputs, node.inputs, batched))
        if _contains(loop.body, HostCall, While):  # on a finished element, it may fail or not end
            return self._loop(loop, node, inputs)
        batched[:count] = [True] * count
        body = self.graph(loop.body, batched, batched[:count])
        steps = zip(body.outputs, body.inputs, strict=False)
        new = [_where(body.inputs[0], after, before) for after, before in steps]
        flag = Input(Type((), dtypes.BOOL))()
        masked = Graph((flag, *body.inputs), (_any(new[0]), *new))
        start = self._force(inputs, node.inputs, batched)
        return replace(loop, body=masked).unpack(_any(start[0]), *start)[1:]

    def _select(self, cond: Cond, node: Node, inputs: Sequence[Node]) -> list[Node]:
        """A branch on a batched predicate: both sides run, and each element keeps one result."""
        # A host op must not see an element that is not its own, and a custom gradient may turn the
        # zero that such an element sends back into something else.
        if any(_contains(x, HostCall, CustomGradient) for x in (cond.if_true, cond.if_false)):
            return self._loop(cond, node, inputs)
        chosen, *operands = inputs
        if_true = self._branch(cond.if_true, chosen, operands)
        if_false = self._branch(cond.if_false, ~chosen, operands)
        return [_where(chosen, *pair) for pair in zip(if_true, if_false, strict=True)]

    def _branch(self, branch: Graph, chosen: Node, operands: Sequence[Node]) -> list[Node]:
        """The branch's results for the `chosen` elements. Those of the others mean nothing.

        The others repeat the first chosen element, and with none chosen the branch does not run.
        So it never meets a value that the predicate keeps from it, on which a loop might not end,
        or a derivative be infinite and turn the gradient of a shared weight into NaN.
        """
        batched = _gained_axis(operands, branch.inputs)
        taken = self.graph(branch, batched, [True] * len(branch.outputs))
        mask = Input(chosen.type)()
        first = _reduced(Iota(mask.shape, Affine.of(0))().where(mask, self._size), "min")
        pairs = zip(taken.inputs, batched, strict=True)
        safe = [_where(mask, x, _element(x, first)) if has else x for x, has in pairs]
        parameters = (mask, *taken.inputs)
        run = Graph(parameters, tuple(taken.inline(safe)))
        skip = Graph(parameters, tuple(full(y.type) for y in taken.outputs))
        return Cond(run, skip).unpack(_any(chosen), chosen, *operands)

    def _loop(self, call: Call, node: Node, inputs: Sequence[Node]) -> list[Node]:
        """The call as it is, in a scan over the elements."""
        batched = _gained_axis(inputs, node.inputs)
        parameters = [Input(x.type)() for x in node.inputs]
        order = sorted(range(len(inputs)), key=lambda n: not batched[n])  # sequences first
        body = Graph(tuple(parameters[n] for n in order), tuple(call.unpack(*parameters)))
        return Scan(body, self._size, 0, sum(batched)).unpack(*[inputs[n] for n in order])


def _gained_axis(new: Sequence[Node], old: Sequence[Node]) -> list[bool]:
    """Whether each new node is batched, given the nodes that they stand for."""
    return [len(x.shape) > len(y.shape) for x, y in zip(new, old, strict=True)]


def _contains(graph: Graph, *kinds: type[Call]) -> bool:
    """Whether the graph, or a loop or branch in it, has a call of one of these kinds."""
    return any(isinstance(node.op, kinds) for node in all_nodes(graph))


def _aligned(x: Node, rank: int) -> Node:
    """Batched `x` with axes of size one after the batch's, so that it broadcasts to `rank`."""
    ones = (1,) * (rank - len(x.shape))
    return Reshape((x.shape[0], *ones, *x.shape[1:]))(x) if ones else x


def _merged(x: Node) -> Node:
    """`x` with its first two axes as one."""
    return Reshape((x.shape[0] * x.shape[1], *x.shape[2:]))(x)


def _swapped(values: Sequence[Node], which: Sequence[bool]) -> list[Node]:
    """The values, with the first two axes of the chosen ones exchanged."""

    def swap(x: Node) -> Node:
        i, j, *rest = each_index(len(x.shape))
        return view(x, (x.shape[1], x.shape[0], *x.shape[2:]), (j, i, *rest))

    return [swap(x) if is_chosen else x for x, is_chosen in zip(values, which, strict=True)]


def _as_one_table(tables: Node, rows: Node) -> tuple[Node, Node]:
    """The elements' tables end to end, and their row numbers in that table.

    A row outside its own table becomes -1, since it would otherwise be a neighbour's.
    """
    size, height, _ = tables.shape
    starts = _aligned(Iota((size,), Affine.of(0) * height)(), len(rows.shape))
    return _merged(tables), (rows + starts).where((rows >= 0) & (rows < height), -1)


def _element(x: Node, position: Node) -> Node:
    """`x[position]`, with no gradient."""
    table = Reshape((x.shape[0], math.prod(x.shape[1:])))(Identity(stops_gradient=True)(x))
    return Reshape(x.shape[1:])(Gather()(table, position))


def _where(chosen: Node, if_true: Node, if_false: Node) -> Node:
    """Whole elements of batched `if_true` where `chosen`, and `if_false` elsewhere."""
    return if_true.where(_aligned(chosen, len(if_true.shape)), if_false)


def _reduced(x: Node, aggregate: str) -> Node:
    """The maximum or minimum of a vector."""
    return Contraction(x.shape, (), (), (each_index(1),), (), aggregate)(x)


def _any(flags: Node) -> Node:
    """Whether any of a vector of booleans is true."""
    return _reduced(flags.astype(dtypes.INT32), "max") > 0
