"""Functions: a model's own, and the bodies by which ONNX defines many of its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx.defs
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, helper

from gingham.graph.node import Type
from gingham.onnx.errors import ModelError
from gingham.onnx.graphs import Context, Subgraph
from gingham.onnx.operators import table
from gingham.onnx.values import Value

DEEPEST = 24  # subgraphs and function calls, one inside another
MOST_NODES = 1_000_000  # once functions are inlined

Key: TypeAlias = tuple[str, str, str]  # domain, name, overload
InputType: TypeAlias = Type | None
Builder: TypeAlias = Callable[[NodeProto, Sequence[InputType]], FunctionProto]


def opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain. The standard one is ""."""
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in imports}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The node's branches or body."""
    return (x.g for x in node.attribute if x.HasField("g"))


def check_limits(graph: GraphProto, functions: Mapping[Key, FunctionProto]) -> None:
    """Refuses a model that is too deep or too large once inlined, without inlining it."""
    sizes: dict[tuple[Key, int], int] = {}

    def size(nodes: Sequence[NodeProto], depth: int) -> int:
        if depth > DEEPEST:
            raise ModelError(
                f"The model nests subgraphs and functions more than {DEEPEST} deep, which is "
                "Gingham's limit, or has a function that calls itself."
            )
        total = len(nodes)
        for node in nodes:
            inner = sum(size(graph.node, depth + 1) for graph in subgraphs(node))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in sizes:
                    sizes[key, depth] = size(functions[key].node, depth + 1)
                # A graph that is passed to a function may be used by each of its nodes.
                inner = sizes[key, depth] * (1 + inner)
            total += inner
        return total

    if size(graph.node, 0) > MOST_NODES:
        raise ModelError(
            f"With its functions inlined, the model has more than {MOST_NODES:,} nodes, which is "
            "Gingham's limit."
        )


def standard_body(domain: str, name: str, opset: int) -> FunctionProto | Builder | None:
    """The body that ONNX gives an op, or what builds one from its inputs' types."""
    if not (isinstance(name, str) and isinstance(domain, str) and 0 < opset < 1 << 31):
        return None
    if not onnx.defs.has(name, opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(name, opset, domain)
    if versions := schema.function_opset_versions:
        return FunctionProto.FromString(
            schema.get_function_with_opset_version(_nearest(versions, opset))
        )
    if not (versions := schema.context_dependent_function_opset_versions):
        return None

    def build(node: NodeProto, types: Sequence[InputType]) -> FunctionProto:
        protos = [_type_proto(x).SerializeToString() for x in types]
        body = schema.get_context_dependent_function_with_opset_version(
            _nearest(versions, opset), node.SerializeToString(), protos
        )
        if not body:
            raise ModelError("ONNX does not define it for such inputs and attributes.")
        return FunctionProto.FromString(body)

    return build


def defaults(domain: str, name: str, opset: int) -> list[AttributeProto]:
    """The default values of a standard op's attributes."""
    attributes = onnx.defs.get_schema(name, opset, domain).attributes.values()
    return [x.default_value for x in attributes if x.default_value.name]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max([n for n in versions if n <= opset], default=min(versions))


def _type_proto(contents: InputType) -> onnx.TypeProto:
    if contents is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(contents.dtype)
    return helper.make_tensor_type_proto(code, contents.shape)


def _expanded(*inputs: Value, expand: Callable[..., Subgraph], context: Context) -> tuple[Any, ...]:
    body = expand(*[None if x is None else Type(x.shape, x.dtype) for x in inputs])
    return tuple(context.call(body, inputs))


EXPANSION = table.operator(_expanded, folds=False)
