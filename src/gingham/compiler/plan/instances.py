"""A plan with sizes -> its instance for one shape, in which only the kernels still have them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gingham.compiler.plan.steps import (
    Branch,
    Buffer,
    HostStep,
    Launch,
    Loop,
    Plan,
    Repeat,
    Slot,
    Step,
)
from gingham.graph.sizes import Binding


class Instance(dict[Buffer, Buffer]):
    """The instance's buffer for each of the plan's, and as `plan`, the instance itself."""

    def __init__(self, plan: Plan, value: Binding) -> None:
        self._value = value
        self.plan = Plan(self._all(plan.inputs), self._all(plan.outputs), self._steps(plan.steps))

    def __missing__(self, buffer: Buffer) -> Buffer:
        self[buffer] = Buffer(buffer.type.bound(self._value), buffer.data)
        return self[buffer]

    def _all(self, buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
        return tuple(self[x] for x in buffers)

    def _steps(self, steps: Sequence[Step]) -> list[Step]:
        return [*map(self._step, steps)]

    def _step(self, step: Step) -> Step:
        match step:
            case Launch(kernel, slots, origin):
                bound = [Slot(self[buffer], self._value(offset)) for buffer, offset in slots]
                return Launch(kernel, tuple(bound), origin)
            case Loop(length, _, windows, body):
                windows = {self[window]: self[whole] for window, whole in windows.items()}
                steps = self._steps(body)
                return replace(step, length=self._value(length), windows=windows, body=steps)
            case Repeat(flag, body):
                return Repeat(self[flag], self._steps(body))
            case Branch(flag, if_true, if_false):
                return Branch(self[flag], self._steps(if_true), self._steps(if_false))
        types = tuple(x.bound(self._value) for x in step.input_types)
        return HostStep(step.op, types, self._all(step.inputs), self._all(step.outputs))
