"""The autotuner: a search for a kernel's fastest schedule. A device supplies times and results.

Schedules come in families, which differ in kind: the outputs that a thread keeps, and whether
operands are staged. Each family's most promising member is tried, then the rest of the best family.
A schedule takes the lead only if it is clearly quicker, and its results are right.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import Protocol

from gingham import settings
from gingham.backends import progress
from gingham.backends.gpu.trial import Trial
from gingham.compiler.integers import ceil_div, power_below
from gingham.compiler.kernel.ir import AnyKernel, Kernel
from gingham.compiler.plan.steps import Launch
from gingham.compiler.schedule.gpu import coarsening, dispatch, threads, tiling
from gingham.compiler.schedule.gpu.dispatch import Schedule
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.graph.dtypes import Array
from gingham.support.disk_cache import DiskCache

LEAST_WORK = 1 << 20  # operations; a smaller kernel takes as long as its launch
FAMILIES, MEMBERS = 6, 8  # of tiles, with staging and without
CLEAR_GAIN = 0.97

_cache = DiskCache(settings.cache_dir, "tuned")


class Bench(Protocol):
    """What the tuner needs of a device."""

    def seconds(self, trial: Trial, candidate: Schedule, to_beat: float) -> float:
        """A candidate's time, or infinity if the device cannot run it.

        It need not be exact once it is well over `to_beat`.
        """

    def results(self, trial: Trial, candidate: Schedule) -> Sequence[Array]:
        """The contents of each buffer after one run of a candidate."""


def families(kernel: Kernel, limits: Limits) -> list[list[Schedule]]:
    """The candidate schedules, grouped by family. The very first is the default."""
    return _tile_families(kernel, limits) if kernel.gemm else _thread_families(kernel, limits)


def _tile_families(kernel: Kernel, limits: Limits) -> list[list[Schedule]]:
    kinds = []
    for stages_tiles in (limits.stages_tiles, not limits.stages_tiles):
        alike: dict[tuple[int, int], list[Schedule]] = {}
        for tile in tiling.ranked(
            tiling.Problem.of(kernel), replace(limits, stages_tiles=stages_tiles)
        ):
            alike.setdefault((tile.m.each, tile.n.each), []).append(tile)
        kinds.append([family[:MEMBERS] for family in alike.values()][:FAMILIES])
    return [family for pair in itertools.zip_longest(*kinds) for family in pair if family]


def _thread_families(kernel: Kernel, limits: Limits) -> list[list[Schedule]]:
    default = coarsening.choose(kernel, limits)
    smaller = replace(limits, group_size=power_below(limits.group_size // 4))
    others = [replace(limits, units=n) for n in (4 * limits.units, ceil_div(limits.units, 4))]
    kinds = [default, *coarsening.wide_columns(kernel), *coarsening.choices(kernel)]
    return [
        [threads.choose(kernel, x, how) for x in (limits, smaller, *others)]
        for how in dict.fromkeys([*kinds, coarsening.Coarsening()])
    ]


def _is_tunable(kernel: Kernel) -> bool:
    """Whether a kernel is large enough to tune, and no address depends on its data."""
    is_plain = all(x.shift is None for x in kernel.accesses)
    return is_plain and dispatch.work(kernel) >= LEAST_WORK


class Tuner:
    """Tunes kernels within GINGHAM_TUNE's budget, and caches the winners under `identity`.

    Later runs use them, with or without a budget.
    """

    def __init__(self, id: str, identity: object, limits: Limits, bench: Bench) -> None:
        self._id, self._identity, self._limits, self._bench = id, identity, limits, bench
        self._spent = 0.0  # seconds

    def winners(self, launches: Sequence[Launch]) -> dict[AnyKernel, Schedule]:
        distinct = dict.fromkeys(launch.kernel for launch in launches)
        kernels = [x for x in distinct if isinstance(x, Kernel) and _is_tunable(x)]
        if kernels and settings.tuning_seconds() > self._spent:
            self._tune_all(sorted(kernels, key=dispatch.work, reverse=True))
        return {x: winner for x in kernels if (winner := self._cached(x)[0])}

    def _key(self, kernel: Kernel) -> object:
        return self._identity, self._limits, str(kernel)

    def _cached(self, kernel: Kernel) -> tuple[Schedule | None, list[str]]:
        """The cached best schedule, if it is still a candidate, and all that have been tried."""
        leader, tried = _cache.get_json(self._key(kernel)) or (None, [])
        known = itertools.chain(*families(kernel, self._limits)) if leader else ()
        found = next((x for x in known if repr(x) == leader), None)
        return found, tried if found else []

    def _tune_all(self, kernels: Sequence[Kernel]) -> None:
        began, done = monotonic(), 0
        end = began + settings.tuning_seconds() - self._spent
        weights = [math.sqrt(dispatch.work(x)) for x in kernels]

        def state() -> str:
            left = max(0.0, end - monotonic())
            return (
                f"tuning {self._id}: {done} of {len(kernels)} kernels, at most {left:.0f} s to go"
            )

        try:
            with progress.showing(state):
                while done < len(kernels) and (now := monotonic()) < end:
                    self._tune(
                        kernels[done], now + (end - now) * weights[done] / sum(weights[done:])
                    )
                    done += 1
        finally:
            self._spent += monotonic() - began

    def _tune(self, kernel: Kernel, deadline: float) -> None:
        """Tune one kernel until the deadline, going on from where an earlier run stopped."""
        leader, tried = self._cached(kernel)
        options = families(kernel, self._limits)

        def untried() -> Iterator[Schedule]:
            yield from (family[0] for family in options if repr(family[0]) not in tried)
            best = next((family for family in options if leader in family), [])
            yield from (x for x in best if repr(x) not in tried)

        if not any(untried()):
            return
        trial, record = Trial(kernel), math.inf
        earlier, leader = leader, None
        for candidate in itertools.chain([earlier] if earlier else [], untried()):
            seconds = self._bench.seconds(trial, candidate, record)
            tried.append(repr(candidate))
            if seconds < CLEAR_GAIN * record and self._is_right(trial, candidate):
                leader, record = candidate, seconds
            if settings.debug() >= settings.Debug.KERNELS:
                settings.notify(f"trial {seconds * 1e3:8.3f} ms {kernel.extents}, {candidate}")
            if monotonic() > deadline and candidate != earlier:
                break
        if leader:
            _cache.put_json(self._key(kernel), [repr(leader), sorted(set(tried))])

    def _is_right(self, trial: Trial, candidate: Schedule) -> bool:
        if trial.accepts(self._bench.results(trial, candidate)):
            return True
        settings.notify(
            f"{self._id} gave wrong results with {candidate}, which the tuner has passed over. "
            "`gingham verify` checks a whole model."
        )
        return False
