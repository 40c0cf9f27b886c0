"""Plan -> where its temporary buffers live.

Two may share memory if their lives do not overlap, or if one replaces the other in a launch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gingham.compiler.integers import ceil_div
from gingham.compiler.kernel.ir import StagedKernel
from gingham.compiler.kernel.routine import Routine
from gingham.compiler.plan.rows import keeps_to_rows
from gingham.compiler.plan.steps import (
    Buffer,
    Launch,
    Loop,
    Plan,
    Repeat,
    Slot,
    Step,
    nested,
    touched,
    walk,
)


def lifetimes(plan: Plan) -> dict[Buffer, tuple[int, int]]:
    """The first and last step, in `walk` order, that needs each temporary; oldest first."""
    spans: dict[Buffer, tuple[int, int]] = {}
    now = 0

    def visit(steps: Sequence[Step]) -> None:
        nonlocal now
        for step in steps:
            start = now = now + 1
            for buffer in touched(step):
                spans[buffer] = spans.get(buffer, (now,))[0], now
            visit(nested(step))
            if isinstance(step, Loop | Repeat):  # what it found there, every pass needs
                for buffer in (x for inner in walk([step]) for x in touched(inner)):
                    if spans[buffer][0] <= start:
                        spans[buffer] = spans[buffer][0], now

    visit(plan.steps)
    windows = [x for step in walk(plan.steps) if isinstance(step, Loop) for x in step.windows]
    fixed = {*plan.inputs, *plan.outputs, *windows}
    return {x: span for x, span in spans.items() if x not in fixed and x.data is None}


def arena(
    plan: Plan, alignment: int, hosts: Mapping[Buffer, Buffer] | None = None
) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in one block of memory, and the size of the block.

    The largest are placed first, each as low as it fits: small ones cannot then split a gap.
    `hosts` is what `in_place` gives, if that is known.
    """
    spans = lifetimes(plan)
    hosts = in_place(plan, spans) if hosts is None else hosts
    for guest, host in hosts.items():  # in order, so each host ends with its last guest
        spans[host] = spans[host][0], spans.pop(guest)[1]
    buffers = sorted(spans, key=lambda x: -x.type.nbytes)
    firsts, lasts = np.array([spans[x] for x in buffers], np.int64).reshape(-1, 2).T
    sizes = np.array([ceil_div(x.type.nbytes, alignment) * alignment for x in buffers], np.int64)
    starts = np.zeros_like(sizes)
    for n, size in enumerate(sizes):
        rivals = np.flatnonzero((firsts[:n] <= lasts[n]) & (lasts[:n] >= firsts[n]))
        rivals = rivals[np.argsort(starts[rivals])]
        gap_starts = np.maximum.accumulate(np.append(0, starts[rivals] + sizes[rivals]))
        fits = np.append(starts[rivals] - gap_starts[:-1] >= size, True)
        starts[n] = gap_starts[np.argmax(fits)]
    offsets = dict(zip(buffers, starts.tolist(), strict=True))
    offsets |= {guest: offsets[host] for guest, host in hosts.items()}
    return offsets, int((starts + sizes).max(initial=0))


def in_place(plan: Plan, spans: dict[Buffer, tuple[int, int]]) -> dict[Buffer, Buffer]:
    """Results that replace an operand at its last use, each with the first owner of that memory.

    In a loop or a branch both must live only there: a loop's next pass may need any other.
    """
    hosts: dict[Buffer, Buffer] = {}
    for now, step, block in _launches_in_blocks(plan.steps, 1):
        lives = {x: spans[x.buffer] for x in step.slots if x.buffer in spans}
        own = {x: life for x, life in lives.items() if life[0] in block and life[1] in block}
        writes = step.writes
        dying = [x for x, (_, last) in own.items() if last == now and x.buffer not in writes]
        for new in (x for x, (first, _) in own.items() if first == now and x.buffer in writes):
            if old := next((x for x in dying if _may_replace(step, new, x)), None):
                dying.remove(old)
                hosts[new.buffer] = hosts.get(old.buffer, old.buffer)
    return hosts


def _launches_in_blocks(steps: Sequence[Step], now: int) -> Iterator[tuple[int, Launch, range]]:
    """Each with its time, as `lifetimes` counts it, and the times of the body that it stands in."""
    lengths = [len([*walk([step])]) for step in steps]
    block = range(now, now + sum(lengths))
    for step, length in zip(steps, lengths, strict=True):
        if isinstance(step, Launch):
            yield now, step, block
        else:
            yield from _launches_in_blocks(nested(step), now + 1)
        now += length


def _may_replace(launch: Launch, new: Slot, old: Slot) -> bool:
    """Whether the launch can write `new` over `old`, which it is the last to use."""
    kernel = launch.kernel
    if isinstance(kernel, Routine):
        return False
    numbers = launch.slots.index(new), launch.slots.index(old)
    first = next(n for n, x in enumerate(kernel.stages) if numbers[0] in x.buffers)
    stage, a, b = kernel.stages[first], new.buffer.type, old.buffer.type
    accesses = (x for x in stage.accesses if x.buffer in numbers)
    is_elementwise = (  # each point touches only its own element, at the same place in both
        not (stage.reductions or stage.is_scatter)
        and stage.points == math.prod(a.shape) == math.prod(b.shape)
        and (new.offset, a.dtype.itemsize) == (old.offset, b.dtype.itemsize)
        and len({(x.offset, x.shift) for x in accesses}) == 1
    )
    if not is_elementwise or not isinstance(kernel, StagedKernel):
        return is_elementwise
    stages = [replace(launch, kernel=x) for x in kernel.stages]
    return not any(numbers[1] in x.buffers for x in kernel.stages[first + 1 :]) and all(
        keeps_to_rows(x, y.buffer, kernel.outer) for x in stages for y in (new, old)
    )
