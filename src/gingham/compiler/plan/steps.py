"""`Plan`: a graph as launches, loops and branches over buffers. Backends run it in order."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeGuard

from gingham.compiler.kernel.ir import AnyKernel, Kernel
from gingham.graph.calls import HostCall
from gingham.graph.node import Type


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for one tensor. It is an input, an output, a constant, a window, or else temporary."""

    type: Type
    data: bytes | None = None  # of a constant


class Slot(NamedTuple):
    """A kernel's argument. The offset may be negative, where the kernel's guards cover padding."""

    buffer: Buffer
    offset: int = 0  # elements


@dataclass(frozen=True)
class Launch:
    """A kernel with its buffers."""

    kernel: AnyKernel
    slots: tuple[Slot, ...]  # no two share a buffer, but for the operands of a routine
    origin: str = ""  # the layers that it came from

    @property
    def flat(self) -> Kernel:
        """Its kernel, for the passes that come before row fusion."""
        assert isinstance(self.kernel, Kernel), "This pass must come before fuse_rows."
        return self.kernel

    @property
    def writes(self) -> set[Buffer]:
        written = self.kernel.written
        return {slot.buffer for n, slot in enumerate(self.slots) if n in written}


@dataclass(frozen=True)
class Loop:
    """At step `n`, a window starts `n` times its size into its whole, which may be a window too."""

    length: int
    reverse: bool
    windows: dict[Buffer, Buffer]  # window -> whole
    body: Sequence[Step]


@dataclass(frozen=True)
class Repeat:
    """Runs the body for as long as the boolean in `flag` is true."""

    flag: Buffer
    body: Sequence[Step]


@dataclass(frozen=True)
class Branch:
    flag: Buffer
    if_true: Sequence[Step]
    if_false: Sequence[Step]


@dataclass(frozen=True)
class HostStep:
    """Read the inputs, pass them to `op.evaluate`, and write what it returns to the outputs."""

    op: HostCall
    input_types: tuple[Type, ...]  # a buffer's own shape may be another of the same size
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


Step: TypeAlias = Launch | Loop | Repeat | Branch | HostStep


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]  # one that is donated is also an input
    steps: Sequence[Step]
    stable: frozenset[Buffer] = frozenset()  # the inputs that are weights
    # Plans that read only weights. Their outputs are the last of this plan's inputs.
    prologue: tuple[Plan, ...] = ()

    @property
    def launches(self) -> list[Launch]:
        return [step for step in walk(self.steps) if isinstance(step, Launch)]

    def rewritten(self, rule: Callable[[Sequence[Step]], Iterable[Step]]) -> Plan:
        """The plan after `rule` has replaced each list of steps, the innermost first."""

        def inside(step: Step) -> Step:
            if isinstance(step, Branch):
                return Branch(step.flag, block(step.if_true), block(step.if_false))
            return replace(step, body=block(step.body)) if isinstance(step, Loop | Repeat) else step

        def block(steps: Sequence[Step]) -> list[Step]:
            return [*rule([*map(inside, steps)])]

        return replace(self, steps=block(self.steps))

    def uses(self) -> Counter[Buffer]:
        """How many steps name each buffer. One that is no temporary has one use more."""
        steps = [*walk(self.steps)]
        named = [x for step in steps for x in touched(step)]
        windows = [x for step in steps if isinstance(step, Loop) for x in step.windows]
        constants = {x for x in named if x.data is not None}
        return Counter([*named, *self.inputs, *self.outputs, *windows, *constants])

    def __str__(self) -> str:
        names: dict[Buffer, str] = {}

        def listed(buffers: Iterable[Buffer]) -> str:
            return ", ".join(names.setdefault(x, f"%{len(names)}") for x in buffers)

        def lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
            for step in steps:
                match step:
                    case Launch(kernel):
                        yield f"{indent}launch {listed(touched(step))}"
                        yield textwrap.indent(str(kernel), indent + "  ")
                    case Loop(length, _, windows):
                        sliding = f"{listed(windows)} along {listed(windows.values())}"
                        yield f"{indent}loop {length} times, sliding {sliding}"
                    case HostStep(op, _, inputs, outputs):
                        yield f"{indent}host op {op.name} of {listed(inputs)} to {listed(outputs)}"
                    case Repeat(flag) | Branch(flag):
                        word = "if" if isinstance(step, Branch) else "while"
                        yield f"{indent}{word} {listed([flag])}"
                if isinstance(step, Branch):
                    yield from lines(step.if_true, indent + "  ")
                    yield f"{indent}else"
                yield from lines(
                    step.if_false if isinstance(step, Branch) else nested(step), indent + "  "
                )

        head = f"inputs {listed(self.inputs)}; outputs {listed(self.outputs)}"
        once = [x for part in self.prologue for x in ["prologue", *lines(part.steps, "  ")]]
        return "\n".join([head, *once, *lines(self.steps, "")])


def is_flat(step: Step) -> TypeGuard[Launch]:
    """Whether the step launches a kernel of one box, which passes can rewrite."""
    return isinstance(step, Launch) and isinstance(step.kernel, Kernel)


def nested(step: Step) -> Sequence[Step]:
    if isinstance(step, Branch):
        return [*step.if_true, *step.if_false]
    return step.body if isinstance(step, Loop | Repeat) else ()


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, followed by those inside it."""
    for step in steps:
        yield step
        yield from walk(nested(step))


def written(steps: Iterable[Step]) -> Iterator[Buffer]:
    """The buffers that the steps write, through a window or not: once for each writer."""
    for step in steps:
        if isinstance(step, Launch):
            yield from step.writes
        elif isinstance(step, HostStep):
            yield from step.outputs
        windows = step.windows if isinstance(step, Loop) else {}
        yield from (windows.get(x, x) for x in written(nested(step)))


def touched(step: Step) -> Iterable[Buffer]:
    """The buffers that the step itself names."""
    match step:
        case Launch():
            return [slot.buffer for slot in step.slots]
        case Loop():
            return step.windows.values()
        case HostStep():
            return (*step.inputs, *step.outputs)
    return (step.flag,)
