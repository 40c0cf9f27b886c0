"""The base class that Keras lets a backend put under every layer."""

import functools
from collections.abc import Callable
from typing import Any

from gingham.tracing import trace
from keras_gingham.src import time_distributed
from keras_gingham.src.tensorflow import pipelines


class BackendLayer:
    build: Callable[..., Any]
    _is_tracing: Callable[[Any], bool]

    def __init__(self) -> None:
        # A layer may first be called in a compiled step. What `build` computes and assigns
        # must happen once, and not become a part of that step.
        self.build = pipelines.at_once()(self.build)
        if type(self).__name__ == "TimeDistributed" and type(self).__module__.startswith("keras."):
            self.call = time_distributed.batched(self)
        # AugMix asks this to choose between `switch` and Python, and knows only JAX and TensorFlow.
        if elsewhere := getattr(self, "_is_tracing", None):
            self._is_tracing = lambda x: trace.current() is not None or elsewhere(x)
        if on_arrays := getattr(self, "_apply_standardize_with_np_arrays", None):
            standardize = functools.partial(pipelines.standardize_text, on_arrays, self)
            self._apply_standardize_with_np_arrays = standardize
