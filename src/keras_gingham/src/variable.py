"""A Keras variable is a `Cell`, so a compiled function may read and assign it as it is."""

from __future__ import annotations

import weakref
from typing import Any

from keras.src.backend.common import KerasVariable, in_stateless_scope

from gingham.tracing import cell, trace
from gingham.tracing.tensor import Tensor
from keras_gingham.src import distribution_lib
from keras_gingham.src.ops.conversion import convert_to_numpy, convert_to_tensor
from keras_gingham.src.tensorflow import pipelines


class Variable(KerasVariable, cell.Variable):
    @property
    def _value(self) -> Tensor | None:
        """None until it is initialised, which Keras puts off while it infers shapes."""
        return self.cell.read() if "cell" in vars(self) else None

    @_value.setter
    def _value(self, value: Tensor | None) -> None:
        if value is not None:
            self._initialize(value)

    def _initialize(self, value: Any) -> None:
        distribution_lib.present()  # refuses one that would divide the weight
        with trace.suspended():
            self.cell = cell.Cell(convert_to_tensor(value, self._dtype))
        self.cell.is_trainable, self.cell.owner = self.trainable, weakref.ref(self)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        with pipelines.at_once():  # a layer may be built in the middle of a compiled step
            super()._initialize_with_initializer(initializer)

    def _direct_assign(self, value: Tensor) -> None:
        self.cell.assign(value)

    def _convert_to_tensor(self, value: Any, dtype: Any = None) -> Tensor:
        if pipelines.in_graph() and pipelines.tf.is_symbolic_tensor(value):
            raise TypeError(
                f"{self.path} is assigned inside a tf.function or a tf.data pipeline, where "
                "TensorFlow cannot reach it. Keep it out of pipelines. For tf.function, call "
                "gingham.keras.install_backend(tensorflow=True) first, or use gingham.jit."
            )
        return convert_to_tensor(value, dtype)

    def as_tensor(self) -> Tensor:
        """Through `value`, which obeys mixed precision and a StatelessScope."""
        value: Tensor = self.value
        return value

    def numpy(self) -> Any:
        # A tensor would share the cell's storage, which the next step would then have to copy.
        is_plain = "cell" in vars(self) and self.dtype == self._dtype and not in_stateless_scope()
        return self.cell.numpy() if is_plain else convert_to_numpy(self.value)
