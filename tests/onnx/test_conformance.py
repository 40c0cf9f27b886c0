"""ONNX's own tests: each passes or is refused, and none gives a wrong value."""

import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import gingham
from gingham.backends.device import DeviceError
from gingham.onnx import UnsupportedError, backend

# These expect the numbers of NumPy's generator. `test_operators.py` checks the distribution.
RANDOM = re.compile("test_bernoulli")
# Their expected values were rounded to float16 at every step, and are two units from ours at most.
ROUNDED = {"test_attention_4d_causal_fp16": 5e-4}


@functools.cache
def cases(kind):
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind=kind)


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def assert_equal(result, right, rtol, atol):
    if isinstance(right, list | tuple):
        for pair in zip(result, right, strict=True):
            assert_equal(*pair, rtol, atol)
    elif right is None:
        assert result is None
    else:
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        rtol = max(rtol, 2**-6) if right.dtype.name == "bfloat16" else rtol  # as ONNX's runner has
        np.testing.assert_allclose(result.astype(float), right.astype(float), rtol, atol)


def outcome(case):
    if RANDOM.match(case.name):
        return "random"
    atol = max([case.atol, *[x for name, x in ROUNDED.items() if case.name.startswith(name)]])
    try:
        model = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            assert_equal(model.run(arrays(inputs)), arrays(outputs), case.rtol, atol)
    except (UnsupportedError, DeviceError):
        return "refused"
    except Exception as error:
        return f"{case.name}: {error}"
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
    assert counts.keys() <= {"passed", "refused", "random"}
    assert counts["passed"] >= least * counts.total(), counts


def test_run_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["y"])
    (y,) = backend.run_node(node, [np.float32([5, 7]), np.float32([1, 2])])
    assert y.tolist() == [4, 5]
    assert backend.supports_device("CPU")
    assert not backend.supports_device("opencl:99")
