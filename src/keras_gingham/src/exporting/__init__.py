"""`model.export`. Keras has no hook for it, so the method is wrapped when `Model` is defined."""

import functools
from collections.abc import Callable
from typing import Any

_ON_ANOTHER_BACKEND = "Save the model as .keras, load it with KERAS_BACKEND={}, and export it there"
_OTHER_FORMATS = {
    "tf_saved_model": _ON_ANOTHER_BACKEND.format("tensorflow"),
    "xla_saved_model": _ON_ANOTHER_BACKEND.format("jax"),
    "litert": _ON_ANOTHER_BACKEND.format("tensorflow"),
    "torch": _ON_ANOTHER_BACKEND.format("torch"),
    "openvino": "OpenVINO reads .onnx files as they are, and its `ovc` command converts them",
}


class Exportable:
    """A base of Keras's `Model`, which defines `export` itself and so cannot inherit ours."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("keras.") and "export" in vars(cls):
            cls.export = _exporting(vars(cls)["export"])  # type: ignore[attr-defined]


def _exporting(own: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(own)
    def export(
        self: Any,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        if format in _OTHER_FORMATS:
            raise NotImplementedError(
                f'Gingham exports with format="onnx", and not "{format}". {_OTHER_FORMATS[format]}.'
            )
        if format != "onnx":
            return own(self, filepath, format, verbose, input_signature, **kwargs)
        from keras_gingham.src.exporting.to_onnx import export_onnx

        return export_onnx(self, filepath, verbose, input_signature, **kwargs)

    return export
