"""The traces, walked side by side, with each primitive written as ONNX's ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from gingham.graph import dtypes, scalar
from gingham.graph.affine import Affine
from gingham.graph.calls import Call, HostCall, Result
from gingham.graph.contraction import Contraction, Iota
from gingham.graph.control import Cond, Scan, While
from gingham.graph.dtypes import Array, DType
from gingham.graph.movement import (
    Assemble,
    Bitcast,
    Gather,
    Reshape,
    Scatter,
    concatenation,
    placed,
)
from gingham.graph.node import Cast, Constant, Elementwise, Graph, Node
from gingham.onnx.export.contractions import Points, write_contraction
from gingham.onnx.export.scalars import Named
from gingham.onnx.export.sizes import Size, Sizes, is_fixed, sizes_of
from gingham.onnx.export.standard import Pointwise, Standard
from gingham.onnx.export.writer import ExportError, Writer, code_of

Nodes: TypeAlias = Sequence[Node]  # one node, at each probe
MOST_FITTED = 16  # elements of a constant that changes with the sizes, such as a shape


@dataclass(frozen=True)
class Data:
    """A weight or a constant, as it is at each probe."""

    arrays: Sequence[Array]

    @staticmethod
    def of(arrays: Sequence[Array]) -> Data:
        """With a single array, if they are all equal."""

        def is_same(a: Array, b: Array) -> bool:
            return a.shape == b.shape and (
                a.ctypes.data == b.ctypes.data or a.tobytes() == b.tobytes()
            )

        return Data(arrays[:1] if all(is_same(arrays[0], x) for x in arrays[1:]) else arrays)


Value: TypeAlias = str | Data | list[str]  # a call's results are a list


def shape_of(nodes: Nodes) -> list[Size]:
    return sizes_of(x.shape for x in nodes)


def declared(name: str, dtype: DType, shape: Sequence[int | str | None]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(dtype), shape)


def _typed(name: str, nodes: Nodes) -> ValueInfoProto:
    return declared(name, nodes[0].dtype, [x[0] if is_fixed(x) else None for x in shape_of(nodes)])


def first_difference(graphs: Sequence[Graph]) -> Node | None:
    """The first node at which the graphs differ in more than their numbers."""

    def outline(graph: Graph) -> list[Any]:
        place = {node: n for n, node in enumerate((*graph.inputs, *graph.nodes))}
        steps = [
            (
                type(x.op),
                getattr(x.op, "name", ""),
                x.dtype,
                len(x.shape),
                [place[y] for y in x.inputs],
            )
            for x in graph.nodes
        ]
        return [*steps, [place[y] for y in graph.outputs]]

    first, *others = map(outline, graphs)
    for other in others:
        for node, a, b in zip([*graphs[0].nodes, graphs[0].outputs[0]], first, other, strict=False):
            if a != b:
                return node
    return None


class Walk:
    """Writes graphs that differ only in their numbers as one."""

    def __init__(self, write: Writer, sizes: Sizes) -> None:
        self.write, self.sizes = write, sizes

    def graph(self, graphs: Sequence[Graph], arguments: Sequence[Value]) -> list[str]:
        """The names of the outputs."""
        if node := first_difference(graphs):
            self.write.origin = node.origin
            raise ExportError("it runs other ops when a free size changes")
        values = dict(zip(graphs[0].inputs, arguments, strict=True))
        for nodes in zip(*[graph.nodes for graph in graphs], strict=True):
            self.write.origin = nodes[0].origin or self.write.origin
            inputs = [values[x] for x in nodes[0].inputs]
            for x, operand in zip(
                inputs, zip(*[y.inputs for y in nodes], strict=True), strict=True
            ):
                if isinstance(x, str):
                    self.sizes.note(x, shape_of(operand))
            values[nodes[0]] = y = _folded(nodes, inputs) or self._node(nodes, inputs)
            if isinstance(y, str):
                self.sizes.note(y, shape_of(nodes))
        return [self._name(values[y]) for y in graphs[0].outputs]

    def _name(self, value: Value) -> str:
        if not isinstance(value, Data):
            assert isinstance(value, str)
            return value
        write, first = self.write, value.arrays[0]
        if len(value.arrays) == 1:
            return write.constant(first)
        if first.size > MOST_FITTED or any(x.shape != first.shape for x in value.arrays):
            raise ExportError("NumPy makes a table from a free size; make it with keras.ops")
        columns = np.stack(value.arrays).reshape(len(value.arrays), -1).T
        numbers = [write.unsqueeze(self.sizes.number(x, first.dtype), [0]) for x in columns]
        return write("Reshape", write("Concat", *numbers, axis=0), write.integers(first.shape))

    def _node(self, nodes: Nodes, values: Sequence[Value]) -> Value:
        write, sizes, node = self.write, self.sizes, nodes[0]
        ops: list[Any] = [x.op for x in nodes]
        if isinstance(node.op, Result):
            assert isinstance(values[0], list)
            return values[0][node.op.position]
        inputs, operands = (
            [*map(self._name, values)],
            list(zip(*[x.inputs for x in nodes], strict=True)),
        )
        match node.op:
            case Constant():
                return Data.of([op.evaluate() for op in ops])
            case Pointwise(name, attributes) if len(set(ops)) == 1:
                return write(name, *inputs, **dict(attributes))
            case Elementwise(name) if name in scalar.OPS:
                named = [Named(write, x, y.dtype) for x, y in zip(inputs, node.inputs, strict=True)]
                return named[-1].apply(name, *named).name
            case Cast(dtype):
                return write.cast(inputs[0], dtype)
            case Reshape():
                return sizes.reshape(inputs[0], shape_of(operands[0]), shape_of(nodes))
            case Contraction():
                shapes = [[x.shape for x in operand] for operand in operands]
                return write_contraction(write, sizes, ops, inputs, shapes, node.dtype)
            case Iota():
                points, axes = Points(write, sizes, shape_of(nodes)), range(len(node.shape))
                return write.cast(
                    points.spread(points.values([op.value for op in ops], axes), axes), node.dtype
                )
            case Assemble():
                return self._assemble(nodes, inputs)
            case Gather():
                inside, rows = self._rows(inputs[1], operands[0], 0)
                zero = write.constant(0, node.dtype)
                return write.where(
                    write.unsqueeze(inside, [-1]),
                    write("Gather", inputs[0], rows),
                    zero,
                    node.dtype,
                )
            case Scatter(combine):
                # Updates that are out of range go to an extra row, which is then cut off.
                rows = write.unsqueeze(self._rows(inputs[1], operands[0], -1)[1], [1])
                table = write("Pad", inputs[0], write.integers([0, 0, 1, 0]))
                table = write("ScatterND", table, rows, inputs[2], reduction=combine or "none")
                return write("Slice", table, write.integers([0]), write.integers([-1]))
            case Standard():
                return node.op.written(write, ops, inputs)
            case Scan():
                return self._scan(ops, inputs)
            case Cond():
                yes, no = ([getattr(op, side) for op in ops] for side in ("if_true", "if_false"))
                branches = {
                    "then_branch": self._body(yes, 0, inputs[1:]),
                    "else_branch": self._body(no, 0, inputs[1:]),
                }
                return write.several("If", inputs[:1], len(node.op.if_true.outputs), **branches)
            case While(body):
                count = len(body.outputs)
                graph = self._body([op.body for op in ops], count, inputs[count:], dtypes.INT64)
                carried = write.several("Loop", ["", *inputs[:count]], count - 1, body=graph)
                return [write.constant(False), *carried]
            case Bitcast():
                raise ExportError("ONNX cannot look at the bits of a float, as ordering them does")
        what = node.op.name if isinstance(node.op, HostCall) else type(node.op).__name__
        raise ExportError(f"ONNX has no op for {what}")

    def _rows(self, rows: str, table: Nodes, otherwise: int) -> tuple[str, str]:
        """Whether each row is in the table, and the rows with `otherwise` for the others."""
        write, rows = self.write, self.write.cast(rows, dtypes.INT64)
        below = write("Less", rows, self.sizes.scalar(shape_of(table)[0]))
        inside = write("And", write("GreaterOrEqual", rows, write.integers(0)), below)
        return inside, write("Where", inside, rows, write.integers(otherwise))

    def _assemble(self, nodes: Nodes, pieces: Sequence[str]) -> str:
        for axis in range(len(nodes[0].shape)):
            if all(x.op == concatenation([y.shape for y in x.inputs], axis) for x in nodes):
                return self.write("Concat", *pieces, axis=axis)
        dtype, total = nodes[0].dtype, None
        for n, piece in enumerate(pieces):  # interleaved: each is spread among zeros, and added
            shapes = [x.inputs[n].shape for x in nodes]
            box = (tuple(map(Affine.of, range(len(shapes[0])))),)
            ops = [
                Contraction(shape, x.shape, placed(x.op.placements[n]), box)  # type: ignore[attr-defined]
                for x, shape in zip(nodes, shapes, strict=True)
            ]
            part = Named(
                self.write,
                write_contraction(self.write, self.sizes, ops, [piece], [shapes], dtype),
                dtype,
            )
            total = part if total is None else total + part
        assert total is not None
        return total.name

    def _scan(self, ops: Sequence[Scan], inputs: Sequence[str]) -> list[str]:
        write, loop = self.write, ops[0]
        carries, sequences, invariants = loop.split(inputs)
        # ONNX's Scan takes its length from a sequence, so there must be one.
        length = self.sizes.scalar(tuple(op.length for op in ops))
        steps = write("Range", write.integers(0), length, write.integers(1))
        body = self._body(
            [op.body for op in ops], len(carries) + len(sequences), invariants, dtypes.INT64
        )
        body.input.insert(len(carries), body.input.pop(0))
        stacks = len(loop.body.outputs) - loop.carries
        directions = {"scan_input_directions": [1] * (1 + len(sequences))} if loop.reverse else {}
        directions |= {"scan_output_directions": [1] * stacks} if loop.reverse and stacks else {}
        return write.several(
            "Scan",
            [*carries, steps, *sequences],
            len(loop.body.outputs),
            body=body,
            num_scan_inputs=1 + len(sequences),
            **directions,
        )

    def _body(
        self,
        graphs: Sequence[Graph],
        count: int,
        outer: Sequence[str],
        counter: DType | None = None,
    ) -> GraphProto:
        """A subgraph. Its first `count` inputs are its own, after a counter if it has one."""
        write = self.write
        own = list(zip(*[graph.inputs[:count] for graph in graphs], strict=True))
        inputs = [_typed(write.name("input"), nodes) for nodes in own]
        with write.subgraph() as nodes, self.sizes.scope():
            results = self.graph(graphs, [*[x.name for x in inputs], *outer])
            # An output must be made in the subgraph, and have a name of its own.
            names = [write.name("output") for _ in results]
            nodes += [
                helper.make_node("Identity", [x], [y]) for x, y in zip(results, names, strict=True)
            ]
        outputs = [*map(_typed, names, zip(*[graph.outputs for graph in graphs], strict=True))]
        inputs[:0] = [] if counter is None else [declared(write.name("step"), counter, [])]
        return helper.make_graph(nodes, write.name("body"), inputs, outputs)


def _folded(nodes: Nodes, inputs: Sequence[Value]) -> Data | None:
    """The node's value, if it follows from weights alone and takes no more room than they do."""
    node = nodes[0]
    arrays = [x.arrays[0] for x in inputs if isinstance(x, Data) and len(x.arrays) == 1]
    if not arrays or len(arrays) < len(inputs) or isinstance(node.op, Call | Pointwise):
        return None
    if any(x.op != node.op for x in nodes) or node.type.nbytes > max(
        64, sum(x.nbytes for x in arrays)
    ):
        return None
    with np.errstate(all="ignore"):
        return Data([np.asarray(node.op.evaluate(*arrays))])
