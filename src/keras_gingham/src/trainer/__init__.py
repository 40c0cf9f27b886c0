"""`fit`, `evaluate` and `predict`.

steps    what happens to one batch, in plain stateful code that users may override
modes    how a step runs: as one compiled program, traced at each call, or op by op
batches  where the batches come from
host_layers  the layers for text and lookups, which run before the step
logs     what a step reports, and which callbacks hear of it
loops    epochs, validation and callbacks
"""

from keras_gingham.src import keras2, tensorflow, without_tensorflow
from keras_gingham.src.trainer.loops import Trainer

__all__ = ["Trainer"]

# Here, because this is the last part of the backend that Keras imports.
keras2.repair_loader()
without_tensorflow.spare_type_checks()
tensorflow.await_tensorflow()
