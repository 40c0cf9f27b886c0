"""What Keras copies into `keras.src.backend`."""

# keras-hub looks for these two here, where Keras had them before 3.16.
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from keras_gingham.src import containers, distribution_lib, ops, random, rnn
from keras_gingham.src.scopes import device_scope, name_scope
from keras_gingham.src.shapes import compute_output_spec
from keras_gingham.src.tensorflow import pipelines
from keras_gingham.src.variable import Variable

IS_THREAD_SAFE = False  # or callbacks would read logs on threads of their own
SUPPORTS_GRADIENT = True
SUPPORTS_COMPLEX_DTYPES = False
SUPPORTS_RAGGED_TENSORS = False
SUPPORTS_SPARSE_TENSORS = False

__all__ = [
    "IS_THREAD_SAFE",
    "SUPPORTS_COMPLEX_DTYPES",
    "SUPPORTS_GRADIENT",
    "SUPPORTS_RAGGED_TENSORS",
    "SUPPORTS_SPARSE_TENSORS",
    "Variable",
    "compute_output_spec",
    "device_scope",
    "distribution_lib",
    "get_keras_mask",
    "name_scope",
    "ops",
    "random",
    "rnn",
    "set_keras_mask",
]

containers.register()
pipelines.hand_over(random)
