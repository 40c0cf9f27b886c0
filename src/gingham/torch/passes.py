"""A lowered step -> its compiled forward and backward passes, shared among shapes and numbers.

The step is split after its sizes have been left open. Split for each shape, it would save other
values for some shapes than for others, and their passes could not be shared.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gingham.backends.device import Device, Executable, Storage
from gingham.graph.node import Graph
from gingham.graph.sizes import Binding
from gingham.runtime import choice
from gingham.runtime.templates import Bind
from gingham.torch import residency, saving
from gingham.torch.buffer_pool import BufferPool, PooledProgram


class Roles(NamedTuple):
    """How a step's graph divides. Other inputs are tangents, and other outputs gradients."""

    inputs: int
    results: int
    unchanging: frozenset[int]  # the inputs that the backward pass may read again
    donations: tuple[tuple[int, int], ...]  # results, each with the input that it overwrites


class Passes(NamedTuple):
    """The two passes of a step, for one shape."""

    results: int
    kept: Sequence[int]  # the forward pass's arguments that the backward one needs
    tables: Sequence[Storage]
    programs: Sequence[Callable[[], Executable]]
    pools: Sequence[BufferPool]

    def forward(self, inputs: Sequence[Storage]) -> tuple[Sequence[Storage], list[Storage]]:
        """The results, and what is saved for `backward`."""
        arguments = [*inputs, *self.tables]
        outputs = self.programs[0]()(arguments)
        residency.keep_on_device(saved := outputs[self.results :])
        return outputs[: self.results], [*saved, *[arguments[n] for n in self.kept]]

    def backward(self, saved: Sequence[Storage], tangents: Sequence[Storage]) -> Sequence[Storage]:
        return self.programs[1]()([*saved, *tangents])


def compile_passes(
    device: Device, roles: Roles, given: int, step: Graph, is_sized: bool
) -> Bind[Passes]:
    """Compiles a step. Its inputs after the first `given` are tables of constants."""
    inputs, tangents = step.inputs[: roles.inputs], step.inputs[roles.inputs : given]
    tables, gradients = step.inputs[given:], step.outputs[roles.results :]
    split = saving.SplitStep(
        Graph((*inputs, *tables), step.outputs[: roles.results]), Graph((), ()), []
    )
    if gradients:
        unchanging = {*tables, *[inputs[n] for n in roles.unchanging]}
        is_compiled = device is not choice.REFERENCE
        split = saving.split(split.forward, tangents, gradients, unchanging, is_compiled)
    kept = [*map(split.forward.inputs.index, split.kept)]
    forward = PooledProgram(split.forward, device, is_sized, dict(roles.donations))
    halves = forward, PooledProgram(split.backward, device, is_sized)

    def bind(value: Binding, tables: Sequence[Storage]) -> Passes:
        programs = [x.bound(value) for x in halves]
        return Passes(roles.results, kept, tables, programs, [x.pool for x in halves])

    return bind
