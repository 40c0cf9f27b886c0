"""Subgraphs of an FX graph, each compiled once for every device and set of sizes that it meets."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from gingham import ops
from gingham.backends.device import Device, Storage
from gingham.graph import dtypes
from gingham.graph.movement import Identity
from gingham.graph.node import Graph, Node, Type, ancestors
from gingham.runtime import choice, execute
from gingham.runtime.templates import MOST_BYTES, Compile, Templates
from gingham.support.locks import Lock
from gingham.support.sized_cache import SizedCache
from gingham.torch import residency, saving
from gingham.torch.adapters import OutputAdapter, adapt_inputs
from gingham.torch.buffer_pool import CACHED_PROGRAMS, PooledProgram
from gingham.torch.interop import as_array
from gingham.torch.lowering import SEED, Lowering, base_of
from gingham.torch.sizes import Bindings, Sizes, binder, traced
from gingham.torch.values import Value
from gingham.tracing import dispatch
from gingham.tracing.trace import Trace, suspended


class Subgraph(NamedTuple):
    """Consecutive nodes of an FX graph, with their inputs and outputs."""

    inputs: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    outputs: Sequence[Any]  # nodes, or constants such as None

    @staticmethod
    def whole(module: fx.GraphModule) -> Subgraph:
        *nodes, output = module.graph.nodes
        inputs = [x for x in nodes if x.op == "placeholder"]
        return Subgraph(inputs, [x for x in nodes if x.op != "placeholder"], output.args[0])


class Backward(NamedTuple):
    """The backward subgraph of a training step, and how it is tied to the forward one."""

    subgraph: Subgraph
    saved: dict[fx.Node, fx.Node]  # an input here -> the forward node that it stands for
    recomputes: bool  # the user asked for activation checkpoints


class CompiledSubgraph:
    """A callable subgraph, with a cache of its specialisations."""

    def __init__(
        self, forward: Subgraph, weights: Collection[fx.Node], backward: Backward | None = None
    ) -> None:
        self._latest: Specialisation | None = None
        self._bind = binder(forward.inputs)
        examples = map(traced, forward.inputs)
        self._numbers = [n for n, x in enumerate(examples) if not isinstance(x, torch.Tensor)]
        # Specialisations that differ only in their numbers or sizes share machine code.
        compile = Templates(execute.compile_graph, CACHED_PROGRAMS).executable
        self._specialise = partial(Specialisation, forward, weights, backward, compile)
        self._specialisations: SizedCache[Hashable, Specialisation] = SizedCache(
            MOST_BYTES,
            lambda x: x.nbytes,
            "A graph of torch.compile keeps meeting more sizes than it can remember, and lowers "
            "them again. Pad the inputs to fewer shapes.",
        )
        self._lock = Lock()

    def specialised(self, arguments: Sequence[Any]) -> Specialisation:
        """The specialisation for the current device and the sizes of these arguments."""
        numbers = [arguments[n] for n in self._numbers]
        device, bindings = choice.place(), self._bind(arguments)
        key = device, bindings, *map(repr, numbers)
        with self._lock:
            if (found := self._specialisations.get(key)) is None:
                found = self._specialise(device, bindings, *numbers)
                self._specialisations.put(key, found)
        if self._latest and self._latest is not found:
            self._latest.free_spare_memory()
        self._latest = found
        return found

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return self.specialised(arguments).forward(arguments)[0]


class Specialisation:
    """A subgraph, and its backward pass if any, lowered for one device and one set of sizes.

    Both passes are lowered in one trace, so the backward one can use any forward value.
    """

    def __init__(
        self,
        forward: Subgraph,
        weights: Collection[fx.Node],
        backward: Backward | None,
        compile: Compile,
        device: Device,
        bindings: Bindings,
        *numbers: Any,
    ) -> None:
        self.device, self._compile = device, compile
        self._backward = PooledProgram(Graph((), ()), device, compile)
        with suspended(), Trace(reused=True) as trace:
            seed = trace.parameter(SEED)
            lowering = Lowering(Sizes(bindings), seed)
            untensored = [x for x in forward.inputs if not isinstance(traced(x), torch.Tensor)]
            lowering.values.update(zip(untensored, numbers, strict=True))
            inputs = dict(enumerate(forward.inputs))
            adapters = adapt_inputs(inputs, weights, lowering, trace, is_inference=not backward)
            lowering.run(forward.nodes)
            self._outputs = OutputAdapter(forward.outputs, inputs, lowering, trace)
            self._errors = [error for _, error in lowering.checks]
            checks = (
                [trace.node(ops.stack([x for x, _ in lowering.checks]))] if self._errors else []
            )
            graph = Graph((*adapters, trace.node(seed)), (*self._outputs.results, *checks))
            self._first_saved = len(graph.outputs)
            kept: list[Node] = []
            if backward:
                stay = {base_of(x) for x in backward.saved.values()}
                unchanging = {
                    x for x, adapter in adapters.items() if inputs[adapter.position] in stay
                }
                graph, kept = self._add_backward(graph, backward, unchanging, lowering, trace)
        used = {*ancestors(graph.outputs), *kept}
        order = {x: n for n, x in enumerate(x for x in graph.inputs if x in used)}
        self._inputs = [adapters[x] for x in order if x in adapters]
        self._is_random = graph.inputs[-1] in used
        self._kept = [order[x] for x in kept]
        self._forward = PooledProgram(Graph(tuple(order), graph.outputs), device, compile)
        self.nbytes = self._forward.nbytes + self._backward.nbytes

    def _add_backward(
        self, graph: Graph, pass_: Backward, unchanging: set[Node], lowering: Lowering, trace: Trace
    ) -> tuple[Graph, list[Node]]:
        """Lower the backward pass. Returns the new forward graph, and the inputs to keep."""
        for node, source in pass_.saved.items():
            value = lowering.values[source]
            if pass_.recomputes and isinstance(value, Value):
                value = value.with_physical(
                    dispatch.apply(Identity(recomputes=True), value.physical)
                )
            lowering.values[node] = value
        inputs = {n: x for n, x in enumerate(pass_.subgraph.inputs) if x not in pass_.saved}
        tangents = adapt_inputs(inputs, (), lowering, trace)
        lowering.run(pass_.subgraph.nodes)
        self._gradients = OutputAdapter(pass_.subgraph.outputs, inputs, lowering, trace)
        used = set(ancestors(self._gradients.results))
        self._tangents = {x: adapter for x, adapter in tangents.items() if x in used}
        is_compiled = self.device is not choice.REFERENCE
        split = saving.split(
            graph, list(self._tangents), self._gradients.results, unchanging, is_compiled
        )
        self._backward = PooledProgram(split.backward, self.device, self._compile)
        return split.forward, split.kept

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Storage]]:
        """Run the forward pass. Returns its outputs, and the saved state for `backward`."""
        storages = [adapter.send(arguments, self.device) for adapter in self._inputs]
        if self._is_random:
            words = torch.randint(1 << 32, SEED.shape, device="cpu")
            storages.append(self.device.upload(as_array(words).astype(SEED.dtype)))
        results = self._forward(storages)
        residency.keep_on_device(results[self._first_saved :])
        count = len(self._outputs.results)
        if self._errors:
            passed = results[count].read(Type((len(self._errors),), dtypes.BOOL))
            if not passed.all():
                error = self._errors[int(passed.argmin())]
                raise type(error)(*error.args)
        saved = [*results[self._first_saved :], *[storages[n] for n in self._kept]]
        return self._outputs.deliver(arguments, results[:count]), saved

    def free_spare_memory(self) -> None:
        self._forward.pool.clear()
        self._backward.pool.clear()

    def backward(self, saved: Sequence[Storage], arguments: Sequence[Any]) -> list[Any]:
        """Run the backward pass on the state that `forward` saved. Returns the gradients."""
        tangents = [adapter.send(arguments, self.device) for adapter in self._tangents.values()]
        return self._gradients.deliver(arguments, self._backward([*saved, *tangents]))
