"""Subgraphs of an FX graph, each compiled once for every device and set of sizes that it meets."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import fx

from gingham import ops
from gingham.backends.device import Device, Storage
from gingham.graph import dtypes
from gingham.graph.movement import Identity
from gingham.graph.node import Graph, Node, Type, ancestors
from gingham.runtime import choice
from gingham.runtime.templates import MOST_BYTES, Families, weight
from gingham.support.locks import Lock
from gingham.support.sized_cache import SizedCache
from gingham.torch.adapters import InputAdapter, OutputAdapter, adapt_inputs, unshared
from gingham.torch.buffer_pool import CACHED_PROGRAMS, BufferPool
from gingham.torch.interop import as_array
from gingham.torch.lowering import SEED, Lowering, base_of
from gingham.torch.passes import Passes, Roles, compile_passes
from gingham.torch.sizes import Bindings, Sizes, binder, traced
from gingham.torch.values import Value
from gingham.tracing import dispatch
from gingham.tracing.trace import Trace, suspended


class Subgraph(NamedTuple):
    """Consecutive nodes of an FX graph, with their inputs and outputs."""

    inputs: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    outputs: Sequence[Any]  # nodes, or constants such as None
    updates: Sequence[tuple[fx.Node, fx.Node]] = ()  # outputs, each with the input that it replaces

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


class Saved(NamedTuple):
    """What a forward pass leaves for its backward one."""

    passes: Passes
    storages: list[Storage]


_static: WeakSet[Families[Passes]] = WeakSet()  # those of the subgraphs that have no sizes


class CompiledSubgraph:
    """A callable subgraph, with a cache of its specialisations."""

    def __init__(
        self, forward: Subgraph, weights: Collection[fx.Node], backward: Backward | None = None
    ) -> None:
        self._pools: Sequence[BufferPool] = ()
        self._bind = binder(forward.inputs)
        examples = map(traced, forward.inputs)
        self._numbers = [n for n, x in enumerate(examples) if not isinstance(x, torch.Tensor)]
        # Dynamo leaves a size open once it has changed, so a static graph may show its first value.
        relatives = _static.copy() if self._numbers else ()  # Dynamo's lock is held
        self._families = Families[Passes](
            CACHED_PROGRAMS, relatives=relatives, subject="A graph of torch.compile"
        )
        if not self._numbers:
            _static.add(self._families)
        self._specialise = partial(Specialisation, forward, weights, backward, self._families)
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
        if (pools := found.pools) != self._pools:  # only one program keeps spare memory
            for pool in self._pools:
                pool.clear()
            self._pools = pools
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
        families: Families[Passes],
        device: Device,
        bindings: Bindings,
        *numbers: Any,
    ) -> None:
        self.device = device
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
            results = (*self._outputs.results, *checks)
            tangents = self._lower_backward(backward, lowering, trace) if backward else {}
            outputs = (*results, *(self._gradients.results if backward else ()))
            used = set(ancestors(outputs))
            given = [x for x in (*adapters, trace.node(seed)) if x in used]
        self._inputs = [adapters[x] for x in given if x in adapters]
        self._tangents = {x: adapter for x, adapter in tangents.items() if x in used}
        self._is_random = len(given) > len(self._inputs)
        stay = {base_of(x) for x in backward.saved.values()} if backward else set()
        unchanging = [n for n, x in enumerate(self._inputs) if inputs[x.position] in stay]
        step = Graph((*given, *self._tangents), outputs)
        donations = self._donations(forward) if device.shares_host_memory else ()
        self._overwritten = [old for _, old in donations]
        roles = Roles(len(given), len(results), frozenset(unchanging), donations)
        make = partial(compile_passes, device, roles, len(step.inputs))
        self._passes, self.nbytes = families.serve(step, device, roles, make), weight(step.nodes)

    def _donations(self, forward: Subgraph) -> tuple[tuple[int, int], ...]:
        """The results that are written into PyTorch's own memory, as a cache's new state is."""
        adapters = {forward.inputs[x.position]: x for x in self._inputs}
        updates = {y: adapters[x] for y, x in forward.updates if x in adapters}
        return tuple(
            (n, self._inputs.index(x)) for n, x in self._outputs.overwrite(updates).items()
        )

    @property
    def pools(self) -> Sequence[BufferPool]:
        return self._passes.program.pools

    def _lower_backward(
        self, pass_: Backward, lowering: Lowering, trace: Trace
    ) -> dict[Node, InputAdapter]:
        """Lower the backward pass, and return the adapters of its tangents."""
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
        return tangents

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Any], Saved]:
        """Run the forward pass. Returns its outputs, and the saved state for `backward`."""
        storages = [adapter.send(arguments, self.device) for adapter in self._inputs]
        if self._overwritten:
            storages = unshared(self._inputs, storages, self._overwritten)
        if self._is_random:
            words = torch.randint(1 << 32, SEED.shape, device="cpu")
            storages.append(self.device.upload(as_array(words).astype(SEED.dtype)))
        passes = self._passes()
        results, saved = passes.forward(storages)
        count = len(self._outputs.results)
        if self._errors:
            passed = results[count].read(Type((len(self._errors),), dtypes.BOOL))
            if not passed.all():
                error = self._errors[int(passed.argmin())]
                raise type(error)(*error.args)
        return self._outputs.deliver(arguments, results[:count]), Saved(passes, saved)

    def backward(self, saved: Saved, arguments: Sequence[Any]) -> list[Any]:
        """Run the backward pass on the state that `forward` saved. Returns the gradients."""
        tangents = [adapter.send(arguments, self.device) for adapter in self._tangents.values()]
        return self._gradients.deliver(arguments, saved.passes.backward(saved.storages, tangents))
