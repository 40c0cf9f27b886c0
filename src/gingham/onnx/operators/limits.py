"""Options that an op's function lacks, and that can be seen on loading."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gingham.graph.dtypes import Array
from gingham.onnx.graphs import NOTHING, Step


def lacking(step: Step, known: Sequence[Array | None]) -> Iterator[str]:
    """What we lack of the step's options. `known` has those of its inputs that are constants."""
    option = step.attributes.get
    match step.op_type:
        case "RoiAlign":
            if option("mode", "avg") != "avg":
                yield "RoiAlign's max mode"
            if not isinstance(ratio := option("sampling_ratio"), int) or ratio < 1:
                yield "RoiAlign with no sampling_ratio"
        case "Dropout":
            if not option("is_test", 1) or any(x is not None and x.any() for x in known[2:]):
                yield "Dropout's training mode"
        case "BatchNormalization":
            if not option("is_test", 1) or (any(step.outputs[1:]) and not option("training_mode")):
                yield "BatchNormalization's training mode before opset 14"
        case "RotaryEmbedding":
            if option("is_packed_batching") or option("scale", 1) != 1:
                yield "RotaryEmbedding with is_packed_batching or a scale"
        case "MultiHeadAttention":
            if NOTHING in (*step.inputs, NOTHING, NOTHING)[1:3]:
                yield "MultiHeadAttention with packed inputs"
        case "MatMulNBits" | "GatherBlockQuantized":
            if (bits := option("bits", 4)) not in (2, 4, 8):
                yield f"{step.op_type} with weights of {bits!r} bits"
