"""`Skeleton`: a graph without its sizes and constants, and the general graph that it stands for.

Two traces of one function on different shapes, or with different Python numbers, usually differ
in nothing else. Extents of 0 and 1 stay in the skeleton, since they decide what broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from gingham.compiler.passes.simplify import fold_constants
from gingham.graph.affine import Affine, Coordinates
from gingham.graph.calls import GradientRule, Result
from gingham.graph.contraction import Contraction, Iota, view
from gingham.graph.control import Scan, While, bodies, with_bodies
from gingham.graph.dtypes import DType, Shape
from gingham.graph.movement import Assemble, Gather, Reshape, Scatter
from gingham.graph.node import Constant, Graph, Input, Node, Primitive, Type

_NO_BODY = Graph((), ())


class Skeleton:
    """A graph as a hashable `key`, the `numbers` in its ops, and its `constants`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = fold_constants(graph)  # so that arithmetic on them is NumPy's, lifted or not
        self.nodes: list[Node] = []  # with those of loops and branches
        self.numbers: list[int] = []
        self.constants: list[Node] = []
        self._first_number: dict[Node, int] = {}
        self.key = self._described(self.graph)
        self.data = [x.op.data for x in self.constants if isinstance(x.op, Constant)]

    def _described(self, graph: Graph) -> Hashable:
        place = {node: at for at, node in enumerate((*graph.inputs, *graph.nodes))}
        steps = tuple([(self._op(node), *[place[x] for x in node.inputs]) for node in place])
        return len(graph.inputs), steps, tuple([place[y] for y in graph.outputs])

    def _op(self, node: Node) -> Hashable:
        self.nodes.append(node)
        self._first_number[node] = len(self.numbers)
        op = _resized(node.op, self._note)
        if isinstance(op, Constant):
            self.constants.append(node)
            return op.type
        if isinstance(op, Input):
            return op.type, op.is_stable
        if inner := tuple(map(self._described, bodies(node))):
            return with_bodies(Node(op, (), node.type), [_NO_BODY] * len(inner)), inner
        return op

    def _note(self, number: int) -> int:
        self.numbers.append(number)
        return -1

    def general(self, numbers: Sequence[int], lifted: Mapping[int, int]) -> Graph:
        """The graph with other numbers, such as sizes, and some of its constants as data.

        `lifted` maps the number of each such constant to that of the first that always equals it.
        The graph gains an input for each dtype, which holds those first ones end to end.
        """

        def resized(node: Node) -> Primitive:
            rest: Iterator[int] = (
                numbers[n] for n in range(self._first_number[node], len(numbers))
            )
            return _resized(node.op, lambda _: next(rest))

        ends: dict[DType, int] = {}
        starts = {}
        for n in dict.fromkeys(lifted.values()):
            start = starts[n] = ends.get(self.constants[n].dtype, 0)
            ends[self.constants[n].dtype] = start + resized(self.constants[n])().size
        places = {self.constants[n]: starts[first] for n, first in lifted.items()}
        return _Rebuilder(resized, ends, places).graph(self.graph)

    def tables(self, lifted: Mapping[int, int]) -> dict[DType, bytes]:
        """The contents of the inputs that `general` adds."""
        parts: dict[DType, list[bytes]] = {}
        for n in dict.fromkeys(lifted.values()):
            parts.setdefault(self.constants[n].dtype, []).append(self.data[n])
        return {dtype: b"".join(data) for dtype, data in parts.items()}


def _resized(op: Primitive, new: Callable[[int], int]) -> Primitive:
    """The op with `new` applied to each of its extents and offsets, always in the same order."""

    def shape(extents: Shape) -> Shape:
        return tuple([new(n) if n > 1 else n for n in extents])

    def shifted(at: Coordinates) -> Coordinates:
        return tuple([Affine(terms, new(constant)) for terms, constant in at])

    match op:
        case Contraction():
            box, output = (shape(op.extents), shape(op.shape)), shifted(op.output)
            operands = tuple([shifted(at) for at in op.operands])
            guards = tuple([(*shifted((axis,)), new(size)) for axis, size in op.guards])
            return Contraction(*box, output, operands, guards, op.aggregate, op.first_wins)  # type: ignore[arg-type]
        case Reshape():
            return Reshape(shape(op.shape))
        case Input() | Constant() | Result():
            return replace(op, type=Type(shape(op.type.shape), op.type.dtype))
        case Iota(extents, (terms, constant)):
            steps = tuple([(index, new(step)) for index, step in terms])
            return Iota(shape(extents), Affine(steps, new(constant)))
        case Assemble():
            moved = (tuple([(new(start), step) for start, step in x]) for x in op.placements)
            return Assemble(shape(op.shape), tuple(moved))
        case Scan():
            return replace(op, length=shape((op.length,))[0])
        case Gather() | Scatter():
            return replace(op, run=shape((op.run,))[0])
        case While(body):  # its bound serves only its gradient
            return While(body)
        case GradientRule(count):  # its gradient has been taken
            return GradientRule(count)
    return op


class _Rebuilder:
    """Builds a graph of other ops. It, and each loop and branch in it, is given the tables."""

    def __init__(
        self,
        resized: Callable[[Node], Primitive],
        tables: Mapping[DType, int],
        places: Mapping[Node, int],
    ) -> None:
        self._resized, self._tables, self._places = resized, tables, places
        # By inputs. A scan's body shares nodes with its gradient's, and must still do so.
        self._scopes: dict[Hashable, tuple[list[Node], dict[DType, Node], dict[Node, Node]]] = {}

    def graph(self, old: Graph) -> Graph:
        fresh = {dtype: Input(Type((size,), dtype))() for dtype, size in self._tables.items()}
        scope = [self._resized(x)() for x in old.inputs], fresh, dict[Node, Node]()
        inputs, tables, made = self._scopes.setdefault(old.inputs, scope)

        def rule(node: Node, operands: tuple[Node, ...]) -> Node:
            if node not in made:
                made[node] = self._node(node, operands, tables)
            return made[node]

        return Graph((*inputs, *tables.values()), tuple(old.inline(inputs, rule)))

    def _node(self, node: Node, inputs: tuple[Node, ...], tables: Mapping[DType, Node]) -> Node:
        op = self._resized(node)
        if node in self._places:
            at, held = Affine.of(0) + self._places[node], op()
            return Reshape(held.shape)(view(tables[node.dtype], (held.size,), [at]))
        if inner := [*map(self.graph, bodies(node))]:
            return with_bodies(Node(op, (), node.type), inner)(*inputs, *tables.values())
        return op(*inputs)
