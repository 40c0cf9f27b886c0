"""`If`, `Loop` and `Scan`.

A loop whose values keep their shapes is compiled. Any other raises `NotKnown` while it is traced,
and is then called again outside a trace, to run its body one pass at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from gingham import ops
from gingham.graph import dtypes
from gingham.graph.dtypes import Array
from gingham.onnx.graphs import Context, NotKnown, Subgraph
from gingham.onnx.operators.table import lowers
from gingham.onnx.values import Value, is_known, tensor
from gingham.ops.creation import MOST_POSITIONS, positions
from gingham.tracing import trace
from gingham.tracing.tensor import Tensor

_TRUE = np.array(True)


@lowers("If", folds=False)
def branch(
    condition: Array, *, then_branch: Subgraph, else_branch: Subgraph, context: Context
) -> tuple[Value, ...]:
    return tuple(context.call(then_branch if condition.item() else else_branch, []))


def _tensors(values: Sequence[Value], like: Sequence[Tensor] | None = None) -> list[Tensor]:
    """The values as tensors that a compiled loop can carry, with the types of `like`."""
    if any(x is None or isinstance(x, list) for x in values):
        raise NotKnown
    found = [*map(tensor, values)]
    if like is not None and [x.type for x in found] != [x.type for x in like]:
        raise NotKnown
    return found


def _stacked(rows: Sequence[Sequence[Value]], body: Subgraph, count: int) -> list[Value]:
    """The last `count` outputs of every pass, stacked."""
    if not rows:
        return [np.zeros((0, *shape), dtype) for shape, dtype in body.declared[::-1][:count][::-1]]
    return [ops.stack([*map(tensor, column)]) for column in zip(*rows, strict=True)]


@lowers("Loop", folds=False)
def loop(
    trips: Value, going: Value, *start: Value, body: Subgraph, context: Context
) -> tuple[Value, ...]:
    going, count = _TRUE if going is None else going, len(start)
    if trace.current():
        gathers = len(body.outputs) > 1 + count
        return (_counted_loop if gathers else _while_loop)(trips, going, start, body, context)
    carried, rows = list(start), []
    for n in itertools.count() if trips is None else range(trips.item()):
        if not going.item():
            break
        arguments: Any = [np.array(n, np.int64), *carried]
        number, *carried = optree.tree_map(tensor, arguments)
        going, *results = context.call(body, [number, _TRUE, *carried])
        carried = results[:count]
        rows.append(results[count:])
    return *carried, *_stacked(rows, body, len(body.outputs) - 1 - count)


def _while_loop(
    trips: Value, going: Value, start: Sequence[Value], body: Subgraph, context: Context
) -> tuple[Tensor, ...]:
    limit = None if trips is None else tensor(trips).reshape(())

    def step(state: list[Tensor]) -> list[Tensor]:
        number, _, *carried = state
        going, *results = context.call(body, [number, _TRUE, *carried])
        return [number + 1, tensor(going).reshape(()), *_tensors(results, like=carried)]

    def goes_on(state: list[Tensor]) -> Tensor:
        return state[1] if limit is None else state[1] & (state[0] < limit)

    first = [ops.zeros((), dtypes.INT64), tensor(going).reshape(()), *_tensors(start)]
    return tuple(ops.while_loop(goes_on, step, first)[2:])


def _counted_loop(
    trips: Value, going: Value, start: Sequence[Value], body: Subgraph, context: Context
) -> tuple[Tensor, ...]:
    """A loop that stacks outputs, which can be compiled only if its length is known."""
    if not (is_known(trips) and is_known(going) and going and 0 < trips.item() <= MOST_POSITIONS):
        raise NotKnown

    def step(carried: list[Tensor], number: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = context.call(body, [number.astype(dtypes.INT64), _TRUE, *carried])
        if not (is_known(going) and going):
            raise NotKnown
        return _tensors(results[: len(start)], like=carried), _tensors(results[len(start) :])

    carried, stacks = ops.scan(step, _tensors(start), positions((trips.item(),)))
    return *carried, *stacks


@lowers("Scan", since=9, folds=False)
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    context: Context,
) -> tuple[Tensor, ...]:
    count = len(operands) - num_scan_inputs
    carried, sequences = list(operands[:count]), []
    for x, axis, backwards in itertools.zip_longest(
        operands[count:], scan_input_axes, scan_input_directions
    ):
        x = ops.moveaxis(x, axis or 0, 0)
        sequences.append(ops.flip(x, 0) if backwards else x)

    def step(carried: list[Tensor], slices: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = context.call(body, [*carried, *slices])
        return _tensors(results[:count], carried if trace.current() else None), _tensors(
            results[count:]
        )

    if trace.current():
        carried, stacks = ops.scan(step, carried, sequences)
    else:
        rows = []
        for slices in zip(*sequences, strict=True):
            carried, row = step(carried, slices)
            rows.append(row)
        stacks = _stacked(rows, body, len(body.outputs) - count)
    for y, axis, backwards in itertools.zip_longest(
        stacks, scan_output_axes, scan_output_directions
    ):
        carried.append(ops.moveaxis(ops.flip(y, 0) if backwards else y, 0, axis or 0))
    return tuple(carried)
