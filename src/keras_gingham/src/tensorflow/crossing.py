"""Tensors that pass between TensorFlow and Gingham.

One of TensorFlow's is copied in wherever an op meets it. One of ours goes out through
`__tf_tensor__`, TensorFlow's own hook, which is where every function that is not in the table
ends up. That is refused if it would lose a gradient or needs a value that does not exist yet,
and is otherwise announced.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.framework.ops import EagerTensor

from gingham import activity, settings
from gingham.backends.device import DeviceError
from gingham.graph import dtypes
from gingham.graph.node import Node
from gingham.runtime.execute import HostOpWarning
from gingham.support.callers import module_of, warn_user
from gingham.support.imports import after_import
from gingham.tracing import conversion, trace, trees
from gingham.tracing.cell import Variable
from gingham.tracing.tensor import Tensor
from keras_gingham.src.tensorflow import is_adopted, pipelines

OPTION = (
    "Call gingham.keras.install_backend(tensorflow=True) before the imports, or set "
    "GINGHAM_TENSORFLOW=1"
)
WATCHED = "_gingham_tensor"  # the attribute of a watched TensorFlow tensor that holds its twin

# Code that takes values as data, or only to look at them.
_READERS = (
    "keras.src.backend.tensorflow",
    "keras.src.callbacks",
    "keras.src.layers.preprocessing",
    "keras.src.trainers.data_adapters",
    "keras.src.utils",
    "tensorboard",
    "tensorflow.python.data",
    "tensorflow.python.ops.check_ops",
    "tensorflow.python.ops.script_ops",
    "tensorflow.python.ops.summary",
)
_HARMLESS_STATE = ("Assert", "LookupTable", "HashTable", "DestroyResource", "Delete")
_K = "keras._tf_keras.keras.backend"
_announced: set[str] = set()


def install() -> None:
    conversion.FOREIGN[EagerTensor] = _from_tensorflow
    Tensor.__tf_tensor__ = Variable.__tf_tensor__ = _to_tensorflow  # type: ignore[attr-defined]
    tf.register_tensor_conversion_function((list, tuple), _sequence_to_tensorflow, priority=0)
    op_callbacks.add_op_callback(_refuse_frozen_state)
    OwnedIterator._next_internal = _refusing_in_time(OwnedIterator._next_internal)
    for name in ("watch", "gradient", "jacobian", "batch_jacobian"):
        setattr(tf.GradientTape, name, _refusing_ours(getattr(tf.GradientTape, name)))
    if not settings.tensorflow():
        after_import(_K, lambda: _name_failures(sys.modules[_K]))


def is_ours(x: Any) -> bool:
    """Whether `x` is a tensor or a variable of Gingham's, or a list or tuple that holds one.

    A tensor of TensorFlow's counts too, while a tape that watches it is open.
    """
    if isinstance(x, list | tuple):
        return any(map(is_ours, x))
    if type(x) is EagerTensor:
        return (
            hasattr(x, WATCHED) and (active := trace.current()) is not None and bool(active.tapes)
        )
    return isinstance(x, Tensor | Variable)


def is_foreign(x: Any) -> bool:
    """Whether only TensorFlow can hold `x`, as with strings, ragged tensors and datasets."""
    if type(x) is EagerTensor:
        return not x.dtype.is_numpy_compatible or np.dtype(x.dtype.as_numpy_dtype) not in dtypes.ALL
    return isinstance(x, tf.__internal__.CompositeTensor) and not isinstance(x, tf.Variable)


def _from_tensorflow(x: Any) -> Any:
    """The value of a TensorFlow tensor: its twin if it is watched, or else an array."""
    if (twin := getattr(x, WATCHED, None)) is not None:
        return twin
    if (active := trace.current()) and active.tapes and record.should_record_backprop([x]):
        raise lost_gradient()
    return np.asarray(x)


def lost_gradient() -> TypeError:
    return TypeError(
        "TensorFlow computed this tensor from one that the tape watches, with a function that "
        "Gingham does not have, so its gradient would be lost. Write that step with keras.ops."
    )


def _to_tensorflow(x: Any, dtype: Any = None, name: str | None = None) -> Any:
    """One of our tensors or variables as TensorFlow's, if the function that asks may have it."""
    if isinstance(x, pipelines.Live) and pipelines.in_graph():
        return tf.cast(x.read_in_graph(), dtype or x.cell.type.dtype.name)
    frames = list(_tensorflow_frames())
    caller = module_of(frames[-1].f_back) if frames and frames[-1].f_back else ""
    is_read = any(module.startswith(_READERS) for module in (*map(module_of, frames), caller))
    if pipelines.in_graph():
        with pipelines.at_once():
            value = x.numpy()
    elif any(frame.f_code.co_name == "eager_py_func" for frame in frames):
        value = _leaving(conversion.as_tensor(x), "tf.py_function")  # TensorFlow differentiates it
    elif is_read:
        value = x.numpy()
    else:
        value = _leaving(conversion.as_tensor(x), _public_name(frames))
    # Keras has narrowed what TensorFlow would have had in 64 bits.
    is_narrowed = dtype is not None and dtype.name == f"{value.dtype.name[:-2]}64"
    return tf.convert_to_tensor(
        value.astype(dtype.name) if is_narrowed else value, dtype, name=name
    )


def _sequence_to_tensorflow(values: Any, dtype: Any = None, **_: Any) -> Any:
    """TensorFlow would read the tensors in a list as it reads NumPy's arrays, without asking."""
    ours, frame = trees.split(values, (Tensor, Variable)) if is_ours(values) else ([], None)
    if not ours or frame is None:
        return NotImplemented
    return tf.convert_to_tensor(frame.fill([_to_tensorflow(x, dtype) for x in ours]), dtype)


def _leaving(x: Tensor, function: str) -> dtypes.Array:
    """The value of `x`, for a function that TensorFlow will run on the host."""
    if not is_adopted() and record.could_possibly_record():
        raise _tape_error()
    if is_adopted():
        problem, way_out = f"{function} is not among the functions that Gingham has", "Use"
    else:
        problem, way_out = f"{function} was given a tensor of Gingham's", f"{OPTION}, or use"
    way_out += f" {_nearest(function)}."
    if _carries_gradient(x):
        raise trace.TracingError(f"{problem}, and would lose the gradient. {way_out}")
    try:
        value = x.numpy()
    except trace.TracingError:
        raise trace.TracingError(f"{problem}, so it cannot be compiled. {way_out}") from None
    if settings.strict():
        raise DeviceError(f"{problem}, and GINGHAM_STRICT keeps it from the host. {way_out}")
    activity.count_host_op(function)
    if function not in _announced:
        _announced.add(function)
        warn_user(f"{problem}, so TensorFlow runs it on the host. {way_out}", HostOpWarning)
    return value


def _carries_gradient(x: Tensor) -> bool:
    active = trace.current()
    if active is None or not (active.tapes or active.watched):
        return False
    node: Node = active.node(x)
    return active.carries_gradient(node) or any(t.carries_gradient(node) for t in active.tapes)


def _tensorflow_frames() -> Iterator[FrameType]:
    """The frames of the TensorFlow function that is running, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and module_of(frame).startswith(("tensorflow.", "keras_gingham.src.tensorflow.")):
        yield frame
        frame = frame.f_back


def _public_name(frames: list[FrameType]) -> str:
    """The name by which the program called the function that these frames belong to."""
    if (outer := frames[-1].f_back) and module_of(outer) == "keras.src.legacy.backend":
        while outer.f_back and module_of(outer.f_back) == module_of(outer):
            outer = outer.f_back
        return f"K.{outer.f_code.co_name}"
    for frame in reversed(frames):
        function = inspect.unwrap(frame.f_globals.get(frame.f_code.co_name, object))
        if names := getattr(function, "_tf_api_names", None):
            return f"tf.{names[0]}"
        if names := getattr(function, "_tf_api_names_v1", None):
            return f"tf.compat.v1.{names[0]}"
    return "A function of TensorFlow's"


def _nearest(function: str) -> str:
    """The call of `keras.ops` whose name is most like the function's."""
    import keras

    homes = {"": keras.ops, "image.": keras.ops.image, "linalg.": keras.ops.linalg}
    names = {n: at + n for at, home in reversed(homes.items()) for n in dir(home) if n[0] != "_"}
    last = function.rpartition(".")[2].removeprefix("reduce_").removeprefix("unsorted_")
    close = difflib.get_close_matches(last, names, 1, cutoff=0.5)
    return f"keras.ops.{names[close[0]]} or another of keras.ops" if close else "keras.ops"


def _refuse_frozen_state(op_type: str, *_: Any, **__: Any) -> None:
    """Called after each of TensorFlow's ops. In our trace it runs only once, not at each step."""
    active = trace.current()
    if active is None or not active.reused or pipelines.in_graph():
        return
    op = op_def_registry.get(op_type)  # None for a whole function
    if (op is None or op.is_stateful) and not op_type.startswith(_HARMLESS_STATE):
        way_out = "Use" if is_adopted() else f"{OPTION}, or use"
        raise trace.TracingError(
            f"TensorFlow's {op_type} would run only once, while this function is compiled, and not "
            f"at each call. {way_out} keras.random and keras.Variable, or move it outside."
        )


def _refusing_in_time(advance: Any) -> Any:
    """An iterator's step, refused before it runs: afterwards an element would have been lost."""

    @functools.wraps(advance)
    def call(iterator: Any) -> Any:
        _refuse_frozen_state("IteratorGetNext")
        return advance(iterator)

    return call


def _name_failures(backend: ModuleType) -> None:
    """Many of `K`'s functions first ask a tensor for what only one of TensorFlow's has."""

    def named(function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except AttributeError as error:
                if not is_ours(args):
                    raise
                name = f"K.{function.__name__}"
                raise TypeError(
                    f"{name} was given a tensor of Gingham's. {OPTION}, or use {_nearest(name)}."
                ) from error

        return call

    for name, member in list(vars(backend).items()):
        if inspect.isfunction(member) and member.__module__ == "keras.src.legacy.backend":
            setattr(backend, name, named(member))


def _tape_error() -> TypeError:
    return TypeError(
        f"tf.GradientTape cannot follow Gingham's tensors and variables. {OPTION}, or use "
        "gingham.GradientTape and keras.ops."
    )


def _refusing_ours(method: Any) -> Any:
    @functools.wraps(method)
    def call(tape: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_adopted() and is_ours(trees.leaves((args, kwargs))[0]):
            raise _tape_error()
        return method(tape, *args, **kwargs)

    return call
