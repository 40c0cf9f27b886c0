"""Run ONNX models on any device, through ONNX Runtime's interface.

    import gingham.onnx as ort

    session = ort.InferenceSession("model.onnx")
    outputs = session.run(None, {"x": x})

`reading.py` turns the file into steps over the table in `operators/`. `evaluation.py` folds or
traces each step, and `stages.py` compiles and runs what was traced.
"""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError('ONNX models need `pip install "gingham[onnx]"`.', name="onnx")

from gingham.onnx import backend
from gingham.onnx.binding import IOBinding, OrtValue
from gingham.onnx.errors import ModelError, UnsupportedError
from gingham.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    set_default_logger_severity,
)
from gingham.onnx.providers import get_available_providers, get_device
from gingham.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelError",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "UnsupportedError",
    "backend",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
