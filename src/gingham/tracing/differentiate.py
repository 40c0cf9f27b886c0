"""`grad` and its relatives: trace the function, then differentiate the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gingham.graph import dtypes
from gingham.graph.calls import CustomGradient, FailedGradient, GradientRule, or_zeros
from gingham.graph.contraction import broadcast, full, sum_to
from gingham.graph.gradient import Checkpoint, backpropagate
from gingham.graph.movement import Identity
from gingham.graph.node import Graph, Node, ancestors
from gingham.support.callers import warn_user
from gingham.tracing import dispatch, trace, trees
from gingham.tracing.cell import Cell, Variable
from gingham.tracing.compiled import fused
from gingham.tracing.control import assign_first
from gingham.tracing.conversion import as_tensor
from gingham.tracing.tensor import Tensor

_UNCONNECTED = (
    "The function given to grad does not use its argument, so the gradient is zero. grad sees only "
    "what is computed inside the function. For values computed before it, use gingham.GradientTape."
)


class UnconnectedWarning(UserWarning):
    """A gradient is zero because the result does not depend on the argument at all."""


def stop_gradient(x: Any) -> Tensor:
    """The value of `x`, through which no gradient flows."""
    return dispatch.apply(Identity(stops_gradient=True), as_tensor(x))


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradient of the sum of `function`'s result.

    It takes `function`'s arguments, and differentiates by the one at `argnums`; a sequence of
    positions gives a tuple of gradients. An argument may be nested, and may hold variables: those
    are differentiated wherever the function reads them. With `has_aux`, `function` returns
    `(result, extras)`, and the new function returns `(gradient, extras)`.
    """

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = value_and_grad(function, argnums, has_aux)(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function returns `(what function returned, gradient)`."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @fused
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= n < len(args) for n in positions):
            raise ValueError(f"grad: argnums={argnums}, but there are {len(args)} arguments.")
        if len({n % len(args) for n in positions}) < len(positions):
            raise ValueError(f"grad: argnums={argnums} names an argument twice.")

        def call(*chosen: Any) -> Any:
            replaced = {n % len(args): x for n, x in zip(positions, chosen, strict=True)}
            return function(*[replaced.get(n, x) for n, x in enumerate(args)], **kwargs)

        value, sources, structure = _watch(call, [args[n] for n in positions])
        active = _active()
        result = active.node(as_tensor(_result(value, has_aux)))
        for node in (result, *sources):
            if not dtypes.is_float(node.dtype):
                raise TypeError(f"grad needs floats to go in and come out, not {node.type}.")
        if sources and set(sources).isdisjoint(ancestors([result])):
            warn_user(_UNCONNECTED, UnconnectedWarning)
        found = or_zeros(backpropagate([result], [full(result.type, 1)], sources), sources)
        gradients = structure.unflatten(map(active.wrap, found))
        return value, gradients[0] if isinstance(argnums, int) else tuple(gradients)

    return both


@fused
def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`function(*primals)` and its derivative along `tangents`: a Jacobian-vector product.

    `tangents` has a leaf for each leaf of `primals`. With `has_aux`, `function` returns
    `(result, extras)`, and the extras come third. It is computed as the gradient of the gradient,
    which is linear in its seed.
    """
    value, sources, _ = _watch(function, list(primals))
    active = _active()
    results, structure = trees.tensors(_result(value, has_aux))
    outputs = [active.node(y) for y in results]
    given = zip(trees.leaves(list(tangents))[0], sources, strict=True)
    directions = [broadcast(active.node(as_tensor(t, x.dtype)), x.shape) for t, x in given]
    seeds = [Identity()(full(y.type)) for y in outputs]
    pulled = or_zeros(backpropagate(outputs, seeds, sources), sources)
    pushed = map(active.wrap, or_zeros(backpropagate(pulled, directions, seeds), seeds))
    both = structure.unflatten(results), structure.unflatten(pushed)
    return (*both, value[1]) if has_aux else both


def _result(value: Any, has_aux: bool) -> Any:
    """What is to be differentiated, out of all that the function returned."""
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(f"With has_aux, the function must return (result, extras), not {value!r}.")
    return value[0] if has_aux else value


def _active() -> trace.Trace:
    """The open trace, where the caller knows that there is one."""
    active = trace.current()
    assert active is not None
    return active


def _watch(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, list[Node], Any]:
    """Calls `function`, and returns its value, a node for each argument leaf, and their nesting.

    The nodes are new, so that nothing computed earlier can depend on them.
    """
    active = _active()
    leaves, structure = trees.leaves(arguments)
    cells = {x.cell: Identity()(active.read(x.cell)) for x in leaves if isinstance(x, Variable)}
    earlier: dict[Cell, Node | None] = {cell: active.writes.get(cell) for cell in cells}
    sources = [
        cells[x.cell] if isinstance(x, Variable) else Identity()(active.node(as_tensor(x)))
        for x in leaves
    ]
    pairs = zip(leaves, sources, strict=True)
    passed = [x if isinstance(x, Variable) else active.wrap(node) for x, node in pairs]
    active.writes.update(cells)
    outer, active.watched = active.watched, [*active.watched, *sources]
    try:
        return function(*structure.unflatten(passed)), sources, structure
    finally:
        active.watched = outer
        for cell, before in earlier.items():
            if active.writes[cell] is cells[cell]:  # the function did not assign it
                del active.writes[cell]
                active.writes.update({cell: before} if before is not None else {})


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator that gives a function a gradient of the caller's own.

    `function(*args)` returns `(result, backward)`, and the decorated function returns `result`.
    `backward(upstream)` gives each array argument's gradient, or None for it. Nothing else that the
    function reads gets a gradient.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays, frame = trees.split(args)
        arguments = [as_tensor(x) for x in arrays]
        result, backward = function(*frame.fill(arguments), **kwargs)
        if not trace.current():
            return result
        results, structure = trees.tensors(result)
        saved: dict[Node, Tensor] = {}
        rule: GradientRule
        try:
            with trace.Trace() as inner:
                upstream = [inner.parameter(y.type) for y in results]
                given = backward(structure.unflatten(upstream))
                pairs = zip(_for_each_array(given, frame, len(arguments)), arguments, strict=True)
                outputs = tuple(_fitted(inner, gradient, x) for gradient, x in pairs)
        except Exception as error:
            rule = FailedGradient(len(results), error)
        else:
            saved = inner.captured | {node: cell.read() for cell, node in inner.reads.items()}
            graph = Graph((*map(inner.node, upstream), *saved), outputs)
            rule = CustomGradient(len(results), graph)
        return structure.unflatten(
            dispatch.build(rule.unpack, *results, *arguments, *saved.values())
        )

    return call


def _for_each_array(gradients: Any, frame: trees.Frame, count: int) -> list[Any]:
    """What a custom backward function returned, as one gradient for each array argument."""
    found = trees.leaves(gradients, none_is_leaf=True)[0]
    if len(found) == frame.structure.num_leaves:  # it has one for the other arguments too
        others = {position for position, _, _ in frame.others}
        found = [gradient for n, gradient in enumerate(found) if n not in others]
    if len(found) != count:
        raise ValueError(f"A custom gradient gave {len(found)} gradients for {count} arguments.")
    return found


def _fitted(inner: trace.Trace, gradient: Any, argument: Tensor) -> Node:
    """A custom gradient as a node of its argument's shape and dtype. None gives zeros."""
    if gradient is None:
        return full(argument.type)
    node = inner.node(as_tensor(gradient, argument.dtype))
    return sum_to(
        node + full(argument.type) if node.shape != argument.shape else node, argument.shape
    )


def remat(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with rematerialisation: its inner values are recomputed for the gradient.

    The new function takes and returns the same, and needs less memory for a backward pass.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not trace.current():
            return function(*args, **kwargs)
        with trace.Trace() as inner:
            results, frame = trees.split(function(*args, **kwargs), (Tensor,))
            outputs = (*inner.writes.values(), *map(inner.node, results))
        operands = inner.captured | {node: cell.read() for cell, node in inner.reads.items()}
        forward = Graph(tuple(operands), outputs)
        rule = Checkpoint(len(outputs), forward)
        values = dispatch.build(lambda *x: rule.unpack(*forward.inline(x), *x), *operands.values())
        return frame.fill(assign_first(list(inner.writes), values))

    return call
