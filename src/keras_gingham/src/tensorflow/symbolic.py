"""A function of the table called on a layer's output, as tf.keras allowed."""

import operator
import sys
from typing import Any

import tensorflow as tf
from keras.src.ops.operation import Operation
from keras.src.saving.object_registration import register_keras_serializable

from gingham.tracing import trees
from keras_gingham.src.tensorflow.table import ROWS


@register_keras_serializable("gingham")
class TensorFlowOp(Operation):
    """A node of a functional model that calls one of the table's functions."""

    def __init__(self, function: str, name: str | None = None) -> None:
        if function not in ROWS:  # the name may come from a file
            raise ValueError(
                f"{function!r} is not among the TensorFlow functions that Gingham has."
            )
        super().__init__(name=name)
        self.function = function

    def symbolic_call(self, *args: Any, **kwargs: Any) -> Any:
        found, frame = trees.split((args, kwargs), (tf.DType,))
        args, kwargs = frame.fill(dtype.name for dtype in found)  # a name can be saved
        return super().symbolic_call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        home = sys.modules["keras.src.legacy.backend"] if self.function.startswith("K.") else tf
        return operator.attrgetter(self.function.removeprefix("K."))(home)(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}
