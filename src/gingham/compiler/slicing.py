"""Launches -> launches and loops: a huge, short-lived tensor is made and used one slice at a time.

Attention's scores are such a tensor when predicting, and their gradient is when training. Both grow
with the square of the length, while what is made of them grows only with the length:

    dp = do @ v.T                      for each sequence:
    ds = p * (dp - sum(p * dp))   ->       the same, with room for one sequence's dp and ds
    dq = ds @ k
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from gingham.compiler import launches
from gingham.compiler.kernel import Kernel
from gingham.compiler.plan import Buffer, Launch, Loop, Slot
from gingham.graph.node import Type

SLICES_IN_HUGE = 8  # a slice is meant to be this much smaller than the least that counts as huge
LEAST_GAIN = 2  # of the tensor that is spared to the results, which could have replaced it in place


def in_slices(
    run: Sequence[Launch], needed_outside: Collection[Buffer], huge_bytes: float
) -> Iterator[Launch | Loop]:
    lives: dict[Buffer, range] = {}
    for now, launch in enumerate(run):
        for buffer, _ in launch.slots:
            if buffer not in needed_outside and buffer.data is None:
                lives[buffer] = range(lives[buffer].start if buffer in lives else now, now + 1)

    def sliced(span: range) -> _Slicing | None:
        inner = {x for x, life in lives.items() if life.start in span and life[-1] in span}
        return _slicing(run[span.start : span.stop], inner, huge_bytes / SLICES_IN_HUGE)

    spans: dict[int, tuple[range, _Slicing]] = {}  # by their start
    last = range(0)
    for life in (life for x, life in lives.items() if x.type.nbytes >= huge_bytes):
        span = range(last.start, max(last.stop, life.stop)) if life.start in last else life
        if span != last and (slicing := sliced(span)):
            spans[span.start], last = (span, slicing), span

    done = 0
    for span, slicing in spans.values():
        if slicing.is_worthwhile:
            yield from run[done : span.start]
            yield slicing.loop()
            done = span.stop
    yield from run[done:]


class _Cut(NamedTuple):
    """A launch and one of its parallel indices, along which every buffer only moves on."""

    launch: Launch
    along: int
    steps: Mapping[Buffer, int]  # elements for each step of that index

    @property
    def extent(self) -> int:
        return self.launch.kernel.extents[self.along]

    def first_slice(self, count: int) -> Kernel:
        extents = [*self.launch.kernel.extents]
        extents[self.along] //= count
        return replace(self.launch.kernel, extents=tuple(extents))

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
    kernel = launch.kernel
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
        parts = {(x, size): _flat(x, size) for x, size in self.spared.items()}

        def moved(whole: Buffer, stride: int) -> Buffer:
            return parts.setdefault((whole, stride), _flat(whole, stride)) if stride else whole

        body = []
        for cut in self.cuts:
            slots: dict[Hashable, Slot] = {
                n: Slot(moved(x, cut.stride(x, self.slices)), offset)
                for n, (x, offset) in enumerate(cut.launch.slots)
            }
            body.append(launches.bind(cut.first_slice(self.slices), slots, cut.launch.origin))
        windows = {part: whole for (whole, _), part in parts.items() if whole not in self.spared}
        return Loop(self.slices, False, windows, body)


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
    largest = max(x.type.nbytes for x in users if x in inner)
    most = math.gcd(*[cut.extent for cut in cuts])
    count = most // _most_at_once(most, int(most * slice_bytes / largest))
    weights = {x for cut in cuts for x, step in cut.steps.items() if not step}
    if count == 1 or sum(x.type.nbytes for x in weights) > largest / count:  # each slice reads them
        return None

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
