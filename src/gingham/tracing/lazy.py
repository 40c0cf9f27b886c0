"""`LazyTrace`: eager code whose ops are recorded, so that a tape can differentiate them later.

Its tensors get their values when Python asks for one, and from then on are ordinary tensors.
Until then ops only add nodes, so a forward pass and its gradient become one fused program.
"""

from __future__ import annotations

import contextvars
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

from gingham.backends.device import HostStorage, Storage
from gingham.graph.calls import Result
from gingham.graph.node import Constant, Graph, Input, Node, ancestors
from gingham.runtime import choice, execute
from gingham.tracing import trace
from gingham.tracing.tensor import Tensor

# Python that has looked at this many values, as in an episode of a game, will take another path
# the next time. A program of more nodes than this would then be compiled only to run once.
MANY_LOOKS = 8
LONGEST_THROWAWAY_PROGRAM = 256


class LazyTrace(trace.Trace):
    """A trace with no parameters, which computes any of its nodes on demand."""

    is_lazy = True

    def __init__(self) -> None:
        super().__init__()
        self._waiting: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # By identity, since a tape may watch only one of two tensors that share their storage.
        self._valued: dict[int, tuple[Tensor, Node]] = {}
        self._context = contextvars.copy_context()  # holds the device that was asked for
        self._looks = 0

    def wrap(self, node: Node) -> Tensor:
        if choice.scoped() is not self.scope:  # earlier ops run where they were asked to
            self.settle()
            self.scope, self._context = choice.scoped(), contextvars.copy_context()
        x = Tensor(node.type, node, self)
        self._waiting[id(x)] = x
        return x

    def node(self, x: Tensor) -> Node:
        if x.trace is self and isinstance(x.source, Node):
            return x.source
        if id(x) not in self._valued:
            node = Input(x.type)()
            self._known[node], self._valued[id(x)] = Tensor(x.type, x.storage), (x, node)
        return self._valued[id(x)][1]

    def determine(self, node: Node) -> Storage:
        self._looks += not isinstance(node.op, Constant)
        self._compute([node])
        return self._known[node].storage

    def settle(self) -> None:
        """Gives a value to every tensor that Python still holds."""
        self._compute([self.node(x) for x in self._waiting.values()])

    def commit(self) -> None:
        """Stores what was assigned to cells. Call it once the trace is closed."""
        writes, self.writes, self.reads = self.writes, {}, {}
        self._compute(list(writes.values()))
        for cell, node in writes.items():
            cell.assign(self._known[node])

    def _compute(self, wanted: Sequence[Node]) -> None:
        """Makes these nodes known, and any on the way to them that Python holds a tensor of."""
        held = [(x, self.node(x)) for x in self._waiting.values()]
        nodes = ancestors(wanted, stop=self._known)
        kept = {*wanted, *[node for _, node in held]}
        self._context.copy().run(self._run, nodes, kept)
        for x, node in held:
            if node in self._known:
                self._valued[id(x)] = x, node
                x.source, x.trace = self._known[node].storage, None
                self._waiting.pop(id(x), None)

    def _run(self, nodes: list[Node], kept: set[Node]) -> None:
        """Computes `nodes`, and remembers the values of those in `kept`."""
        is_throwaway = self._looks > MANY_LOOKS and len(nodes) > LONGEST_THROWAWAY_PROGRAM
        values = {
            x: Tensor(x.type, HostStorage(x.op.evaluate()))
            for x in nodes
            if isinstance(x.op, Constant) and (is_throwaway or x in kept)
        }
        rest, operands = [x for x in nodes if x not in values], ChainMap(values, self._known)
        last_reader = {x: node for node in rest for x in node.inputs}
        for piece in _pieces(rest) if is_throwaway else filter(None, [rest]):
            inside = set(piece)
            inputs = tuple({x: None for node in piece for x in node.inputs if x not in inside})
            outputs = tuple(x for x in piece if x in kept or last_reader[x] not in inside)
            stand_ins = tuple(Input(x.type)() for x in inputs)
            graph = Graph(stand_ins, tuple(Graph(inputs, outputs).inline(stand_ins)))
            results = trace.run(graph, [operands[x] for x in inputs])
            values.update(zip(outputs, results, strict=True))
        self._known.update({node: x for node, x in values.items() if node in kept})


def _pieces(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """Runs of nodes that need no new program: as many as NumPy will take, or else a single op."""
    device, piece, work = choice.place(), list[Node](), 0.0
    for node in nodes:
        more = execute.work([node])
        if (
            piece
            and not isinstance(node.op, Result)
            and not execute.interprets(device, work + more)
        ):
            yield piece
            piece, work = [], 0.0
        piece.append(node)
        work += more
    if piece:
        yield piece
