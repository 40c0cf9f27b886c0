"""`tf.GradientTape`: Gingham's tape, which can also watch a tensor of TensorFlow's.

Such a tensor gets a twin on the device, and while the tape is open the table takes it for ours.
TensorFlow's own tape watches it as well. That one gives the gradient if the target turns out to be
TensorFlow's, and shows when a function outside the table has taken the tensor on the way to ours.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import tensorflow as tf

from gingham.graph.node import Node
from gingham.tracing import tape, trace, trees
from gingham.tracing.cell import Cell
from gingham.tracing.conversion import as_tensor
from keras_gingham.src.tensorflow import pipelines, table
from keras_gingham.src.tensorflow.crossing import WATCHED, lost_gradient

_TheirTape = tf.GradientTape


def install() -> None:
    table.replace({_TheirTape: GradientTape})


class GradientTape(tape.GradientTape):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _TheirTape(*args, **kwargs) if pipelines.in_graph() else super().__new__(cls)

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        super().__init__(persistent, watch_accessed_variables)
        self._theirs = _TheirTape(persistent=True, watch_accessed_variables=False)
        self._their_sources: list[Any] = []

    def __enter__(self) -> Self:
        super().__enter__()
        self._theirs.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._theirs.__exit__(*error)
        super().__exit__(*error)

    def watch(self, tensor: Any) -> None:
        for x in trees.leaves(tensor)[0]:
            if isinstance(x, tf.Tensor) and not hasattr(x, WATCHED):
                setattr(x, WATCHED, as_tensor(x))
            if isinstance(x, tf.Tensor):
                self._theirs.watch(x)
                self._their_sources.append(x)
        super().watch(tensor)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        with super().stop_recording(), self._theirs.stop_recording():
            yield

    def reset(self) -> None:
        super().reset()
        self._their_sources = []
        if self._theirs._recording:
            self._theirs.reset()

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = "none",
    ) -> Any:
        side: Any = self._theirs if self._is_theirs(target, sources) else super()
        return side.gradient(target, sources, output_gradients, unconnected_gradients)

    def jacobian(
        self, target: Any, sources: Any, unconnected_gradients: Any = "none", **hints: Any
    ) -> Any:
        side: Any = self._theirs if self._is_theirs(target, sources) else super()
        return side.jacobian(target, sources, unconnected_gradients, **hints)

    def batch_jacobian(
        self, target: Any, source: Any, unconnected_gradients: Any = "none", **hints: Any
    ) -> Any:
        side: Any = self._theirs if self._is_theirs(target, source) else super()
        return side.batch_jacobian(target, source, unconnected_gradients, **hints)

    def _is_theirs(self, target: Any, sources: Any) -> bool:
        """Whether the gradient is TensorFlow's to give. It is an error if only a part of it is."""
        if all(isinstance(x, tf.Tensor) for x in trees.leaves((target, sources))[0]):
            return True
        targets = trees.leaves(target)[0]
        computed = [y for y in targets if isinstance(y, tf.Tensor) and not hasattr(y, WATCHED)]
        if computed and self._their_sources:
            with trace.suspended():
                found = self._theirs.gradient(computed, self._their_sources)
            if any(g is not None for g in found):
                raise lost_gradient()
        return False

    def _source(self, leaf: Any) -> Cell | Node:
        if isinstance(leaf, tf.Variable):
            raise TypeError(
                f"{leaf.name} is a variable of TensorFlow's own, as those of a SavedModel are, so "
                "Gingham cannot train it. Copy its value to a keras.Variable."
            )
        if isinstance(leaf, tf.Tensor):
            leaf = getattr(leaf, WATCHED) if hasattr(leaf, WATCHED) else as_tensor(np.asarray(leaf))
        return super()._source(leaf)
