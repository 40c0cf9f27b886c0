"""A plan, ready to run.

A run takes its buffers from the pool, sets the few arguments that differ from the last run's, and
queues the launches, in batches made beforehand. It waits only to read the flag of a loop or a
branch, or for a host op.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from gingham import activity, settings
from gingham.backends.device import Storage
from gingham.backends.gpu import schedule, temporaries
from gingham.backends.gpu.build import Builder, Built, name_of
from gingham.backends.gpu.device import GpuDevice
from gingham.backends.gpu.memory import SMALL_RESULT, Block, DeviceStorage, Pool
from gingham.backends.gpu.queue import Call, Region
from gingham.compiler.kernel import Kernel
from gingham.compiler.plan import (
    Branch,
    Buffer,
    HostStep,
    Launch,
    Loop,
    Plan,
    Repeat,
    Step,
    touched,
    walk,
)
from gingham.graph.dtypes import Array

MOST_EAGER_LAUNCHES = 4  # such programs outlive any model, so no memory is kept for them


@dataclass
class Batch:
    """Calls in a row, with no more work between them than the watchdog allows."""

    calls: list[Call] = field(default_factory=list)
    work: int = 0


class Program:
    def __init__(
        self,
        device: GpuDevice,
        plan: Plan,
        pool: Pool,
        builder: Builder,
        built: Mapping[Kernel, Built],
    ) -> None:
        self._device, self._plan, self._pool, self._queue = device, plan, pool, pool.queue
        self._most_work, self._built = device.limits.launch_work, built
        self._is_logged = settings.debug() >= settings.Debug.KERNELS
        self._calls = {id(x): builder.calls(x, built[x.kernel]) for x in plan.launches}
        self._steps = list(self._batched(plan.steps))

        # Blocks are numbered: inputs, constants, new outputs, and then those of the temporaries.
        steps = list(walk(plan.steps))
        constants = list({x: None for step in steps for x in touched(step) if x.data is not None})
        self._constants = [device.upload(np.frombuffer(x.data or b"", np.uint8)) for x in constants]
        given = {x: n for n, x in enumerate(plan.inputs)}
        self._donors = [given.get(y) for y in plan.outputs]
        self._new = [y for y in plan.outputs if y not in given]
        self._homes = {x: n for n, x in enumerate([*plan.inputs, *constants, *self._new])}
        shared, sizes = temporaries.share(plan)
        self._homes |= {x: len(self._homes) + n for x, n in shared.items()}
        self._new_bytes = [y.type.nbytes for y in self._new]
        self._sizes = [pool.rounded(size) for size in self._new_bytes + sizes]
        windows = {
            x: y for step in steps if isinstance(step, Loop) for x, y in step.windows.items()
        }
        for window, whole in windows.items():  # outer loops come first
            self._homes[window] = self._homes[whole]

        count = len(plan.inputs) + len(constants) + len(self._sizes)
        self._bound = [-1] * count
        self._users: list[list[tuple[Call, int]]] = [[] for _ in range(count)]
        self._window_users: dict[Buffer, list[tuple[Call, int, int]]] = {x: [] for x in windows}
        for launch in plan.launches:
            for n, (buffer, offset) in enumerate(launch.slots):
                calls = self._calls[id(launch)]
                self._users[self._homes[buffer]] += [(call, n) for call in calls]
                self._window_users.get(buffer, []).extend((call, n, offset) for call in calls)
        fed = sum(pool.rounded(x.type.nbytes) for x in set(plan.inputs) - set(plan.outputs))
        self._is_kept_for = len(self._calls) > MOST_EAGER_LAUNCHES
        if self._is_kept_for:
            pool.keep_for(self, sum(self._sizes) + fed)

        self._blocks: list[Block] = []  # from here on, the state of the run in progress
        self._starts: dict[Buffer, int] = {}  # of the windows, in elements
        self._launches = self._unflushed = 0

    def _batched(self, steps: Sequence[Step]) -> Iterator[Any]:
        """The same steps, with batches in the place of launches."""
        batch = Batch()
        for step in steps:
            calls = self._calls.get(id(step), ())
            if not isinstance(step, Launch):
                yield from [batch] if batch.calls else []
                batch = Batch()
            match step:
                case Launch():
                    least = self._most_work // self._queue.most_launches
                    work = max(schedule.work(step.kernel) // len(calls), least)
                    for call in calls:
                        if batch.calls and batch.work + work > self._most_work:
                            yield batch
                            batch = Batch()
                        batch.calls.append(call)
                        batch.work += work
                case Loop() | Repeat():
                    yield replace(step, body=list(self._batched(step.body)))
                case Branch(flag, if_true, if_false):
                    yield Branch(flag, list(self._batched(if_true)), list(self._batched(if_false)))
                case HostStep():
                    yield step
        yield from [batch] if batch.calls else []

    def __call__(self, arguments: Sequence[Storage]) -> Sequence[Storage]:
        given = cast("Sequence[DeviceStorage]", [*arguments, *self._constants])
        device, pool, count = self._device, self._pool, len(self._new)
        with self._queue:
            scratch = pool.unpark(self)
            try:
                taken = pool.take(self._sizes[:count] if scratch else self._sizes)
                scratch += taken[count:]
                new = [
                    DeviceStorage(device, pool, *x)
                    for x in zip(taken, self._new_bytes, strict=False)
                ]
                for donor in self._donors:
                    if donor is not None:
                        given[donor].fetched = None
                self._bind([x.block for x in (*given, *new)] + scratch)
                is_timed = self._is_logged or activity.is_timing()
                self._run(self._plan.steps if is_timed else self._steps)
                if self._launches:
                    self._queue.end_run()
            finally:
                activity.count_launches(device.id, self._launches)
                self._blocks, self._launches, self._unflushed = [], 0, 0
                if self._is_kept_for:
                    pool.park(self, scratch)
                else:  # in reverse, so that the next run gets each of them in the same place
                    pool.give_back(reversed(scratch))
                scratch = taken = []  # a traceback keeps this frame
        small = [weakref.ref(x) for x in new if x.size <= SMALL_RESULT]
        for storage in new:
            storage.siblings = small
        fresh = iter(new)
        return [next(fresh) if donor is None else given[donor] for donor in self._donors]

    def _bind(self, blocks: list[Block]) -> None:
        self._blocks = blocks
        for home, block in enumerate(blocks):
            if self._bound[home] != block.serial:
                self._bound[home] = -1  # in case of an interrupt
                for call, slot in self._users[home]:
                    call.bind(slot, block.buffer)
                self._bound[home] = block.serial

    def _run(self, steps: Sequence[Step | Batch]) -> None:
        for step in steps:
            match step:
                case Batch():
                    self._launch(step)
                case Launch():
                    self._time(step)
                case Loop(length, reverse, windows, body):
                    for n in range(length)[:: -1 if reverse else 1]:
                        self._slide(windows, n)
                        self._run(body)
                case Repeat(flag, body):
                    while self._read([flag])[0][0]:
                        self._run(body)
                case Branch(flag, if_true, if_false):
                    self._run(if_true if self._read([flag])[0][0] else if_false)
                case HostStep(op, types, inputs, outputs):
                    pairs = zip(self._read(inputs), types, strict=True)
                    results = op.evaluate(
                        *[x.view(dtype).reshape(shape) for x, (shape, dtype) in pairs]
                    )
                    for output, result in zip(outputs, results, strict=True):
                        buffer, offset, _ = self._region(output)
                        self._queue.write(buffer, result, offset)

    def _launch(self, batch: Batch) -> None:
        # A watchdog times what is submitted together.
        if self._unflushed and self._unflushed + batch.work > self._most_work:
            self._queue.flush()
            self._unflushed = 0
        self._queue.launch(batch.calls)
        self._launches += len(batch.calls)
        self._unflushed += batch.work

    def _time(self, launch: Launch) -> None:
        batches = list(self._batched([launch]))
        self._queue.finish()
        began = time.perf_counter()
        self._run(batches)
        self._queue.wait(self._queue.flush())
        seconds, shader = time.perf_counter() - began, self._built[launch.kernel].shader
        activity.report_launch(seconds, launch.kernel.arithmetic, launch.origin)
        if self._is_logged:
            settings.notify(
                f"{self._device.id} {seconds * 1e3:8.3f} ms {name_of(shader)} "
                f"{launch.kernel.extents}, {shader.schedule}"
                f"{launch.origin and f': {launch.origin}'}"
            )

    def _slide(self, windows: dict[Buffer, Buffer], n: int) -> None:
        for window, whole in windows.items():
            start = self._starts.get(whole, 0) + n * math.prod(window.type.shape)
            self._starts[window] = start
            for call, slot, offset in self._window_users[window]:
                call.set_offset(slot, offset + start)

    def _region(self, x: Buffer) -> Region:
        offset = self._starts.get(x, 0) * x.type.dtype.itemsize
        return Region(self._blocks[self._homes[x]].buffer, offset, x.type.nbytes)

    def _read(self, buffers: Sequence[Buffer]) -> list[Array]:
        return self._queue.read([self._region(x) for x in buffers])
