"""The correctness check: the timed program's first step against the same step on `reference`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from gingham import verify
from gingham.bench import timing, weights
from gingham.bench.subjects import Batch, Subject
from gingham.graph.dtypes import Array
from gingham.runtime import choice

# plaidbench's two. The second is loose because rounding tips ReLUs, which changes gradients whole.
INFERENCE_TOLERANCE = 5e-4
TRAINING_TOLERANCE = 0.2
# Adam's first step is the sign of the gradient, which rounding flips near zero. So an optimizer
# that keeps moments has those judged closely, and the step itself only for sense.
SIGN_TOLERANCE = 0.5
# On an NVIDIA GPU, the other backends multiply float32 with the precision of float16.
PEER_TOLERANCE = verify.TOLERANCES["float16"]
FEWEST_NUMBERS = 8  # to compare: by chance, a fault can leave one or two nearly as they were
CHUNK = 1 << 22  # elements compared at once
REFERENCE_ROWS = 4  # at a time, since NumPy copies out every window of a convolution


class Verdict(NamedTuple):
    """The outcome of a check, with its errors named as in plaidbench's result.json."""

    max_error: float
    max_abs_error: float
    fail_ratio: float
    worst: str  # what differs most, for its tolerance

    @property
    def correct(self) -> bool:
        return self.fail_ratio == 0


class Snapshot:
    """A copy of the variables that a step may change, to compare with and to restore.

    Even inference changes some: a stateful RNN's, and the seed of a layer that always samples.
    """

    def __init__(self, model: Any, train: bool) -> None:
        self.model = model
        self._variables = [*model.non_trainable_variables]
        for layer in model._flatten_layers():
            if getattr(layer, "stateful", False):
                states: Any = getattr(layer, "states", None)
                self._variables += optree.tree_leaves(states)
        if train:
            self._variables += [*model.trainable_variables, *model.optimizer.variables]
        self._values = [x.numpy() for x in self._variables]

    def is_current(self) -> bool:
        pairs = zip(self._variables, self._values, strict=True)
        return all(x.numpy().tobytes() == before.tobytes() for x, before in pairs)

    def restore(self) -> None:
        for variable, value in zip(self._variables, self._values, strict=True):
            variable.assign(value)

    def changes(self) -> dict[int, Array]:
        """How far each float variable has moved since the snapshot, by the variable's `id`."""
        pairs = zip(self._variables, self._values, strict=True)
        return {
            id(x): np.subtract(x.numpy(), before, dtype=np.float32)
            for x, before in pairs
            if "float" in x.dtype
        }


def tolerance(model: Any) -> float:
    dtypes = {layer.compute_dtype for layer in verify.leaf_layers(model)}
    narrow = [verify.WHOLE_MODEL * verify.TOLERANCES[x] for x in dtypes & verify.TOLERANCES.keys()]
    return max(narrow, default=INFERENCE_TOLERANCE)


def arrays(output: Any) -> list[Array]:
    """A prediction's arrays, in dtypes that NumPy can save."""
    import keras

    flat = [np.asarray(x) for x in keras.tree.flatten(output) if x is not None]
    return [x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in flat]


def expected_output(subject: Subject, batch: Batch) -> list[Array]:
    rows = batch.size if subject.is_file else REFERENCE_ROWS  # a user's model may mix its rows
    with choice.device("reference"):
        return arrays(subject.model.predict(batch.x, rows, verbose=0))


def inference(
    subject: Subject, start: Snapshot, batch: Batch, device: str, output: list[Array]
) -> Verdict:
    """Check a device's prediction against that of `reference`."""
    start.restore()
    results, expected = list(output), expected_output(subject, batch)
    for seed in range(1, math.ceil(FEWEST_NUMBERS / sum(y.size for y in output))):
        another, before = subject.batch(batch.size, seed=seed), Snapshot(subject.model, train=False)
        with choice.device(device):
            results += arrays(subject.model.predict_on_batch(another.x))
        before.restore()
        expected += expected_output(subject, another)
    require_signal(subject, expected)
    return outputs(results, expected, tolerance(subject.model))


def of_peer(subject: Subject, batch: Batch, prediction: list[Array]) -> Verdict | None:
    """Check another backend's prediction against that of `reference`.

    Returns None for a model that samples as it predicts, since each backend has its own generator.
    """
    start = Snapshot(subject.model, train=False)
    expected = expected_output(subject, batch)
    if not start.is_current():
        start.restore()
        return None
    require_signal(subject, expected)
    return outputs(prediction, expected, max(PEER_TOLERANCE, tolerance(subject.model)))


def require_signal(subject: Subject, expected: list[Array]) -> None:
    """Refuse a prediction that a wrong kernel could give too."""
    if not any((np.isfinite(y) & (y != 0)).any() for y in expected):
        raise verify.ModelError(
            f"{subject.name} gives no finite number but 0 on made-up input, so a check would "
            "prove nothing. Use --no-check to time it anyway."
        )


def outputs(results: Sequence[Array], expected: Sequence[Array], tolerance: float) -> Verdict:
    """Compare arrays element by element, relative to each one's size plus its neighbours' RMS."""
    largest = largest_absolute = failing = 0.0
    for result, right in zip(results, expected, strict=True):
        for absolute, relative in _differences(result.ravel(), right.ravel()):
            largest_absolute = max(largest_absolute, float(absolute.max()))
            largest = max(largest, float(relative.max()))
            failing += int(np.count_nonzero(relative > tolerance))
    return Verdict(largest, largest_absolute, failing / sum(y.size for y in expected), "output")


def _differences(results: Array, expected: Array) -> Iterator[tuple[Array, Array]]:
    """The absolute and relative errors, a chunk at a time.

    An infinity or a NaN is right only where `reference` has it too.
    """
    for start in range(0, expected.size, CHUNK):
        result, right = (x[start : start + CHUNK].astype(np.float64) for x in (results, expected))
        is_same = (result == right) | (np.isnan(result) & np.isnan(right))
        sizes = np.where(np.isfinite(right), np.abs(right), 0)
        with np.errstate(all="ignore"):
            absolute = np.where(is_same, 0, np.abs(result - right))
            absolute[np.isnan(absolute)] = np.inf
            relative = np.where(is_same, 0, absolute / (sizes + np.sqrt(np.mean(sizes**2))))
        yield absolute, relative


def training(start: Snapshot, batch: Batch, loss: Array, changes: dict[int, Array]) -> Verdict:
    """Check a training step's loss, and its changes to the variables, against `reference`.

    A loss alone would show nothing of the gradients.
    """
    start.restore()
    with choice.device("reference"):
        expected_loss = timing.run(start.model, batch, 1).output
    expected = start.changes()
    if not np.isfinite(expected_loss).all():
        raise verify.ModelError(
            "The loss is not finite on made-up data, so a check would prove nothing. "
            "Use --no-check to time it anyway."
        )
    learners = [*start.model.trainable_weights, *_moments(start.model)]
    if not any(expected[id(x)].any() for x in learners if id(x) in expected):
        raise verify.ModelError(
            "The first step changes no weight, as when the learning rate starts at 0, so a check "
            "would prove nothing of the gradients. Use --no-check to time it anyway."
        )
    errors = {"loss": (verify.relative_error([loss], [expected_loss]), tolerance(start.model))}
    for name, variables, allowed in _groups(start.model):
        keys = [id(x) for x in variables if id(x) in changes]
        error = verify.relative_error([changes[x] for x in keys], [expected[x] for x in keys])
        errors[f"change in {name}"] = error, allowed
    shares = {name: error / allowed for name, (error, allowed) in errors.items()}
    differences = [loss - expected_loss, *[changes[x] - expected[x] for x in changes]]
    return Verdict(
        max(error for error, _ in errors.values()),
        float(np.max([np.abs(x).max(initial=0) for x in differences])),
        sum(share > 1 for share in shares.values()) / len(shares),
        max(shares, key=shares.__getitem__),
    )


def _moments(model: Any) -> list[Any]:
    return [x for x in model.optimizer.variables if re.search(r"(kernel|embeddings)_", x.name)]


def _groups(model: Any) -> Iterator[tuple[str, list[Any], float]]:
    """The groups of variables whose changes are judged together, with names and tolerances.

    A bias is not judged alone: before a normalisation, its gradient is all rounding error.
    """
    moments = _moments(model)
    for_steps = SIGN_TOLERANCE if moments else TRAINING_TOLERANCE
    yield from ((x.path, [x], for_steps) for x in model.trainable_weights if weights.is_matrix(x))
    yield from ((x.path, [x], TRAINING_TOLERANCE) for x in moments)
    yield "the trainable weights", model.trainable_weights, for_steps
    yield "the other weights", model.non_trainable_weights, TRAINING_TOLERANCE
    yield "the optimizer", model.optimizer.variables, TRAINING_TOLERANCE
