"""`Specimen`: a session that `bench`, `verify` and `payoff` can feed and take apart."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optree

from gingham.backends.device import Device
from gingham.graph import dtypes
from gingham.graph.dtypes import Array, Shape
from gingham.graph.node import Graph
from gingham.onnx.binding import to_host
from gingham.onnx.errors import ModelError
from gingham.onnx.evaluation import Tracer
from gingham.onnx.graphs import NOTHING, NotKnown, Step, Subgraph, all_steps
from gingham.onnx.layouts import sink_transposes
from gingham.onnx.session import InferenceSession
from gingham.onnx.signature import NodeArg
from gingham.onnx.stages import Runner
from gingham.onnx.values import Value, is_known, tensor
from gingham.runtime import choice
from gingham.tracing import dispatch, trace
from gingham.tracing.tensor import Tensor


class NodeResults(NamedTuple):
    """What one node gave on a device and on `reference`, for the same inputs."""

    step: Step
    found: list[Array]
    expected: list[Array]


class Specimen(InferenceSession):
    """A session whose random draws can be repeated."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.restart()
        if odd := [x.name for x in self.get_inputs() if "seq(" in x.type or x.dtype is None]:
            raise ModelError(f"The input {odd[0]!r} is not a tensor, so it cannot be made up.")

    def restart(self) -> None:
        """Makes the next run draw what the first did."""
        self._runner.reseed(0)

    def has_op(self, *parts: str) -> bool:
        """Whether the type of any node has one of these words in it."""
        return any(part in step.op_type for step in all_steps(self._graph) for part in parts)

    @property
    def is_coarse(self) -> bool:
        """Whether it computes with 16 bits or fewer, so that devices may round it apart."""
        arrays: list[Any] = [
            *self._graph.constants.values(),
            *self.get_inputs(),
            *self.get_outputs(),
        ]
        is_narrow = any(x.dtype in dtypes.NARROW_FLOATS for x in arrays)
        return is_narrow or self.has_op("Quantize", "QLinear", "QGemm")

    def is_batch(self, x: NodeArg, axis: int) -> bool:
        """Whether a free axis is the batch: it comes first, or is named as the first input's is."""
        size, leader = x.shape[axis], next(y.shape[0] for y in self.get_inputs() if y.shape)
        return not isinstance(size, int) and (
            not axis or (size == leader and size not in (None, "?"))
        )

    def made_up_feed(self, shapes: Sequence[Shape], seed: int = 0) -> dict[str, Array]:
        """Random floats in [0, 1), and integers that are valid as indices or masks."""
        random, feed = np.random.default_rng(seed), {}
        for x, shape in zip(self.get_inputs(), shapes, strict=True):
            assert x.dtype is not None
            if dtypes.is_float(x.dtype):
                feed[x.name] = np.asarray(random.random(shape, np.float32), x.dtype)
            else:
                most = 256 if x.dtype == dtypes.UINT8 else 2
                feed[x.name] = np.asarray(random.integers(len(shape) < 2, most, shape), x.dtype)
        return feed

    def node_by_node(self, feed: Mapping[str, Array], device: Device) -> Iterator[NodeResults]:
        """Runs each node alone, on `reference` and then with the same inputs on the device.

        A node that is folded is left out, and so is one that is like an earlier one.
        """
        graph, runner, seen = self._graph, Runner(), set[Hashable]()
        state = {self._inputs[name][1]: tensor(x) for name, x in feed.items()}
        for position, step in enumerate(graph.steps):
            outputs = tuple(y for y in step.outputs if y != NOTHING)
            alone = Subgraph((), outputs, [step], graph.constants)
            given = {x: state[x] for x in step.reads if x in state}

            def run(on: Device, alone: Subgraph = alone, given: Any = given) -> list[Value]:
                runner.reseed(0)
                with choice.device(on.id):
                    return runner.run(alone, dict(given), on)

            expected: Any = run(choice.REFERENCE)
            state.update(zip(outputs, expected, strict=True))
            inputs: Any = [given.get(x, graph.constants.get(x)) for x in step.reads]
            types = [(x.shape, x.dtype) for x in optree.tree_leaves(inputs)]
            kind = step.operator.function, repr(step.attributes), *types
            if kind not in seen and not all(map(is_known, optree.tree_leaves(expected))):
                seen.add(kind)
                yield NodeResults(
                    step, *[optree.tree_leaves(to_host(x)) for x in (run(device), expected)]
                )
            state = {x: y for x, y in state.items() if graph.last_reader.get(x, -1) > position}

    def traced(self, feed: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs, as part of the function that is being traced."""
        with trace.Trace() as inner, np.errstate(all="ignore"):
            given = {self._inputs[name][1]: x for name, x in feed.items()}
            arguments = [given.get(x, self._graph.constants.get(x)) for x in self._graph.inputs]
            try:
                results: Any = Tracer({}, tensor(np.zeros(2, np.uint32))).call(
                    self._graph, arguments
                )
            except NotKnown:
                raise ModelError("its shapes or its branches depend on the data") from None
            outputs = tuple(inner.node(tensor(y)) for y in optree.tree_leaves(results))
        graph = sink_transposes(Graph(tuple(inner.captured), outputs))
        return dispatch.build(lambda *nodes: graph.inline(nodes), *inner.captured.values())
