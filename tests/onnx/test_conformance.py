"""ONNX's own tests: by its own comparison: all but those named here pass or are refused."""

import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import gingham
from gingham.backends.device import DeviceError
from gingham.onnx import UnsupportedError, backend

# These expect the numbers of NumPy's generator. `test_operators.py` checks the distribution.
RANDOM = re.compile("test_bernoulli")
# These fail ONNX's comparison, and are counted as failing. The first two expect values that were
# rounded to float16 at every step. The last has a scalar in a sequence, which it cannot compare.
FAILING = {
    "test_attention_4d_causal_fp16",
    "test_attention_4d_causal_fp16_expanded",
    "test_loop16_seq_none",
}


@functools.cache
def cases(kind):
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind=kind)


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def outcome(case):
    if RANDOM.match(case.name):
        return "random"
    try:
        model = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            results = model.run(arrays(inputs))
            Runner.assert_similar_outputs(arrays(outputs), results, case.rtol, case.atol)
    except (UnsupportedError, DeviceError):
        return "refused"
    except Exception as error:
        return "failed" if case.name in FAILING else f"{case.name}: {error}"
    return "passed"


@pytest.mark.parametrize(
    ("id", "every", "least"),
    [
        ("cpu", 25, 0.85),
        *[
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [("cpu", 1, 0.9), ("opencl:0", 10, 0.85), ("webgpu:0", 10, 0.85)]
        ],
    ],
)
def test_node_tests(id, every, least, find_device):
    with gingham.device(find_device(id)):
        counts = Counter(map(outcome, cases("node")[::every]))
    assert counts.keys() <= {"passed", "refused", "random", "failed"}
    assert counts["passed"] >= least * counts.total(), counts


def test_run_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["y"])
    (y,) = backend.run_node(node, [np.float32([5, 7]), np.float32([1, 2])])
    assert y.tolist() == [4, 5]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("opencl:99")
