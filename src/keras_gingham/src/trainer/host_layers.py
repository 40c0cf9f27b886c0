"""Layers that only TensorFlow can run: text, lookups and hashing.

A functional or sequential model is cut after the last of them. The front runs on the host, as a
TensorFlow function, and gives the numbers that the compiled step of the body takes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras.src import tree

from gingham import activity
from keras_gingham.src.tensorflow import pipelines

_MODULES = ("text_vectorization", "index_lookup", "hashing", "hashed_crossing")
_HOMES = {f"keras.src.layers.preprocessing.{name}" for name in _MODULES}


def is_host_layer(layer: Any) -> bool:
    return any(kind.__module__ in _HOMES for kind in type(layer).__mro__)


def within(operation: Any) -> list[Any]:
    """The outermost host layers in a model, a layer or an op."""
    if pipelines.tf is None:  # making one imports TensorFlow
        return []
    if is_host_layer(operation):
        return [operation]
    found = [x for layer in getattr(operation, "_layers", ()) for x in within(layer)]
    return list({id(layer): layer for layer in found}.values())


def count(layers: list[Any]) -> None:
    for layer in layers:
        activity.count_host_op(type(layer).__name__)


@dataclass(frozen=True)
class Halves:
    front: Callable[[Any], list[Any]]  # from the model's input to the body's
    body: Any  # a model that shares the other layers


def cut(model: Any, training: bool) -> Halves | None:
    """The model's two halves, or None if it has no graph or its front would need a gradient."""
    from keras.src.models import Functional, Sequential

    graph = model._functional if type(model).call is Sequential.call else model
    if getattr(type(graph), "call", None) is not Functional.call:
        return None
    nodes = [
        node for depth in sorted(graph._nodes_by_depth) for node in graph._nodes_by_depth[depth]
    ]
    early: dict[int, Any] = {}
    for node in nodes:  # from the outputs back
        if node.is_input or within(node.operation) or id(node) in early:
            early |= {id(x): x for x in (node, *node.parent_nodes)}
    made = {id(x) for node in early.values() for x in node.outputs}
    read = [x for node in nodes if id(node) not in early for x in node.input_tensors]
    border = list({id(x): x for x in read if id(x) in made}.values())
    ops = [node.operation for node in early.values() if not node.is_input]
    layers = [op for op in ops if hasattr(op, "weights")]
    if any(layer.trainable_weights for layer in layers) or any(
        id(y) in made for y in graph.outputs
    ):
        return None
    front = Functional(graph._inputs_struct, border)
    run = pipelines.as_graph(lambda x: tree.flatten(front(x, training=training)))

    def run_front(x: Any) -> list[Any]:
        count(layers)
        return list(run(x))

    return Halves(run_front, Functional(border, graph._outputs_struct))
