"""Tracing a function at several values of its free sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gingham.graph.calls import GradientRule, Result
from gingham.graph.composite import expanded
from gingham.graph.control import bodies, with_bodies
from gingham.graph.dtypes import Array, DType
from gingham.graph.movement import Identity
from gingham.graph.node import Graph, Node, Type, copy_node
from gingham.onnx.export.writer import ExportError
from gingham.tracing import trace
from gingham.tracing.tensor import Tensor

# Probes are far apart, leave every remainder of 8, and avoid the sizes that layers usually have.
BATCHES = (11, 38, 157, 76, 23, 58, 201, 104)
# Tried in order. A model may need its input short, long, or a multiple of some number.
LENGTHS = (
    (131, 270, 409, 188, 343, 226, 477, 312),
    (67, 126, 89, 108, 79, 114, 101, 88),
    (19, 30, 9, 28, 23, 14, 13, 26),
    (160, 352, 224, 416, 288, 544, 608, 736),
    (5, 6, 7, 10, 3, 4, 8, 2),
    (2240, 3360, 5600, 7840, 4480, 6720, 8960, 10080),
    (24_587, 40_006, 31_337, 52_004, 65_551, 28_002, 47_005, 90_008),
)
FEWEST_PROBES, PROBES = 4, 8  # the fewest will do where only the batch is free
MOST_TIED_TRIALS = 256
SHORT, LONG = 23, 4480  # lengths on either side of the usual probes

Axis: TypeAlias = tuple[int, int]  # which input, and which of its axes
Function: TypeAlias = Callable[[list[Tensor]], Mapping[str, Tensor]]


class Spec(NamedTuple):
    """An input. A size of None is free, and all the first axes that are free are the batch."""

    name: str
    shape: tuple[int | None, ...]
    dtype: DType


class Probe(NamedTuple):
    """One trace. The graph's inputs are the function's, and then its weights."""

    graph: Graph
    weights: Sequence[Array]
    names: Sequence[str]  # of the outputs


def probe(function: Function, specs: Sequence[Spec]) -> list[Probe]:
    """The function traced for enough sizes to tell how it depends on them."""
    axes = [(n, a) for n, x in enumerate(specs) for a, size in enumerate(x.shape) if size is None]
    free = [axis for axis in axes if axis[1]]
    errors: list[Exception] = []

    def at(batch: int, lengths: Mapping[Axis, int]) -> Probe:
        sizes = dict.fromkeys(axes, batch) | dict(lengths)
        types = [
            Type(tuple(sizes.get((n, a), size or 0) for a, size in enumerate(x.shape)), x.dtype)
            for n, x in enumerate(specs)
        ]
        return _traced(function, types)

    def attempt(batch: int, lengths: Mapping[Axis, int]) -> Probe | None:
        try:
            return at(batch, lengths)
        except ExportError:
            raise
        except Exception as error:  # a layer may raise anything at a size that it does not take
            errors.append(error)
            return None

    if not free:
        return [at(batch, {}) for batch in BATCHES[: FEWEST_PROBES if axes else 1]]
    # First with all the lengths equal, since some may have to be.
    tied: dict[int, Probe] = {}
    for length in itertools.chain(*LENGTHS):
        if len(tied) < PROBES and (
            found := attempt(BATCHES[len(tied)], dict.fromkeys(free, length))
        ):
            tied[length] = found
    if len(tied) < FEWEST_PROBES:
        raise ExportError(
            f"it runs for too few values of its free sizes ({errors[0]})"
        ) from errors[0]
    lengths = list(tied)

    def can_change(group: Sequence[Axis]) -> bool:
        sizes = dict.fromkeys(free, max(lengths)) | dict.fromkeys(group, min(lengths))
        return attempt(BATCHES[0], sizes) is not None

    groups = list(_groups(free, can_change))
    if len(groups) == 1:
        return list(tied.values())
    apart = []
    for n in range(len(lengths)):
        sizes = {
            x: lengths[(n + g) % len(lengths)] for g, group in enumerate(groups) for x in group
        }
        apart.append(attempt(BATCHES[n], sizes))
    if len(found_apart := [x for x in apart if x]) < FEWEST_PROBES:
        raise ExportError(f"its free sizes depend on each other ({errors[-1]})") from errors[-1]
    return found_apart


def outliers(function: Function, specs: Sequence[Spec]) -> Iterator[tuple[int, Probe]]:
    """Lengths far from the usual probes' that the function takes, each with its trace."""
    most_free = max([x.shape[1:].count(None) for x in specs], default=0)
    # A small image shrinks to one pixel, which changes the ops and not their meaning.
    for length in [SHORT] * (most_free == 1) + [LONG] * (most_free > 0):
        shapes = [
            tuple((length if a else 3) if n is None else n for a, n in enumerate(x.shape))
            for x in specs
        ]
        try:
            found = _traced(function, [*map(Type, shapes, [x.dtype for x in specs])])
        except Exception:  # a layer may raise anything at a size that it does not take
            continue
        yield length, found


def _groups(
    axes: list[Axis], can_change: Callable[[Sequence[Axis]], bool]
) -> Iterator[Sequence[Axis]]:
    """The axes in the smallest groups that can change their size without the others."""
    subsets = (
        x for count in range(1, len(axes) // 2 + 1) for x in itertools.combinations(axes, count)
    )
    left = list(axes)
    for group in itertools.islice((x for x in subsets if set(x) < set(left)), MOST_TIED_TRIALS):
        if can_change(group):
            left = [x for x in left if x not in group]
            yield group
    yield left


@trace.closing
def _traced(function: Function, types: Sequence[Type]) -> Probe:
    with trace.suspended(), trace.Trace(reused=True) as recording:
        parameters = [*map(recording.parameter, types)]
        results = function(parameters)
        outputs = tuple(map(recording.node, results.values()))
    weights = recording.captured | {node: cell.stored() for cell, node in recording.reads.items()}
    graph = _plain(Graph((*map(recording.node, parameters), *weights), outputs))
    used = {*graph.outputs, *[x for node in graph.nodes for x in node.inputs]}
    if any(recording.reads.get(cell) in used for cell in recording.writes):
        raise ExportError(
            "it reads a variable that it changes as it predicts, as a stateful RNN or a seed "
            "generator does, and an ONNX model has no state"
        )
    weights = {node: x for node, x in weights.items() if node in used}
    graph = Graph((*graph.inputs[: len(types)], *weights), graph.outputs)
    return Probe(graph, [*map(np.asarray, weights.values())], list(results))


def _plain(graph: Graph) -> Graph:
    """The graph without what only gradients need, and with its composites spelt out."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Identity):
            return inputs[0]
        if isinstance(node.op, Result) and isinstance(inputs[0].op, GradientRule):
            return inputs[0].inputs[node.op.position]
        if inner := bodies(node):
            return Node(with_bodies(node, [*map(_plain, inner)]), inputs, node.type)
        return copy_node(node, inputs)

    return expanded(graph, lambda op, inputs: None).rewrite(rule)
