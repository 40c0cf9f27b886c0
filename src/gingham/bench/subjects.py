"""What is timed: a model, found by its name or path, and a made-up batch of any size for it."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gingham.keras
from gingham import verify
from gingham.graph.dtypes import Shape
from gingham.runtime import choice
from gingham.support import files
from gingham.verify import ModelError

USUAL_BATCH_SIZE = 32  # as in Keras's `fit` and `predict`
LOSS_SCALE = 16.0  # under Keras's first one, float16 overflows and the first steps are skipped
MOST_INPUT_ELEMENTS = 1 << 29  # in a batch: 2 GiB of float32


class Batch(NamedTuple):
    """Made-up inputs for one step, with targets if it trains."""

    size: int
    x: Any
    y: Any = None  # with targets a step trains, and without them it predicts


@dataclass
class Subject:
    """A model to benchmark, with the shapes of its inputs."""

    name: str
    model: Any
    shapes: list[Shape]  # of one example, for each input
    batch_size: int = USUAL_BATCH_SIZE  # when the user names none
    is_file: bool = False
    notes: list[str] = field(default_factory=list)  # what was assumed, for the user to read

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size that the model takes, as with a stateful RNN, or else None."""
        return next((x.shape[0] for x in verify.input_specs(self.model) if x.shape[0]), None)

    @property
    def open_shapes(self) -> list[str]:
        """The shapes of the inputs that leave a size open, as --input-shape writes them."""
        pairs = zip(verify.input_specs(self.model), self.shapes, strict=True)
        return [",".join(map(str, shape)) for spec, shape in pairs if None in spec.shape[1:]]

    def batch(self, size: int, *, train: bool = False, seed: int = 0) -> Batch:
        """A made-up batch, the same for each seed. To train, a model with no loss gets one."""
        if self.fixed_batch_size not in (None, size):
            raise ModelError(f"{self.name} takes only batches of {self.fixed_batch_size}.")
        if (elements := size * sum(map(math.prod, self.shapes))) > MOST_INPUT_ELEMENTS:
            raise ModelError(
                f"A batch of {size:,} for {self.name} has {elements:,} numbers, and the limit is "
                f"{MOST_INPUT_ELEMENTS:,}. Use a smaller batch."
            )
        x = verify.made_up_inputs(self.model, [(size, *shape) for shape in self.shapes], seed)
        with choice.device("reference"):
            outputs = self._outputs(x)
            if not train:
                return Batch(size, x)
            self._prepare_training(outputs)
        return Batch(size, x, _targets(self.model, outputs))

    def _outputs(self, x: Any) -> Any:
        """The model's symbolic outputs for `x`, which have shapes and no values."""
        import keras

        specs = keras.tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype.name), x)
        try:
            return self.model.compute_output_spec(specs)
        except (ValueError, TypeError, RuntimeError) as error:
            cause = verify.summary(error)
            raise ModelError(f"{self.name} does not take {self.shapes}: {cause}") from error

    def _prepare_training(self, outputs: Any) -> None:
        import keras

        if not self.model.trainable_weights:
            raise ModelError(f"{self.name} has no weights to train. It can only predict.")
        for y in keras.tree.flatten(outputs):
            if not y.shape or None in y.shape:
                raise ModelError(
                    f"{self.name} has an output of shape {y.shape}, for which targets cannot be "
                    "made up. It can only predict."
                )
        if not (getattr(self.model, "loss", None) and getattr(self.model, "optimizer", None)):
            self.model.compile("adam", "mse")
            self.notes.append(
                f"{self.name} has no loss and optimizer that can be loaded, so it is trained "
                "with mean squared error and Adam."
            )


def find(name: str, input_shapes: Sequence[str] = (), dtype_policy: str = "float32") -> Subject:
    """The model with this name or path, built on Gingham.

    Each of `input_shapes` is text such as `224,224,3` or `image=224x224x3`.
    """
    gingham.keras.install_backend()
    if verify.is_onnx(name):
        from gingham.bench import onnx_files

        if dtype_policy != "float32":
            raise ModelError(f"{name} has its own dtypes. Convert it to {dtype_policy} first.")
        return onnx_files.load(_path(name, []), input_shapes)
    with choice.device("cpu"):
        return build(name, input_shapes, dtype_policy)


def build(name: str, input_shapes: Sequence[str] = (), dtype_policy: str = "float32") -> Subject:
    """The model with this name or path, built on whichever backend Keras has."""
    import keras

    from gingham.bench import networks

    if name not in networks.ALL:
        path = _path(name, list(networks.ALL))
        if dtype_policy != "float32":
            raise ModelError(f"{name} has its own dtypes. Save it with {dtype_policy} layers.")
        return _from_file(path, input_shapes)
    network, config = networks.ALL[name], keras.config
    with ExitStack() as settings:
        settings.callback(config.set_dtype_policy, config.dtype_policy())
        settings.callback(config.set_image_data_format, config.image_data_format())
        config.set_dtype_policy(dtype_policy)
        config.set_image_data_format("channels_last")  # whatever keras.json says
        model = network.build()
    return Subject(name, model, _shapes(model, input_shapes), network.batch_size)


def compile_afresh(model: Any) -> None:
    """Recompile a model with a new optimizer, no trace, and the backend's own `jit_compile`."""
    if model.compiled:
        model.compile_from_config(model.get_compile_config() | {"jit_compile": "auto"})
        if hasattr(model.optimizer, "dynamic_scale"):
            model.optimizer.dynamic_scale.assign(LOSS_SCALE)
    model.make_predict_function(force=True)


def _path(name: str, known: list[str]) -> Path:
    path = files.expanded(name)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        return path
    if path.suffix or len(path.parts) > 1:
        raise ModelError(f"There is no file {name}. A model is one .keras, .h5 or .onnx file.")
    close = difflib.get_close_matches(name.lower(), known, 1)
    hint = f"Did you mean {close[0]}?" if close else f"The names are {', '.join(known)}."
    raise ModelError(f"{name} is neither a network's name nor a file. {hint}")


def _from_file(path: Path, input_shapes: Sequence[str]) -> Subject:
    import keras

    try:
        model = verify.read(path, compile=True)
    except ModelError:  # a loss or a metric of the user's own is no reason to refuse the model
        model = verify.read(path)
    if isinstance(model, keras.Sequential) and not model.built:
        if len(input_shapes) != 1:
            raise ModelError(f"{path} does not say what it takes. Give one --input-shape.")
        try:
            model.build((None, *parse_shape(input_shapes[0])[1]))
        except ValueError as error:
            cause = verify.summary(error)
            raise ModelError(f"{path} does not take {input_shapes[0]}: {cause}") from error
    subject = Subject(str(path), model, _shapes(model, input_shapes), is_file=True)
    subject.batch_size = subject.fixed_batch_size or subject.batch_size
    return subject


def parse_shape(text: str) -> tuple[str, Shape]:
    """The name, if any, and the sizes in an --input-shape."""
    name, _, sizes = text.rpartition("=")
    parts = re.findall(r"[^\s,xX*()\[\]]+", sizes)
    if not parts or not all(re.fullmatch(r"[1-9][0-9]{0,9}", part) for part in parts):
        raise ModelError(
            f"--input-shape {text} is not understood. Give the sizes of one example, without the "
            "batch, such as 224,224,3 or image=224,224,3."
        )
    return name.strip(), tuple(map(int, parts))


def _shapes(model: Any, texts: Sequence[str]) -> list[Shape]:
    """The shape of one example for each input, from the model and the --input-shape texts.

    Shapes without names go to the inputs in order: to all, or to those with open sizes.
    """
    declared = {spec.name: tuple(spec.shape[1:]) for spec in verify.input_specs(model)}
    listing = ", ".join(f"{name} {shape}" for name, shape in declared.items())
    parsed = list(map(parse_shape, texts))
    given = {name: shape for name, shape in parsed if name}
    unnamed = [shape for name, shape in parsed if not name]
    takers = [name for name in declared if name not in given]
    if len(unnamed) < len(takers):
        takers = [name for name in takers if None in declared[name]]
    if len(unnamed) > len(takers) or not given.keys() <= declared.keys():
        raise ModelError(f"--input-shape does not match the model's inputs, which are {listing}.")
    given |= zip(takers, unnamed, strict=False)

    for name, own in declared.items():
        shape = given.setdefault(name, own)
        if None in shape:
            example = ",".join(str(n or 128) for n in own)
            raise ModelError(
                f"The input {name} has the shape {own}, and the time depends on the open sizes. "
                f"Give them, as in --input-shape {f'{name}=' * (len(declared) > 1)}{example}."
            )
        if len(shape) != len(own) or any(a and a != b for a, b in zip(own, shape, strict=True)):
            raise ModelError(
                f"--input-shape {shape} does not fit {name}, which takes {own} without the batch."
            )
    return [given[name] for name in declared]


def _targets(model: Any, outputs: Any) -> Any:
    """Made-up targets: class numbers for a sparse loss, and one-hot rows for any other."""
    import keras

    random = np.random.default_rng(1)

    def target(output: Any, loss: Any) -> Any:
        *rows, classes = output.shape
        if "sparse_categorical" in _name_of(loss):
            return random.integers(classes, size=rows, dtype=np.int32)
        if classes == 1 or not rows:
            return random.integers(2, size=output.shape).astype(np.float32)
        hot = random.integers(classes, size=(*rows, 1)) == np.arange(classes)
        return np.asarray(hot, np.float32)

    flat = keras.tree.flatten(outputs)
    if isinstance(model.loss, dict) and not isinstance(outputs, dict):
        losses = [model.loss.get(name) for name in _output_names(model)]
    elif isinstance(model.loss, dict):
        losses = [model.loss.get(path[0]) for path, _ in keras.tree.flatten_with_path(outputs)]
    else:
        losses = keras.tree.flatten(model.loss) * len(flat)  # one may serve for all
    return keras.tree.pack_sequence_as(outputs, list(map(target, flat, losses)))


def _output_names(model: Any) -> list[str]:
    return getattr(model, "output_names", None) or [model.layers[-1].name]


def _name_of(loss: Any) -> str:
    """The snake-case name of a loss, which is a function, an object or the name of either."""
    function = getattr(loss, "fn", loss)
    name = getattr(function, "__name__", str(function))
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
