"""`tf.function`: `gingham.jit`, or TensorFlow's own inside a pipeline."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gingham.support.callers import warn_user
from gingham.tracing import trace, trees
from gingham.tracing.compiled import jit
from gingham.tracing.conversion import as_tensor
from keras_gingham.src.tensorflow import pipelines, table
from keras_gingham.src.tensorflow.crossing import is_foreign

Python = Callable[..., Any]

_LIBRARIES = ("tensorflow", "tensorboard", "keras.", "tf_keras")  # whose functions stay theirs
_their_function = tf.function


class UncompiledWarning(UserWarning):
    """A function that TensorFlow would have compiled runs on Gingham without being compiled."""


def install() -> None:
    table.replace({_their_function: function})


@functools.wraps(_their_function)
def function(func: Python | None = None, *args: Any, **options: Any) -> Any:
    if func is None:
        return lambda func: function(func, *args, **options)
    theirs = _their_function(func, *args, **options)
    is_theirs = str(getattr(func, "__module__", "")).startswith(_LIBRARIES)
    if is_theirs and not hasattr(func, "layers"):
        return theirs
    return Function(func, theirs, args[0] if args else options.get("input_signature"))


def _as_declared(argument: Any, spec: Any) -> Any:
    """An argument as the tensor that its entry in an `input_signature` describes."""
    if not isinstance(spec, tf.TensorSpec) or isinstance(argument, tf.Tensor):
        return argument
    return tf.convert_to_tensor(argument, spec.dtype)


def compiled_or(python: Python, otherwise: Python) -> Python:
    """`jit(python)`, or from when that proves to need a tensor's value, `otherwise`.

    TensorFlow rewrites Python's `if` and loops on tensors, so such a function is no mistake.
    """
    compiled: Python | None = jit(python)

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal compiled
        if compiled and not tf.config.functions_run_eagerly():
            try:
                found, frame = trees.split((args, kwargs), (tf.Tensor,))
                ours, named = frame.fill(map(as_tensor, found))
                return compiled(*ours, **named)
            except trace.TracingError as error:
                reason = str(error)
            result = otherwise(*args, **kwargs)  # which may fail for the same reason
            compiled, name = None, getattr(python, "__name__", type(python).__name__)
            warn_user(
                f"{name} runs its Python at each call, which is slower. {reason}", UncompiledWarning
            )
            return result
        return otherwise(*args, **kwargs)

    return call


class Function:
    """What `tf.function` returns."""

    def __init__(self, python: Python, theirs: Any, specs: Sequence[Any] | None) -> None:
        functools.update_wrapper(self, python, updated=())
        self.python_function, self._theirs, self._specs = python, theirs, specs
        self._ours = compiled_or(python, python)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if pipelines.in_graph():
            return self._theirs(*args, **kwargs)
        if self._specs:
            bound = inspect.signature(self.python_function).bind(*args, **kwargs)
            args = (*map(_as_declared, bound.args, self._specs), *bound.args[len(self._specs) :])
            kwargs = bound.kwargs
        if trace.current() or any(map(is_foreign, trees.leaves((args, kwargs))[0])):
            return self.python_function(*args, **kwargs)
        return self._ours(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """A method is compiled for each object, and kept as long as that is."""
        if instance is None:
            return self
        methods = vars(instance).setdefault("_gingham_functions", _Methods())
        if self not in methods.bound:
            python, theirs = (
                f.__get__(instance, owner) for f in (self.python_function, self._theirs)
            )
            methods.bound[self] = Function(python, theirs, self._specs)
        return methods.bound[self]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._theirs, name)


class _Methods:
    """An object's compiled methods. A copy of the object starts with none."""

    def __init__(self) -> None:
        self.bound: dict[Function, Function] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()
