"""Does a device compute a model as `reference` does? If not, which layer differs first?

Each layer, or each node of an ONNX model, is given the inputs that it met on `reference`, so one
layer's error does not spread to the next. The whole model comes last, since kernels that span
layers appear only there.
"""

from __future__ import annotations

import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import numpy as np
import optree

import gingham.keras
from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import Array
from gingham.runtime import choice
from gingham.tracing.compiled import jit
from gingham.tracing.differentiate import grad
from gingham.tracing.tensor import Tensor

if TYPE_CHECKING:
    from gingham.onnx.specimen import Specimen

FREE_EXTENT = 32  # for an axis of an input whose size the model leaves open
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}  # in relative norm, by a layer's compute dtype
TOLERANCE = 1e-3
BACKWARD = 10  # times as much: where rounding tips a ReLU, its gradient changes whole
WHOLE_MODEL = 10  # times as much again, since errors add up


class ModelError(ValueError):
    """The model cannot be loaded, or cannot be run on made-up input."""


class Comparison(NamedTuple):
    layer: str
    kind: str
    forward: float  # the relative error of its outputs, in inference and in training
    backward: float | None  # that of the gradients of its inputs and weights, if it has any
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.forward <= self.tolerance and (self.backward or 0) <= BACKWARD * self.tolerance


class Call(NamedTuple):
    layer: Any
    arguments: Any  # a pair: those given by position, and by name


def load(path: Path) -> Any:
    gingham.keras.install_backend()
    with choice.device("reference"):
        return read(path)


def read(path: Path, *, compile: bool = False) -> Any:
    """On whichever backend Keras has, and in its safe mode, which runs no code from the file."""
    import h5py  # type: ignore[import-untyped]
    import keras

    is_of_format = {".keras": zipfile.is_zipfile, ".h5": h5py.is_hdf5, ".hdf5": h5py.is_hdf5}
    try:
        if path.suffix in is_of_format and is_of_format[path.suffix](path):
            with _quietly():
                return keras.saving.load_model(path.absolute(), compile=compile, safe_mode=True)
    except Exception as error:  # Keras raises whatever its parts do
        cause = summary(error)
        if "safe_mode" in str(error):  # Keras's advice is of no use on a command line
            cause = "a Lambda layer in it holds code, which is never run. Use a built-in layer."
        raise ModelError(f"Keras cannot load {path}: {cause}") from error
    raise ModelError(
        f"{path} is not a .keras file or an .h5 file (in lower case) or an .onnx file, or is "
        "damaged. Save the model with model.save('name.keras')."
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides Keras's advice on code, and prints where a Keras 2 model differs from what it was."""
    logger = logging.getLogger("absl")
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(logger, "disabled", True),
    ):
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        if message.startswith("Saved by Keras"):
            print(message, file=sys.stderr)


def summary(error: Exception) -> str:
    """Keras's messages run to pages, and may open with the place of the error and not its cause."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().splitlines()
    causes = (x for x in lines if x.strip() and not x.startswith("Exception encountered when"))
    return f"{type(error).__name__}: {next(causes, '')[:400]}"


def compare(model: Any, device: str, batch_size: int) -> Iterator[Comparison]:
    _refuse_reference(device)
    shapes = [
        [n or (FREE_EXTENT if axis else batch_size) for axis, n in enumerate(spec.shape)]
        for spec in input_specs(model)
    ]
    inputs = made_up_inputs(model, shapes)
    calls: list[Call] = []
    watch_layers(model, inputs, calls.append)
    for call in calls:
        yield _compare(call, device, _tolerance(call.layer))
    loosest = max((_tolerance(call.layer) for call in calls), default=TOLERANCE)
    whole = _compare(Call(model, ((inputs,), {})), device, WHOLE_MODEL * loosest)
    yield whole._replace(kind="the whole model")


def _refuse_reference(device: str) -> None:
    if device == "reference":
        raise ModelError("reference cannot be compared with itself. Name another device.")


def is_onnx(path: Path | str) -> bool:
    return str(path).lower().endswith(".onnx")


@contextmanager
def explaining_onnx(name: Path | str) -> Iterator[None]:
    """Turns what goes wrong with an ONNX model into a ModelError."""
    try:
        yield
    except (ValueError, NotImplementedError, OSError, ModuleNotFoundError) as error:
        raise ModelError(str(error) if str(name) in str(error) else f"{name}: {error}") from error


def load_onnx(path: Path) -> Specimen:
    with explaining_onnx(path):
        from gingham.onnx.specimen import Specimen

        return Specimen(path)


def compare_onnx(model: Specimen, device: str, batch_size: int) -> Iterator[Comparison]:
    """As `compare`, but forward only. Of nodes that are alike, only the first is compared."""
    _refuse_reference(device)
    shapes = [
        tuple(
            n if isinstance(n, int) else batch_size if model.is_batch(x, axis) else FREE_EXTENT
            for axis, n in enumerate(x.shape)
        )
        for x in model.get_inputs()
    ]
    feed, name = model.made_up_feed(shapes), model.get_modelmeta().graph_name or "model"
    with explaining_onnx(f"{name} does not run on made-up input of the shapes {shapes}"):
        for step, found, expected in model.node_by_node(feed, choice.find(device)):
            tolerance = max([TOLERANCE, *[TOLERANCES.get(y.dtype.name, 0) for y in expected]])
            error = relative_error(found, expected)
            yield Comparison(step.name or step.op_type, step.op_type, error, None, tolerance)
        results = []
        for id in device, "reference":
            model.restart()
            with choice.device(id):
                outputs: Any = model.run(None, feed)
            results.append(optree.tree_leaves(outputs))
    tolerance = WHOLE_MODEL * (TOLERANCES["float16"] if model.is_coarse else TOLERANCE)
    yield Comparison(name, "the whole model", relative_error(*results), None, tolerance)


def _tolerance(layer: Any) -> float:
    return TOLERANCES.get(layer.compute_dtype, TOLERANCE)


def input_specs(model: Any) -> list[Any]:
    specs = getattr(model, "inputs", None)
    if not specs or any(spec.dtype == "string" for spec in specs):
        raise ModelError(f"{model.name} needs a keras.Input of numbers, to say what it takes.")
    return list(specs)


def made_up_inputs(model: Any, shapes: Sequence[Sequence[int]], seed: int = 0) -> Any:
    """Arrays of these shapes, one for each of `input_specs`, nested as the model takes them."""
    import keras

    random = np.random.default_rng(seed)

    def made_up(spec: Any, shape: Sequence[int]) -> Array:
        rows = min(_table_sizes(spec), default=None)
        if rows or not keras.backend.is_float_dtype(spec.dtype):
            choices = rows or (256 if spec.dtype == "uint8" else 2)
            return random.integers(choices, size=shape).astype(spec.dtype)
        return random.random(shape, np.float32).astype(spec.dtype, copy=False)

    arrays = list(map(made_up, input_specs(model), shapes))
    if isinstance(model, keras.Sequential):
        return arrays[0]
    return keras.tree.pack_sequence_as(model.input, arrays)


def _table_sizes(tensor: Any) -> Iterator[int]:
    """Of the embeddings that are indexed by this symbolic tensor, perhaps once it is reshaped."""
    import keras

    layers = keras.layers
    for node in tensor._keras_history.operation._outbound_nodes:
        reader = node.operation
        if isinstance(reader, layers.Embedding):
            yield reader.input_dim
        elif isinstance(reader, layers.Flatten | layers.Reshape):
            yield from _table_sizes(node.outputs[0])
        elif isinstance(reader, keras.Model):
            for given, own in zip(node.input_tensors, getattr(reader, "inputs", ()), strict=False):
                yield from _table_sizes(own) if given is tensor else ()


def leaf_layers(model: Any) -> Iterator[Any]:
    import keras

    for layer in model.layers:
        yield from leaf_layers(layer) if isinstance(layer, keras.Model) else [layer]


def watch_layers(model: Any, inputs: Any, watcher: Callable[[Call], None]) -> None:
    """Run the model on `reference`, and show the watcher each call before it is made."""

    def watched(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        def shown(*arguments: Any, **options: Any) -> Any:
            watcher(Call(layer, (arguments, options)))
            return call(*arguments, **options)

        return shown

    with ExitStack() as patches, choice.device("reference"):
        for layer in dict.fromkeys(leaf_layers(model)):
            name = "quantized_call" if layer.quantization_mode else "call"
            patches.enter_context(
                mock.patch.object(layer, name, watched(layer, getattr(layer, name)))
            )
        try:
            model(inputs, training=False)
        except ValueError as error:
            cause = summary(error)
            raise ModelError(f"{model.name} does not run on made-up input: {cause}") from error


def _compare(call: Call, device: str, tolerance: float) -> Comparison:
    results, expected = (_both_ways(call, id) for id in (device, "reference"))
    if expected[0] and not any(np.isfinite(y.astype(np.float64)).any() for y in expected[0]):
        raise ModelError(f"{call.layer.name} gives no finite number to compare. Check its weights.")
    forward, backward = map(relative_error, results, expected)
    return Comparison(call.layer.name, type(call.layer).__name__, forward, backward, tolerance)


def _both_ways(call: Call, device: str) -> list[list[Array]]:
    """The outputs, and the gradients of a random weighted sum of them."""
    layer = call.layer
    leaves: list[Any]
    leaves, structure = optree.tree_flatten(call.arguments)
    floats = {n: np.asarray(x) for n, x in enumerate(leaves) if _is_float(x)}
    fixed = [np.asarray(x) for x in layer.non_trainable_variables]

    def outputs(given: dict[int, Tensor], weights: list[Tensor], is_training: bool) -> list[Any]:
        arguments: Any = structure.unflatten(given.get(n, x) for n, x in enumerate(leaves))
        options = arguments[1] | {"training": is_training}
        return optree.tree_leaves(layer.stateless_call(weights, fixed, *arguments[0], **options)[0])

    def weighted_sum(values: tuple[dict[int, Tensor], list[Tensor]]) -> Tensor:
        random, total = np.random.default_rng(0), ops.zeros(())
        for y in filter(_is_float, outputs(*values, True)):
            total += ops.sum(y.astype("float32") * random.standard_normal(y.shape, np.float32))
        return total

    def step(*values: Any) -> tuple[Any, Any]:
        has_gradients = bool(optree.tree_leaves(values))  # type: ignore[arg-type]
        gradients = grad(weighted_sum)(values) if has_gradients else []
        return [outputs(values[0], values[1], mode) for mode in (False, True)], gradients

    with choice.device(device):
        parts = jit(step)(floats, [np.asarray(x) for x in layer.trainable_variables])
    return [[np.asarray(x) for x in optree.tree_leaves(part)] for part in parts]


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) and dtypes.is_float(x.dtype)


def relative_error(results: Sequence[Array], expected: Sequence[Array]) -> float:
    """Over all together, since a gradient that should be zero is all rounding error."""
    if [y.shape for y in results] != [y.shape for y in expected]:
        return np.inf
    difference = size = 0.0
    for result, right in zip(results, expected, strict=True):
        result, right = result.astype(np.float64), right.astype(np.float64)
        finite = np.isfinite(right)
        same_specials = np.array_equal(result[~finite], right[~finite], equal_nan=True)
        if not same_specials or not np.isfinite(result[finite]).all():
            return np.inf
        difference += np.sum((result[finite] - right[finite]) ** 2)
        size += np.sum(right[finite] ** 2)
    return float(np.sqrt(difference / size if size else difference))
