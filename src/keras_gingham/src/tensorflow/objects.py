"""`tf.Variable`, `tf.device`, `tf.print`, saving, and what a program expects of a tensor itself."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.saving.keras_saveable import KerasSaveable
from tensorflow.python.module import module

from gingham.runtime import choice
from gingham.support.callers import module_of
from gingham.tracing import cell, trace, trees
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor
from keras_gingham.src.ops.conversion import convert_to_tensor
from keras_gingham.src.tensorflow import pipelines, table
from keras_gingham.src.tensorflow.crossing import is_foreign, is_ours
from keras_gingham.src.variable import Variable

_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OPERATORS = [*_BINARY, *[f"r{x}" for x in _BINARY], "lt", "le", "gt", "ge", "eq", "ne"]
_OPERATORS += ["neg", "abs", "invert", "getitem"]
_PLUMBING = ("tensorflow.python.ops.variables", "tensorflow.python.util", __name__)
_NO_SAVED_MODEL = (
    "tf.saved_model.save cannot export a model that runs on Gingham. Save it with "
    "model.save('model.keras'), and export that in a program that runs on TensorFlow."
)
_NO_CHECKPOINT = (
    "tf.train.Checkpoint cannot hold Gingham's variables. Use model.save_weights, or the "
    "BackupAndRestore callback."
)
_their_device, _their_print = tf.device, tf.print


def install() -> None:
    table.replace({_their_device: device, _their_print: print_values})
    table.replace({tf.saved_model.save: _refusing_models(tf.saved_model.save, _NO_SAVED_MODEL)})
    tf.train.Checkpoint.__init__ = _refusing_models(tf.train.Checkpoint.__init__, _NO_CHECKPOINT)
    make_theirs = tf.Variable._variable_call.__func__

    def make_variable(cls: type, *args: Any, **kwargs: Any) -> Any:
        ours = _variable(*args, **kwargs) if cls is tf.Variable and _is_program_calling() else None
        return make_theirs(cls, *args, **kwargs) if ours is None else ours

    tf.Variable._variable_call = classmethod(make_variable)
    module._is_variable = lambda x: isinstance(x, tf.Variable | Variable)  # what a tf.Module lists
    for name in (f"__{x}__" for x in _OPERATORS):
        setattr(tf.Tensor, name, _operator(getattr(tf.Tensor, name), getattr(Tensor, name)))
    shared = {"get_shape": lambda x: x.shape, "set_shape": _check}
    of_tensors = {
        "shape": property(lambda x: Shape(x.type.shape), lambda x, shape: None),
        "__array_function__": _on_arrays,
    }
    of_variables = {"shape": property(lambda x: Shape(x._shape)), "read_value": Variable.as_tensor}
    for kind, own in (Tensor, of_tensors), (Variable, of_variables):
        for name, member in (shared | own).items():
            setattr(kind, name, member)


class ProgramVariable(Variable, pipelines.Live):
    """What `tf.Variable` makes."""

    @property
    def value(self) -> Any:
        return self.read_in_graph() if pipelines.in_graph() else super().value


class Shape(tuple[int, ...]):
    """A shape that is still a tuple, with the methods of a `TensorShape`."""

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Shape(found) if isinstance(key, slice) else found

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(tf.TensorShape(tuple(self)), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _check(x: Any, shape: Any) -> None:
    """Our shapes are always known, so there is nothing to set."""
    tf.TensorShape(tuple(x.shape)).assert_is_compatible_with(shape)


def _on_arrays(x: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """NumPy's functions give arrays, as they do for TensorFlow's tensors, and not tensors."""
    if function in (np.shape, np.ndim, np.size):  # which need no value
        return function(np.broadcast_to(0, x.shape), *args[1:], **kwargs)
    ours, frame = trees.split((args, kwargs), (Tensor,))
    args, kwargs = frame.fill(map(np.asarray, ours))
    return function(*args, **kwargs) if ours else function._implementation(*args, **kwargs)


def _operator(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """An operator of TensorFlow's tensors, which is ours if either operand is."""

    @functools.wraps(theirs)
    def method(x: Any, *other: Any, **options: Any) -> Any:
        if is_ours((x, other)) and not pipelines.in_graph() and not is_foreign(x):
            result = ours(as_tensor(x), *other)
            if result is not NotImplemented:
                return result
        return theirs(x, *other, **options)

    return method


def _refusing_models(theirs: Callable[..., Any], message: str) -> Callable[..., Any]:
    """A function that stores objects, with a clear error for Keras's, which are not trackable."""

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = trees.leaves((args, kwargs))[0]
        given += [v for x in given if isinstance(x, tf.Module) for v in x.variables]
        if any(isinstance(x, KerasSaveable | Variable) for x in given):
            raise TypeError(message)
        return theirs(*args, **kwargs)

    return call


def _is_program_calling() -> bool:
    """Whether the caller is the user's code, outside a pipeline, and not Keras or TensorFlow."""
    frame: FrameType | None = sys._getframe()
    while frame and module_of(frame).startswith(_PLUMBING):
        frame = frame.f_back
    caller = module_of(frame) if frame else ""
    is_library = caller.startswith(("tensorflow", "tensorboard", "keras.", "tf_keras"))
    return not pipelines.in_graph() and (not is_library or caller == "keras.src.legacy.backend")


def _variable(
    initial_value: Any = None,
    trainable: bool | None = None,
    validate_shape: bool = True,
    caching_device: Any = None,
    name: str | None = None,
    variable_def: Any = None,
    dtype: Any = None,
    import_scope: Any = None,
    constraint: Any = None,
    **_: Any,
) -> Variable | None:
    """A Keras variable for the arguments of `tf.Variable`, or None if it would hold strings."""
    with trace.suspended():
        value = initial_value() if callable(initial_value) else initial_value
        if value is None or pipelines.is_text(value) or is_foreign(value):
            return None
        start = convert_to_tensor(value, None if dtype is None else tf.as_dtype(dtype).name)
        # With an initializer, it can be made while Keras is only inferring shapes.
        variable = ProgramVariable(
            lambda shape, dtype: start,
            shape=start.shape,
            dtype=start.dtype.name,
            trainable=trainable is None or trainable,
            autocast=False,
            name=name and name.replace("/", "_"),
        )
    variable.constraint = constraint
    return variable


@functools.wraps(_their_device)
def device(device_name: str) -> Any:
    if not device_name or not _is_program_calling():
        return _their_device(device_name)
    found = re.search(r"(cpu|gpu)(?::(\d+))?$", device_name.lower())
    if not found:
        raise ValueError(
            f"tf.device takes a name such as '/CPU:0' or '/GPU:0', not {device_name!r}."
        )
    return choice.device("cpu" if found[1] == "cpu" else f"gpu:{found[2] or 0}")


@functools.wraps(_their_print)
def print_values(*inputs: Any, **options: Any) -> Any:
    ours, frame = trees.split(inputs, (Tensor, cell.Variable))
    return _their_print(*frame.fill(tf.constant(x.numpy()) for x in ours), **options)
