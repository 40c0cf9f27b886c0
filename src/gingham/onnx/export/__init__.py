"""Writing a traced function as an ONNX model, with sizes left free.

A trace has fixed shapes, so the function is traced at several *probes*, which differ in the free
sizes. The traces are walked side by side. An integer that differs among them is written as
arithmetic on the shapes of values that already exist.

probing       choosing the probes, and tracing
sizes         from an integer's values at the probes to a formula
writer        the ONNX graph as it is being built
nodes         each primitive as ONNX's ops
contractions  the contraction as MatMul, Transpose, Slice, Pad, a reduction or a gather
scalars       the scalar ops
standard      ops such as Conv and LSTM, which a front end records whole
model         all of these in order, and the file
"""

from gingham.onnx.export.model import save
from gingham.onnx.export.probing import Spec
from gingham.onnx.export.writer import ExportError

__all__ = ["ExportError", "Spec", "save"]
