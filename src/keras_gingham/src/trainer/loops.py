"""The loops over epochs and batches. `BaseTrainer` documents their arguments."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend import config
from keras.src.callbacks import CallbackList
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.utils.traceback_utils import filter_traceback

from gingham.tracing import trees
from keras_gingham.src import distribution_lib
from keras_gingham.src.exporting import Exportable
from keras_gingham.src.ops.conversion import convert_to_numpy
from keras_gingham.src.tensorflow import pipelines
from keras_gingham.src.trainer import distributed, host_layers
from keras_gingham.src.trainer.batches import Batches, as_batch
from keras_gingham.src.trainer.logs import BatchHooks, Logs, pack
from keras_gingham.src.trainer.modes import Modes

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Trainer(Modes, Exportable):
    _eval_epoch_iterator: Batches | None = None  # the validation data, while `fit` runs

    @filter_traceback
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> Any:
        self._assert_compile_called("fit")
        distributed.warn_if_alone()
        if (limit := config.max_epochs()) and limit < epochs:
            warnings.warn(f"Limiting epochs to {limit}", stacklevel=3)
            epochs = limit
        if validation_split and validation_data is None:
            split = array_slicing.train_validation_split((x, y, sample_weight), validation_split)
            (x, y, sample_weight), validation_data = split
        batches = self._batches(
            x, y, sample_weight, batch_size, steps_per_epoch, shuffle, class_weight
        )
        with closing(batches), ExitStack() as cleanup:
            self._build_for(batches)
            self._forget_stale_steps()
            callbacks = self._callbacks(callbacks, verbose, batches, epochs, add_history=True)
            validate = None
            if validation_data is not None:
                size = validation_batch_size or batch_size
                validate = self._validator(validation_data, size, validation_steps, cleanup)

            self.stop_training = False
            self.make_train_function()
            callbacks.on_train_begin()
            logs: dict[str, Any] = {}
            first = distributed.poll("the start of fit", self._initial_epoch or initial_epoch)[0]
            for epoch in range(first, epochs):
                self._once(self.reset_metrics)()
                callbacks.on_epoch_begin(epoch)
                logs = self._totals(self._pass("train", batches, callbacks, self._train_on))
                if validate and self._should_eval(epoch, validation_freq):
                    logs |= {f"val_{name}": value for name, value in validate(callbacks).items()}
                callbacks.on_epoch_end(epoch, logs)
                if any(distributed.poll(f"the end of epoch {epoch + 1}", self.stop_training)):
                    break

        if epochs > 0 and hasattr(self.optimizer, "finalize_variable_values"):
            self._once(self.optimizer.finalize_variable_values)(self.trainable_weights)
        callbacks.on_train_end(logs)
        distributed.poll("the end of fit", None)  # the first rank may still be writing
        return self.history

    @filter_traceback
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        self._assert_compile_called("evaluate")
        batches = self._eval_epoch_iterator if kwargs.pop("_use_cached_eval_dataset", 0) else None
        if kwargs:
            raise ValueError(f"Arguments not recognized: {kwargs}")
        batches = batches or self._batches(x, y, sample_weight, batch_size, steps)
        with closing(batches):
            self._build_for(batches)
            self._forget_stale_steps()
            callbacks = self._callbacks(callbacks, verbose, batches)
            self.stop_evaluating = False
            self.make_test_function()
            callbacks.on_test_begin()
            self._once(self.reset_metrics)()
            logs = self._totals(self._pass("test", batches, callbacks, self._test_on))
        callbacks.on_test_end(logs)
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    @filter_traceback
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        outputs: list[Any] = []

        def predict_on(data: list[Any]) -> dict[str, Any]:
            results = [self._predict_on(batch) for batch in data]
            outputs.extend(results)
            return {"outputs": results[0] if len(results) == 1 else _joined(results)}

        with closing(self._batches(x, None, None, batch_size, steps)) as batches:
            callbacks = self._callbacks(callbacks, verbose, batches)
            self._forget_stale_steps()
            self.stop_predicting = False
            callbacks.on_predict_begin()
            self._pass("predict", batches, callbacks, predict_on)
        callbacks.on_predict_end()
        if not outputs:
            raise ValueError("predict was given no data: its input has no batches.")
        return _joined(outputs)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        self._assert_compile_called("train_on_batch")
        if class_weight is not None:
            if sample_weight is not None:
                raise ValueError("Give `sample_weight` or `class_weight`, but not both.")
            sample_weight = data_adapter_utils.class_weight_to_sample_weights(y, class_weight)
        logs = self.make_train_function()(self._batch(x, y, sample_weight), reset_metrics=True)
        return dict(logs) if return_dict else logs.listed(self._flatten_metrics_in_order)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._assert_compile_called("test_on_batch")
        logs = self.make_test_function()(self._batch(x, y, sample_weight), reset_metrics=True)
        return dict(logs) if return_dict else logs.listed(self._flatten_metrics_in_order)

    def predict_on_batch(self, x: Any) -> Any:
        self.make_predict_function()
        return self._predict_on(self._batch(x))

    def _pass(
        self, phase: str, batches: Batches, callbacks: Any, run: Callable[[list[Any]], Any]
    ) -> Any:
        """Once through the data; gives the last logs. A small model's time goes in this loop."""
        hooks, stop, logs = BatchHooks(callbacks, phase), _STOP_FLAGS[phase], {}
        with closing(batches.epoch()) as executions:
            for first_step, last_step, data in executions:
                hooks.begin(first_step)
                logs = run(data)
                hooks.end(last_step, logs)
                if getattr(self, stop):
                    break
        hooks.flush()
        if phase != "predict":  # which a rank may do alone, on rows of its own
            distributed.poll(f"the end of its {phase} data", None)
        return logs

    def _train_on(self, data: list[Any]) -> Any:
        return [self.make_train_function()(batch) for batch in data][-1]

    def _test_on(self, data: list[Any]) -> Any:
        return [self.make_test_function()(batch) for batch in data][-1]

    def _predict_on(self, batch: Any) -> Any:
        outputs, frame = trees.split(self.make_predict_function()(batch))
        return frame.fill(map(convert_to_numpy, outputs))

    def _totals(self, last: Any) -> dict[str, Any]:
        """The metrics as they are now, unless the step reports other things than the metrics."""
        metrics = Logs(*self._once(lambda: pack(self.get_metrics_result()))())
        is_reported = metrics.keys() == last.keys()
        if is_reported and self._overrides("train_step", "test_step") and "loss" in last:
            # Such a step may report a loss of its own, and leave the model's tracker at zero.
            is_reported = metrics["loss"] != 0
        return dict(metrics if is_reported else last)

    def _batches(self, *arguments: Any) -> Batches:
        if as_given := bool(host_layers.within(self)):
            arguments = pipelines.as_theirs(arguments, only_text=True)  # Keras slices only those
        with distributed.whole_batches():
            batches = Batches(*arguments, steps_per_execution=self.steps_per_execution)
        batches.as_given = as_given
        return batches

    def _batch(self, *data: Any) -> Any:
        return data if self._has_host_layers else as_batch(data)

    def _build_for(self, batches: Batches) -> None:
        """Callbacks may load or save the weights before the first step has run."""
        if any(self._get_unbuilt_components()):
            if (batch := batches.first()) is None:
                raise ValueError("The dataset is empty: it gave no batch to build the model with.")
            self._symbolic_build(data_batch=batch)
        batches.reset()

    def _callbacks(
        self, given: Any, verbose: Any, batches: Batches, epochs: int = 1, add_history: bool = False
    ) -> Any:
        if isinstance(given, CallbackList):
            return given
        if distribution_lib.process_id():
            given, verbose = distributed.without_writers(given), 0
        settings = {"verbose": verbose, "epochs": epochs, "steps": batches.num_batches}
        return CallbackList(given, add_history, add_progbar=verbose != 0, model=self, **settings)

    def _validator(
        self, data: Any, batch_size: int | None, steps: int | None, cleanup: ExitStack
    ) -> Callable[[Any], Any]:
        """It goes through `evaluate`, which a model may override, with one iterator for all."""
        x, y, sample_weight = data_adapter_utils.unpack_x_y_sample_weight(data)
        self._eval_epoch_iterator = self._batches(x, y, sample_weight, batch_size, steps)
        cleanup.callback(setattr, self, "_eval_epoch_iterator", None)
        return lambda callbacks: self.evaluate(
            x=x,
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            steps=steps,
            callbacks=callbacks,
            return_dict=True,
            _use_cached_eval_dataset=True,
        )


def _joined(outputs: list[Any]) -> Any:
    def join(*pieces: Any) -> Any:
        return None if pieces[0] is None else np.concatenate(pieces)

    return tree.map_structure(join, *outputs)
