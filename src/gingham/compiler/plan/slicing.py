"""Launches -> launches and loops: a huge, short-lived tensor is made and used one slice at a time.

Attention's scores are such a tensor when predicting, and their gradient is when training. Both grow
with the square of the length, while what is made of them grows only with the length:

    dp = do @ v.T                      for each sequence:
    ds = p * (dp - sum(p * dp))   ->       the same, with room for one sequence's dp and ds
    dq = ds @ k
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, cast

from gingham.compiler.kernel.ir import Kernel
from gingham.compiler.plan import launches
from gingham.compiler.plan.steps import Buffer, Launch, Loop, Plan, Slot, Step, is_flat
from gingham.compiler.target import Target
from gingham.graph.node import Type
from gingham.graph.sizes import common_factor, estimating

SLICES_IN_HUGE = 8  # a slice is meant to be this much smaller than the least that counts as huge
MOST_SHORTFALL = 16  # of a slice below that size, where the extent has no better divisor
MOST_LAUNCHES = 32  # in one loop, which keeps the search linear in the depth of a model
LEAST_GAIN = 2  # times the size of the loop's results, which might have overwritten the tensor


@estimating()
def slice_huge_tensors(plan: Plan, target: Target) -> Plan:
    uses = plan.uses()

    def block(steps: Sequence[Step]) -> Iterator[Step]:
        for are_launches, group in groupby(steps, is_flat):
            run = cast("list[Launch]", [*group])
            yield from _in_slices(run, uses, target.huge_bytes) if are_launches else run

    return plan.rewritten(block) if any(x.type.nbytes >= target.huge_bytes for x in uses) else plan


def _in_slices(
    run: Sequence[Launch], uses: Counter[Buffer], huge_bytes: float
) -> Iterator[Launch | Loop]:
    done, own = 0, Counter(buffer for launch in run for buffer, _ in launch.slots)
    needed_outside = {buffer for buffer in own if uses[buffer] > own[buffer]}
    for span, slicing in _best_spans(run, _lives(run, needed_outside), huge_bytes):
        yield from run[done : span.start]
        yield slicing.loop()
        done = span.stop
    yield from run[done:]


def _lives(run: Sequence[Launch], needed_outside: Collection[Buffer]) -> dict[Buffer, range]:
    lives: dict[Buffer, range] = {}
    for now, launch in enumerate(run):
        for buffer, _ in launch.slots:
            if buffer not in needed_outside:
                lives[buffer] = range(lives[buffer].start if buffer in lives else now, now + 1)
    return lives


def _best_spans(
    run: Sequence[Launch], lives: Mapping[Buffer, range], huge_bytes: float
) -> Iterable[tuple[range, _Slicing]]:
    """A span is the life of a huge tensor. It grows by the life of each one that is born in it."""
    best: dict[int, tuple[range, _Slicing]] = {}  # by their start
    last = range(0)
    for life in (life for x, life in lives.items() if x.type.nbytes >= huge_bytes):
        span = range(last.start, max(last.stop, life.stop)) if life.start in last else life
        if span == last or len(span) > MOST_LAUNCHES:
            continue
        own = run[span.start : span.stop]
        temporaries = {x for launch in own for x in launch.writes if x in lives}
        inner = {x for x in temporaries if lives[x][0] in span and lives[x][-1] in span}
        if slicing := _slicing(own, inner, huge_bytes / SLICES_IN_HUGE):
            last = span
            if slicing.is_worthwhile:
                best[span.start] = span, slicing
    return best.values()


class _Cut(NamedTuple):
    """A launch and one of its parallel indices, along which every buffer only moves on."""

    launch: Launch
    along: int
    steps: Mapping[Buffer, int]  # elements for each step of that index

    @property
    def extent(self) -> int:
        return self.launch.flat.extents[self.along]

    def first_slice(self, count: int) -> Kernel:
        extents = [*self.launch.flat.extents]
        extents[self.along] //= count
        return replace(self.launch.flat, extents=tuple(extents))

    def stride(self, buffer: Buffer, count: int) -> int:
        return self.steps[buffer] * self.extent // count

    def stays_in_slice(self, buffer: Buffer, count: int) -> bool:
        kernel, stride = self.first_slice(count), self.stride(buffer, count)
        accesses = ((x, self.launch.slots[cast(int, x.buffer)]) for x in kernel.accesses)
        return all(
            x.shift is None and (x.offset + slot.offset).always_within(stride, kernel.extents)
            for x, slot in accesses
            if slot.buffer is buffer
        )


def _cut(launch: Launch) -> _Cut | None:
    """Along the outermost index of its largest buffer."""
    kernel = launch.flat
    _, largest = max(
        ((launch.slots[cast(int, x.buffer)].buffer, x.offset) for x in kernel.accesses),
        key=lambda access: access[0].type.nbytes,
    )
    along = max(largest.indices, key=largest.coefficient, default=kernel.rank)
    steps = kernel.steps_along(along)
    if along >= kernel.rank or kernel.is_scatter or steps is None:
        return None
    return _Cut(launch, along, {x.buffer: steps[n] for n, x in enumerate(launch.slots)})


class _Slicing(NamedTuple):
    cuts: Sequence[_Cut]
    slices: int
    spared: Mapping[Buffer, int]  # elements in a slice of each tensor that is never whole

    @property
    def is_worthwhile(self) -> bool:
        results = {x for cut in self.cuts for x in cut.launch.writes} - self.spared.keys()
        largest = max((x.type.nbytes for x in self.spared), default=0)
        return largest >= LEAST_GAIN * sum(x.type.nbytes for x in results)

    def loop(self) -> Loop:
        scratch = {x: _flat(x, size) for x, size in self.spared.items()}
        windows: dict[tuple[Buffer, int], Buffer] = {}

        def part(whole: Buffer, stride: int) -> Buffer:
            if whole in scratch or not stride:
                return scratch.get(whole, whole)
            return windows.setdefault((whole, stride), _flat(whole, stride))

        body = []
        for cut in self.cuts:
            slots: dict[Hashable, Slot] = {
                n: Slot(part(x, cut.stride(x, self.slices)), offset)
                for n, (x, offset) in enumerate(cut.launch.slots)
            }
            body.append(launches.bind(cut.first_slice(self.slices), slots, cut.launch.origin))
        return Loop(self.slices, False, {x: whole for (whole, _), x in windows.items()}, body)


def _flat(like: Buffer, size: int) -> Buffer:
    return Buffer(Type((size,), like.type.dtype))


def _slicing(
    span: Sequence[Launch], inner: Collection[Buffer], slice_bytes: float
) -> _Slicing | None:
    """None unless each slice of the span needs only what the same slice has made."""
    cuts: list[_Cut] = []
    users: dict[Buffer, list[_Cut]] = defaultdict(list)
    for cut in map(_cut, span):
        if cut is None:
            return None
        cuts.append(cut)
        for buffer in cut.steps:
            users[buffer].append(cut)
    largest = max((x.type.nbytes for x in inner), default=1)
    most = math.gcd(*[common_factor(cut.extent) for cut in cuts])
    count = most // _most_at_once(most, int(most * slice_bytes / largest))
    weights = {x for cut in cuts for x, step in cut.steps.items() if not step}
    reread = sum(x.type.nbytes for x in weights)  # by each slice
    if count == 1 or largest / count < max(reread, slice_bytes / MOST_SHORTFALL):
        return None

    # Slices change the order of a buffer's reads and writes, those of a donated operand included.
    # That is harmless if each user keeps to the same slice of it, or if it has only one user.
    spared = {}
    for buffer in (x for cut in cuts for x in cut.launch.writes):
        stride, *others = {cut.stride(buffer, count) for cut in users[buffer]}
        if not others and all(cut.stays_in_slice(buffer, count) for cut in users[buffer]):
            if buffer in inner:
                spared[buffer] = stride
        elif len(users[buffer]) > 1:
            return None
    return _Slicing(cuts, count, spared)


def _most_at_once(extent: int, limit: int) -> int:
    return next((n for n in range(min(limit, extent), 1, -1) if extent % n == 0), 1)
