"""ONNX's ops, a family to a file. Importing them fills the table in `table.py`."""

# ruff: noqa: F401
from gingham.onnx.operators import (
    attention,
    control,
    convolution,
    dynamic,
    elementwise,
    fused,
    indexing,
    normalization,
    quantized,
    random,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    signal,
)
