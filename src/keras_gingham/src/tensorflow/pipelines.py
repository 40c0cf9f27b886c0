"""Keras's ops where only TensorFlow can compute: in a `tf.data` pipeline, and on strings.

There each op of this backend hands over to its namesake in Keras's TensorFlow backend. So
`keras.ops`, `preprocess_input` and whole models work in `Dataset.map`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from keras.src.random.seed_generator import SeedGenerator, draw_seed

from gingham.tracing import trace, trees
from gingham.tracing.cell import Cell
from gingham.tracing.conversion import TensorLike
from gingham.tracing.tensor import Tensor

Function = Callable[..., Any]

_HELPERS = ("conversion", "entries", "seed_generator")  # modules whose functions are not ops
tf: Any = None  # until the program imports it


def install() -> None:
    global tf
    tf = sys.modules["tensorflow"]


def in_graph() -> bool:
    """Whether TensorFlow is tracing a function, such as one given to `Dataset.map`."""
    return tf is not None and bool(tf.inside_function()) and not tf.executing_eagerly()


@contextmanager
def at_once() -> Iterator[None]:
    """Ops inside run now and on Gingham, even while either library is tracing a function."""
    with trace.suspended(), tf.init_scope() if in_graph() else nullcontext():
        yield


def as_graph(function: Function) -> Function:
    """A function of nested arrays, traced and run by TensorFlow whatever `tf.function` now is."""
    from tensorflow.python.eager.def_function import function as their_function

    graph = their_function(function, autograph=False, reduce_retracing=True)
    return lambda *args: graph(*as_theirs(args))


def as_theirs(tree: Any, only_text: bool = False) -> Any:
    """The same nesting, with each array, or each array of text, as a tensor of TensorFlow's."""
    arrays, frame = trees.split(tree)
    return frame.fill(
        tf.constant(np.asarray(x)) if is_text(x) or not only_text else x for x in arrays
    )


def hand_over(module: ModuleType) -> None:
    """Makes each op of one of the backend's modules go to TensorFlow where it must."""
    home = module.__name__.replace("keras_gingham.src", "keras.src.backend.tensorflow")
    for name, op in list(vars(module).items()):
        if inspect.isfunction(op):
            is_helper = op.__module__.endswith(_HELPERS) and module.__name__[-5:] != ".core"
            if not is_helper and not name.startswith("_"):
                setattr(module, name, _on_either(op, home, name))


def _on_either(op: Function, home: str, name: str) -> Function:
    takes_text = is_text if name == "convert_to_tensor" else _is_string_tensor

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if tf is None or not (in_graph() or (args and takes_text(args[0]))):
            return op(*args, **kwargs)
        theirs = getattr(import_module(home), name, None)
        if theirs is None or (name == "convert_to_numpy" and not isinstance(args[0], tf.Tensor)):
            return op(*args, **kwargs)
        if (
            home.endswith(".random")
            and "seed" in (signature := inspect.signature(theirs)).parameters
        ):
            args, kwargs = (), signature.bind(*args, **kwargs).arguments
            if not isinstance(kwargs.get("seed"), int):
                kwargs["seed"] = _SeedsInGraph(kwargs.get("seed"))
        ours, frame = trees.split((args, kwargs), (Tensor, TensorLike))
        args, kwargs = frame.fill(map(_constant, ours))
        return theirs(*args, **kwargs)

    return call


class Live:
    """A variable that a pipeline reads anew for each element, as it would one of TensorFlow's."""

    cell: Cell

    def read_in_graph(self) -> Any:
        cell = self.cell
        value = tf.numpy_function(cell.numpy, [], cell.type.dtype.name)
        return tf.ensure_shape(value, cell.type.shape)


def _constant(x: Any) -> Any:
    if isinstance(x, Live) and in_graph():
        return x.read_in_graph()
    with at_once():
        value = x.numpy()
    return tf.constant(value)


class _SeedsInGraph(SeedGenerator):
    """A new seed for each element of a dataset, in a sequence that one of our generators starts."""

    def __init__(self, ours: SeedGenerator | None) -> None:
        with at_once():
            self._start = hash(tuple(draw_seed(ours).tolist())) % 2**31

    def next(self, ordered: bool = True) -> Any:
        return tf.random.uniform([2], 0, 2**31 - 1, tf.int32, seed=self._start)


def _is_string_tensor(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype == tf.string


def is_text(x: Any) -> bool:
    """Whether `x` is a string, or a list, array or TensorFlow tensor of them."""
    while isinstance(x, list | tuple) and x:
        x = x[0]
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "SU" or (x.dtype == object and x.size > 0 and is_text(x.flat[0]))
    return isinstance(x, str | bytes) or (tf is not None and _is_string_tensor(x))


def standardize_text(on_arrays: Function, layer: Any, text: Any) -> Any:
    """The result of a `TextVectorization`'s callable `standardize`.

    On this backend Keras gives it a NumPy array, through `on_arrays`. But most are written for
    TensorFlow's tensors, and a pipeline has nothing else.
    """
    if not in_graph():
        try:
            return on_arrays(text)
        except (TypeError, AttributeError):
            return layer._standardize(tf.convert_to_tensor(text, tf.string))
    text = tf.convert_to_tensor(text, tf.string)
    try:
        return layer._standardize(text)
    except (TypeError, AttributeError, NotImplementedError):  # it is written for NumPy after all
        return tf.ensure_shape(tf.numpy_function(on_arrays, [text], tf.string), text.shape)
