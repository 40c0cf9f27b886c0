"""From a function to an ONNX file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from gingham import settings
from gingham.graph.control import all_nodes
from gingham.graph.dtypes import Array
from gingham.graph.node import Node
from gingham.onnx import functions
from gingham.onnx.export import probing
from gingham.onnx.export.nodes import Data, Walk, declared, first_difference, shape_of
from gingham.onnx.export.probing import Function, Spec
from gingham.onnx.export.sizes import Size, Sizes, is_fixed
from gingham.onnx.export.standard import ATTENTION_OPSET, Standard
from gingham.onnx.export.writer import LARGEST_SHARED, ExportError, Writer, code_of
from gingham.onnx.layouts import sink_transposes
from gingham.support import files

OPSETS = range(18, 25)
USUAL_OPSET = 20
LARGEST_SINGLE_FILE = 2_000_000_000  # bytes of weights; protobuf stops at 2 GiB
PAGE = 1 << 16  # a side file's tensors start at multiples of this, so that any system can map them


def save(
    function: Function, specs: Sequence[Spec], path: Path, name: str, opset: int | None
) -> None:
    """Writes a function, from tensors to named tensors, as a model for inputs of these specs.

    With no `opset` it is `USUAL_OPSET`, or the first that has Attention if the function uses that.
    """
    write = Writer(opset or USUAL_OPSET, [x.name for x in specs])
    try:
        probes = probing.probe(function, specs)
        model = _model(probes, specs, write, name)
    except ExportError as error:
        where = f" at {write.origin}" if write.origin else ""
        advice = " Or fix the size, with input_signature." * ("free size" in str(error))
        raise ExportError(f"{name} cannot be exported to ONNX{where}: {error}.{advice}") from error
    # Only these show the bound of a slice such as `x[:, :512]`.
    for length, outlier in probing.outliers(function, specs):
        again = Writer(write.opset, [x.name for x in specs])
        try:
            model = _model([*probes, outlier], specs, again, name)
        except ExportError:
            _report_misfit(name, again.origin, length)
        else:
            write, probes = again, [*probes, outlier]
    read = _names_read(model.graph.node)
    weights = {k: x for k, x in write.initializers.items() if k in read}
    if sum(x.nbytes for x in weights.values()) > LARGEST_SINGLE_FILE:
        model.graph.initializer.extend(_in_side_file(weights, path.with_name(f"{path.name}.data")))
    else:
        model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in weights.items())
    files.write_whole(path, model.SerializeToString())


def _report_misfit(name: str, origin: str, length: int) -> None:
    settings.notify(
        f"{name} follows another rule{f' at {origin}' * bool(origin)} when a free size is "
        f"{length}, so the file may be wrong at such sizes. Check it there, or fix the size with "
        "input_signature."
    )


def _model(
    probes: Sequence[probing.Probe], specs: Sequence[Spec], write: Writer, name: str
) -> ModelProto:
    """The model, without its initializers."""
    graphs = [x.graph for x in probes]
    if any(isinstance(x.op, Standard) and x.op.name == "Attention" for x in all_nodes(graphs[0])):
        write.opset = max(write.opset, ATTENTION_OPSET)
    if len({len(graph.inputs) for graph in graphs}) > 1:
        raise ExportError("it reads other weights or tables when a free size changes")
    if not first_difference(relaid := [*map(sink_transposes, graphs)]):
        graphs = relaid

    sizes, labels = Sizes(write), dict[Size, str]()
    inputs = list(zip(*[graph.inputs[: len(specs)] for graph in graphs], strict=True))
    for spec, nodes in zip(specs, inputs, strict=True):
        sizes.note(spec.name, shape_of(nodes), is_input=True)
        for axis, size in enumerate(shape_of(nodes)):
            labels.setdefault(size, f"{spec.name}_axis_{axis}" if axis else "batch")
    weights = [Data.of(arrays) for arrays in zip(*[x.weights for x in probes], strict=True)]
    results = Walk(write, sizes).graph(graphs, [*[x.name for x in specs], *weights])
    write.origin, taken, names = "", {x.name for x in specs}, []
    for wanted, result in zip(probes[0].names, results, strict=True):
        names.append(write.name(wanted) if wanted in taken else wanted)
        write.nodes.append(helper.make_node("Identity", [result], names[-1:]))

    def described(name: str, nodes: Sequence[Node]) -> ValueInfoProto:
        shape = [size[0] if is_fixed(size) else labels.get(size) for size in shape_of(nodes)]
        return declared(name, nodes[0].dtype, shape)

    graph = helper.make_graph(
        _needed(write.nodes, names),
        name,
        [*map(described, [x.name for x in specs], inputs)],
        [*map(described, names, zip(*[graph.outputs for graph in graphs], strict=True))],
    )
    opsets = [helper.make_opsetid("", write.opset)]
    return helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="gingham",
        producer_version=metadata.version("gingham"),
    )


def _names_read(nodes: Iterable[NodeProto]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        names.update(node.input, *[_names_read(x.node) for x in functions.subgraphs(node)])
    return names


def _needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted |= _names_read([node])
            kept.append(node)
    return kept[::-1]


def _in_side_file(weights: dict[str, Array], path: Path) -> list[TensorProto]:
    """Writes all but the small weights to a file, and returns the initializers."""
    protos = [
        numpy_helper.from_array(x, k) for k, x in weights.items() if x.nbytes <= LARGEST_SHARED
    ]
    path.unlink(missing_ok=True)  # a session may have the old one mapped
    with path.open("xb") as file:
        for name, x in weights.items():
            if x.nbytes > LARGEST_SHARED:
                offset = file.seek(-file.tell() % PAGE, 1)
                file.write(np.ascontiguousarray(x).view(np.uint8).data)
                proto = TensorProto(name=name, data_type=code_of(x.dtype), dims=x.shape)
                proto.data_location = TensorProto.EXTERNAL
                for key, value in {
                    "location": path.name,
                    "offset": offset,
                    "length": x.nbytes,
                }.items():
                    proto.external_data.add(key=key, value=str(value))
                protos.append(proto)
    return protos
