"""Gingham beside TensorFlow. Nothing here imports it: the work begins once the program has.

Always:

pipelines  inside `tf.data`, and on strings, Keras's ops are TensorFlow's
crossing   tensors that pass from one library to the other, and the errors where they must not

With `install_backend(tensorflow=True)`:

table      which side a call belongs to, and how a row takes a function's place
rows/      TensorFlow's functions, written with Gingham's ops
tape       `tf.GradientTape`
function   `tf.function`
objects    `tf.Variable`, `tf.device`, `tf.print`, and the methods of a tensor
"""

from importlib import import_module

from gingham import settings
from gingham.support.imports import after_import

_installed: set[str] = set()


def await_tensorflow() -> None:
    """Arranges for each part to be installed when TensorFlow is imported, or now if it is."""
    parts = ["pipelines", "crossing"]
    if settings.tensorflow():
        parts += ["table", "tape", "function", "objects"]

    def install() -> None:
        for part in parts:
            if part not in _installed:
                _installed.add(part)
                import_module(f"{__name__}.{part}").install()

    after_import("tensorflow", install)


def is_adopted() -> bool:
    """Whether this is a TensorFlow program, whose `tf.*` functions take Gingham's tensors."""
    return "table" in _installed
