"""A Keras model as an ONNX file: its signature, its names, and the function to trace."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.export import export_utils
from keras.src.utils import io_utils

from gingham.onnx import export
from gingham.onnx.export.model import OPSETS
from gingham.tracing.tensor import Tensor
from keras_gingham.src.exporting import substitutes
from keras_gingham.src.ops.conversion import as_dtype, convert_to_tensor


def export_onnx(
    model: Any,
    filepath: Any,
    verbose: bool | None = None,
    input_signature: Any = None,
    opset_version: int | None = None,
) -> None:
    """Writes what `model(inputs, training=False)` computes."""
    if opset_version not in (None, *OPSETS):
        raise ValueError(
            f"opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset_version!r}."
        )
    path = Path(filepath)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"An ONNX model is a file in a folder that exists, which {path} is not.")
    signature = _signature(model) if input_signature is None else input_signature
    signature = signature if isinstance(signature, list | tuple) else [signature]
    leaves = tree.flatten_with_path(signature)
    specs = [(x if _is_spec(x) else export_utils.make_input_spec(x)) for _, x in leaves]
    names = _distinct(
        _key(at) or getattr(x, "name", None) or f"input_{n}" for n, (at, x) in enumerate(leaves)
    )

    def predict(inputs: list[Tensor]) -> dict[str, Tensor]:
        arguments = tree.pack_sequence_as(signature, [*map(convert_to_tensor, inputs)])
        is_one_list = len(getattr(model, "inputs", None) or ()) == len(arguments) > 1
        outputs = model(*([list(arguments)] if is_one_list else arguments), training=False)
        found = [(at, y) for at, y in tree.flatten_with_path(outputs) if y is not None]
        own = getattr(model, "output_names", None) or []
        defaults = own if len(own) == len(found) else [f"output_{n}" for n in range(len(found))]
        keys = _distinct(_key(at) or name for (at, _), name in zip(found, defaults, strict=True))
        return {key: convert_to_tensor(y) for key, (_, y) in zip(keys, found, strict=True)}

    inputs = [
        export.Spec(name, tuple(x.shape), _dtype(x)) for name, x in zip(names, specs, strict=True)
    ]
    with substitutes.in_place(model, opset_version):
        export.save(predict, inputs, path, model.name, opset_version)
    if verbose or verbose is None:
        io_utils.print_msg(f"Saved artifact at '{filepath}'.")


def _signature(model: Any) -> Any:
    """The model's own inputs. Keras would free a batch size that the model has fixed."""
    if (
        model.built
        and (inputs := getattr(getattr(model, "_functional", model), "_inputs_struct", None))
        is not None
    ):
        return [inputs]
    return export_utils.get_input_signature(model)


def _is_spec(x: Any) -> bool:
    """Whether `x` says itself which sizes are free. Of an array, only the batch is."""
    is_whole = getattr(x, "shape", None) is not None and getattr(x, "dtype", None) is not None
    return is_whole and type(x).__name__ in ("InputSpec", "KerasTensor", "TensorSpec")


def _dtype(spec: Any) -> Any:
    name = getattr(spec.dtype, "name", spec.dtype)
    return np.dtype(name) if name in ("int64", "float64") else as_dtype(name)


def _key(path: tuple[Any, ...]) -> str | None:
    """The name of a leaf that is in a dict."""
    return (
        "_".join(map(str, path[1:] if path[0] == 0 else path))
        if path and isinstance(path[-1], str)
        else None
    )


def _distinct(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in found:
            name = f"{name}_{len(found)}"
        found.append(name)
    return found
