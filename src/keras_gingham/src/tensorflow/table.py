"""The table of TensorFlow's functions that Gingham has, and the choice of a side for each call.

A call is ours if an argument is, unless TensorFlow is tracing a pipeline. Any other goes to
TensorFlow's own function, untouched.

A row takes the place of its function's public names. TensorFlow's dispatchers would not do: they
are asked only about the types of the arguments, and many ops have none. But `tf.random.normal` in
a compiled step takes only numbers, and a watched tensor has TensorFlow's own type.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf
from keras.src.backend.common import KerasTensor

from gingham.graph import dtypes
from gingham.support.imports import after_import
from gingham.tracing import trace, trees
from gingham.tracing.compiled import fused
from gingham.tracing.conversion import as_tensor
from keras_gingham.src.tensorflow import pipelines
from keras_gingham.src.tensorflow.crossing import is_foreign, is_ours

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

# An argument is converted as its parameter is annotated: `Tensor`, `DType` or `Static`.
Static: TypeAlias = Any  # a shape, an axis or a count, as Python's numbers in nested lists

_FAMILIES = ("arrays", "control", "image", "legacy", "linalg", "math", "nn", "random")
_LEGACY = "keras.src.legacy.backend"
_PUBLIC = ("tensorflow._api.", "keras._tf_keras.", _LEGACY)
_QUESTIONS = {"is_tensor", "K.dtype"}  # whose answers are not tensors
# Arguments that say how to compute, and not what.
_HINTS = {"name", "validate_indices", "parallel_iterations", "swap_memory", "infer_shape"}
_HINTS |= {"a_is_sparse", "b_is_sparse", "optimize", "shape_invariants", "strict"}


@dataclass(frozen=True)
class Row:
    function: Function
    in_any_trace: bool  # whether it is ours while we trace, whatever its arguments
    by_position: bool  # whether its parameters are TensorFlow's first, under any names


ROWS: dict[str, Row] = {}  # by name: "math.exp" is tf.math.exp, and "K.mean" is Keras 2's


def row(*names: str, in_any_trace: bool = False) -> Callable[[F], F]:
    """Adds a function to the table. Its parameters have TensorFlow's names and defaults."""

    def add(function: F) -> F:
        ROWS.update(dict.fromkeys(names, Row(function, in_any_trace, by_position=False)))
        return function

    return add


def same(prefix: str, functions: dict[str, Function]) -> None:
    """Adds ops whose operands are those of TensorFlow's function, in order."""
    ROWS.update({prefix + name: Row(op, False, by_position=True) for name, op in functions.items()})


def static(value: Any) -> Static:
    """`value` with each tensor in it as Python's numbers. None may depend on a step's inputs."""
    if isinstance(value, list | tuple | range | tf.TensorShape):
        return [static(x) for x in value]
    if hasattr(value, "numpy"):
        value = value.numpy()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def as_dtype(dtype: Any) -> dtypes.DType:
    return dtypes.as_dtype(tf.as_dtype(dtype).name)


def unsupported(function: str, option: str, value: Any) -> TypeError:
    return TypeError(f"Gingham has {function}, but not with {option}={value!r}. Use keras.ops.")


def install() -> None:
    for family in _FAMILIES:
        import_module(f"keras_gingham.src.tensorflow.rows.{family}")
    _replace_rows(tf, "")
    after_import(_LEGACY, lambda: _replace_rows(sys.modules[_LEGACY], "K."))


def _replace_rows(home: ModuleType, prefix: str) -> None:
    routers = {}
    for name, entry in ROWS.items():
        if name.startswith("K.") == bool(prefix):
            try:
                theirs = operator.attrgetter(name.removeprefix(prefix))(home)
            except AttributeError:  # this release lacks it
                continue
            routers[theirs] = _router(name, entry, theirs)
    replace(routers)


def replace(new: dict[Any, Any]) -> None:
    """Puts each value in the place of its key, under every public name that the key has."""
    by_identity = {id(old): x for old, x in new.items()}
    for name, module in list(sys.modules.items()):
        if name == "tensorflow" or name.startswith(_PUBLIC):
            for key, member in list(vars(module).items()):
                if id(member) in by_identity:
                    setattr(module, key, by_identity[id(member)])
        if name.startswith("tensorflow._api.v2."):
            # Or `import tensorflow.nn` would run the module's file again, and undo all this.
            sys.modules[name.replace("._api.v2", "")] = module


def _router(name: str, entry: Row, theirs: Function) -> Function:
    ours = functools.cache(lambda: _adapted(name, entry, theirs))  # most are never called

    @functools.wraps(theirs)
    def route(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if is_ours(given) or (entry.in_any_trace and trace.current()):
            if not pipelines.in_graph() and not any(map(is_foreign, given)):
                return ours()(*args, **kwargs)
        elif name not in _QUESTIONS and any(
            isinstance(x, KerasTensor) for x in trees.leaves(given)[0]
        ):
            from keras_gingham.src.tensorflow.symbolic import TensorFlowOp

            return TensorFlowOp(name)(*args, **kwargs)
        return theirs(*args, **kwargs)

    return route


def _adapted(name: str, entry: Row, theirs: Function) -> Function:
    """The row's function, taking the arguments of TensorFlow's."""
    title = name if name.startswith("K.") else f"tf.{name}"
    signature, parameters = inspect.signature(theirs), inspect.signature(entry.function).parameters
    names = list(parameters)
    if entry.by_position:
        required = [p for p in parameters.values() if p.default is p.empty]
        names = list(signature.parameters)[: len(required)]
    converters: dict[str, Function] = {"Tensor": as_tensor, "DType": as_dtype, "Static": static}
    kinds = [str(p.annotation).removesuffix(" | None") for p in parameters.values()]

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for key, value in bound.arguments.items():
            is_open = signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD
            for option, x in value.items() if is_open else [(key, value)]:
                default = signature.parameters[key].default
                is_default = x is default or (isinstance(x, int | float | str) and x == default)
                if not (option in names or option in _HINTS or is_default):
                    raise unsupported(title, option, x)
        bound.apply_defaults()
        given = bound.arguments | bound.kwargs
        values = [given.get(key) for key in names]
        pairs = zip(kinds, values, strict=False)
        return entry.function(
            *[
                converters[kind](x) if kind in converters and x is not None else x
                for kind, x in pairs
            ]
        )

    return call if entry.in_any_trace else fused(call)
