"""Keras's op tables. It reaches those of `core` directly on this package too."""

from keras_gingham.src.ops import core, image, linalg, math, nn, numpy
from keras_gingham.src.tensorflow import pipelines

for _table in (core, image, linalg, math, nn, numpy):
    pipelines.hand_over(_table)

from keras_gingham.src.ops.core import *  # noqa: E402, F403
