"""Ops whose results have shapes that depend on the data. NumPy computes them, as host ops."""

from __future__ import annotations

import numpy as np

from gingham.graph.dtypes import Array
from gingham.onnx.operators.table import lowers


@lowers("NonZero", on_host=True)
def nonzero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64, order="C")


@lowers("Compress", on_host=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@lowers("Unique", on_host=True)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    _, first, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    numbers = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return np.take(x, first[order], axis), *[y.astype(np.int64) for y in numbers]


@lowers("NonMaxSuppression", on_host=True)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    overlap: Array | None = None,
    least_score: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, kept = (high - low).prod(-1), []
    for batch, label in np.ndindex(scores.shape[:2]):
        row = scores[batch, label]
        left = np.argsort(-row, kind="stable")
        left = left if least_score is None else left[row[left] > least_score.item()]
        for _ in range(min(len(left), 0 if most is None else most.item())):
            best, left = left[0], left[1:]
            kept.append((batch, label, best))
            ends = np.minimum(high[batch, left], high[batch, best])
            shared = np.maximum(ends - np.maximum(low[batch, left], low[batch, best]), 0).prod(-1)
            ratio = shared / (areas[batch, left] + areas[batch, best] - shared)
            left = left[~(ratio > (0 if overlap is None else overlap.reshape(())))]
            if not len(left):
                break
    return np.array(kept, np.int64).reshape(-1, 3)
