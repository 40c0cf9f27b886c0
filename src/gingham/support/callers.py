"""Finding the user's own line on the call stack, so that a warning can point at it."""

import sys
import warnings
from types import FrameType

_LIBRARIES = {"gingham", "keras_gingham", "keras", "tensorflow", "torch", "contextlib", "optree"}


def module_of(frame: FrameType) -> str:
    """The name of the module whose code is running in `frame`."""
    return str(frame.f_globals.get("__name__", ""))


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns from the nearest line that is in neither Gingham nor a framework above it."""
    frame, level = sys._getframe(), 1
    while frame.f_back and module_of(frame).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
