"""Runs a plan on a GPU.

A run takes its buffers from the pool, sets the few arguments that differ from the last run's, and
queues the launches, in batches made beforehand. It waits only to read the flag of a loop or a
branch, for a host op, or to stay within a few submissions of the device.

A host op runs with the queue open to others, so it may run any program, even this one. Ctrl-C
abandons a run until its first write to a variable, and from there on waits for its end.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from gingham import activity, settings
from gingham.backends import interrupts
from gingham.backends.device import Device, Storage
from gingham.backends.gpu import temporaries
from gingham.backends.gpu.build import Builder, Built, name_of
from gingham.backends.gpu.memory import SMALL_RESULT, Block, DeviceStorage, MemoryPool
from gingham.backends.gpu.queue import Call, Region
from gingham.compiler.kernel.ir import AnyKernel
from gingham.compiler.plan.steps import (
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
from gingham.compiler.schedule.gpu import dispatch
from gingham.compiler.schedule.gpu.limits import Limits
from gingham.graph.dtypes import Array
from gingham.graph.sizes import STATIC, Binding

MOST_EAGER_LAUNCHES = 4  # such programs outlive any model, so no memory is kept for them


@dataclass
class Batch:
    """Consecutive calls, with no more work in all than the system's GPU watchdog allows."""

    calls: list[Call] = field(default_factory=list)
    work: int = 0  # with a small launch counted as a least amount
    arithmetic: int = 0  # without that


@dataclass(eq=False)
class _Run:
    """The state of one call of a program. Several may be under way, all but one in a host op."""

    arguments: Sequence[DeviceStorage]
    new: list[DeviceStorage] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # in the order that `_block_of` numbers
    starts: dict[Buffer, int] = field(default_factory=dict)  # of the windows, in elements
    launches: int = 0
    unflushed: Batch = field(default_factory=Batch)  # only its totals


class _HostOp(NamedTuple):
    """A run's request to its caller, who fills in the results."""

    step: HostStep
    operands: list[Array]
    results: list[Array]


class GpuProgram:
    """The executable of a plan on a GPU."""

    def __init__(
        self,
        device: Device,
        limits: Limits,
        plan: Plan,
        pool: MemoryPool,
        builder: Builder,
        built: Mapping[AnyKernel, Built],
        value: Binding = STATIC,
    ) -> None:
        self._value = value
        self._device, self._plan, self._pool, self._queue = device, plan, pool, pool.queue
        self._most_work, self._built = limits.launch_work, built
        self._is_logged = settings.debug() >= settings.Debug.KERNELS
        self._calls = {id(x): builder.calls(x, built[x.kernel]) for x in plan.launches}
        split = interrupts.first_update(plan)
        self._unbatched = plan.steps[:split], plan.steps[split:]
        self._steps = [list(self._batched(steps)) for steps in self._unbatched]

        # Blocks are numbered: inputs, constants, new outputs, and then those of the temporaries.
        steps = list(walk(plan.steps))
        constants = list({x: None for step in steps for x in touched(step) if x.data is not None})
        self._constants = [device.upload(np.frombuffer(x.data or b"", np.uint8)) for x in constants]
        given = {x: n for n, x in enumerate(plan.inputs)}
        self._donors = [given.get(y) for y in plan.outputs]
        self._new = [y for y in plan.outputs if y not in given]
        self._block_of = {x: n for n, x in enumerate([*plan.inputs, *constants, *self._new])}
        shared, sizes = temporaries.share(plan)
        self._block_of |= {x: len(self._block_of) + n for x, n in shared.items()}
        self._new_bytes = [y.type.nbytes for y in self._new]
        self._sizes = [pool.rounded(size) for size in self._new_bytes + sizes]
        windows = {
            x: y for step in steps if isinstance(step, Loop) for x, y in step.windows.items()
        }
        for window, whole in windows.items():  # outer loops come first
            self._block_of[window] = self._block_of[whole]

        count = len(plan.inputs) + len(constants) + len(self._sizes)
        self._bound = [-1] * count
        self._users: list[list[tuple[Call, int]]] = [[] for _ in range(count)]
        self._window_users: dict[Buffer, list[tuple[Call, int, int]]] = {x: [] for x in windows}
        for launch in plan.launches:
            for n, (buffer, offset) in enumerate(launch.slots):
                calls = self._calls[id(launch)]
                self._users[self._block_of[buffer]] += [(call, n) for call in calls]
                self._window_users.get(buffer, []).extend((call, n, offset) for call in calls)
        fed = sum(pool.rounded(x.type.nbytes) for x in set(plan.inputs) - set(plan.outputs))
        self._reserves_memory = len(self._calls) > MOST_EAGER_LAUNCHES
        pool.register(self, self._sizes, sum(self._sizes) + fed if self._reserves_memory else 0)

    def _batched(self, steps: Sequence[Step]) -> Iterator[Any]:
        """The steps, with each run of launches replaced by batches."""
        batch = Batch()
        for step in steps:
            calls = self._calls.get(id(step), ())
            if not isinstance(step, Launch):
                yield from [batch] if batch.calls else []
                batch = Batch()
            match step:
                case Launch():
                    least = self._most_work // self._queue.most_launches
                    arithmetic = self._value(dispatch.work(step.kernel)) // max(1, len(calls))
                    work = max(arithmetic, least)
                    for call in calls:
                        if batch.calls and batch.work + work > self._most_work:
                            yield batch
                            batch = Batch()
                        batch.calls.append(call)
                        batch.work += work
                        batch.arithmetic += arithmetic
                case Loop() | Repeat():
                    yield replace(step, body=list(self._batched(step.body)))
                case Branch(flag, if_true, if_false):
                    yield Branch(flag, list(self._batched(if_true)), list(self._batched(if_false)))
                case HostStep():
                    yield step
        yield from [batch] if batch.calls else []

    def __call__(self, arguments: Sequence[Storage]) -> Sequence[Storage]:
        run = _Run(cast("Sequence[DeviceStorage]", [*arguments, *self._constants]))
        host_ops = self._with_memory(run)
        try:
            while True:
                with self._queue.lock, self._queue:
                    if not (host_op := next(host_ops, None)):
                        break
                host_op.results.extend(host_op.step.op.evaluate(*host_op.operands))
        finally:
            host_ops.close()
        small = [weakref.ref(x) for x in run.new if x.size <= SMALL_RESULT]
        for storage in run.new:
            storage.siblings = small
        fresh = iter(run.new)
        return [next(fresh) if donor is None else run.arguments[donor] for donor in self._donors]

    def _with_memory(self, run: _Run) -> Generator[_HostOp, None, None]:
        device, pool, count = self._device, self._pool, len(self._new)
        scratch = pool.unpark(self)
        try:
            # The shapes of one program take turns, so a small one uses the blocks of a larger.
            roomy_from = None if self._value is STATIC else count
            taken = pool.take(self._sizes[:count] if scratch else self._sizes, roomy_from)
            scratch += taken[count:]
            pairs = zip(taken[:count], self._new_bytes, strict=True)
            run.new = [DeviceStorage(device, pool, *x) for x in pairs]
            run.blocks = [x.block for x in (*run.arguments, *run.new)] + scratch
            self._bind(run)
            yield from self._whole(run)
        except BaseException:
            run.new = []  # a traceback keeps the run
            raise
        finally:
            activity.count_launches(device.id, run.launches)
            if self._reserves_memory:
                pool.park(self, scratch)
            else:  # in reverse, so that the next run gets each of them in the same place
                pool.give_back(reversed(scratch))
            run.blocks = scratch = taken = []  # a traceback keeps this frame

    def _whole(self, run: _Run) -> Iterator[_HostOp]:
        is_timed = self._is_logged or activity.is_timing()
        before, updating = self._unbatched if is_timed else self._steps
        yield from self._run(run, before)
        with interrupts.deferred() if updating else nullcontext():
            try:
                yield from self._run(run, updating)
            finally:
                for donor in self._donors:
                    if donor is not None:
                        run.arguments[donor].fetched = None
            if not run.launches:
                return
            fence = self._queue.flush()
        self._queue.end_run(fence)

    def _bind(self, run: _Run) -> None:
        for number, block in enumerate(run.blocks):
            if self._bound[number] != block.serial:
                self._bound[number] = -1  # in case of an interrupt
                for call, slot in self._users[number]:
                    call.bind(slot, block.buffer)
                self._bound[number] = block.serial

    def _run(self, run: _Run, steps: Sequence[Step | Batch]) -> Iterator[_HostOp]:
        for step in steps:
            match step:
                case Batch():
                    self._launch(run, step)
                case Launch():
                    self._time(run, step)
                case Loop(length, reverse, windows, body):
                    slides = [
                        (window, run.starts.get(whole, 0), math.prod(window.type.shape))
                        for window, whole in windows.items()
                    ]
                    for n in range(length)[:: -1 if reverse else 1]:
                        for window, first, stride in slides:
                            self._slide(run, window, first + n * stride)
                        yield from self._run(run, body)
                case Repeat(flag, body):
                    while self._read(run, [flag])[0][0]:
                        yield from self._run(run, body)
                case Branch(flag, if_true, if_false):
                    yield from self._run(
                        run, if_true if self._read(run, [flag])[0][0] else if_false
                    )
                case HostStep():
                    yield from self._call_host(run, step)

    def _call_host(self, run: _Run, step: HostStep) -> Iterator[_HostOp]:
        pairs = zip(self._read(run, step.inputs), step.input_types, strict=True)
        host_op = _HostOp(step, [x.view(dtype).reshape(shape) for x, (shape, dtype) in pairs], [])
        self._queue.flush()  # another user's error would discard what is not yet submitted
        yield host_op
        # Another run of this program may have given the calls its own arguments meanwhile.
        self._bind(run)
        for window, start in run.starts.items():
            self._slide(run, window, start)
        for output, result in zip(step.outputs, host_op.results, strict=True):
            buffer, offset, _ = self._region(run, output)
            self._queue.write(buffer, result, offset)

    def _launch(self, run: _Run, batch: Batch) -> None:
        # A watchdog times what is submitted together.
        if run.unflushed.work and run.unflushed.work + batch.work > self._most_work:
            self._queue.end_part(run.unflushed.arithmetic / self._most_work)
            run.unflushed = Batch()
        self._queue.launch(batch.calls)
        run.launches += len(batch.calls)
        run.unflushed.work += batch.work
        run.unflushed.arithmetic += batch.arithmetic

    def _time(self, run: _Run, launch: Launch) -> None:
        batches = list(self._batched([launch]))
        self._queue.finish()
        began = time.perf_counter()
        for batch in batches:
            self._launch(run, batch)
        self._queue.wait(self._queue.flush())
        seconds, shader = time.perf_counter() - began, self._built[launch.kernel].shader
        activity.report_launch(seconds, self._value(launch.kernel.arithmetic), launch.origin)
        if self._is_logged:
            settings.notify(
                f"{self._device.id} {seconds * 1e3:8.3f} ms {name_of(shader)} "
                f"{', '.join(str(x.extents) for x in launch.kernel.stages[:1])}, {shader.schedule}"
                f"{launch.origin and f': {launch.origin}'}"
            )

    def _slide(self, run: _Run, window: Buffer, start: int) -> None:
        run.starts[window] = start
        for call, slot, offset in self._window_users[window]:
            call.set_offset(slot, offset + start)

    def _region(self, run: _Run, x: Buffer) -> Region:
        offset = run.starts.get(x, 0) * x.type.dtype.itemsize
        return Region(run.blocks[self._block_of[x]].buffer, offset, x.type.nbytes)

    def _read(self, run: _Run, buffers: Sequence[Buffer]) -> list[Array]:
        return self._queue.read([self._region(run, x) for x in buffers])
