"""`keras.ops.core`: conversion, control flow, gradients and updates."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham import ops
from gingham.graph.dtypes import Shape
from gingham.tracing import control, differentiate, trace, trees
from gingham.tracing.compiled import fused
from gingham.tracing.tensor import Tensor
from keras_gingham.src.ops.conversion import convert_arrays, convert_to_numpy, convert_to_tensor
from keras_gingham.src.stateless import carrying_variables

__all__ = [
    "associative_scan",
    "cast",
    "cond",
    "convert_to_numpy",
    "convert_to_tensor",
    "custom_gradient",
    "fori_loop",
    "grad",
    "is_tensor",
    "map",
    "remat",
    "scan",
    "scatter",
    "scatter_update",
    "shape",
    "slice",
    "slice_update",
    "stop_gradient",
    "switch",
    "unstack",
    "vectorized_map",
    "while_loop",
]

Function = Callable[..., Any]


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor)


def shape(x: Any) -> Shape:
    return tuple(x.shape) if hasattr(x, "shape") else convert_to_tensor(x).shape


def cast(x: Any, dtype: Any) -> Tensor:
    return convert_to_tensor(x, dtype)


def scatter(indices: Any, values: Any, shape: Any) -> Tensor:
    return ops.scatter(convert_to_tensor(indices), convert_to_tensor(values), shape)


def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    x = convert_to_tensor(inputs)
    return ops.scatter_update(x, convert_to_tensor(indices), cast(updates, x.dtype), reduction)


def slice(inputs: Any, start_indices: Any, shape: Any) -> Tensor:
    return ops.slice(convert_to_tensor(inputs), start_indices, shape)


def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    x = convert_to_tensor(inputs)
    return ops.slice_update(x, start_indices, cast(updates, x.dtype))


def unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    pieces = list(ops.unstack(convert_to_tensor(x), axis=axis))
    if num not in (None, len(pieces)):
        raise ValueError(f"unstack: num={num}, but axis {axis} has size {len(pieces)}.")
    return pieces


def cond(pred: Any, true_fn: Function, false_fn: Function) -> Any:
    if not trace.is_compiling() or not isinstance(pred, trees.ARRAYS):
        return true_fn() if convert_to_numpy(pred) else false_fn()
    with carrying_variables():
        return control.cond(
            pred, lambda: convert_arrays(true_fn()), lambda: convert_arrays(false_fn())
        )


def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """An index out of range picks the nearest branch."""
    position = index if isinstance(index, int) else convert_to_tensor(index, "int32")

    def among(low: int, high: int) -> Any:
        middle = (low + high) // 2
        if middle == low:
            return branches[low](*convert_arrays(operands))
        return cond(position < middle, lambda: among(low, middle), lambda: among(middle, high))

    return among(0, len(branches))


@fused
def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: bool | int = 1,
) -> tuple[Any, Any]:
    """`unroll` is only a hint, and the compiler needs none."""
    if not callable(f):
        raise TypeError(f"`f` should be a callable. Received: f={f}")
    if not isinstance(unroll, bool) and not (isinstance(unroll, int) and unroll >= 1):
        raise ValueError(f"`unroll` must be an positive integer or boolean, not {unroll!r}.")
    if xs is None and length is None:
        raise ValueError("Got no `xs` to scan over and `length` not provided.")
    with carrying_variables():
        return control.scan(f, convert_arrays(init), convert_arrays(xs), length, reverse)


def map(f: Function, xs: Any) -> Any:
    return scan(lambda _, x: ((), f(x)), (), xs)[1]


@fused
def vectorized_map(function: Function, elements: Any) -> Any:
    with carrying_variables():
        return control.vectorized_map(function, convert_arrays(elements))


def associative_scan(f: Function, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    if not callable(f):
        raise TypeError(f"`f` should be a callable. Received: f={f}")
    return ops.associative_scan(f, convert_arrays(elems), reverse=reverse, axis=axis)


def while_loop(
    cond: Function, body: Function, loop_vars: Any, maximum_iterations: Any = None
) -> Any:
    is_many = isinstance(loop_vars, tuple | list)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        new = body(*state)
        return tuple(new) if is_many and isinstance(new, tuple | list) else (new,)

    start = convert_arrays(tuple(loop_vars) if is_many else (loop_vars,))
    loop = control.while_loop if trace.is_compiling() else _loop_in_python
    with carrying_variables():
        end = loop(lambda state: cond(*state), step, start, maximum_iterations)
    return end if is_many else end[0]


def _loop_in_python(cond: Function, body: Function, state: Any, most: Any) -> Any:
    """Under an eager tape too, where the loop then has a gradient whatever its length."""
    state, count = trees.leaves(state)[1].unflatten(trees.tensors(state)[0]), 0
    while (most is None or count < most) and cond(state):
        state, count = body(state), count + 1
    return state


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any) -> Any:
    """It has a gradient if the bounds are known while tracing."""

    def step(index: Tensor, value: Any) -> tuple[Tensor, Any]:
        return index + 1, body_fun(index, value)

    start = convert_to_tensor(lower), init_val
    if all(isinstance(bound, int | np.integer) for bound in (lower, upper)):
        steps = max(0, int(upper) - int(lower))
        return scan(lambda state, _: (step(*state), None), start, length=steps)[0][1]
    return while_loop(lambda index, _: index < upper, step, start)[1]


def stop_gradient(variable: Any) -> Any:
    leaves, structure = trees.leaves(variable)
    return structure.unflatten([differentiate.stop_gradient(convert_to_tensor(x)) for x in leaves])


def grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """As on JAX, `f` is given a variable's value. `gingham.grad` follows the variable itself."""
    positions = [argnums] if isinstance(argnums, int) else argnums

    def gradient(*args: Any, **kwargs: Any) -> Any:
        chosen = {n % len(args) for n in positions if args}
        values = [convert_arrays(x) if n in chosen else x for n, x in enumerate(args)]
        return differentiate.grad(f, argnums)(*values, **kwargs)

    return gradient


def custom_gradient(f: Function) -> Function:
    """The backward function may be `grad(upstream)` or `grad(*args, upstream)`."""

    @differentiate.custom_gradient
    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Function]:
        result, backward = f(*args, **kwargs)
        upstream = inspect.signature(backward).parameters.get("upstream")
        if upstream is not None and upstream.kind is upstream.KEYWORD_ONLY:
            return result, lambda gradient: backward(*args, upstream=gradient)
        return result, backward

    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*convert_arrays(args), **kwargs)

    return call


def remat(f: Function) -> Function:
    @functools.wraps(f, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        with carrying_variables():
            return differentiate.remat(f)(*args, **kwargs)

    return call
