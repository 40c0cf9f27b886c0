"""An .onnx file as a subject: its batch, its check, and its time in ONNX Runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import optree

from gingham import settings, verify
from gingham.bench import check, peers, stopwatch, timing
from gingham.bench.subjects import MOST_INPUT_ELEMENTS, Batch, Subject, parse_shape
from gingham.graph.dtypes import Array, Shape
from gingham.runtime import choice
from gingham.verify import ModelError

if TYPE_CHECKING:
    from gingham.onnx.specimen import Specimen

BATCH = -1  # in a shape, the axis that has the batch size


@dataclass
class Predictor:
    """A session of Gingham's or ONNX Runtime's, with as much of Keras's model as timing needs."""

    name: str
    session: Any
    layers = ()

    def predict_on_batch(self, feed: dict[str, Array]) -> list[Array]:
        with verify.explaining_onnx(self.name):
            return [*map(np.asarray, optree.tree_leaves(self.session.run(None, feed)))]

    def make_predict_function(self) -> Callable[[Any], Any]:
        return lambda data: self.session.traced(data[0])


class OnnxSubject(Subject):
    """Its `shapes` are whole, with `BATCH` where the batch size goes."""

    @property
    def fixed_batch_size(self) -> int | None:
        if any(BATCH in shape for shape in self.shapes):
            return None
        return next((shape[0] for shape in self.shapes if shape[1:]), 1)

    def batch(self, size: int, *, train: bool = False, seed: int = 0) -> Batch:
        if train:
            raise ModelError(f"{self.name} is an ONNX model, which can only predict.")
        if self.fixed_batch_size not in (None, size):
            raise ModelError(f"{self.name} takes only batches of {self.fixed_batch_size}.")
        shapes = [tuple(size if n == BATCH else n for n in shape) for shape in self.shapes]
        if (elements := sum(map(math.prod, shapes))) > MOST_INPUT_ELEMENTS:
            raise ModelError(
                f"A batch of {size:,} for {self.name} has {elements:,} numbers, and the limit is "
                f"{MOST_INPUT_ELEMENTS:,}. Use a smaller batch."
            )
        return Batch(size, self.model.session.made_up_feed(shapes, seed))


def load(path: Path, input_shapes: Sequence[str]) -> OnnxSubject:
    session = verify.load_onnx(path)
    model = Predictor(str(path), session)
    subject = OnnxSubject(str(path), model, _shapes(session, input_shapes), is_file=True)
    subject.batch_size = subject.fixed_batch_size or 1
    return subject


def _shapes(session: Specimen, texts: Sequence[str]) -> list[Shape]:
    """Each input's shape. A text gives an input's sizes after the first, or one named size."""
    inputs = {x.name: x for x in session.get_inputs()}
    sizes: dict[Any, int] = {}  # by a free size's name, or else by its input and axis

    def key(name: str, axis: int) -> Any:
        size = inputs[name].shape[axis]
        return (name, axis) if size in (None, "?") else size

    def open_axes(name: str) -> list[int]:
        x = inputs[name]
        free = [n for n, size in enumerate(x.shape) if not isinstance(size, int)]
        return [n for n in free if not session.is_batch(x, n) and key(name, n) not in sizes]

    listing = ", ".join(f"{name} {x.shape}" for name, x in inputs.items())
    for name, shape in sorted(map(parse_shape, texts), key=lambda pair: not pair[0]):
        name = name or next(filter(open_axes, inputs), next(iter(inputs), ""))
        if name in inputs:
            own = inputs[name].shape[1:]
            pairs = zip(own, shape, strict=False)
            if len(own) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
                raise ModelError(
                    f"--input-shape {shape} does not fit {name}, which takes {own} without the "
                    "batch."
                )
            sizes |= {key(name, axis): size for axis, size in enumerate(shape, 1)}
        elif len(shape) == 1 and any(name in x.shape for x in inputs.values()):
            sizes[name] = shape[0]
        else:
            raise ModelError(
                f"--input-shape does not match the model's inputs, which are {listing}."
            )
    if name := next(filter(open_axes, inputs), ""):
        example = ",".join(str(n if isinstance(n, int) else 128) for n in inputs[name].shape[1:])
        raise ModelError(
            f"The input {name} has the shape {inputs[name].shape}, and the time depends on the "
            f"open sizes. Give them, as in --input-shape {f'{name}=' * (len(inputs) > 1)}{example}."
        )
    return [
        tuple(
            n if isinstance(n, int) else sizes.get(key(name, axis), BATCH)
            for axis, n in enumerate(x.shape)
        )
        for name, x in inputs.items()
    ]


def verdict(
    subject: Subject, batch: Batch, output: list[Array], is_peer: bool
) -> check.Verdict | None:
    """Checks the first prediction against `reference`'s. Another engine's draws cannot be."""
    session = subject.model.session
    if is_peer and session.has_op("Random", "Bernoulli", "Multinomial"):
        return None
    session.restart()
    with choice.device("reference"):
        expected = subject.model.predict_on_batch(batch.x)
    check.require_signal(subject, expected)
    if [y.shape for y in output] != [y.shape for y in expected]:
        return check.Verdict(math.inf, math.inf, 1.0, "output's shape")
    tolerance = check.PEER_TOLERANCE if is_peer else check.INFERENCE_TOLERANCE
    coarse = verify.WHOLE_MODEL * verify.TOLERANCES["float16"]
    return check.outputs(output, expected, coarse if session.is_coarse else tolerance)


def on_onnx_runtime(
    subject: Subject, batch: Batch, length: timing.Length, on_cpu: bool
) -> peers.Answer:
    """Times ONNX Runtime, with as many threads as we have. Its first step includes loading."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = settings.threads() or 0, 3
    local = [x for x in onnxruntime.get_available_providers() if not x.startswith("Azure")]
    providers = ["CPUExecutionProvider"] if on_cpu else local
    try:
        loading, session = stopwatch.timed(
            lambda: onnxruntime.InferenceSession(subject.name, options, providers)
        )
        model = Predictor(subject.name, session)
        first = timing.first_step(model, batch)
        measured = timing.time_steps(
            model, batch, first._replace(seconds=loading + first.seconds), length
        )
    except Exception as error:  # its errors have no base class of their own
        raise peers.PeerError(
            f"onnxruntime cannot run {subject.name}: {verify.summary(error)}"
        ) from error
    device = session.get_providers()[0].removesuffix("ExecutionProvider").lower()
    return peers.Answer(device, measured, first.output, first.output)
