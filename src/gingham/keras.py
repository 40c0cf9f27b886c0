"""Choosing Gingham as the backend of Keras 3.

import gingham.keras

gingham.keras.install_backend()
import keras
"""

import os
import sys
from importlib import import_module, metadata

from gingham import settings
from gingham.support.imports import before_import

__all__ = ["install_backend"]

# A backend builds on Keras's private modules, which change with each minor release.
SUPPORTED_KERAS = "3.16"


def install_backend(tensorflow: bool = False) -> None:
    """Make Keras run on Gingham, here and in child processes. Call it before `import keras`.

    With `tensorflow`, the common `tf.*` and `K.*` functions take Gingham's tensors too, as do
    `tf.GradientTape`, `tf.function`, `tf.Variable` and `tf.device`. Call it before
    `import tensorflow` as well, since that imports Keras.
    """
    check_version()
    loaded = sys.modules.get("keras.src.backend.config")
    if loaded is not None and loaded.backend() != "gingham":
        raise RuntimeError(
            f"Keras was already imported with its {loaded.backend()} backend, which cannot be "
            "changed now. Call gingham.keras.install_backend() before `import keras`; "
            "in a notebook, restart the kernel first."
        )
    _choose_backend()
    if tensorflow:
        os.environ["GINGHAM_TENSORFLOW"] = "1"
        _at_startup()
        if loaded is not None:
            import_module("keras_gingham.src.tensorflow").await_tensorflow()


def _at_startup() -> None:
    """Chooses Gingham for a TensorFlow program. `gingham.pth` calls it as Python starts."""

    def choose() -> None:
        if os.environ.get("KERAS_BACKEND", "") in ("", "tensorflow", "gingham"):
            _choose_backend()

    if settings.tensorflow():
        # Not now, since many such programs begin by setting KERAS_BACKEND to "tensorflow".
        before_import("keras", choose)


def _choose_backend() -> None:
    # Both stay set, since Keras's preprocessing layers look again later.
    os.environ["KERAS_BACKEND"] = "gingham"
    os.environ["KERAS_ALLOW_UNOFFICIAL_BACKEND"] = "1"


def check_version() -> None:
    """Not an ImportError, which Keras would replace with a message of its own."""
    try:
        found = metadata.version("keras")
    except metadata.PackageNotFoundError:
        found = "none"
    if not found.startswith(f"{SUPPORTED_KERAS}."):
        raise RuntimeError(
            f"Gingham supports Keras {SUPPORTED_KERAS}.x, but found {found}. "
            f'Run: pip install "keras~={SUPPORTED_KERAS}.0"'
        )
