"""Binding kernels to buffers, and passes that rewrite a plan one launch at a time.

A bound kernel has as few indices as will do, and its buffers are numbered and counted from their
first access. So two layers of one shape, or two slices of one tensor, share a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, wraps

from gingham.compiler.kernel import arithmetic
from gingham.compiler.kernel.boxes import coalesced
from gingham.compiler.kernel.builder import Access, reindexed
from gingham.compiler.kernel.ir import Kernel, Load, Store
from gingham.compiler.kernel.unrolling import unroll_reductions
from gingham.compiler.plan.steps import Buffer, Launch, Loop, Plan, Slot, Step, is_flat
from gingham.compiler.target import Target
from gingham.graph.affine import Affine
from gingham.graph.node import Type
from gingham.graph.sizes import Size, common_factor, typical

REMEMBERED_KERNELS = 512  # by each pass

Pass = Callable[[Plan, Target], Plan]


def bind(kernel: Kernel, slots: Mapping[Hashable, Slot], origin: str = "") -> Launch:
    """The launch of a kernel whose buffers are the keys of `slots`."""
    kernel = coalesced(reindexed(kernel, kernel.extents, kernel.rank, {}))
    if kernel.reductions and not kernel.serial:
        kernel = unroll_reductions(kernel)
    bases: dict[Buffer, int] = {}

    def numbered(access: Access) -> Access:
        buffer, start = slots[access.buffer]
        base = bases.setdefault(buffer, start + access.offset.constant)
        offset = access.offset + (start - base)
        return access._replace(buffer=list(bases).index(buffer), offset=offset)

    code = tuple(numbered(x) if isinstance(x, Load) else x for x in kernel.code)
    bound = replace(kernel, code=code, stores=tuple(map(numbered, kernel.stores)))
    return Launch(bound, tuple(map(Slot._make, bases.items())), origin)


def each_launch(rule: Callable[[Launch, Target], Sequence[Step]]) -> Pass:
    """The pass that replaces each launch by `rule`'s steps. The rule sees each kernel only once."""

    @lru_cache(REMEMBERED_KERNELS)
    def example(kernel: Kernel, target: Target) -> tuple[Launch, Sequence[Step]] | None:
        launch = Launch(kernel, tuple(Slot(Buffer(Type((), x))) for x in kernel.buffers.values()))
        steps = rule(launch, target)
        return None if steps[0] is launch else (launch, steps)

    @wraps(rule)
    def run(plan: Plan, target: Target) -> Plan:
        def block(steps: Sequence[Step]) -> Iterator[Step]:
            for step in steps:
                if is_flat(step) and (found := example(step.flat, target)):
                    yield from _like(step, *found)
                else:
                    yield step

        return plan.rewritten(block)

    return run


def _like(launch: Launch, example: Launch, steps: Sequence[Step]) -> list[Step]:
    """The steps that replace `example`, moved to the buffers of another launch of its kernel."""
    slots = {old.buffer: new for old, new in zip(example.slots, launch.slots, strict=True)}

    def moved(slot: Slot) -> Slot:
        buffer, start = slots.setdefault(slot.buffer, Slot(replace(slot.buffer)))
        return Slot(buffer, start + slot.offset)

    def moved_step(step: Step) -> Step:
        if isinstance(step, Launch):
            return Launch(step.kernel, tuple(map(moved, step.slots)), launch.origin)
        assert isinstance(step, Loop)
        windows = {}
        for window, whole in step.windows.items():
            home, start = moved(Slot(whole))
            slots[window] = Slot(replace(window), start)
            windows[slots[window].buffer] = home
        return replace(step, windows=windows, body=[*map(moved_step, step.body)])

    return [*map(moved_step, steps)]


def copy(source: Buffer, target: Buffer) -> list[Launch]:
    size = math.prod(source.type.shape)
    load = Load(0, Affine.of(0), arithmetic.in_memory(source.type.dtype))
    kernel = Kernel((size,), 1, (load,), (Store(1, Affine.of(0), 0),))
    return [bind(kernel, {0: Slot(source), 1: Slot(target)})] if size else []


def even_run(extent: int, longest: int) -> int:
    """A divisor of the extent, if one is nearly as long as is allowed, or else that length."""
    longest, factor = min(longest, typical(extent)), common_factor(extent)
    return next((n for n in range(longest, longest // 2, -1) if factor % n == 0), longest)


def whole_runs(extent: int, length: int) -> tuple[int, int]:
    """As `divmod`, except that a remainder that changes with the shape is never zero."""
    is_ragged = isinstance(extent, Size) and common_factor(extent) % length
    whole = (extent - 1) // length if is_ragged else extent // length
    return whole, extent - whole * length
