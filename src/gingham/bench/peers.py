"""Timing on Keras's other backends. A process has one backend, so each gets a child.

The child builds the model again and is handed our weights, so that its output can be checked.
"""

from __future__ import annotations

import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gingham import activity, verify
from gingham.bench import check, subjects, timing
from gingham.bench.subjects import Batch, Subject
from gingham.graph.dtypes import Array
from gingham.support import child

LONGEST_SECONDS = 86_400
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}


class PeerError(RuntimeError):
    """Another backend is missing, or could not run the model."""


class Answer(NamedTuple):
    device: str
    timing: timing.Timing
    output: list[Array]  # of the first step
    prediction: list[Array]  # before any training, since each backend has its own dropout


def require(backend: str) -> None:
    if importlib.util.find_spec(backend) is None:
        raise PeerError(
            f"{backend} is not installed in this Python ({sys.executable}). "
            f"Run: pip install {backend}"
        )


def ask(
    backend: str,
    subject: Subject,
    batch: Batch,
    length: timing.Length,
    *,
    dtype_policy: str,
    on_cpu: bool,
) -> Answer:
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), subject.name
        if subject.is_file:  # saved again, since only Gingham mends the files of Keras 2.2
            subject.model.save(source := str(folder / "model.keras"))
        else:
            np.savez(folder / "weights.npz", *subject.model.get_weights())
        recipe = [source, subject.open_shapes, dtype_policy]
        question = [name, recipe, batch.size, batch.y is not None, length]
        # With GINGHAM_TENSORFLOW=1, a child that asked for TensorFlow would get Gingham.
        variables = {"KERAS_BACKEND": backend, "GINGHAM_TENSORFLOW": "0"}
        variables |= _ON_THE_CPU if on_cpu else {}
        reports, failure = child.run(__name__, [json.dumps(question)], LONGEST_SECONDS, variables)
        match reports:
            case [[device, first, rounds]]:
                timed = [timing.Round(*x) for x in rounds]
                measured = timing.Timing(batch.size, first, timed, activity.Record())
                return Answer(
                    device, measured, _load(folder, "output"), _load(folder, "prediction")
                )
            case [str(cause)]:
                raise PeerError(f"{backend} cannot run {subject.name}: {cause}")
    raise PeerError(f"{backend} {failure or 'gives no answer'} on {subject.name}.")


def _load(folder: Path, name: str) -> list[Array]:
    with np.load(folder / f"{name}.npz") as saved:
        return list(saved.values())


def _answer(name: str, source: list[Any], size: int, train: bool, length: list[Any]) -> list[Any]:
    import keras

    folder, subject = Path(name), subjects.build(*source)
    model, batch = subject.model, subject.batch(size, train=train)
    if not subject.is_file:
        model.set_weights(_load(folder, "weights"))
    subjects.compile_afresh(model)
    prediction = model.predict_on_batch(batch.x) if train else None
    first = timing.first_step(model, batch)
    measured = timing.time_steps(model, batch, first, timing.Length(*length))
    np.savez(folder / "output.npz", *check.arrays(first.output))
    np.savez(folder / "prediction.npz", *check.arrays(prediction if train else first.output))
    device = str(keras.ops.zeros(1).device).rpartition("/device:")[2]
    return [device, first.seconds, measured.rounds]


if __name__ == "__main__":
    try:
        child.report(_answer(*json.loads(sys.argv[1])))
    except Exception as error:  # whatever that backend raises
        child.report(verify.summary(error))
