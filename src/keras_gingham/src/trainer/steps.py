"""What a model does with one batch. Variables are read and assigned as in eager code."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from keras.src import tree
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight
from keras.src.trainers.trainer import BaseTrainer

from gingham.tracing.differentiate import grad


@dataclass(frozen=True)
class _Running:
    """The body that stands in for a model while its step is traced. Keras must not track it."""

    body: Any = None


class Steps(BaseTrainer):
    _running = _Running()

    def train_step(self, data: Any) -> Any:
        def objective(weights: Any) -> tuple[Any, Any]:
            loss, logs = self._measure(data, training=True)
            return self.optimizer.scale_loss(loss), logs

        weights = self.trainable_variables
        if not weights:
            warnings.warn("The model does not have any trainable weights.", stacklevel=1)
        gradients, logs = grad(objective, has_aux=True)(weights)
        self.optimizer.apply(gradients, weights)
        return logs

    def test_step(self, data: Any) -> Any:
        return self._measure(data, training=False)[1]

    def predict_step(self, data: Any) -> Any:
        return self._forward(unpack_x_y_sample_weight(data)[0], training=False)

    def compiled_loss(
        self, y: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> Any:
        """tf.keras's name for `compute_loss`, which adds the layers' own losses unasked."""
        return self.compute_loss(None, y, y_pred, sample_weight)

    @property
    def compiled_metrics(self) -> Any:
        """tf.keras's handle for updating the metrics that were given to `compile`."""

        def update_state(y: Any, y_pred: Any, sample_weight: Any = None) -> None:
            if self._compile_metrics is not None:
                self._compile_metrics.update_state(y, y_pred, sample_weight)

        return SimpleNamespace(update_state=update_state)

    @contextmanager
    def _standing_in(self, body: Any) -> Iterator[None]:
        """Inside, the steps call `body` in place of the model."""
        self._running = _Running(body)
        try:
            yield
        finally:
            self._running = _Running()

    def _overrides(self, *methods: str) -> bool:
        """Whether the model has its own version of any of these methods."""
        bound = (getattr(getattr(self, name), "__func__", None) for name in methods)
        return any(f is not getattr(Steps, name) for f, name in zip(bound, methods, strict=True))

    def _forward(self, x: Any, training: bool) -> Any:
        if self._running.body is not None:
            self._clear_losses()
            return self._running.body(x, training=training)
        return self(x, training=training) if self._call_has_training_arg else self(x)

    def _measure(self, data: Any, training: bool) -> tuple[Any, Any]:
        """The batch's loss, and the metrics with this batch counted."""
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = self._forward(x, training)
        loss = self._compute_loss(x, y, y_pred, sample_weight, training=training)
        batch_size = next(leaf for leaf in tree.flatten(x) if leaf is not None).shape[0]
        self._loss_tracker.update_state(loss, sample_weight=batch_size)
        return loss, self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)
