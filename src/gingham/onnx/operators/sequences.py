"""Sequences and optionals. They exist only while tracing, as lists and None."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gingham import ops
from gingham.graph.dtypes import Array
from gingham.onnx.graphs import Context, Subgraph
from gingham.onnx.operators.shapes import pieces_of
from gingham.onnx.operators.table import lowers
from gingham.onnx.values import Operand, Value, integers, library, tensor
from gingham.tracing.tensor import Tensor


@lowers("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@lowers("SequenceConstruct")
def construct(*items: Value) -> list[Value]:
    return list(items)


@lowers("SequenceLength")
def length(items: Value) -> Array:
    return np.array(len(items), np.int64)


@lowers("SequenceAt")
def at(items: Value, position: Array) -> Value:
    return items[position.item()]


@lowers("SequenceInsert")
def insert(items: Value, item: Value, position: Array | None = None) -> list[Value]:
    place = len(items) if position is None else position.item()
    if abs(place) > len(items):
        raise IndexError("The position is outside the sequence.")
    return [*items[:place], item, *items[place:]]


@lowers("SequenceErase")
def erase(items: Value, position: Array | None = None) -> list[Value]:
    rest = list(items)
    del rest[-1 if position is None else position.item()]
    return rest


@lowers("SplitToSequence")
def split(
    x: Operand, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis = normalize_axis_index(axis, x.ndim)
    if split is not None and split.ndim:
        return pieces_of(x, axis, integers(split))
    size, each = x.shape[axis], 1 if split is None else split.item()
    pieces = pieces_of(x, axis, [min(each, size - start) for start in range(0, size, each)])
    return (
        pieces if keepdims or split is not None else [library(y).squeeze(y, axis) for y in pieces]
    )


@lowers("ConcatFromSequence")
def concatenate(items: Value, *, axis: int, new_axis: int = 0) -> Tensor:
    return (ops.stack if new_axis else ops.concatenate)([*map(tensor, items)], axis)


@lowers("SequenceMap", folds=False)
def mapped(*inputs: Value, body: Subgraph, context: Context) -> tuple[list[Value], ...]:
    columns = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rows = [context.call(body, arguments) for arguments in zip(*columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(len(body.outputs)))


@lowers("Optional")
def optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@lowers("OptionalHasElement")
def has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@lowers("OptionalGetElement")
def element(x: Value) -> Value:
    if x is None:
        raise ValueError("The optional is empty.")
    return x
