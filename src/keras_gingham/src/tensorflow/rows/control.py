"""Branches, loops and custom gradients. In a trace they are ours, since their bodies may be."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gingham import ops
from gingham.tracing import control, trace, trees
from gingham.tracing.conversion import as_tensor
from keras_gingham.src.stateless import carrying_variables
from keras_gingham.src.tensorflow import pipelines, table
from keras_gingham.src.tensorflow.crossing import is_ours
from keras_gingham.src.tensorflow.table import Static, row, unsupported

Function = Callable[..., Any]

_their_custom_gradient, _TheirArray = tf.custom_gradient, tf.TensorArray


@row("cond", "compat.v1.cond", in_any_trace=True)
def cond(pred: Any, true_fn: Function, false_fn: Function) -> Any:
    if not trace.is_compiling() or not is_ours(pred):
        return true_fn() if pred else false_fn()
    with carrying_variables():
        return ops.cond(as_tensor(pred), true_fn, false_fn)


@row("while_loop", in_any_trace=True)
def while_loop(cond: Function, body: Function, loop_vars: Any, maximum_iterations: Static) -> Any:
    """It is unrolled for as long as Python can tell that it goes on, as with a counter."""

    def step(state: Any) -> Any:
        new = body(*state)
        return type(state)(new if isinstance(new, list | tuple) else [new])

    state, left = loop_vars, maximum_iterations
    while left is None or left > 0:
        goes_on = cond(*state)
        if trace.is_compiling() and is_ours(goes_on):
            with carrying_variables():
                return ops.while_loop(lambda state: cond(*state), step, state, left)
        if not goes_on:
            break
        state, left = step(state), left and left - 1
    return state


@row("map_fn", "compat.v1.map_fn", in_any_trace=True)
def map_fn(fn: Function, elems: Any, dtype: Any, fn_output_signature: Any) -> Any:
    return _scan(lambda _, x: ((), fn(x)), (), elems, reverse=False)


@row("vectorized_map", in_any_trace=True)
def vectorized_map(fn: Function, elems: Any, fallback_to_while_loop: bool) -> Any:
    with carrying_variables():
        return control.vectorized_map(fn, elems)


@row("scan", in_any_trace=True)
def scan(fn: Function, elems: Any, initializer: Any, reverse: bool) -> Any:
    def step(total: Any, x: Any) -> tuple[Any, Any]:
        return (total := fn(total, x)), total

    if initializer is not None:
        return _scan(step, initializer, elems, reverse)
    terms = as_tensor(elems)[:: -1 if reverse else 1]
    totals = ops.concatenate([terms[:1], _scan(step, terms[0], terms[1:], reverse=False)])
    return totals[:: -1 if reverse else 1]


def _scan(step: Function, start: Any, elems: Any, reverse: bool) -> Any:
    with carrying_variables():
        return ops.scan(step, start, elems, reverse=reverse)[1]


@functools.wraps(_their_custom_gradient)
def custom_gradient(f: Function | None = None) -> Any:
    if f is None:
        return custom_gradient
    theirs = _their_custom_gradient(f)

    @ops.custom_gradient
    def ours(*args: Any, **kwargs: Any) -> tuple[Any, Function]:
        result, backward = f(*args, **kwargs)
        if "variables" in inspect.signature(backward).parameters:
            raise unsupported("tf.custom_gradient", "a gradient that takes", "variables")
        return result, lambda g: backward(*g) if isinstance(g, list | tuple) else backward(g)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        if pipelines.in_graph() or not is_ours(args):
            return theirs(*args, **kwargs)
        found, frame = trees.split(args, (tf.Tensor,))
        return ours(*frame.fill(map(as_tensor, found)), **kwargs)

    return call


class TensorArray:
    """`tf.TensorArray` outside a pipeline: a list, whose indices Python must be able to see."""

    def __new__(cls, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        is_theirs = pipelines.in_graph() or dtype == tf.string
        return _TheirArray(dtype, *args, **kwargs) if is_theirs else super().__new__(cls)

    def __init__(
        self, dtype: Any, size: Any = None, dynamic_size: Any = None, *_: Any, **__: Any
    ) -> None:
        self.dtype, self.dynamic_size = tf.as_dtype(dtype), bool(dynamic_size)
        self._items: list[Any] = [None] * int(0 if size is None else size)

    def write(self, index: Any, value: Any, name: str | None = None) -> TensorArray:
        if self.dynamic_size:
            self._items += [None] * (int(index) + 1 - len(self._items))
        self._items[int(index)] = tf.convert_to_tensor(value, self.dtype)
        return self

    def read(self, index: Any, name: str | None = None) -> Any:
        item = self._items[int(index)]
        return (
            tf.zeros_like(next(x for x in self._items if x is not None)) if item is None else item
        )

    def unstack(self, value: Any, name: str | None = None) -> TensorArray:
        self._items = tf.unstack(value)
        return self

    def stack(self, name: str | None = None) -> Any:
        return tf.stack([self.read(n) for n in range(len(self._items))])

    def concat(self, name: str | None = None) -> Any:
        return tf.concat([self.read(n) for n in range(len(self._items))], 0)

    def size(self, name: str | None = None) -> Any:
        return tf.constant(len(self._items))


table.replace({_their_custom_gradient: custom_gradient, _TheirArray: TensorArray})
