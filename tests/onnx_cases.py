"""Small ONNX models for the tests, and ONNX Runtime's answers for them."""

import numpy as np
import onnx.parser
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

from gingham.onnx import InferenceSession

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def parsed(text, opset=20, **weights):
    """A model from ONNX's text form, with initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


def one_node(op, inputs, outputs=1, opset=21, constants=(), **attributes):
    """(a model of one node, its feeds). An input of None is omitted."""
    domain, _, name = op.rpartition(".")
    attributes = {key.rstrip("_"): x for key, x in attributes.items()}
    given = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{n}" if n in wanted else "" for n in range(max(wanted) + 1)]
    weights = [numpy_helper.from_array(given.pop(f"x{n}"), f"x{n}") for n in constants]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in given.items()
        ],
        [ValueInfoProto(name=y) for y in results if y],
        weights,
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), given


def peer(model):
    """An ONNX Runtime session of a model or a path."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def assert_close(results, expected, tolerance=1e-5):
    """The tolerance is relative to each array's largest element, or to 1."""
    assert len(results) == len(expected)
    for result, right in zip(results, expected, strict=True):
        if isinstance(right, list):
            assert_close(result, right, tolerance)
            continue
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        largest = np.abs(right[np.isfinite(right)].astype(float)).max(initial=1)
        np.testing.assert_allclose(result.astype(float), right, 0, tolerance * largest)


def assert_agrees(model, *feeds, tolerance=1e-5):
    ours, theirs = InferenceSession(model), peer(model)
    for feed in feeds:
        assert_close(ours.run(None, feed), theirs.run(None, feed), tolerance)
    return ours
